"""Tells the user's code from library code, and reads the former."""

import linecache
import os
import sysconfig
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path
from types import CodeType

from gradviz.model.records import Document
from gradviz.source import cells, running

_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
_GENERATED = ("<frozen ", "<eval_with_key>", "<decorator-gen", "<attrs ")
_library_roots = {str(Path(__file__).parents[1]) + os.sep, sysconfig.get_path("stdlib") + os.sep}
MAX_REMEMBERED = 256
_last_sound: dict[str, Document] = {}


def add_library(folder: str) -> None:
    """Count a package as a library though it may be installed from a checkout."""
    _library_roots.add(folder + os.sep)


def is_library(filename: str) -> bool:
    return (
        filename.startswith((*_library_roots, *_GENERATED))
        or not _PACKAGE_FOLDERS.isdisjoint(Path(filename).parts)
        or "torchinductor_" in filename
    )


def installed_as(filename: str) -> tuple[str, ...]:
    """A path's parts below the folder of installed packages, if it is in one."""
    parts = Path(filename).parts
    roots = [index for index, part in enumerate(parts) if part in _PACKAGE_FOLDERS]
    return parts[roots[-1] + 1 :] if roots else ()


def read(filename: str) -> Document:
    """The source behind a code object's filename, as it stands now. It is empty if there is none."""
    if cell := cells.compiled_as(filename):
        return of_cell(cell)
    linecache.checkcache(filename)
    text = "".join(linecache.getlines(filename))
    path = filename if filename.startswith("<") else str(Path(filename).absolute())
    for cell in cells.newest_first():
        written = cells.written_by(cell.text)
        if written and written.body == text and Path(written.path).name == Path(path).name:
            return Document(path, cell.count, cell.cell_id, cell.text, text, written.lines)
    return Document(path, None, None, text, text)


def as_loaded(document: Document, code: CodeType, variables: Mapping[str, object] | None) -> Document:
    """The document, unless its file has changed since this code, or any among `variables`, was loaded."""
    # A text with no time of modification was handed to linecache by whoever compiled it.
    if document.file is None or linecache.cache.get(code.co_filename, (None,) * 2)[1:2] in ((), (None,)):
        return document
    if running.is_compilers(code):
        return document
    if not running.is_source_of(code, document):
        earlier = _last_sound.get(document.file)
        if earlier is not None and running.is_source_of(code, earlier):
            return _outdated(earlier)
        return _outdated(document, has_text=False) if document.code else document
    for other in running.functions_of(code.co_filename, variables or {}):
        if running.defines(document.code, other.__code__) and not (
            running.is_source_of(other.__code__, document) and running.has_defaults_of(other, document.code)
        ):
            return _outdated(document)
    if document.file not in _last_sound and len(_last_sound) >= MAX_REMEMBERED:
        del _last_sound[next(iter(_last_sound))]
    _last_sound[document.file] = document
    return document


@lru_cache(maxsize=64)
def _outdated(document: Document, has_text: bool = True) -> Document:
    return replace(document if has_text else Document(document.file, None, None, "", ""), is_outdated=True)


@lru_cache(maxsize=256)
def _shown_lines(document: Document) -> list[str]:
    return [line.rstrip("\r") for line in document.text.split("\n")]


def shown_text(document: Document, shown: int) -> str:
    """A line as the editor shows and numbers it."""
    lines = _shown_lines(document)
    return lines[shown - 1] if 0 < shown <= len(lines) else ""


def shown_line(document: Document, line: int) -> int:
    """The editor's number for a line of the code. IPython joins a magic that a backslash continues."""
    shown = line + document.line_offset
    if document.file is not None or "\\" not in document.text:
        return shown
    for index, code in enumerate(document.code.split("\n")[: line - 1]):
        if "get_ipython()" in code and not code.endswith("\\"):
            while shown_text(document, index + 1 + shown - line).endswith("\\"):
                shown += 1
    return shown


@cache
def of_cell(cell: cells.Cell) -> Document:
    return Document(None, cell.count, cell.cell_id, cell.text, cell.code, cell.line_offset)
