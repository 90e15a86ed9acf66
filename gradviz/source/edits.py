"""Builds line edits from changes to the syntax, leaving all other text as the user wrote it."""

import ast
import hashlib
import re
import textwrap
from bisect import bisect
from difflib import SequenceMatcher
from functools import lru_cache
from typing import NamedTuple

from gradviz.model.places import Edit
from gradviz.model.records import Document
from gradviz.source import brackets, vetting
from gradviz.source.documents import shown_line, shown_text
from gradviz.source.syntax import Span, Tree, parse


class NoEdit(Exception):
    """The code does not have a form that this edit is known to be right for."""


class _Change(NamedTuple):
    start: int
    stop: int
    text: str


@lru_cache(maxsize=16)
def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def source(span: Span) -> str:
    """A node's text exactly as written, over however many lines."""
    start, stop = _extent(span)
    return span.document.code[start:stop]


def atom(span: Span) -> str:
    """A node's text, in brackets if a method call or an operator next to it would need them."""
    return brackets.atom(source(span))


def indentation(statement: Span) -> str:
    """The statement's indentation. It must have its lines to itself."""
    node, lines = statement.node, statement.tree.lines
    before = lines[node.lineno - 1].encode()[: node.col_offset].decode()
    after = lines[(node.end_lineno or node.lineno) - 1].encode()[node.end_col_offset :].decode().strip()
    if before.strip() or (after and not after.startswith("#")):
        raise NoEdit
    return before


def indent_unit(document: Document) -> str:
    """The indentation of the document's first block."""
    tree = parse(document.code)
    firsts = (block[0] for node in tree.root.body if (block := getattr(node, "body", None)))
    indents = (tree.lines[first.lineno - 1][: first.col_offset] for first in firsts)
    return next(filter(str.isspace, indents), "    ")


def lines_of(statement: Span) -> str:
    """A statement with its comment, not indented, ending in a newline."""
    indent = indentation(statement)
    lines = statement.tree.lines[statement.node.lineno - 1 : statement.node.end_lineno]
    return "".join(line.removeprefix(indent) + "\n" for line in lines)


class Patch:
    """Changes to one or more documents. They may nest, but must not cross.

    Brackets are added where they are needed, and nothing is added that is there already.
    """

    def __init__(self) -> None:
        self._changes: dict[Document, list[_Change]] = {}

    def replace(self, span: Span, text: str) -> None:
        self._add(span.document, *_extent(span), text.join(brackets.in_place_of(span, text)))

    def wrap(self, span: Span, before: str, after: str) -> None:
        self.unwrap(span, span, (before, after))

    def append(self, span: Span, method: str) -> None:
        """Calls a method, such as ".clone()", on an expression."""
        caller = span.parent.parent if span.parent.part("value") == span else span
        if not (source(span).endswith(method) or source(caller) == source(span) + method):
            self.wrap(span, "", method)

    def unwrap(self, outer: Span, inner: Span, around: tuple[str, str] = ("", "")) -> None:
        """Leaves only a part of an expression, with new text `around` it."""
        (start, stop), (inner_start, inner_stop) = _extent(outer), _extent(inner)
        text = source(inner)
        opening, closing = brackets.inside(around[0], text, around[1])
        before, after = around[0] + opening, closing + around[1]
        opening, closing = brackets.in_place_of(outer, before + text + after)
        self._add(outer.document, start, inner_start, opening + before)
        self._add(outer.document, inner_stop, stop, after + closing)

    def rename(self, call: Span, name: str) -> None:
        """Changes the last word of the function that a call names."""
        function = _call(call).func
        if not isinstance(function, ast.Attribute):
            raise NoEdit  # the new name might not be imported
        stop = _extent(call.at(function))[1]
        self._add(call.document, stop - len(function.attr), stop, name)

    def set_keyword(self, call: Span, name: str, value: str) -> None:
        node = _call(call)
        if given := next((keyword for keyword in node.keywords if keyword.arg == name), None):
            self.replace(call.at(given.value), value)
            return
        inside: list[ast.expr | ast.keyword] = [node.func, *node.args, *node.keywords]
        start = max(_offset(call, each.end_lineno, each.end_col_offset) for each in inside)
        tail = call.document.code[start : _extent(call)[1] - 1].rstrip()  # only punctuation and comments
        if "#" in tail.rsplit("\n", 1)[-1] or any(isinstance(arg, ast.GeneratorExp) for arg in node.args):
            raise NoEdit
        lead = "" if len(inside) == 1 else " " if tail.endswith(",") else ", "
        self._add(call.document, start + len(tail), start + len(tail), f"{lead}{name}={value}")

    def drop_keyword(self, call: Span, name: str) -> bool:
        keyword = next((each for each in _call(call).keywords if each.arg == name), None)
        if keyword is None:
            return False
        code = call.document.code
        start = _offset(call, keyword.lineno, keyword.col_offset)
        stop = _offset(call, keyword.end_lineno, keyword.end_col_offset)
        if comma := re.compile(r"\s*,\s*").match(code, stop):
            stop = comma.end()
        elif code[:start].rstrip().endswith(","):
            start = len(code[:start].rstrip()) - 1
        self._add(call.document, start, stop, "")
        return True

    def insert_before(self, statement: Span, code: str) -> None:
        at, code = _offset(statement, statement.node.lineno, 0), _without(code, statement, -1)
        self._add(statement.document, at, at, code and _indented(code, indentation(statement)))

    def insert_after(self, statement: Span, code: str) -> None:
        if code := _without(code, statement, 1):
            at, text = _line_end(statement) + 1, _indented(code, indentation(statement))
            self._add(statement.document, at, at, text if at <= len(statement.document.code) else "\n" + text)

    def replace_lines(self, first: Span, last: Span, code: str) -> None:
        """Replaces whole statements, from the first to the last, by code at the same depth."""
        indentation(last)
        text = _indented(code, indentation(first)).removesuffix("\n")
        self._add(first.document, _offset(first, first.node.lineno, 0), _line_end(last), text)

    def delete(self, statement: Span) -> None:
        indentation(statement)
        if len(statement.block) == 1:
            self.replace(statement, "pass")
        else:
            self.delete_line(statement)

    def delete_line(self, span: Span) -> None:
        """Removes the lines of a node that has them to itself, such as a decorator."""
        self._add(span.document, _offset(span, span.node.lineno, 0), _line_end(span) + 1, "")

    def edits(self) -> tuple[Edit, ...]:
        found = tuple(edit for item in self._changes.items() for edit in _edits(*item))
        if not found:
            raise NoEdit
        return found

    def _add(self, document: Document, start: int, stop: int, text: str) -> None:
        changes = self._changes.setdefault(document, [])
        if (start != stop or text) and (change := _Change(start, stop, text)) not in changes:
            changes.append(change)


