"""The code that a scratch process runs again."""

import shlex
import sys
from collections.abc import Collection
from pathlib import Path

from msgspec import Struct, field
from msgspec.structs import replace

from gradviz.model.places import Fix
from gradviz.render.summary import document
from gradviz.source.cells import written_by
from gradviz.verify.edits import CannotApply, apply_edits, edited_files


class Execution(Struct, frozen=True, kw_only=True):
    """One run of a cell. `failed` and `directory` are None if nobody was there to see."""

    text: str
    count: int | None = None
    cell_id: str | None = None
    directory: str | None = None
    failed: bool | None = None
    traced: bool = False


class Program(Struct, frozen=True, kw_only=True):
    """A `script`, a `module` as for `python -m`, or `cells`, of which the last is always traced.

    With `block`, only that `with gradviz.trace()` block of the script or last cell is traced, counting
    from 0, and the run ends with it. `files` holds texts that stand in for the files on disk, and
    `environment` is added to this process's own.
    """

    script: str | None = None
    module: str | None = None
    arguments: tuple[str, ...] = ()
    cells: tuple[Execution, ...] = ()
    directory: str = field(default_factory=lambda: str(Path.cwd()))
    search_path: tuple[str, ...] = field(default_factory=lambda: tuple(map(str, sys.path)))
    block: int | None = None
    ignore: tuple[str, ...] = ()
    deep: bool = False
    files: dict[str, str] = {}
    environment: dict[str, str] = {}


def with_fix(program: Program, fix: Fix) -> Program:
    """The program after the fix. Raises CannotApply if the source has changed."""
    edited, files = {}, {str(path.resolve()): text for path, text in edited_files(fix).items()}
    in_cells = [edit for edit in fix.edits if edit.file is None]
    for edit in in_cells:
        cell = next((cell for cell in reversed(program.cells) if cell.count == edit.cell), None)
        if cell is None:
            raise CannotApply(f"the fix edits {document(edit)}, which is not part of this run")
        edited[cell.text] = apply_edits(cell.text, (each for each in in_cells if each.cell == edit.cell))
        if written := written_by(edited[cell.text]):
            path = Path(cell.directory or program.directory, Path(written.path).expanduser())
            files[str(path.resolve())] = written.body
    return replace(
        program,
        # By text, so that a cell which ran twice is fixed both times.
        cells=tuple(replace(cell, text=edited.get(cell.text, cell.text)) for cell in program.cells),
        files=files,
    )


def is_required(cell: Execution, program: Program, fix: Fix) -> bool:
    return cell is program.cells[-1] or any(
        edit.file is None and edit.cell == cell.count for edit in fix.edits
    )


def without(program: Program, fix: Fix, skipped: Collection[int]) -> Program:
    """The program less the cells with these execution counts."""
    optional = {cell.count for cell in program.cells if not is_required(cell, program, fix)}
    for count in skipped:
        if count not in optional and any(cell.count == count for cell in program.cells):
            raise ValueError(f"cell {count} cannot be skipped: it is the traced cell, or the fix edits it")
    return replace(program, cells=tuple(cell for cell in program.cells if cell.count not in skipped))


def name_of(cell: Execution) -> str:
    return "a cell" if cell.count is None else f"cell {cell.count}"


UNCAUGHT = (
    "What Python and torch write to files goes to a scratch folder. That cannot catch other programs "
    "that the code starts, other libraries' native code, such as h5py's, or anything sent to a server."
)


def warning(program: Program) -> str:
    """What the user must be told before a verification starts."""
    if program.cells:
        *others, last = (str(cell.count or "?") for cell in program.cells)
        what = f"cells {', '.join(others)} and {last}" if others else f"cell {last}"
    else:
        start = ["python", "-m", program.module] if program.module else [Path(program.script or "").name]
        what = f"`{shlex.join([*start, *program.arguments])}`"
    return f"This runs {what} again in a scratch process, first without the fix and then with it. {UNCAUGHT}"
