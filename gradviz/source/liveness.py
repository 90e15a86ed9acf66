"""Tells from the syntax when nothing can read a result."""

import ast

from gradviz.source.search import following, reads
from gradviz.source.syntax import Span


def is_thrown_away(span: Span, callers: list[Span]) -> bool:
    """Whether the expression is a statement by itself, or goes only to a variable that is never read."""
    parent = span.parent
    if isinstance(parent.node, ast.Tuple) and isinstance(parent.parent.node, ast.Return):
        return _is_dropped_by(callers, parent.node, span.node)
    if isinstance(parent.node, ast.Assign) and isinstance(target := parent.node.targets[0], ast.Name):
        return len(parent.node.targets) == 1 and _is_dead(target.id, parent, callers)
    return isinstance(parent.node, ast.Expr)


def _is_dead(name: str, store: Span, callers: list[Span]) -> bool:
    for later in following(store):
        if reads(later, name):
            break
        if isinstance(later.node, ast.Assign) and name in [
            later.at(each).text for each in later.node.targets
        ]:
            return True
    uses = [
        store.at(n) for n in ast.walk(store.scope) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)
    ]
    ahead = [
        use
        for use in uses
        if use.text == name and (store.loop or use.node.lineno > (store.node.end_lineno or 0))
    ]
    return all(isinstance(use.parent.node, ast.Tuple) and is_thrown_away(use, callers) for use in ahead)


def _is_dropped_by(callers: list[Span], returned: ast.Tuple, item: ast.AST) -> bool:
    store = callers[0].parent if callers else None
    targets = store.node.targets[0] if store and isinstance(store.node, ast.Assign) else None
    if store is None or not isinstance(targets, ast.Tuple) or len(targets.elts) != len(returned.elts):
        return False
    target = next(each for each, given in zip(targets.elts, returned.elts, strict=True) if given is item)
    return isinstance(target, ast.Name) and _is_dead(target.id, store, callers[1:])
