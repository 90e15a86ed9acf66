"""The checks that every edit passes before it is offered."""

import ast
import warnings

from gradviz.model.records import Document
from gradviz.source import scopes, signatures
from gradviz.source.syntax import try_parse


def is_sound(old: str, new: str, document: Document, top: int) -> bool:
    """Whether whole statements, below `top` lines of a document, can still run after a change."""
    before, after = try_parse(old), try_parse(new)
    if before is None or after is None or not _compiles(after):
        return False
    if scopes.unresolved(new, document, top) - scopes.unresolved(old, document, top):
        return False
    known = {(_shape(call), each.arg) for call in _calls(before) for each in call.keywords}
    for call in _calls(after):
        added = {each.arg for each in call.keywords if each.arg and (_shape(call), each.arg) not in known}
        if added and not signatures.takes(call, added, document):
            return False
    return True


def _compiles(tree: ast.Module) -> bool:
    """Some errors, such as a repeated keyword, pass the parser."""
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(tree, "<edit>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError):
        return False
    return True


def _calls(tree: ast.Module) -> list[ast.Call]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.Call) and node.keywords]


def _shape(call: ast.Call) -> tuple[object, ...]:
    function = call.func
    name = function.attr if isinstance(function, ast.Attribute) else getattr(function, "id", None)
    return name, len(call.args), any(each.arg is None for each in call.keywords)