def _call(span: Span) -> ast.Call:
    if not isinstance(span.node, ast.Call):
        raise NoEdit
    return span.node


def _without(code: str, statement: Span, side: int) -> str:
    """The code, unless it is what already stands on that side of the statement."""
    block = statement.block
    neighbour = block.index(statement) + side
    return "" if 0 <= neighbour < len(block) and source(block[neighbour]) == code.strip() else code


def _indented(code: str, indent: str) -> str:
    return textwrap.indent(code if code.endswith("\n") else code + "\n", indent)


def _offset(span: Span, line: int | None, column: int | None) -> int:
    lines, index = span.tree.lines, (line or 1) - 1
    return span.tree.starts[index] + len(lines[index].encode()[:column].decode())


def _extent(span: Span) -> tuple[int, int]:
    node = span.node
    return _offset(span, node.lineno, node.col_offset), _offset(span, node.end_lineno, node.end_col_offset)


def _line_end(statement: Span) -> int:
    return _offset(statement, statement.node.end_lineno, None)


def _edits(document: Document, changes: list[_Change]) -> list[Edit]:
    changes.sort(key=lambda change: change[:2])
    tree = parse(document.code)
    top, bottom = _surroundings(tree, changes[0].start, max(change.stop for change in changes))
    code, pieces, position = document.code[: tree.starts[bottom]], [], tree.starts[top]
    for start, stop, text in changes:
        if start < position:
            raise NoEdit
        pieces += [code[position:start], text]
        position = stop
    changed = "".join([*pieces, code[position:]])
    if document.is_outdated or not vetting.is_sound(code[tree.starts[top] :], changed, document, top):
        raise NoEdit
    old, new = (text.removesuffix("\n").split("\n") for text in (code[tree.starts[top] :], changed))
    shown = [shown_line(document, top + index + 1) for index in range(len(old) + 1)]
    by_ipython = {index for index, line in enumerate(old) if shown_text(document, shown[index]) != line}
    edits = []
    for start, stop, lines in _hunks(old, new, by_ipython):
        if not by_ipython.isdisjoint(range(start, stop)):
            raise NoEdit
        text, original = ("".join(line + "\n" for line in part) for part in (lines, old[start:stop]))
        edits.append(
            Edit(
                file=document.shown_file,
                cell=document.cell,
                cell_id=document.cell_id,
                start=shown[start],
                stop=shown[start] + stop - start,
                text=text,
                original=original,
                digest=digest(document.text),
            )
        )
    return edits


def _surroundings(tree: Tree, start: int, stop: int) -> tuple[int, int]:
    """The lines of the top-level statements between two offsets, and of a neighbour on either side."""
    body, first, last = tree.root.body, bisect(tree.starts, start), bisect(tree.starts, stop)
    above = bisect(body, first - 1, key=lambda node: node.end_lineno or 0) - 2
    below = bisect(body, last, key=lambda node: node.lineno)
    top = body[above].end_lineno if above >= 0 else 0
    return top or 0, (body[below].end_lineno if below < len(body) else None) or len(tree.lines)


def _hunks(old: list[str], new: list[str], avoid: set[int]) -> list[tuple[int, int, list[str]]]:
    """The changed stretches. None is empty on either side, so each can be checked against the source."""
    bounds: list[list[int]] = []
    matcher = SequenceMatcher(None, old, new, autojunk=False)
    for tag, start, stop, new_start, new_stop in matcher.get_opcodes():
        if tag == "equal":
            continue
        if start == stop or new_start == new_stop:
            up = start > 0 and new_start > 0 and start - 1 not in avoid
            start, new_start = start - up, new_start - up
            stop, new_stop = stop + (not up), new_stop + (not up)
        if bounds and start <= bounds[-1][1]:
            bounds[-1][1], bounds[-1][3] = stop, new_stop
        else:
            bounds.append([start, stop, new_start, new_stop])
    return [(start, stop, new[new_start:new_stop]) for start, stop, new_start, new_stop in bounds]
