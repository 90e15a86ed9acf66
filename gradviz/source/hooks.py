"""Recognises the functions that the user registers as forward hooks."""

import ast
from collections.abc import Iterable

from gradviz.model.records import Document
from gradviz.source.search import calls_of, words_in
from gradviz.source.syntax import Function, Span

_REGISTERING = ("register_forward_hook", "register_forward_pre_hook", "register_module_forward_hook")


def stores_given(statement: Span, documents: Iterable[Document]) -> bool:
    """Whether a statement of a hook, or of one that a factory makes, uses what the hook is given."""
    scope = statement.scope
    if not isinstance(scope, Function):
        return False
    given = {each.arg for each in scope.args.args[-2:]}
    around = {node.name for node in statement.ancestors() if isinstance(node, ast.FunctionDef)}
    calls = (call for document in documents for name in _REGISTERING for call in calls_of(name, document))
    is_hook = any(not around.isdisjoint(words_in(each)) for call in calls for each in call.arguments)
    return is_hook and not given.isdisjoint(words_in(statement))
