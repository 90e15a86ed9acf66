"""Decides where edited expressions need brackets to keep their meaning."""

import ast

from gradviz.source.syntax import Span, try_parse

HOLE = "gradviz_hole"
_LISTS = ast.List | ast.Tuple | ast.Set | ast.Dict | ast.keyword
_NEVER_BARE = ast.NamedExpr | ast.Yield | ast.YieldFrom


def is_atom(text: str) -> bool:
    """Whether anything can stand next to this expression."""
    match _expression(f"{text} .{HOLE}"):
        case ast.Attribute(attr=name):
            return name == HOLE
    return False


def atom(text: str) -> str:
    return text if is_atom(text) else f"({text})"


def in_place_of(span: Span, text: str) -> tuple[str, str]:
    """The brackets, if any, that new text needs where this expression stands."""
    if isinstance(span.node, ast.stmt) or _expression(f"({text})") is None:
        return "", ""
    return _brackets(text, span.node, span.tree.parents[span.node])


def inside(before: str, text: str, after: str) -> tuple[str, str]:
    """The brackets, if any, that an expression needs between these two texts."""
    for parent in ast.walk(try_parse(f"{before}{HOLE}{after}") or ast.Pass()):
        for node in ast.iter_child_nodes(parent):
            if isinstance(node, ast.Name) and node.id == HOLE:
                return _brackets(text, node, parent)
    return "", ""


def _brackets(text: str, node: ast.AST, parent: ast.AST) -> tuple[str, str]:
    alone = _expression(text)  # a text that runs over several lines may not parse alone
    is_bare = alone is not None and not isinstance(alone, _NEVER_BARE) and _is_free(node, parent)
    is_dotted_number = text.isdigit() and isinstance(parent, ast.Attribute)
    return ("", "") if (is_bare or is_atom(text)) and not is_dotted_number else ("(", ")")


def _is_free(node: ast.AST, parent: ast.AST) -> bool:
    """Whether no operator stands next to the node."""
    if isinstance(parent, ast.Call):
        return node is not parent.func
    return isinstance(parent, ast.stmt | _LISTS) or node is getattr(parent, "elt", None)


def _expression(text: str) -> ast.expr | None:
    match try_parse(text):
        case ast.Module(body=[ast.Expr(value=value)]):
            return value
    return None
