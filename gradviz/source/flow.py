"""Follows data through plain Python, where no tensor carries it: from `.item()` to a later use."""

import ast
from functools import lru_cache
from typing import NamedTuple

from gradviz.model.records import Document, Site
from gradviz.source.names import passed_as, stored_in, value_of, without_index
from gradviz.source.search import parts
from gradviz.source.syntax import Function, Scope, Span, span_of, statements


def shared_depth(first: Site, second: Site) -> int:
    """How many frames, from the outermost, belong to the same function calls in both stacks."""
    depth = 0
    for ours, theirs in zip(reversed(first.frames), reversed(second.frames), strict=False):
        if ours.code is not theirs.code:
            # IPython compiles each top-level statement of a cell by itself.
            same_cell = ours.document is theirs.document and ours.code.co_name == theirs.code.co_name
            return depth + (same_cell and ours.code.co_name == "<module>")
        depth += 1
        if ours.offset != theirs.offset:
            break
    return depth


@lru_cache(maxsize=1024)
def loops_around(site: Site) -> frozenset[Span]:
    """The user's loops that a call runs in."""
    around = (each for frame in site.frames if (span := span_of(frame)) for each in span.statement.enclosing)
    return frozenset(each for each in around if isinstance(each.node, ast.For | ast.While))


def feeds(origin: Site, use: Site, expression: Span | None = None) -> bool:
    """Whether what was computed at `origin` can flow by assignments into `expression` at `use`."""
    depth = shared_depth(origin, use)
    if depth == 0 or (start := span_of(origin.frames[-depth])) is None:
        return False
    wanted = [expression or span_of(use.frames[0])]
    for caller in use.frames[1 : len(use.frames) - depth + 1]:
        wanted = _in_caller(wanted, span_of(caller))
    return any(depends(span, start) for span in wanted if span)


def depends(span: Span, start: Span) -> bool:
    """Whether an expression may use the value of another in its function."""
    if span.contains(start):
        return True
    statement = start.statement
    value, stored = value_of(statement.node), _stored(statement)
    is_stored = value is not None and statement.at(value).contains(start) and span.scope in start.ancestors()
    return is_stored and not variables(span).isdisjoint(stored)


def _in_caller(wanted: list[Span | None], call: Span | None) -> list[Span | None]:
    """The arguments of `call` that the wanted expressions depend on."""
    found: list[Span | None] = []
    for span in wanted:
        if span is None or call is None:
            continue
        scope = span.scope
        if not isinstance(scope, Function):
            found.append(call)
            continue
        found += [passed_as(name, scope, call) for name in variables(span)]
    return found


def variables(span: Span) -> set[str]:
    """The variables of its function that an expression may depend on."""
    stores = _stores(span.document, span.scope)
    pending, found = [_read(span)], set[str]()
    for read in pending:
        pending += [stores[name].reads for name in read - found if name in stores]
        found |= read
    return found


def sources(span: Span) -> set[Span]:
    """The expression, and all that is stored in the variables that it may depend on."""
    stores = _stores(span.document, span.scope)
    return {span}.union(*(stores[name].values for name in variables(span) & stores.keys()))


class _Stores(NamedTuple):
    values: list[Span]
    reads: set[str]


@lru_cache(maxsize=256)
def _stores(document: Document, scope: Scope) -> dict[str, _Stores]:
    found: dict[str, _Stores] = {}
    for statement in statements(document, scope):
        if (value := value_of(statement.node)) is not None:
            for name in _stored(statement):
                stores = found.setdefault(name, _Stores([], set()))
                stores.values.append(statement.at(value))
                stores.reads.update(_read(statement.at(value)))
    return found


def _stored(statement: Span) -> set[str]:
    return {without_index(target).text for target in stored_in(statement)}


def _read(span: Span) -> set[str]:
    kinds = ast.Name | ast.Attribute | ast.Subscript
    return {part.text for part in parts(span) if isinstance(part.node, kinds)}
