"""Reads the code cells of a notebook file, and changes some without touching another byte."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Literal

import msgspec

from gradviz.cli.status import CommandError
from gradviz.verify.edits import Pieces, joined

_BOM = b"\xef\xbb\xbf"
_STRING_OR_NAN = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|(NaN|-?Infinity)', re.DOTALL)
_STRING = re.compile(r'"((?:[^"\\]++|\\.)*+)"')
_CHARACTER = re.compile(r"\\u[dD][89abAB]..\\u....|\\u....|\\.|.")


@dataclass(frozen=True)
class CodeCell:
    """`count` is the execution count under Run All. `span` is where the file spells the source."""

    count: int
    cell_id: str | None
    text: str
    tags: tuple[str, ...]
    span: tuple[int, int]


class _Metadata(msgspec.Struct):
    tags: tuple[str, ...] = ()


class _Cell(msgspec.Struct):
    cell_type: Literal["code", "markdown", "raw"]
    source: msgspec.Raw
    id: str | None = None
    metadata: _Metadata = msgspec.field(default_factory=_Metadata)


class _Kernel(msgspec.Struct):
    language: str = "python"


class _NotebookMetadata(msgspec.Struct):
    kernelspec: _Kernel = msgspec.field(default_factory=_Kernel)


class _Notebook(msgspec.Struct):
    cells: list[msgspec.Raw]
    metadata: _NotebookMetadata = msgspec.field(default_factory=_NotebookMetadata)


def is_notebook(path: str) -> bool:
    return path.lower().endswith(".ipynb")


def code_cells(path: Path, content: bytes) -> list[CodeCell]:
    """The cells that Run All would run."""
    try:
        content.decode()
    except UnicodeDecodeError:
        raise CommandError(f"cannot read {path}: a notebook must be saved as UTF-8") from None
    # Jupyter writes these into outputs, though JSON has no such numbers. The padding keeps offsets true.
    content = _STRING_OR_NAN.sub(lambda found: b"0".ljust(len(found[1])) if found[1] else found[0], content)
    try:
        notebook = msgspec.json.decode(content.removeprefix(_BOM), type=_Notebook)
        cells = _code_cells(notebook, content)
    except (msgspec.DecodeError, RecursionError) as error:
        raise CommandError(f"cannot read {path}: it is not a notebook of format 4: {error}") from None
    language = notebook.metadata.kernelspec.language
    if not language.lower().startswith("python"):
        raise CommandError(f"cannot read {path}: its language is {language}, not Python")
    return cells


def with_sources(content: bytes, sources: Mapping[CodeCell, Pieces]) -> bytes:
    for cell in sorted(sources, key=lambda cell: cell.span, reverse=True):
        start, stop = cell.span
        source = _spelled_like(content[start:stop].decode(), cell.text, sources[cell])
        content = content[:start] + source.encode() + content[stop:]
    return content


def _code_cells(notebook: _Notebook, content: bytes) -> list[CodeCell]:
    cells: list[CodeCell] = []
    position = 0
    for raw in map(bytes, notebook.cells):
        position = content.index(raw, position)
        cell = msgspec.json.decode(raw, type=_Cell)
        source: str | list[str] = msgspec.json.decode(cell.source, type=str | list[str])
        text = "".join(source)
        if cell.cell_type == "code" and text.strip() and "skip-execution" not in cell.metadata.tags:
            start = position + _offset_of_source(raw)
            span = start, start + len(cell.source)
            cells.append(CodeCell(len(cells) + 1, cell.id, text, cell.metadata.tags, span))
        position += len(raw)
    return cells


def _offset_of_source(cell: bytes) -> int:
    """Field by field, because the same bytes may also be in an output."""
    position = 0
    for name, value in msgspec.json.decode(cell, type=dict[str, msgspec.Raw]).items():
        position = cell.index(bytes(value), cell.index(b":", position))
        if name == "source":
            break
        position += len(value)
    return position


def _spelled_like(old: str, text: str, pieces: Pieces) -> str:
    """As one string or a list of lines, with the indentation, line endings and escapes that `old` has."""
    kept, escapes = _CHARACTER.findall("".join(_STRING.findall(old))), old.isascii() and "\\u" in old
    new = (json.dumps(p, ensure_ascii=escapes)[1:-1] if isinstance(p, str) else kept[p] for p in pieces)
    if not old.startswith("["):
        return f'"{"".join(new)}"'
    opening, closing = old[1 : old.index('"')], old[old.rindex('"') + 1 :]
    lines = (f'"{"".join(islice(new, len(line)))}"' for line in joined(text, pieces).splitlines(True))
    return f"[{opening}{f',{opening}'.join(lines)}{closing}"
