"""The notebook's cells as the editor shows them, and which of the kernel's runs each stands for."""

import ast
from collections.abc import Sequence

from msgspec import Struct

from gradviz.source import cells
from gradviz.source.syntax import try_parse
from gradviz.verify.cells.effects import effects_of, statements_of
from gradviz.verify.cells.needed import is_same_cell
from gradviz.verify.program import Execution


class Shown(Struct, frozen=True):
    """`text` has the fix in it, if the cell `is_edited`. `count` is the number of its last run."""

    id: str
    text: str
    count: int | None = None
    is_edited: bool = False


def shown_as(run: Execution, notebook: Sequence[Shown]) -> Shown | None:
    """A cell that ran before gradviz was loaded has no id, and goes by its text or its number."""
    if run.cell_id is not None:
        return next((cell for cell in notebook if cell.id == run.cell_id), None)
    alike = [cell for cell in notebook if is_same_cell(run, Execution(text=cell.text))]
    numbered = (cell for cell in alike or notebook if cell.count == run.count)
    return next(numbered, None) or next(iter(alike), None)


def replaced_definitions(cell: Shown, notebook: Sequence[Shown]) -> set[tuple[str, str]]:
    """Each filename under which the cell has run, with the names that it bound in another way then."""
    now = set(map(ast.dump, statements_of(cell.text)))
    found = set()
    for run in cells.newest_first():
        if shown_as(Execution(text=run.text, count=run.count, cell_id=run.cell_id), notebook) == cell:
            tree = try_parse(run.code)
            gone = [each for each in tree.body if ast.dump(each) not in now] if tree else []
            found |= {(run.filename, name) for each in gone for name in effects_of(ast.unparse(each)).binds}
    return found
