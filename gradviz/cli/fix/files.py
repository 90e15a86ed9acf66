"""What a fix makes of each file, byte for byte."""

import codecs
from itertools import pairwise
from pathlib import Path

from gradviz.cli import notebooks
from gradviz.cli.notebooks import CodeCell
from gradviz.cli.status import CommandError
from gradviz.model.places import Edit, Fix
from gradviz.render.summary import document
from gradviz.source import documents
from gradviz.verify.edits import by_file, joined, pieces_after, read_source

_CODE = (".py", ".pyw", ".ipynb")


def new_contents(fix: Fix, notebook: Path | None) -> dict[Path, bytes]:
    """Writes nothing. `notebook` is the file that holds the cells which the fix edits."""
    contents = {path: _edited_file(path, edits) for path, edits in by_file(fix).items()}
    if in_cells := [edit for edit in fix.edits if edit.file is None]:
        if notebook is None:
            raise CommandError("the fix edits a cell, and the trace names no notebook: add `-- NAME.ipynb`")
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


def _edited_file(path: Path, edits: list[Edit]) -> bytes:
    _check_is_code(path)
    content, (old, encoding) = path.read_bytes(), read_source(path)
    pieces = pieces_after(old, edits)
    new = joined(old, pieces)
    try:
        if old.encode(encoding) == content:
            return new.encode(encoding)
        # Some encodings, such as cp932, have two spellings for a character.
        spelled = _spellings(content, encoding)
        edited = b"".join(
            each.encode(encoding) if isinstance(each, str) else spelled[each] for each in pieces
        )
    except UnicodeEncodeError:
        raise CommandError(f"cannot edit {path}: the fix has characters that {encoding} lacks") from None
    if (edited := edited + spelled[-1]).decode(encoding, "replace") != new:
        raise CommandError(f"cannot edit {path}: in {encoding}, the edit would change the text around it")
    return edited


def _spellings(content: bytes, encoding: str) -> list[bytes]:
    """The bytes of each character, and then those after the last."""
    decoder, ends = codecs.getincrementaldecoder(encoding)(), [0]
    for end in range(1, len(content) + 1):
        ends += [end] * len(decoder.decode(content[end - 1 : end], final=end == len(content)))
    return [content[start:end] for start, end in pairwise([*ends, len(content)])]


def _edited_notebook(path: Path, edits: list[Edit]) -> bytes:
    _check_is_code(path)
    content = path.read_bytes()
    cells = notebooks.code_cells(path, content)
    by_cell: dict[CodeCell, list[Edit]] = {}
    for edit in edits:
        cell = next((cell for cell in cells if _is_in(edit, cell)), None)
        if cell is None:
            raise CommandError(f"{path} has changed since the trace: {document(edit)} is gone")
        by_cell.setdefault(cell, []).append(edit)
    return notebooks.with_sources(content, {cell: pieces_after(cell.text, by_cell[cell]) for cell in by_cell})


def _is_in(edit: Edit, cell: CodeCell) -> bool:
    """Notebooks before format 4.5 have no cell ids."""
    return edit.cell_id == cell.cell_id if edit.cell_id and cell.cell_id else edit.cell == cell.count
