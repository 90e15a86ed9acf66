"""Edits to what a call is given."""

from gradviz import operators
from gradviz.analysis import settings
from gradviz.analysis.constructions import constructions
from gradviz.analysis.rewrites.locate import definitions
from gradviz.analysis.rewrites.offer import require, safe
from gradviz.model.operators import Trait
from gradviz.model.places import Fix
from gradviz.model.records import Site, Value
from gradviz.source import flow, packages
from gradviz.source.edits import Patch
from gradviz.source.search import keyword, numbers_in, reads
from gradviz.source.syntax import Span


def not_reentrant(site: Site) -> Fix:
    patch = Patch()
    calls = constructions("checkpoint", site) or constructions("checkpoint_sequential", site)
    is_passed_on = any(each.arg is None for call in calls for each in getattr(call.node, "keywords", ()))
    if packages.is_beneath(site) or is_passed_on:
        chosen = settings.choosing_reentrant(site)
        require(len(chosen) == 1)
        patch.replace(chosen[0], "False")
    else:
        for call in calls:
            patch.set_keyword(call, "use_reentrant", "False")
    return safe(patch, "Checkpoint with `use_reentrant=False`")


def detach_for(statement: Span, variable: Span, patch: Patch) -> None:
    """Detaches a variable wherever a statement's value depends on it."""
    for use in {use for part in flow.sources(statement) for use in reads(part, variable.text)}:
        method = operators.operator(getattr(use.parent.node, "attr", ""))
        is_later = use.scope is statement.scope and use.node.lineno > (statement.node.end_lineno or 0)
        if not is_later and not variable.statement.contains(use) and not method.has(Trait.DETACHES):
            patch.append(use, ".detach()")


def set_axis(value: Value, axis: int, patch: Patch) -> None:
    for call in definitions(value):
        numbers = numbers_in(call)
        if numbers and not keyword(call, "dim"):
            patch.replace(numbers[-1], str(axis))
        else:
            patch.set_keyword(call, "dim", str(axis))
