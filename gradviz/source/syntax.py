"""Finds the syntax that an instruction came from, and moves around it."""

from __future__ import annotations

import ast
import warnings
from bisect import bisect
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, islice, takewhile
from operator import itemgetter
from types import CodeType
from typing import final

from gradviz.model.records import Document, Frame, Site

Located = ast.expr | ast.stmt
Function = ast.FunctionDef | ast.AsyncFunctionDef
Scope = Function | ast.Lambda | ast.Module


Position = tuple[int | None, int | None, int | None, int | None]
"""Line, end line, column and end column. Columns count UTF-8 bytes."""

_NEAR = 64
_MAX_TABLES = 256
_tables: dict[int, tuple[CodeType, list[Position]]] = {}


def try_parse(code: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):  # the user saw them when it was compiled
            return ast.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


class Tree:
    """A parsed document, with links from each node to its parent. `starts` are the offsets of its lines."""

    def __init__(self, code: str) -> None:
        self.lines = code.split("\n")
        self.starts = list(accumulate((len(line) + 1 for line in self.lines), initial=0))
        self.root = try_parse(code) or ast.Module([], [])
        self.parents: dict[ast.AST, ast.AST] = {}
        self.ending_on: dict[int | None, list[Located]] = {}
        nodes: list[ast.AST] = [self.root]
        for parent in nodes:
            for node in ast.iter_child_nodes(parent):
                self.parents[node] = parent
                nodes.append(node)
                if isinstance(node, Located):
                    self.ending_on.setdefault(node.end_lineno, []).append(node)


@lru_cache(maxsize=256)
def parse(code: str) -> Tree:
    return Tree(code)


@final
@dataclass(frozen=True, slots=True)
class Span:
    """An expression or statement in a document."""

    document: Document
    tree: Tree
    node: Located

    def at(self, node: Located) -> Span:
        return Span(self.document, self.tree, node)

    @property
    def text(self) -> str:
        """The node on one line, spelled as the user did unless it runs over several."""
        node = self.node
        if node.lineno != node.end_lineno:
            with suppress(RecursionError):
                return ast.unparse(node).split("\n")[0]
            return self.tree.lines[node.lineno - 1].strip()
        return self.tree.lines[node.lineno - 1].encode()[node.col_offset : node.end_col_offset].decode()

    def ancestors(self) -> Iterator[ast.AST]:
        node: ast.AST = self.node
        while node in self.tree.parents:
            node = self.tree.parents[node]
            yield node

    @property
    def statement(self) -> Span:
        return self.at(next(node for node in (self.node, *self.ancestors()) if isinstance(node, ast.stmt)))

    def part(self, *fields: str) -> Span | None:
        """The node at a path of syntax fields, such as "func", "value" for a method's receiver."""
        node: object = self.node
        for field in fields:
            node = getattr(node, field, None)
        return self.at(node) if isinstance(node, Located) else None

    @property
    def arguments(self) -> list[Span]:
        """A call's positional arguments."""
        return [self.at(node) for node in self.node.args] if isinstance(self.node, ast.Call) else []

    @property
    def parent(self) -> Span:
        """The nearest expression or statement around this one, or this one if there is none."""
        return self.at(next((node for node in self.ancestors() if isinstance(node, Located)), self.node))

    @property
    def enclosing(self) -> list[Span]:
        """This statement and those around it in its function, innermost first."""
        outer = takewhile(lambda node: not isinstance(node, Scope), self.ancestors())
        return [self, *(self.at(node) for node in outer if isinstance(node, ast.stmt))]

    @property
    def block(self) -> list[Span]:
        """This statement and its siblings."""
        return [self.at(node) for node in self._siblings()]

    def is_beside(self, other: Span) -> bool:
        """Whether `other` is in this statement's block, at any depth."""
        around = (node for node in (other.node, *other.ancestors()) if isinstance(node, ast.stmt))
        return any(other.at(node)._siblings() is self._siblings() for node in around)

    def _siblings(self) -> list[ast.stmt]:
        parent = self.tree.parents[self.node]
        blocks: list[list[ast.stmt]] = [getattr(parent, name, []) for name in ("finalbody", "orelse", "body")]
        return next(block for block in blocks if block and block[0].lineno <= self.node.lineno)

    @property
    def owner(self) -> ast.ClassDef | None:
        """The innermost class around this node."""
        return next((node for node in self.ancestors() if isinstance(node, ast.ClassDef)), None)

    @property
    def function_name(self) -> str | None:
        return scope.name if isinstance(scope := self.scope, Function) else None

    @property
    def scope(self) -> Scope:
        return next(node for node in self.ancestors() if isinstance(node, Scope))

    @property
    def loop(self) -> Span | None:
        """The innermost loop of its function that repeats this node."""
        for node in self.ancestors():
            if isinstance(node, Scope):
                break
            if isinstance(node, ast.For | ast.AsyncFor | ast.While | ast.ListComp):
                return self.at(node)
        return None

    def contains(self, other: Span) -> bool:
        return other.node is self.node or self.node in other.ancestors()


def position(frame: Frame) -> Position:
    """Python finds a position only by decoding all before it, so long code gets a table."""
    code, index = frame.code, max(frame.offset, 0) // 2
    if frame.document and (moved := frame.document.moved.get(id(code))):
        found: Position = moved[1][bisect(moved[1], 2 * index, key=itemgetter(0)) - 1][1]
        return found
    if index < _NEAR:
        return next(islice(code.co_positions(), index, None), (None,) * 4)
    if (known := _tables.get(id(code))) is None:  # by id, since hashing code reads all of it
        if len(_tables) >= _MAX_TABLES:
            _tables.clear()
        shared: dict[Position, Position] = {}
        known = _tables[id(code)] = code, [shared.setdefault(each, each) for each in code.co_positions()]
    return known[1][index] if index < len(known[1]) else (None,) * 4


def location(site: Site, depth: int | None = 1) -> Hashable:
    """A key for the user's innermost expression at a site, or with no `depth` for their whole stack."""
    return tuple([(frame.document, position(frame)) for frame in site.frames[:depth]])


def span_of(frame: Frame) -> Span | None:
    """The narrowest node that covers the frame's instruction."""
    return _span_at(frame.document, position(frame)) if frame.document else None


def innermost(site: Site) -> Span | None:
    """The user's own expression from which a call was made."""
    return span_of(site.frames[0]) if site.frames else None


@lru_cache(maxsize=4096)
def _span_at(document: Document, where: Position) -> Span | None:
    line, end_line, column, end_column = where
    if line is None or column is None:
        return None
    tree = parse(document.code)
    # A method call that runs over several lines starts at its name, so only the end is sure to match.
    covering = [
        node
        for node in tree.ending_on.get(end_line, ())
        if node.end_col_offset == end_column and (node.lineno, node.col_offset) <= (line, column)
    ]
    if not covering:
        return None
    node = max(covering, key=lambda node: (node.lineno, node.col_offset, isinstance(node, ast.expr)))
    # Fetching the next item is attributed to the whole loop.
    return Span(document, tree, node.iter if isinstance(node, ast.For | ast.AsyncFor) else node)


@lru_cache(maxsize=256)
def statements(document: Document, within: ast.AST | None = None) -> list[Span]:
    """The statements of a document or of a part of it, in the order that they are written."""
    tree = parse(document.code)
    found = [node for node in ast.walk(within or tree.root) if isinstance(node, ast.stmt)]
    return [Span(document, tree, node) for node in sorted(found, key=lambda node: node.lineno)]
