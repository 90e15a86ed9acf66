"""Edits that keep what was frozen as it is."""

import ast

from gradviz.analysis import settings
from gradviz.analysis.rewrites.locate import call_at
from gradviz.analysis.rewrites.offer import changing, need, require
from gradviz.kinds.frozen_moves.statistics import Drift
from gradviz.model.facts import Update
from gradviz.model.places import Fix
from gradviz.source import edits, names
from gradviz.source.edits import Patch
from gradviz.source.search import called, is_constant, receiver
from gradviz.source.syntax import Span

MAX_PARTS = 3


def call_instead(statement: Span, update: Update) -> Fix:
    """Backward raises if nothing is left to train."""
    require(len(names.targets(statement)) == 1)
    require(any(use.has_gradient and not use.leaf.marked_frozen for use in update.leaves))
    patch = Patch()
    patch.replace(
        statement, f"{edits.source(need(names.targets(statement)[0].part('value')))}.requires_grad_(False)"
    )
    return changing(patch, "Freeze its parameters", "They then get no gradient, and stay as they are.")


def clear_to_none(update: Update) -> Fix:
    found = [each for each in settings.given_as("set_to_none", update.site) if is_constant(each, False)]
    require(len(found) == 1 and found[0].scope is call_at(update.site).scope)
    patch = Patch()
    patch.replace(found[0], "True")
    return changing(
        patch, "Clear the gradients to None", "A parameter that gets no gradient is then left alone."
    )


def hold_again(drifts: list[Drift]) -> Fix:
    undone = need(drifts[0].undone)
    call, whole, parts = call_at(undone.site), need(undone.module.name), {need(each.part) for each in drifts}
    require(called(call) == "train" and isinstance(call.parent.node, ast.Expr) and len(parts) <= MAX_PARTS)
    require(all(part.startswith((f"{whole}.", f"{whole}[")) for part in parts))
    patch, lines = Patch(), (f"{receiver(call)}{part.removeprefix(whole)}.eval()" for part in sorted(parts))
    patch.insert_after(call.statement, "\n".join(lines))
    return changing(
        patch, "Keep the frozen part in eval mode", "It then uses the statistics that it came with."
    )
