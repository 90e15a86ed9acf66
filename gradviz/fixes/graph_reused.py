"""Fixes for two backward passes through one graph."""

from functools import partial

from gradviz.evidence import lineage, words
from gradviz.evidence.carriers import Carrier
from gradviz.evidence.constructions import constructions
from gradviz.fixes.locate import call_at, side_by_side
from gradviz.fixes.offer import SAME_NUMBERS, fix, offers, require
from gradviz.model import operators
from gradviz.model.facts import BackwardPass, EarlierPass
from gradviz.model.places import Fix
from gradviz.model.records import Site
from gradviz.source import flow
from gradviz.source.edits import Patch
from gradviz.source.search import called, calls_in, following, keyword, reads, receiver
from gradviz.source.syntax import Span


def for_shared(backward: BackwardPass, earlier: EarlierPass, found: list[Carrier]) -> tuple[Fix, ...]:
    if backward.nested:
        return offers(partial(not_reentrant, backward.site))
    if not earlier.accumulates:
        return offers(partial(_keep_for_grad, backward, earlier))
    if earlier.step == backward.step:
        return offers(partial(_add_up, backward, earlier), partial(_retain, backward, earlier))
    return offers(
        partial(_detach_for_first, backward, earlier, found), partial(_retain, backward, earlier), most=1
    )


def not_reentrant(site: Site) -> Fix:
    patch = Patch()
    for call in constructions("checkpoint", site) or constructions("checkpoint_sequential", site):
        patch.set_keyword(call, "use_reentrant", "False")
    return fix("Checkpoint with `use_reentrant=False`", "safe", SAME_NUMBERS, patch)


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
        return fix("Make this gradient differentiable", "changes-gradients", effect, patch)
    patch.set_keyword(call, "retain_graph", "True")
    return fix("Keep the graph for the second pass", "safe", SAME_NUMBERS, patch)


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
    return fix(
        "Add the losses and call backward once",
        "safe",
        "The gradients are the same, for one pass less.",
        patch,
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
    return fix("Keep the graph for the second backward", "safe", effect, patch)


def _has_optimizer(backward: BackwardPass) -> bool:
    return any(node.leaf and node.leaf.optimizer for node in backward.nodes)


def detach_for(statement: Span, variable: Span, patch: Patch) -> None:
    """Detaches a variable wherever a statement's value depends on it."""
    for use in {use for part in flow.sources(statement) for use in reads(part, variable.text)}:
        if not variable.statement.contains(use) and not use.parent.text.endswith(".detach"):
            patch.append(use, ".detach()")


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
    return fix(f"Give the first loss a detached {named}", "changes-gradients", effect, patch)
