"""Bare `%gradtrace`, and the hint that points to it after an untraced autograd error."""

import re
import sys
import traceback

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from msgspec.structs import replace

from gradviz.notebook import history, registry
from gradviz.notebook.faults import contained
from gradviz.notebook.output import CellOutput
from gradviz.notebook.runs import Remember
from gradviz.source.cells import Cell
from gradviz.verify import origin
from gradviz.verify.program import Execution, name_of

# These decide only whether to print the hint. No diagnosis rests on them.
_AUTOGRAD_ERROR = re.compile(
    "modified by an inplace operation|backward through the graph a second time|modified inplace"
    "|used in an in-place operation|does not require grad|not have been used in the graph"
    "|returned nan values"
)


class LastError:
    """Reads the exception from `sys.last_value`, as `%debug` does.

    It holds on to one only if it is an untraced autograd error, displaced by one with no torch in it.
    """

    def __init__(self, shell: InteractiveShell, remember: Remember) -> None:
        self._shell, self._remember = shell, remember
        self.is_traced = False  # whether any of the running cell is, so that its error needs no hint
        self._outdated = False
        self._first_node: int | None = None
        self._displaced: BaseException | None = None
        self._failed_in: list[Execution] = []
        self._last_traced: int | None = None

    def cell_starts(self, cell: Cell) -> None:
        self._first_node, self.is_traced = cell.first_node, False
        current = self._current()
        if self._displaced is None and current is not None and self._is_unexplained(current):
            self._displaced, self._failed_in = current, history.until_last_failure(self._shell)

    def _is_unexplained(self, error: BaseException) -> bool:
        return id(error) != self._last_traced and _is_from_autograd(error)

    def _current(self) -> BaseException | None:
        return self._displaced or (None if self._outdated else getattr(sys, "last_value", None))

    def cell_ended(self, error: BaseException | None) -> None:
        if error is None:
            # Looking at variables leaves the error current; building a new graph does not.
            self._outdated |= registry.next_node_number() != self._first_node
            if self._outdated or self._displaced is getattr(sys, "last_value", None):
                self._displaced = None
        elif self._displaced is None or _involves_torch(error):
            self._outdated, self._displaced = self._outdated and isinstance(error, UsageError), None
            self._last_traced = id(error) if self.is_traced else None
            if self._is_unexplained(error):
                print("gradviz: run %gradtrace in a new cell to see what caused this error", file=sys.stderr)

    def explain(self, cell: Cell | None) -> None:
        if cell is not None and _has_code_below(cell):
            raise UsageError(
                "did you mean %%gradtrace? With one %, it explains the last error and traces nothing."
            )
        error = self._current()
        if isinstance(error, UsageError):
            print(
                "gradviz: the last error came from a magic. Run the cell that failed again, "
                "under %%gradtrace."
            )
            return
        with contained("the last error cannot be explained; run its cell again under %%gradtrace"):
            from gradviz.session import explain

            trace = explain(error, self._shell.user_ns)
            if cell is not None:
                trace = replace(trace, cell=cell.count, cell_id=cell.cell_id)
            if error is None:
                print("gradviz: there is no recent error to explain")
            cells = self._failed_in if self._displaced else history.until_last_failure(self._shell)
            if error is not getattr(sys, "last_value", error) and error is not None and cells:
                print(
                    f"gradviz: explaining the error of {name_of(cells[-1])}; later ones were not from torch"
                )
            failed_cell = origin.of_cells(cells, self._shell.user_ns) if error and cells else None
            self._remember(lambda: trace, failed_cell, None)
            CellOutput(self._shell, lambda: trace, failed_cell).close()


def _has_code_below(cell: Cell) -> bool:
    lines = [
        line.strip() for line in cell.text.splitlines() if line.strip() and not line.lstrip().startswith("#")
    ]
    return len(lines) > 1 and lines[0] == "%gradtrace"


def _involves_torch(error: BaseException) -> bool:
    """Torch's native code raises RuntimeError with no frame of its own. An interrupt is no typo either."""
    packages = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__))
    is_native = isinstance(error, RuntimeError | KeyboardInterrupt)
    return is_native or any(name.partition(".")[0] == "torch" for name in packages)


def _is_from_autograd(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and _AUTOGRAD_ERROR.search(str(error)) is not None
