"""Every cell that this kernel has run, with what is needed to run it again."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

from IPython.core.interactiveshell import InteractiveShell
from msgspec.structs import replace

from gradviz.notebook import kernels
from gradviz.source.cells import Cell
from gradviz.verify.program import Execution

_executions: list[Execution] = []
_blocks: Counter[int] = Counter()


def catch_up(shell: InteractiveShell) -> None:
    """Adds the cells that have run, or are running, without the extension there to see them start."""
    manager = shell.history_manager
    if manager is None:
        return
    known = max((each.count or 0 for each in _executions), default=0)
    first_directory = str(manager.dir_hist[0]) if manager.dir_hist and not _executions else None
    for count, text in list(enumerate(manager.input_hist_raw))[known + 1 :]:
        _executions.append(Execution(text=text, count=count, directory=first_directory))
        first_directory = None
    outcomes = kernels.failures(shell)
    for index, each in enumerate(_executions[:-1]):  # the last cell is still running
        if each.failed is None and each.count in outcomes:
            _executions[index] = replace(each, failed=outcomes[each.count])


def cell_starts(cell: Cell) -> None:
    directory = None
    with suppress(OSError):
        directory = str(Path.cwd())
    _executions.append(Execution(text=cell.text, count=cell.count, cell_id=cell.cell_id, directory=directory))


def cell_ended(*, failed: bool) -> None:
    if _executions:
        _executions[-1] = replace(_executions[-1], failed=failed)


def next_block() -> int:
    """Counts the running cell's calls of `gradviz.trace`, from 0."""
    _blocks[len(_executions)] += 1
    return _blocks[len(_executions)] - 1


def so_far(traced_from: int | None = None) -> list[Execution]:
    """Oldest first. Those from the index `traced_from` on are marked as traced."""
    start = len(_executions) if traced_from is None else traced_from
    return [*_executions[:start], *(replace(each, traced=True) for each in _executions[start:])]


def until_last_failure(shell: InteractiveShell) -> list[Execution]:
    """Empty if no cell is known to have failed."""
    catch_up(shell)
    failures = [index for index, each in enumerate(_executions) if each.failed]
    return _executions[: failures[-1] + 1] if failures else []
