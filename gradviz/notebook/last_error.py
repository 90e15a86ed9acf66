"""Bare `%gradtrace`, and the hint that points to it after an untraced autograd error."""

import re
import sys

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from msgspec.structs import replace

from gradviz.notebook import history, registry
from gradviz.notebook.faults import contained
from gradviz.notebook.output import CellOutput
from gradviz.notebook.runs import Remember
from gradviz.source.cells import Cell
from gradviz.verify import origin

# These decide only whether to print the hint. No diagnosis rests on them.
_AUTOGRAD_ERROR = re.compile(
    "modified by an inplace operation|backward through the graph a second time|modified inplace"
    "|used in an in-place operation|does not require grad|not have been used in the graph"
    "|returned nan values"
)


class LastError:
    """Reads the exception from `sys.last_value`, as `%debug` does.

    It holds on to one only when it is an autograd error that a mistyped magic has displaced.
    """

    def __init__(self, shell: InteractiveShell, remember: Remember) -> None:
        self._shell, self._remember = shell, remember
        self.is_traced = False  # whether any of the running cell is, so that its error needs no hint
        self._outdated = False
        self._first_node: int | None = None
        self._displaced: BaseException | None = None

    def cell_starts(self, cell: Cell) -> None:
        self._first_node, self.is_traced = cell.first_node, False
        current = self._current()
        self._displaced = current if current is not None and _is_from_autograd(current) else None

    def _current(self) -> BaseException | None:
        error = None if self._outdated else getattr(sys, "last_value", None)
        return self._displaced or error if isinstance(error, UsageError) else error

    def cell_ended(self, error: BaseException | None) -> None:
        if isinstance(error, UsageError):
            return
        if error is None:
            # Looking at variables leaves the error current; building a new graph does not.
            self._outdated |= registry.next_node_number() != self._first_node
            if self._outdated or not isinstance(getattr(sys, "last_value", None), UsageError):
                self._displaced = None
            return
        self._outdated, self._displaced = False, None
        if not self.is_traced and _is_from_autograd(error):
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
            cells = history.until_last_failure(self._shell) if error else None
            failed_cell = origin.of_cells(cells) if cells else None
            self._remember(lambda: trace, failed_cell)
            CellOutput(self._shell, lambda: trace, failed_cell).close()


def _has_code_below(cell: Cell) -> bool:
    lines = [
        line.strip() for line in cell.text.splitlines() if line.strip() and not line.lstrip().startswith("#")
    ]
    return len(lines) > 1 and lines[0] == "%gradtrace"


def _is_from_autograd(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and _AUTOGRAD_ERROR.search(str(error)) is not None
