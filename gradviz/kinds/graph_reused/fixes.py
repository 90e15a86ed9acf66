"""Fixes for two backward passes through one graph."""

import ast
from functools import partial

from msgspec.structs import replace

from gradviz import operators
from gradviz.analysis import lineage, naming, words
from gradviz.analysis.carriers import Carrier
from gradviz.analysis.rewrites.arguments import detach_for, not_reentrant
from gradviz.analysis.rewrites.locate import call_at, side_by_side
from gradviz.analysis.rewrites.offer import changing, need, offers, require, safe
from gradviz.model.facts import BackwardPass, EarlierPass
from gradviz.model.places import Fix
from gradviz.source.edits import Patch
from gradviz.source.search import called, calls_in, following, keyword, receiver
from gradviz.source.syntax import Span, innermost


def for_shared(backward: BackwardPass, earlier: EarlierPass, found: list[Carrier]) -> tuple[Fix, ...]:
    if backward.nested:
        return offers(partial(not_reentrant, backward.site))
    if not earlier.accumulates:
        return offers(partial(_keep_for_grad, backward, earlier))
    if is_repeat(backward, earlier, found):
        return offers(partial(_drop_repeat, backward, earlier), partial(_count_twice, backward, earlier))
    if earlier.step == backward.step:
        return offers(partial(_add_up, backward, earlier), partial(_retain, backward, earlier))
    return offers(
        partial(_detach_for_first, backward, earlier, found), partial(_retain, backward, earlier), most=1
    )


def is_repeat(backward: BackwardPass, earlier: EarlierPass, found: list[Carrier]) -> bool:
    """Whether the second pass asks for the very gradients that the first gave, with no step between."""
    if not earlier.accumulates or backward.targets or len(backward.roots) != 1 or not found:
        return False
    if earlier.step != backward.step and _has_optimizer(backward):
        return False
    first, second, root = innermost(earlier.site), innermost(backward.site), backward.roots[0]
    if (
        first is None
        or second is None
        or root.shape
        or keyword(first, "inputs")
        or keyword(first, "gradient")
    ):
        return False
    if found[0].value is root:  # unless the first loss was built on this one
        return not any(number in earlier.numbers for number in range(root.last_node, earlier.clock))
    is_scaled = root.op.family in ("mul", "div") and found[0].value in root.inputs
    in_call = any(map(second.contains, naming.spans_of(root.site)))
    return is_scaled and in_call and first != second and first.text == second.text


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
    in_loss = any(
        value.op is operators.AUTOGRAD_GRAD and value.site is earlier.site
        for value in lineage.ancestors(backward.roots)
    )
    if in_loss or keyword(call_at(backward.site), "create_graph"):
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
    require(first.text.endswith(".backward()") and second.text.endswith(".backward()"))
    require(
        not _between(first.statement, second.statement)
        and not calls_in(following(second.statement), "backward")
    )
    patch = Patch()
    patch.delete(first.statement)
    patch.replace(second, f"({receiver(first)} + {receiver(second)}).backward()")
    return safe(
        patch, "Add the losses and call backward once", "The gradients are the same, for one pass less."
    )


def _retain(backward: BackwardPass, earlier: EarlierPass) -> Fix:
    """Right only while no weight changes between the passes."""
    call, patch = call_at(earlier.site), Patch()
    require(called(call) == "backward" and (earlier.step == backward.step or not _has_optimizer(backward)))
    if not earlier.site.is_like(backward.site):
        first, second = side_by_side(earlier.site, backward.site)
        require(not calls_in(_between(first, second), "step"))
        later = calls_in([second, *following(second)], "backward")
        for each in later[:-1]:
            patch.set_keyword(each, "retain_graph", "True")
    patch.set_keyword(call, "retain_graph", "True")
    effect = "No step comes between the two passes, so their gradients simply add up."
    return safe(patch, "Keep the graph for the second backward", effect)


def _has_optimizer(backward: BackwardPass) -> bool:
    return any(node.leaf and node.leaf.optimizer for node in backward.nodes)


def _detach_for_first(backward: BackwardPass, earlier: EarlierPass, found: list[Carrier]) -> Fix:
    """As in a GAN: the first loss belongs to another optimizer than what made the shared tensor."""
    stale = (saved for node in backward.nodes for saved in node.saved if saved.expected is not None)
    require(not any(stale))
    behind = {
        child.leaf
        for node in backward.nodes
        if node.number in earlier.numbers
        for child in node.children
        if child
    }
    optimizers = {leaf.optimizer for leaf in behind if leaf and leaf.optimizer}
    others = {
        node.leaf.optimizer for node in backward.nodes if node.leaf and node.leaf.optimizer
    } - optimizers
    require(
        others and max(each.steps for each in others) > max((each.steps for each in optimizers), default=0)
    )
    first, patch = side_by_side(earlier.site, backward.site)[0], Patch()
    for carrier in found:
        for target in carrier.spans[:1]:
            detach_for(first, target, patch)
    named = words.listed_code(each.name for each in found)
    effect = f"The first loss no longer sends gradients into what made {named}; the second still does."
    return changing(patch, f"Give the first loss a detached {named}", effect)
