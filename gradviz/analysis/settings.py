"""Finds what the user passed or set that led to a call inside an installed package."""

import ast
from collections.abc import Iterable, Iterator
from itertools import islice

from gradviz.analysis import lineage, naming, words
from gradviz.model.places import Related
from gradviz.model.records import Document, Site, Value
from gradviz.source import names, packages
from gradviz.source.search import is_constant, parts
from gradviz.source.syntax import Span, parse, span_of

MAX_SETTINGS = 2
MAX_DISTANCE = 64


def given_as(name: str, site: Site) -> list[Span]:
    """The constants that the user's code passes under a name, as a keyword or in a dictionary."""
    return [span for document in naming.documents_near(site) for span in _constants(name, document)]


def choosing_reentrant(site: Site) -> list[Span]:
    return [each for each in given_as("use_reentrant", site) if is_constant(each, True)]


def _constants(name: str, document: Document) -> Iterator[Span]:
    tree = parse(document.code)
    for node, parent in tree.parents.items():
        if isinstance(node, ast.Constant):
            is_keyword = isinstance(parent, ast.keyword) and parent.arg == name
            pairs = zip(parent.keys, parent.values, strict=True) if isinstance(parent, ast.Dict) else ()
            if is_keyword or any(getattr(key, "value", None) == name and item is node for key, item in pairs):
                yield Span(document, tree, node)


def behind(value: Value, stored_as: Iterable[str] = ()) -> list[Related | None]:
    """The user's settings that name the call's module, or that the package tests on its way to the call.

    Conditions around the package's statements that keep the result, `stored_as` these names, count too.
    """
    inner = packages.opened(value.site)
    spans = [
        span
        for frame in inner.frames[: len(inner.frames) - len(value.site.frames)]
        if (span := span_of(frame))
    ]
    documents = dict.fromkeys(span.document for span in spans)
    stores = [
        each
        for name in stored_as
        for each in names.bindings(name, documents)
        if any(each.scope is s.scope for s in spans)
    ]
    reasons = {
        word: f"decides the library's {words.code('if ' + test.text)}"
        for span in reversed([*stores, *spans])
        for test in _conditions(span)
        for part in parts(test)
        if isinstance(word := getattr(part.node, "attr", None), str)
    }
    if spans and value.module and value.module.name:
        reasons.setdefault(
            names.last_word(value.module.name), f"the call is in {words.code(value.module.name)}"
        )
    found = ((given_as(word, value.site), why) for word, why in reversed(reasons.items()))
    only = (naming.mention(given[0], "set", why) for given, why in found if len(given) == 1)
    return list(islice(only, MAX_SETTINGS))


def _conditions(span: Span) -> list[Span]:
    return [span.at(each.node.test) for each in span.statement.enclosing[1:] if isinstance(each.node, ast.If)]


def passed_in(call: Value) -> list[str]:
    """The nearest of the user's tensors, other than weights, from which a call in a package was computed."""
    if not packages.is_beneath(call.site):
        return []

    def is_users(value: Value) -> bool:
        return bool(value.variables) and not (value.inputs and packages.is_beneath(value.site))

    behind_it = islice(lineage.walk(call.inputs, lambda value: not is_users(value)), MAX_DISTANCE)
    found = (value for value in behind_it if is_users(value) and not (value.leaf and value.leaf.module))
    return [name for value in found if (name := min(value.variables, key=len)).isidentifier()]
