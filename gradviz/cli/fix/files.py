"""What a fix makes of each file, byte for byte."""

from collections import defaultdict
from pathlib import Path

from gradviz.cli import notebooks
from gradviz.cli.notebooks import CodeCell
from gradviz.cli.status import CommandError
from gradviz.model.places import Edit, Fix
from gradviz.render.summary import document
from gradviz.source import documents
from gradviz.verify.edits import apply_edits, edited_files, read_source

_CODE = (".py", ".pyw", ".ipynb")


def new_contents(fix: Fix, notebook: Path | None) -> dict[Path, bytes]:
    """Writes nothing. `notebook` is the file that holds the cells which the fix edits."""
    for edit in fix.edits:
        if edit.file is not None:
            _check_is_code(Path(edit.file))
    contents = {path: _encoded_like(path, text) for path, text in edited_files(fix).items()}
    if in_cells := [edit for edit in fix.edits if edit.file is None]:
        if notebook is None:
            raise CommandError("the fix edits a cell, and the trace names no notebook: add `-- NAME.ipynb`")
        _check_is_code(notebook)
        contents[notebook] = _edited_notebook(notebook, in_cells)
    return contents


def check_may_write(path: Path, folders: list[Path]) -> None:
    """A trace can name any path, so only the user's own code in a folder of their choosing is written."""
    real = path.resolve()
    if documents.is_library(str(real)):
        raise CommandError(f"will not write {path}: it belongs to an installed package")
    if not any(real.is_relative_to(folder.resolve()) for folder in folders):
        raise CommandError(f"will not write {path}: it is outside this folder; run the command from its own")
    if not real.stat().st_mode & 0o222:
        raise CommandError(f"will not write {path}: it is read-only")


def _check_is_code(path: Path) -> None:
    if path.resolve().suffix.lower() not in _CODE:
        raise CommandError(f"will not edit {path}: its name does not end in .py or .ipynb")
    if not path.is_file():
        raise CommandError(f"cannot edit {path}: there is no such file here")


def _encoded_like(path: Path, text: str) -> bytes:
    encoding = read_source(path)[1]
    try:
        return text.encode(encoding)
    except UnicodeEncodeError:
        raise CommandError(f"cannot edit {path}: the fix has characters that {encoding} lacks") from None


def _edited_notebook(path: Path, edits: list[Edit]) -> bytes:
    content = path.read_bytes()
    cells = notebooks.code_cells(path, content)
    by_cell: defaultdict[CodeCell, list[Edit]] = defaultdict(list)
    for edit in edits:
        cell = next((cell for cell in cells if _is_in(edit, cell)), None)
        if cell is None:
            raise CommandError(f"{path} has changed since the trace: {document(edit)} is gone")
        by_cell[cell].append(edit)
    return notebooks.with_sources(content, {cell: apply_edits(cell.text, by_cell[cell]) for cell in by_cell})


def _is_in(edit: Edit, cell: CodeCell) -> bool:
    """Notebooks before format 4.5 have no cell ids."""
    return edit.cell_id == cell.cell_id if edit.cell_id and cell.cell_id else edit.cell == cell.count
