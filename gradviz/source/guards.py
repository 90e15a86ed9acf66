"""Finds the test by which a training loop keeps NaN and Inf from backward."""

import ast

from gradviz.model.records import Site
from gradviz.source.syntax import Span, span_of, statements

_TESTS = ("isnan", "isinf", "isfinite")
_EXITS = ("exit", "quit")


def before(backward: Site, has_exited: bool) -> Span | None:
    """The condition of an `if` above the call, in the loop or function that it or a caller is in.

    One that raises or exits has not acted unless the program `has_exited`.
    """
    for call in filter(None, map(span_of, backward.frames)):
        for each in reversed(statements(call.document, call.loop.node if call.loop else call.scope)):
            is_above = each.scope is call.scope and each.node.lineno <= call.node.lineno
            if not (is_above and isinstance(each.node, ast.If) and _calls(each.node.test, _TESTS)):
                continue
            last = each.node.body[-1]
            if has_exited or not (isinstance(last, ast.Raise) or _calls(last, _EXITS)):
                return each.at(each.node.test)
        if call.loop:
            break
    return None


def _calls(code: ast.AST, functions: tuple[str, ...]) -> bool:
    called = (node.func for node in ast.walk(code) if isinstance(node, ast.Call))
    return any(getattr(each, "attr", getattr(each, "id", None)) in functions for each in called)
