"""The notebook cells that have run in this process, as the notebook layer reports them."""

import re
import shlex
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

_WRITEFILE = re.compile(r"(\s*%%(?:writefile|file)[ \t]+(.+)\n)((?s:.*))")


@dataclass(frozen=True, slots=True)
class Cell:
    """One execution of a cell.

    `text` is what the editor shows, and `code` the Python that it was compiled as, under
    `filename`. A line of `code` plus `line_offset` is the editor's line. `first_node` is
    autograd's sequence number when the cell began, or None if nobody was there to read it.
    """

    filename: str
    count: int | None
    cell_id: str | None
    text: str
    code: str
    line_offset: int = 0
    first_node: int | None = None


class Written(NamedTuple):
    """What a `%%writefile` cell writes. The `body` begins below this many `lines`."""

    path: str
    body: str
    lines: int


_executed: list[Cell] = []
_by_filename: dict[str, Cell] = {}


def register(cell: Cell) -> None:
    """Note a cell before its code runs. Cells must be registered in the order they ran."""
    _executed.append(cell)
    _by_filename[cell.filename] = cell


def forget_all() -> None:
    _executed.clear()
    _by_filename.clear()


def compiled_as(filename: str) -> Cell | None:
    """The latest cell with this filename; identical cells can share one."""
    return _by_filename.get(filename)


def newest_first() -> list[Cell]:
    return _executed[::-1]


def maker_of(node: int) -> Cell | None:
    """The cell that was running when autograd gave out this sequence number."""
    for cell in reversed(_executed):
        if cell.first_node is not None and cell.first_node <= node:
            return cell
    return None


def written_by(text: str) -> Written | None:
    """None also for a cell that only appends."""
    with suppress(ValueError):
        if (found := _WRITEFILE.match(text)) and len(words := shlex.split(found[2])) == 1:
            return Written(words[0], found[3].removesuffix("\n") + "\n", found[1].count("\n"))
    return None
