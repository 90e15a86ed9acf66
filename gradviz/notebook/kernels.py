"""What differs among kernels, from IPython 7 and ipykernel 6, which Colab runs, to the newest."""

import linecache
import sys
import traceback
from collections.abc import Callable
from typing import Any

import IPython
from IPython.core.getipython import get_ipython
from IPython.core.interactiveshell import ExecutionInfo, InteractiveShell

from gradviz.source import cells

_COUNTS_BEFORE_RUNNING = IPython.version_info >= (9, 8)


def starting_number(shell: InteractiveShell, info: ExecutionInfo) -> int:
    """The number under which the cell that `pre_run_cell` announces will be compiled."""
    return shell.execution_count - (info.store_history and _COUNTS_BEFORE_RUNNING)


def cell_id(shell: InteractiveShell, info: ExecutionInfo) -> str | None:
    """The front end's id of the cell that it sent. Colab puts it where ipykernel does not look."""
    request = _request(shell)
    if info.cell_id is None and info.raw_cell == request.get("content", {}).get("code"):
        found = request.get("metadata", {}).get("colab", {}).get("cell_id")
        return found if isinstance(found, str) else None
    return info.cell_id


def compiled_cells(shell: InteractiveShell) -> dict[str, int | None]:
    """The filename of each cell that has been compiled, with its number, which IPython 7 does not keep."""
    numbers: dict[str, int | None] | None = getattr(shell.compile, "_filename_map", None)
    return dict.fromkeys(getattr(linecache, "_ipython_cache", ())) if numbers is None else numbers


def failures(shell: InteractiveShell) -> dict[int | None, bool]:
    """Whether each cell failed, by its number, where known. Older IPythons keep only the last error."""
    if (errors := getattr(shell.history_manager, "exceptions", None)) is not None:
        return {number: number in errors for number in range(shell.execution_count + 1)}
    for frame, _ in traceback.walk_tb(getattr(sys, "last_traceback", None)):
        if (cell := cells.compiled_as(frame.f_code.co_filename)) and cell.count is not None:
            return {cell.count: True}
    return {}


def has_audience(shell: InteractiveShell | None) -> bool:
    """False under nbconvert and papermill, which tell the kernel that nobody can answer `input()`."""
    return _request(shell).get("content", {}).get("allow_stdin") is not False


def serve(target: str, opened: Callable[[Any, dict[str, Any]], None]) -> None:
    """Has `opened` called for each comm that the browser opens to this target.

    The kernel is asked for its manager, since one from before the `comm` package does not use that package's.
    """
    if kernel := getattr(get_ipython(), "kernel", None):
        kernel.comm_manager.register_target(target, opened)


def _request(shell: InteractiveShell | None) -> dict[str, Any]:
    return getattr(shell, "parent_header", None) or {}
