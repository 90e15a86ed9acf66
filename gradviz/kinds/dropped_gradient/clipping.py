"""Finds gradients that are clipped while a GradScaler's factor is still on them."""

import ast
import math
from itertools import takewhile
from typing import NamedTuple

from gradviz.analysis.rewrites.locate import call_at
from gradviz.analysis.rewrites.offer import changing, first_of, require
from gradviz.model.facts import BackwardPass
from gradviz.model.places import Fix
from gradviz.model.records import NO_NODE, Site
from gradviz.source import edits, flow
from gradviz.source.edits import Patch
from gradviz.source.search import called, calls_in, following, keyword, parts, receiver
from gradviz.source.syntax import innermost

_CLIPS = ("clip_grad_norm_", "clip_grad_value_")


class EarlyClip(NamedTuple):
    """Between the `scaled` pass and its `step`, with no unscaling before it."""

    site: Site
    step: Site
    scaled: BackwardPass

    @property
    def norm(self) -> float:
        return math.hypot(*self.scaled.gradients.values())


def between(scaled: BackwardPass, later: BackwardPass) -> EarlyClip | None:
    """Each optimizer's gradients are unscaled by themselves, so they are told apart by their memory."""
    unscaled: set[int] = set()
    clipped: dict[int, Site] = {}
    for value in takewhile(lambda each: each.first_node == NO_NODE, later.recent):
        site = value.site
        gradients = [each.address for each in value.inputs[:1] if value.op.in_place and each.address]
        if site.passes_through("GradScaler.unscale_") and not site.passes_through("GradScaler.step"):
            unscaled.update(gradients)
        elif any(map(site.passes_through, _CLIPS)):
            clipped |= {address: site for address in gradients if address not in unscaled}
        elif site.passes_through("GradScaler.step") and clipped:
            own = next((clipped[each] for each in gradients if each in clipped), None)
            # An optimizer whose gradients were unscaled too late has them in both.
            late = next((clip for address, clip in clipped.items() if address in unscaled), None)
            if clip := own or late:
                found = EarlyClip(clip, site, scaled)
                return found if math.isfinite(found.norm) and _may_bind(found) else None
    return None


def _may_bind(early: EarlyClip) -> bool:
    """A limit can allow for the scale, or be so high that the call only measures."""
    call = innermost(early.site)
    if call is None or called(call) not in _CLIPS:
        return False
    limit = keyword(call, "max_norm") or keyword(call, "clip_value") or next(iter(call.arguments[1:]), call)
    seen = [part for each in flow.sources(limit) for part in parts(each)]
    is_high = isinstance(number := getattr(limit.node, "value", None), int | float) and number >= early.norm
    return not is_high and not any(
        part.text.strip("'\"").rpartition(".")[2] in ("inf", "get_scale") for part in seen
    )


def unscale_first(early: EarlyClip) -> Fix:
    clip, step, patch = call_at(early.site).statement, call_at(early.step), Patch()
    later = following(clip)
    require(step.statement in later and called(step) == "step" and isinstance(clip.node, ast.Expr))
    late = calls_in(later[: later.index(step.statement)], "unscale_")
    optimizer = first_of(step.arguments).text
    own = [each for each in calls_in(clip.block, "unscale_") if first_of(each.arguments).text == optimizer]
    require(set(own) == set(late))
    for misplaced in late:
        require(isinstance(misplaced.parent.node, ast.Expr) and misplaced.statement in later)
        patch.delete(misplaced.statement)
    patch.insert_before(clip, f"{receiver(step)}.unscale_({edits.source(first_of(step.arguments))})")
    return changing(patch, "Unscale before clipping", "The limit then applies to the true gradients.")
