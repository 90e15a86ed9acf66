"""What the position of the running code says about which statements have run."""

import ast

from gradviz.source.syntax import Span


def _start(span: Span) -> tuple[int, int]:
    return span.node.lineno, span.node.col_offset


def _leads_to(statement: Span, later: Span) -> bool:
    """Whether there is no way to `later` but through the statement."""
    if statement.scope is not later.scope or _start(statement) >= _start(later):
        return False
    outermost = statement
    for outer in statement.enclosing[1:]:
        if outer.contains(later) or not isinstance(outer.node, ast.With):
            break
        outermost = outer
    return outermost.is_beside(later)


def has_run(statement: Span, position: Span | None) -> bool:
    """Whether a statement must have run by `position`, or with none by the end of its scope."""
    if position is None:
        return all(isinstance(outer.node, ast.With) for outer in statement.enclosing[1:])
    return _leads_to(statement, position)


def is_ahead(statement: Span, position: Span) -> bool:
    """Whether a statement cannot have run yet: it is further down or in another branch, with no way back."""
    if statement.scope is not position.scope:
        return False
    shared = [outer for outer in statement.enclosing[1:] if outer.contains(position)]
    if any(isinstance(outer.node, ast.For | ast.AsyncFor | ast.While) for outer in shared):
        return False
    if shared and isinstance(shared[0].node, ast.If):
        ours = statement.enclosing[statement.enclosing.index(shared[0]) - 1]
        return _start(ours) > _start(position) or not ours.is_beside(position)
    return _start(statement) > _start(position)


def overrides(later: Span, earlier: Span, position: Span | None = None) -> bool:
    """Whether `later` stores to the same variables as `earlier`, after it and before `position`."""
    if position is not None and _start(later) > _start(position):
        return False
    if _start(earlier) >= _start(later) or later.scope is not earlier.scope or not later.is_beside(earlier):
        return False
    ours, theirs = ([s.at(node).text for node in getattr(s.node, "targets", ())] for s in (later, earlier))
    return bool(ours) and ours == theirs
