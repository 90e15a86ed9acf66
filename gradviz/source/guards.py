"""Finds the test by which a training loop keeps NaN and Inf from backward."""

import ast

from gradviz.model.records import Site
from gradviz.source.syntax import Span, span_of, statements

_TESTS = ("isnan", "isinf", "isfinite")


def before(backward: Site) -> Span | None:
    """The condition of an `if` above the call, in the loop or function that it or a caller is in."""
    for call in filter(None, map(span_of, backward.frames)):
        for each in reversed(statements(call.document, call.loop.node if call.loop else call.scope)):
            is_above = each.scope is call.scope and each.node.lineno <= call.node.lineno
            if is_above and isinstance(each.node, ast.If) and _tests_finiteness(each.node.test):
                return each.at(each.node.test)
        if call.loop:
            break
    return None


def _tests_finiteness(condition: ast.expr) -> bool:
    called = (node.func for node in ast.walk(condition) if isinstance(node, ast.Call))
    return any(getattr(each, "attr", getattr(each, "id", None)) in _TESTS for each in called)
