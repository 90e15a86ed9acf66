"""Which names a piece of code can use, and what its imports stand for."""

import ast
import builtins
import inspect
import re
import sys
from collections.abc import Iterator
from functools import lru_cache
from itertools import count, takewhile

from gradviz.model.records import Document
from gradviz.source import cells, documents
from gradviz.source.syntax import Function, Span, Tree, parse

_Moment = tuple[int, int]
_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_Deferred = Function | ast.Lambda
_Scope = _Deferred | _Comprehension | ast.ClassDef | ast.Module
_START = (0, 0)


def sharing_globals(document: Document) -> list[Document]:
    """The document, and for a cell the other cells, newest first."""
    others = map(documents.of_cell, cells.newest_first()) if document.file is None else ()
    return list(dict.fromkeys([document, *others]))


def unresolved(code: str, document: Document, top: int) -> set[str]:
    """The names that code reads before anything binds them. It stands below `top` lines of the document."""
    tree = Tree(code)
    read = (node for node in tree.parents if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load))
    return {name.id for name in read if not _resolves(name, tree, document, top)}


def imported(expression: ast.expr, document: Document) -> object | None:
    """What a dotted name stands for, if it begins with an import. Nothing is imported or run to tell."""
    root, *attributes = ast.unparse(expression).split(".")
    found = (_imports(each).get(root) for each in sharing_globals(document))
    package, *path = (next(filter(None, found), "")).split(".")
    item: object = sys.modules.get(package)
    for name in (*path, *attributes):
        item = None if item is None else inspect.getattr_static(item, name, None)
    return item


def is_hidden(variable: Span, scope: ast.AST) -> bool:
    """Whether a function or comprehension below this scope has a variable of its own by this name."""
    inner = takewhile(lambda node: node is not scope, variable.ancestors())
    root = re.split(r"\W", variable.text)[0]
    return any(isinstance(node, _Deferred | _Comprehension) and root in _bindings(node) for node in inner)


def unused_name(wanted: str, document: Document) -> str:
    """A name for a new variable, which no code that shares this one's globals has in it."""
    text = "\n".join(each.code for each in sharing_globals(document))
    candidates = (f"{wanted}{number if number > 1 else ''}" for number in count(1))
    return next(name for name in candidates if not re.search(rf"(?<![\w.]){name}\b", text))


def _resolves(name: ast.Name, tree: Tree, document: Document, top: int) -> bool:
    is_deferred, is_innermost, node = False, True, tree.parents[name]
    while True:
        if isinstance(node, _Scope) and (is_innermost or not isinstance(node, ast.ClassDef)):
            since = _bindings(node).get(name.id)
            if since is not None and (is_deferred or since <= (name.lineno, name.col_offset)):
                return True
            if since is not None and isinstance(node, _Deferred):
                return False
            is_deferred, is_innermost = is_deferred or isinstance(node, _Deferred), False
        if node is tree.root:
            return hasattr(builtins, name.id) or _is_global(name.id, document, None if is_deferred else top)
        node = tree.parents[node]


def _is_global(name: str, document: Document, top: int | None) -> bool:
    """Whether it is bound within the `top` lines or by an earlier cell; with None, anywhere."""
    for each in sharing_globals(document):
        since = _bindings(parse(each.code).root).get(name)
        if since is None:
            continue
        is_earlier = each is not document and (each.cell or 0) < (document.cell or sys.maxsize)
        if top is None or is_earlier or (each is document and since[0] <= top):
            return True
    return False


@lru_cache(maxsize=512)
def _bindings(scope: _Scope) -> dict[str, _Moment]:
    """The names that a scope binds, and from where on."""
    found: dict[str, _Moment] = {}
    shared: set[str] = set()
    for node, statement in _own_nodes(scope):
        if isinstance(node, ast.Global | ast.Nonlocal):
            shared.update(node.names)
        elif name := _bound_by(node):
            since = _START if isinstance(scope, _Comprehension) else _moment(node, statement)
            found[name] = min(since, found.get(name, since))
    return {name: since for name, since in found.items() if name not in shared}


def _own_nodes(scope: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
    """Each node of a scope, with the statement that it is in."""
    pending = [(child, child) for child in ast.iter_child_nodes(scope)]
    for node, statement in pending:
        yield node, statement
        for child in () if isinstance(node, _Scope) else ast.iter_child_nodes(node):
            pending.append((child, child if isinstance(child, ast.stmt | ast.NamedExpr) else statement))


def _bound_by(node: ast.AST) -> str | None:
    match node:
        case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
            return name
        case ast.alias(name=path, asname=alias):
            return alias or path.partition(".")[0]
    return getattr(node, "name", None)


def _moment(node: ast.AST, statement: ast.AST) -> _Moment:
    if isinstance(statement, ast.Assign | ast.AugAssign | ast.AnnAssign):
        return statement.end_lineno or 0, statement.end_col_offset or 0
    return getattr(node, "lineno", 0), getattr(node, "col_offset", 0)


@lru_cache(maxsize=256)
def _imports(document: Document) -> dict[str, str]:
    """The dotted path behind each name that an import binds."""
    found = {}
    for node, parent in parse(document.code).parents.items():
        if isinstance(node, ast.alias) and isinstance(parent, ast.ImportFrom):
            found[node.asname or node.name] = f"{'' if parent.level else parent.module}.{node.name}"
        elif isinstance(node, ast.alias):
            root = node.name.partition(".")[0]
            found[node.asname or root] = node.name if node.asname else root
    return found
