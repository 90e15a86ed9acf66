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
from gradviz.source.search import called, calls_in, following, receiver, words_in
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
    clip = None
    for value in takewhile(lambda each: each.first_node == NO_NODE, later.recent):
        site = value.site
        if clip is None and site.passes_through("GradScaler.unscale_"):
            return None
        if clip is None and any(map(site.passes_through, _CLIPS)):
            clip = site
        elif clip is not None and site.passes_through("GradScaler.step"):
            found = EarlyClip(clip, site, scaled)
            return found if math.isfinite(found.norm) and not _allows_for_scale(clip) else None
    return None


def _allows_for_scale(clip: Site) -> bool:
    call = innermost(clip)
    return (
        call is None
        or called(call) not in _CLIPS
        or any("get_scale" in words_in(s) for s in flow.sources(call))
    )


def unscale_first(early: EarlyClip) -> Fix:
    clip, step, patch = call_at(early.site).statement, call_at(early.step), Patch()
    later = following(clip)
    require(step.statement in later and called(step) == "step")
    for misplaced in calls_in(later[: later.index(step.statement)], "unscale_"):
        require(isinstance(misplaced.parent.node, ast.Expr) and misplaced.statement in later)
        patch.delete(misplaced.statement)
    patch.insert_before(clip, f"{receiver(step)}.unscale_({edits.source(first_of(step.arguments))})")
    return changing(patch, "Unscale before clipping", "The limit then applies to the true gradients.")
