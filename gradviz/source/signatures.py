"""Checks the keywords of a call against what its callee takes."""

import ast
import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from gradviz.model.records import Document
from gradviz.source import names, scopes
from gradviz.source.syntax import Function, parse


class Parameters(NamedTuple):
    """One way to call a function. With no `keywords`, it takes any."""

    positional: tuple[str, ...]
    keywords: frozenset[str] | None
    is_variadic: bool

    def admit(self, given: int | None, keywords: set[str]) -> bool:
        """`given` counts the positional arguments, and is None after a star."""
        has_room = self.is_variadic or (given or 0) <= len(self.positional)
        are_known = self.keywords is None or keywords <= self.keywords
        return has_room and are_known and keywords.isdisjoint(self.positional[:given])


Describer = Callable[[object | None, str], list[Parameters]]
"""Given a function, or None for a method, and its name."""
_describers: list[Describer] = []


def add_describer(describer: Describer) -> None:
    """Tells the parameters of functions that have no Python signature."""
    _describers.append(describer)


def of_function(function: object, skipped: int = 0) -> list[Parameters]:
    with suppress(TypeError, ValueError):
        found = [*inspect.signature(function).parameters.values()][skipped:]  # type: ignore[arg-type]
        positional = tuple(each.name for each in found if each.kind <= each.POSITIONAL_OR_KEYWORD)
        kinds = {each.kind for each in found}
        keywords = None if inspect.Parameter.VAR_KEYWORD in kinds else frozenset(each.name for each in found)
        return [Parameters(positional, keywords, inspect.Parameter.VAR_POSITIONAL in kinds)]
    return []


def takes(call: ast.Call, keywords: set[str], document: Document) -> bool:
    """Whether a call can be given these keywords beside its other arguments, as far as can be told."""
    if any(each.arg is None for each in call.keywords):
        return False  # `**options` may hold them already
    name = ast.unparse(call.func).rpartition(".")[2]
    function = scopes.imported(call.func, document)
    if function is None and isinstance(call.func, ast.Name):
        return not _is_users(name, document)
    if function is None and names.is_namespace(getattr(call.func, "value", call.func), document):
        return True
    ways = of_function(function) or [each for describe in _describers for each in describe(function, name)]
    given = len(call.args) if not any(isinstance(each, ast.Starred) for each in call.args) else None
    return not ways or any(way.admit(given, keywords) for way in ways)


def _is_users(name: str, document: Document) -> bool:
    """A subclass or a wrapper need not take what torch's own takes."""
    bodies = (parse(each.code).root.body for each in scopes.sharing_globals(document))
    return any(isinstance(n, Function | ast.ClassDef) and n.name == name for body in bodies for n in body)
