"""Tells apart the ways in which a backward pass comes to a graph that another has freed."""

from enum import Enum, auto
from typing import NamedTuple

from gradviz.analysis import carriers, naming
from gradviz.analysis.carriers import Carrier
from gradviz.model.facts import BackwardNode, BackwardPass, EarlierPass
from gradviz.model.operators import Trait
from gradviz.source.search import keyword
from gradviz.source.syntax import innermost


class Reuse(Enum):
    CARRIED = auto()
    RUNNING_TOTAL = auto()
    CACHED = auto()
    SHARED = auto()
    CHECKPOINTED = auto()
    SAME_LOSS = auto()


ACROSS_STEPS = (Reuse.CARRIED, Reuse.RUNNING_TOTAL, Reuse.CACHED)


class Reused(NamedTuple):
    """`earlier` is the pass that freed the graph, if it was seen, and `carriers` lead back to that graph."""

    backward: BackwardPass
    earlier: EarlierPass | None
    carriers: list[Carrier]
    how: Reuse


def of_failure(backward: BackwardPass, node: BackwardNode) -> Reused:
    earlier = carriers.first_pass_after(backward, node)
    earlier = earlier if earlier and node.number in earlier.numbers else None
    return Reused(backward, earlier, *_classify(backward, earlier))


def _classify(backward: BackwardPass, earlier: EarlierPass | None) -> tuple[list[Carrier], Reuse]:
    crossing = carriers.across_steps(backward, earlier)
    repeats = earlier is None or (earlier.site.is_like(backward.site) and _weights_moved(backward, earlier))
    if earlier is not None and not (repeats and crossing and crossing[0].value not in backward.roots):
        shared = carriers.shared_with(backward, earlier)
        if shared and shared[0].value in backward.roots:
            return shared, Reuse.SAME_LOSS
        if not any(each.untraced or each.value.step < earlier.step for each in shared) or not crossing:
            return shared, Reuse.CHECKPOINTED if backward.nested else Reuse.SHARED
    if not crossing or crossing[0].value in backward.roots:
        return crossing, Reuse.SAME_LOSS
    first = crossing[0]
    if not carriers.is_remade(first, backward):
        loops = [span.loop for span in naming.spans_of(backward.site) if span.loop]
        if not backward.observed and loops and any(loops[0].contains(span) for span in first.spans):
            return [], Reuse.SHARED  # it is made in every step after all, so the gap had another reason
        return crossing, Reuse.CACHED
    return crossing, Reuse.RUNNING_TOTAL if carriers.is_running_total(first) else Reuse.CARRIED


def _weights_moved(backward: BackwardPass, earlier: EarlierPass) -> bool:
    """Whether an update lies between two passes: a step, a hand-written one, or one that calls a closure."""
    by_hand = any(value.op.in_place and value.no_grad and value.requires_grad for value in backward.recent)
    return earlier.turn < backward.turn or by_hand or naming.is_in_closure(backward.site)


def is_repeat(backward: BackwardPass, earlier: EarlierPass, found: list[Carrier]) -> bool:
    """Whether the second pass asks for the very gradients that the first gave, with no step between."""
    if not earlier.accumulates or backward.targets or len(backward.roots) != 1 or not found:
        return False
    if earlier.turn != backward.turn and has_optimizer(backward):
        return False
    first, second, root = innermost(earlier.site), innermost(backward.site), backward.roots[0]
    if not (first and second) or root.shape or keyword(first, "inputs") or keyword(first, "gradient"):
        return False
    if found[0].value is root:  # unless the first loss was built on this one
        return not any(number in earlier.numbers for number in range(root.last_node, earlier.clock))
    is_scaled = root.op.has(Trait.PRODUCT) and found[0].value in root.inputs
    in_call = any(map(second.contains, naming.spans_of(root.site)))
    return is_scaled and in_call and first != second and first.text == second.text


def has_optimizer(backward: BackwardPass) -> bool:
    return any(node.leaf and node.leaf.optimizer for node in backward.nodes)
