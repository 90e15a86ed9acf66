"""Tells `gradviz.source` which cell each piece of compiled code came from."""

import linecache
import sys
from dataclasses import replace
from itertools import takewhile

from IPython.core.interactiveshell import ExecutionInfo, InteractiveShell

from gradviz.notebook import kernels
from gradviz.notebook.faults import contained
from gradviz.source import cells
from gradviz.source.cells import Cell


def next_node_number() -> int:
    if "torch" not in sys.modules:
        return 0
    try:
        from gradviz.capture.compat import api
    except ImportError:  # a trace will say so
        return 0
    return api.next_node_number()


@contained("findings cannot point into cells that ran earlier")
def register_history(shell: InteractiveShell) -> None:
    """Register the cells that have run, or are running, without the extension there to see them start."""
    history = shell.history_manager
    if history is None:
        return
    inputs = enumerate(zip(history.input_hist_parsed, history.input_hist_raw, strict=False))
    typed = {tuple(code.rstrip().splitlines()): (count, text) for count, (code, text) in inputs}
    found = []
    # History drops trailing newlines, which the filename hashes, so only the compiler knows the names.
    for filename, number in kernels.compiled_cells(shell).items():
        code = "".join(linecache.getlines(filename))
        latest, text = typed.get(tuple(code.rstrip().splitlines()), (0, ""))
        known, count = cells.compiled_as(filename), number or latest
        if text and (known is None or known.count != count):
            found.append(Cell(filename, count, None, text, code, _blank_lines_above(text)))
    for cell in sorted(found, key=lambda cell: cell.count or 0):
        cells.register(cell)


def register_starting(shell: InteractiveShell, info: ExecutionInfo, outer: Cell | None) -> Cell:
    """Register the cell that `pre_run_cell` announces. `outer` is the one that runs it, if any."""
    text = info.raw_cell or ""
    code = getattr(info, "transformed_cell", None) or shell.transform_cell(text)
    number = kernels.starting_number(shell, info)
    filename = shell.compile.get_code_name(text, code, number)
    count = number if info.store_history else None
    return _register(filename, count, kernels.cell_id(shell, info), text, code, outer)


def register_body(shell: InteractiveShell, body: str, outer: Cell | None) -> Cell:
    """Register code that a magic is about to compile, padded so that tracebacks show the editor's lines."""
    code = "\n" * (_lines_above(body, outer) or 0) + shell.transform_cell(body)
    number = outer.count if outer and outer.count else shell.execution_count
    return _register(shell.compile.cache(code, number, raw_code=code), None, None, body, code, outer)


def _register(
    filename: str, count: int | None, cell_id: str | None, text: str, code: str, outer: Cell | None
) -> Cell:
    cell = Cell(filename, count, cell_id, text, code, _blank_lines_above(text), next_node_number())
    above = _lines_above(text, outer)
    if outer and above is not None:
        offset = above - _blank_lines_above(code)
        cell = replace(cell, count=outer.count, cell_id=outer.cell_id, text=outer.text, line_offset=offset)
    cells.register(cell)
    return cell


def _lines_above(text: str, outer: Cell | None) -> int | None:
    """Where the editor shows this text in the outer cell, as it does the body of a cell magic."""
    if outer is None or text.strip() not in outer.text:
        return None
    return outer.text.count("\n", 0, outer.text.rindex(text.strip()))


def _blank_lines_above(text: str) -> int:
    """IPython drops them before it compiles."""
    return len(list(takewhile(lambda line: not line.strip(), text.splitlines())))
