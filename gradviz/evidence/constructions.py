"""Finds the calls that built a layer or an optimizer, which usually ran before the trace."""

from collections.abc import Iterable

from gradviz.evidence import naming
from gradviz.model.records import Document, OptimizerRecord, Site
from gradviz.source import names
from gradviz.source.search import called, calls_of, parts
from gradviz.source.syntax import Span


def constructions(kind: str, site: Site, more: Iterable[Document] = ()) -> list[Span]:
    """The calls of a class, in the nearest document that has any."""
    found = (calls_of(kind, document) for document in naming.documents_near(site, more))
    return next(filter(None, found), [])


def optimizer_construction(optimizer: OptimizerRecord, site: Site) -> Span | None:
    """The call that made an optimizer: in the latest statement that binds its name, or in what that calls."""
    nearby = list(naming.documents_near(site, optimizer.documents))
    calls = [call for document in nearby for call in calls_of(optimizer.kind, document)]
    running = {span.scope for span in naming.spans_of(site)}
    bound = list(names.bindings(optimizer.name or "", nearby))
    in_reach = (each for each in bound if each.scope in running or each.scope is each.tree.root)
    binding = next(in_reach, None) if (optimizer.name or "").isidentifier() else None
    for statement in [binding] if binding else bound:
        functions = {called(part) for part in parts(statement)}
        inside = (call for call in calls if statement.contains(call))
        by_function = (call for call in calls if getattr(call.scope, "name", None) in functions)
        if found := next(inside, None) or next(by_function, None):
            return found
    return binding or next(iter([*calls, *bound]), None)
