"""Tells whether other lines than those of a call stack could have run in their place."""

import ast
from collections.abc import Iterator

from gradviz.model.records import Site
from gradviz.source import names
from gradviz.source.syntax import Span, span_of, statements

_BRANCHING = (ast.If, ast.IfExp, ast.BoolOp, ast.Match, ast.ExceptHandler)


def has_alternative(site: Site, later: Site) -> bool:
    """`later` is known to have run afterwards, so the branches that lead to it were taken."""
    known = [span for frame in later.frames if (span := span_of(frame))]
    taken = {node for span in known for node in span.ancestors()}
    for span in map(span_of, site.frames):
        if span is None:
            return True
        if span not in known and _is_one_of_several(span, taken):
            return True
    return False


def _is_one_of_several(span: Span, taken: set[ast.AST]) -> bool:
    branches = [*_branches(span, taken)]
    if any(not isinstance(each, ast.If) or each.orelse for each in branches):
        return True
    own, scope = span.statement, span.scope
    stored = {each.text for each in names.targets(own)}
    for other in statements(span.document, scope):
        if other.scope is not scope or [*_branches(other, taken)] in ([], branches):
            continue
        if isinstance(other.node, ast.Return) and scope not in taken and other.node.lineno < own.node.lineno:
            return True
        # One that builds on what it replaces would have made the graph larger.
        same = stored.intersection(each.text for each in names.targets(other))
        if same and (branches or not _reads(other, same)):
            return True
    return False


def _branches(span: Span, taken: set[ast.AST]) -> Iterator[ast.AST]:
    for node in span.ancestors():
        if node is span.scope:
            return
        if isinstance(node, _BRANCHING) and node not in taken:
            yield node


def _reads(statement: Span, variables: set[str]) -> bool:
    value = names.value_of(statement.node)
    read = (each for each in ast.walk(value) if isinstance(each, ast.Name | ast.Attribute)) if value else ()
    return isinstance(statement.node, ast.AugAssign) or any(ast.unparse(each) in variables for each in read)
