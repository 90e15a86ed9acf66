"""Turns frames and syntax into the places that findings show."""

import ast
from pathlib import Path

from msgspec.structs import replace

from gradviz.model.places import LibraryFrame, Place
from gradviz.model.records import Document, Frame, Site
from gradviz.source.documents import installed_as, shown_line, shown_text
from gradviz.source.syntax import Span, position, span_of

MAX_LIBRARY_FRAMES = 4
_PLUMBING = set("_wrapped_call_impl _call_impl handle_torch_function decorate_context wrapper inner".split())
_THIN_WRAPPERS = {"_tensor.py", "functional.py", "__init__.py"}


def of_document(document: Document, line: int | None = None) -> Place:
    """A whole line of the document's code, or with no line just the document."""
    place = Place(file=document.shown_file, cell=document.cell, cell_id=document.cell_id)
    place = replace(place, is_outdated=True) if document.is_outdated else place
    if line is None:
        return place
    shown = shown_line(document, line)
    return replace(place, line=shown, source=shown_text(document, shown))


def of_span(span: Span) -> Place:
    node = span.node
    line, start = node.lineno, node.col_offset
    method = node.func if isinstance(node, ast.Call) else None
    if isinstance(method, ast.Attribute) and method.end_lineno and method.end_lineno != line:
        line, start = method.end_lineno, (method.end_col_offset or 0) - len(method.attr.encode())
    place = replace(of_document(span.document, line), function=span.function_name)
    code = span.tree.lines[line - 1].rstrip()
    if not place.source.rstrip().endswith(code):  # IPython rewrote the line, so its columns mean nothing
        return place
    indent = len(place.source.rstrip()) - len(code)
    encoded = code.encode()
    end = node.end_col_offset if node.end_lineno == line else len(encoded)
    column, end_column = (indent + len(encoded[:at].decode(errors="ignore")) for at in (start, end))
    return replace(place, column=column, end_column=end_column)


def of_frame(frame: Frame) -> Place:
    if span := span_of(frame):
        return of_span(span)
    return of_document(frame.document, position(frame)[0]) if frame.document else Place()


def of_site(site: Site, module: str | None = None) -> Place:
    """The innermost line of the user's own code, with the library frames beneath it."""
    place = of_frame(site.frames[0]) if site.frames else Place()
    beneath = [frame for frame in site.library if frame.code.co_name not in _PLUMBING]
    if len(beneath) == 1 and Path(beneath[0].code.co_filename).name in _THIN_WRAPPERS:
        beneath = []
    library = tuple(_library_frame(frame) for frame in reversed(beneath[:MAX_LIBRARY_FRAMES]))
    return replace(place, module=module, library=library)


def describe(place: Place, seen_from: Place | None = None) -> str:
    """Words for a place, such as "line 8" or "line 8 of cell 2"."""
    document = f"cell {place.cell}" if place.cell is not None else Path(place.file or "").name
    if place.line is None:
        return document or "an unknown line"
    nearby = seen_from is not None and (seen_from.file, seen_from.cell) == (place.file, place.cell)
    return f"line {place.line}" if nearby or not document else f"line {place.line} of {document}"


def _library_frame(frame: Frame) -> LibraryFrame:
    file = "/".join(installed_as(frame.code.co_filename) or Path(frame.code.co_filename).parts[-2:])
    return LibraryFrame(file, position(frame)[0], frame.code.co_qualname)
