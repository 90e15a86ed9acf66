"""Fixes for two backward passes through one graph."""

import ast
from collections.abc import Iterable
from functools import partial

from msgspec.structs import replace

from gradviz import operators
from gradviz.analysis import carriers, lineage
from gradviz.analysis.carriers import Carrier
from gradviz.analysis.rewrites import old_graphs
from gradviz.analysis.rewrites.arguments import detach_for, not_reentrant
from gradviz.analysis.rewrites.locate import call_at, side_by_side
from gradviz.analysis.rewrites.offer import changing, need, offers, require, safe
from gradviz.kinds.graph_reused.causes import ACROSS_STEPS, Reused, has_optimizer, is_repeat
from gradviz.model.facts import BackwardNode, BackwardPass, EarlierPass
from gradviz.model.places import Fix
from gradviz.model.records import OptimizerRecord
from gradviz.source.edits import Patch
from gradviz.source.search import called, calls_in, following, is_bare, keyword, receiver
from gradviz.source.syntax import Span


def for_reuse(reused: Reused) -> tuple[Fix, ...]:
    backward, earlier, found, reuse = reused
    if reuse in ACROSS_STEPS:
        return old_graphs.for_carriers(backward, found)
    if earlier is None:
        return ()
    if backward.nested:
        return offers(partial(not_reentrant, backward.site))
    if not earlier.accumulates:
        return offers(partial(_keep_for_grad, backward, earlier))
    if is_repeat(backward, earlier, found):
        return offers(partial(_drop_repeat, backward, earlier), partial(_count_twice, backward, earlier))
    if earlier.turn == backward.turn:
        return offers(partial(_add_up, backward, earlier), partial(_retain, backward, earlier))
    detach = partial(_detach_for_first, backward, earlier, found)
    return offers(detach, partial(_retain, backward, earlier), most=1)


def _drop_repeat(backward: BackwardPass, earlier: EarlierPass) -> Fix:
    """Keeps the call that runs in every step."""
    first, second = side_by_side(earlier.site, backward.site)
    calls = [call_at(earlier.site), call_at(backward.site)]
    # Anything between them might clear the gradients, or use them.
    require(not _between(first, second) and not any(call.arguments for call in calls))
    inner = [each for each in calls[1].statement.enclosing if each != second and second.contains(each)]
    require(all(each.block[0] == each for each in inner))
    if isinstance(first.node, ast.Expr | ast.Assign | ast.With):
        repeat, within = calls[1].statement, second
    else:
        repeat, within = calls[0].statement, first
        require(calls[1].statement == second and not following(repeat))
    require(within.contains(repeat) and isinstance(repeat.node, ast.Expr))
    require(repeat.part("value") in calls and called(need(repeat.part("value"))) == "backward")
    patch = Patch()
    patch.delete(repeat)
    return safe(patch, "Remove the repeated call", "The loss's gradient is counted once.")


def _count_twice(backward: BackwardPass, earlier: EarlierPass) -> Fix:
    effect = "Unless it is cleared between the passes, the gradient is added again, which doubles it."
    return replace(_retain(backward, earlier), safety="changes-gradients", effect=effect)


def _keep_for_grad(backward: BackwardPass, earlier: EarlierPass) -> Fix:
    call, patch = call_at(earlier.site), Patch()
    require(called(call) == "grad")
    gradients = (value for value in lineage.walk(backward.roots) if value.op is operators.AUTOGRAD_GRAD)
    if any(each.site is earlier.site for each in gradients) or keyword(
        call_at(backward.site), "create_graph"
    ):
        patch.set_keyword(call, "create_graph", "True")
        effect = "The graph stays, and a loss on this gradient trains the model."
        return changing(patch, "Make this gradient differentiable", effect)
    patch.set_keyword(call, "retain_graph", "True")
    return safe(patch, "Keep the graph for the second pass")


def _between(first: Span, second: Span) -> list[Span]:
    later = following(first)
    require(second in later)
    return later[: later.index(second)]


def _add_up(backward: BackwardPass, earlier: EarlierPass) -> Fix:
    first, second = call_at(earlier.site), call_at(backward.site)
    require(all(called(call) == "backward" and is_bare(call) for call in (first, second)))
    require(not _between(first.statement, second.statement))
    require(not calls_in(following(second.statement), "backward"))
    patch = Patch()
    patch.delete(first.statement)
    patch.replace(second, f"({receiver(first)} + {receiver(second)}).backward()")
    effect = "The gradients are the same, for one pass less."
    return safe(patch, "Add the losses and call backward once", effect)


def _retain(backward: BackwardPass, earlier: EarlierPass) -> Fix:
    """Right only while no weight changes between the passes."""
    call, patch = call_at(earlier.site), Patch()
    require(called(call) == "backward" and (earlier.turn == backward.turn or not has_optimizer(backward)))
    if not earlier.site.is_like(backward.site):
        first, second = side_by_side(earlier.site, backward.site)
        require(not calls_in(_between(first, second), "step"))
        later = calls_in([second, *following(second)], "backward")
        for each in later[:-1]:
            patch.set_keyword(each, "retain_graph", "True")
    patch.set_keyword(call, "retain_graph", "True")
    effect = "No step comes between the two passes, so their gradients simply add up."
    return safe(patch, "Keep the graph for the second backward", effect)


def _detach_for_first(backward: BackwardPass, earlier: EarlierPass, found: list[Carrier]) -> Fix:
    """As in a GAN: the first loss belongs to another optimizer than what made the shared tensor."""
    stale = (saved for node in backward.nodes for saved in node.saved if saved.expected is not None)
    require(not any(stale))
    old = (node for node in backward.nodes if node.number in earlier.numbers)
    optimizers = _optimizers(child for node in old for child in node.children if child)
    others = _optimizers(backward.nodes) - optimizers
    require(others and max(each.steps for each in others) > max((o.steps for o in optimizers), default=0))
    first, patch = side_by_side(earlier.site, backward.site)[0], Patch()
    for carrier in found:
        for target in carrier.spans[:1]:
            detach_for(first, target, patch)
    named = carriers.listed(found)
    effect = f"The first loss no longer sends gradients into what made {named}; the second still does."
    return changing(patch, f"Give the first loss a detached {named}", effect)


def _optimizers(nodes: Iterable[BackwardNode]) -> set[OptimizerRecord]:
    return {node.leaf.optimizer for node in nodes if node.leaf and node.leaf.optimizer}
