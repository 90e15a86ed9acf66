"""Finds the calls that built a layer or an optimizer, which usually ran before the trace."""

import ast
import re
from collections.abc import Iterable
from functools import lru_cache

from gradviz.analysis import naming
from gradviz.model.records import Document, OptimizerRecord, Site
from gradviz.source import names, order
from gradviz.source.search import called, calls_in, calls_of, index_of, keyword, parts, reads
from gradviz.source.syntax import Span, innermost

TORCH_OPTIMIZERS = {
    *("ASGD", "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "LBFGS"),
    *("Muon", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD", "SparseAdam"),
}
_RETUNES = re.compile(r"lr_scheduler|_schedule|get_scheduler|param_groups|load_state_dict")
"""The library calls after which an optimizer's settings may no longer be those that it was made with."""


def constructions(kind: str, site: Site, more: Iterable[Document] = ()) -> list[Span]:
    """The calls of a class, in the nearest document that has any."""
    found = (calls_of(kind, document) for document in naming.documents_near(site, more))
    return next(filter(None, found), [])


def optimizer_construction(optimizer: OptimizerRecord, site: Site) -> Span | None:
    """The code that made the optimizer in use at a site, if only one place can have."""
    seen = optimizer.made_at and innermost(optimizer.made_at)
    found = [seen] if seen and called(seen) == optimizer.kind else optimizer_candidates(optimizer, site)
    return found[0] if len(found) == 1 else None


def optimizer_candidates(optimizer: OptimizerRecord, site: Site) -> list[Span]:
    """The places that agree with the optimizer's class and settings, and with how far the code has run."""
    nearby = naming.documents_near(site, optimizer.documents)
    name, running = optimizer.name or "", naming.spans_of(site)
    calls, makers = _makers_by_binding(name, optimizer.kind, tuple(nearby))
    bound = list(makers)
    live = _in_force(bound, running) if name.isidentifier() else []
    if not live:
        bound = [each for each in bound if not any(order.is_ahead(each, span) for span in running)]
        classes = {node for span in running for node in span.ancestors() if isinstance(node, ast.ClassDef)}
        live = [each for each in bound if not classes.isdisjoint(each.ancestors())] or bound
        live = [each for each in live if not any(order.overrides(other, each) for other in live)]
        live = [each for each in live if makers[each] != [each]] or live
    found = list(dict.fromkeys(maker for each in live for maker in makers[each])) or calls
    found = [each for each in found if each.document is found[0].document or name.isidentifier()]
    if any(_may_retune(document) for document in nearby):
        return found
    return [each for each in found if not _contradicts(each, optimizer)] or found


@lru_cache(maxsize=64)
def _makers_by_binding(
    name: str, kind: str, nearby: tuple[Document, ...]
) -> tuple[list[Span], dict[Span, list[Span]]]:
    calls = [call for document in nearby for call in calls_of(kind, document)]
    by_function: dict[str | None, list[Span]] = {}
    for call in calls:
        by_function.setdefault(call.function_name, []).append(call)
    bound = names.bindings(name, nearby)
    return calls, {each: found for each in bound if (found := _makers(each, name, kind, by_function))}


@lru_cache(maxsize=256)
def _may_retune(document: Document) -> bool:
    return any(map(_RETUNES.search, index_of(document).words))


def _makers(binding: Span, name: str, kind: str, by_function: dict[str | None, list[Span]]) -> list[Span]:
    """The calls that may give a binding its value, or the binding itself if its class does not show."""
    functions = {called(part) for part in parts(binding)}
    inside = calls_in([binding], kind)
    named = [call for call in inside if any(each.text == name for each in names.assigned_to(call))]
    if found := named or inside or [call for each in sorted(functions) for call in by_function.get(each, ())]:
        return found
    is_placeholder = isinstance(getattr(binding.node, "value", None), ast.Constant)
    return [] if is_placeholder or functions & TORCH_OPTIMIZERS or reads(binding, name) else [binding]


def _in_force(bound: list[Span], running: list[Span]) -> list[Span]:
    """The bindings of a variable that may be the latest to have run, from the innermost scope out."""
    places: dict[ast.AST, Span | None] = {}
    for span in running:
        places.setdefault(span.scope, span)
    for each in bound:
        places.setdefault(each.tree.root, None)
    found: list[Span] = []
    for scope, position in places.items():
        for each in bound:
            if each.scope is scope and not (position and order.is_ahead(each, position)):
                if not any(order.overrides(later, each, position) for later in found):
                    found.append(each)
                if order.has_run(each, position):
                    return found
    return found


def _contradicts(call: Span, optimizer: OptimizerRecord) -> bool:
    written = {key: keyword(call, key) for key in optimizer.settings}
    if "lr" in written and optimizer.kind in TORCH_OPTIMIZERS and len(call.arguments) > 1:
        written["lr"] = call.arguments[1]
    if any(isinstance(part.node, ast.Dict) for part in parts(call)):  # groups have settings of their own
        return False
    constants = ((key, s.node.value) for key, s in written.items() if s and isinstance(s.node, ast.Constant))
    return any(value != optimizer.settings[key] for key, value in constants)
