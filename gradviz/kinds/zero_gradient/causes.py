"""Finds the calls that receive a gradient and pass on only zeros, and tells why they do."""

from enum import unique

from gradviz.analysis import lineage
from gradviz.analysis.words import Cause
from gradviz.model.facts import BackwardNode, BackwardPass
from gradviz.model.operators import Trait
from gradviz.model.records import Leaf, Value

_ROUTING = (Trait.PRODUCT, Trait.COPY, Trait.VIEW, Trait.ROUTES)


def zero_sources(backward: BackwardPass) -> dict[BackwardNode, Value]:
    """For each node that got only zeros, the call that turned a live gradient into them."""
    satisfied = _under_satisfied_terms(backward)
    found: dict[BackwardNode, Value] = {}
    for node in backward.nodes:
        is_start = node.value in backward.roots and node.incoming is None
        is_live = node.incoming or (is_start and not backward.is_given_zeros)
        for child, sent in zip(node.children, node.outgoing, strict=False):
            if child is None or sent != 0 or child.incoming or child in found:
                continue
            if node in found:
                found[child] = found[node]
            elif is_live and node.value and node.value not in satisfied and _blocks(node, child):
                found[child] = _canceller(node, backward) or node.value
    return found


def behind_constants(backward: BackwardPass) -> dict[Leaf, Value]:
    """Leaves whose only path is a layer norm of one feature: its slope is 0, give or take rounding."""
    norms = [node.value for node in backward.nodes if node.value and node.value.op.has(Trait.LAYER_NORM)]
    constant = [v for v in norms if v.shape[-1] == 1 and all(map(lineage.is_scalar, v.inputs[1:]))]
    if not constant:
        return {}
    live = set(lineage.walk(backward.roots, lambda value: value.requires_grad and value not in constant))
    behind = ((source, value) for value in constant for source in lineage.ancestors(value.inputs[:1]))
    return {source.leaf: value for source, value in behind if source.leaf and source not in live}


def _canceller(node: BackwardNode, backward: BackwardPass) -> Value | None:
    """A layer sends zeros back when the gradients that reach it add up to zero, as in `x - x.mean(-1)`."""
    if node.value is None or not node.value.op.has(Trait.LAYER) or any(node.outgoing):
        return None
    senders = [other.value for other in backward.nodes if node in other.children and other.incoming]
    return senders[0] if len(senders) > 1 else None


def _blocks(node: BackwardNode, child: BackwardNode) -> bool:
    value = node.value
    if value is None or any(0 in source.shape for source in value.inputs):
        return False
    if value.op.has(*_ROUTING) and any(node.outgoing):
        return False  # the gradient went to another operand this time
    if sum(source.requires_grad for source in value.inputs) == 1:
        return True
    # A layer's own weight gets no gradient from an input of zeros, such as an initial state.
    ends_in_leaf = all(each is None or each.leaf is not None for each in child.children)
    return child.leaf is None and not (child.value is value and any(node.outgoing) and ends_in_leaf)


def _under_satisfied_terms(backward: BackwardPass) -> set[Value]:
    """A penalty that is 0 has no gradient by design."""
    terms = (term for root in backward.roots if root.total for term in lineage.terms(root))
    zero = [term for term in terms if term.total == 0 and lineage.is_scalar(term)]
    live = {node.value for node in backward.nodes if node.incoming and node.value and node.value.total}
    return set(lineage.ancestors(zero, lambda value: value not in live))


_CONSTANT = "its input has shape {shape}; normalising over an axis of size 1 gives a constant"


@unique
class Flatness(Cause):
    STEP = (
        "{op} is a step function, whose slope is 0 everywhere",
        "use a smooth stand-in, or a straight-through estimator: `x + (f(x) - x).detach()`",
    )
    ONE_CLASS = _CONSTANT, "give it one score per class, or use `BCEWithLogitsLoss`"
    SINGLE_AXIS = _CONSTANT, "normalise over the axis that holds the alternatives"
    SATURATED = (
        "{op} is saturated: all its inputs are so large that its slope rounds to 0",
        "standardise the inputs, or start from smaller weights",
    )
    BELOW_ZERO = (
        "every input of {op} is 0 or below, where its slope is 0",
        "start from non-zero weights, lower the learning rate, or use `leaky_relu`, whose slope is never 0",
    )
    CANCELLED = (
        "both its operands come from the same tensor, and their gradients cancel",
        "check the axis of the reduction that is subtracted; it may have size 1",
    )
    CLAMPED = (
        "every input of {op} lies outside its limits, where its slope is 0",
        "start inside the limits, or use a smooth bound such as a sigmoid",
    )
    ZERO_FACTOR = "the other operand of {op} is all zeros", "initialise the weights randomly"
    OTHER = (
        "the slope of {op} is 0 for every element",
        "check its other operands for a mask or factor that is all zeros",
    )


_BY_TRAIT = {
    Trait.STEP: Flatness.STEP,
    Trait.SATURATES: Flatness.SATURATED,
    Trait.SOFTMAX: Flatness.SATURATED,
    Trait.RECTIFIER: Flatness.BELOW_ZERO,
    Trait.SUBTRACTION: Flatness.CANCELLED,
    Trait.CLAMP: Flatness.CLAMPED,
    Trait.MIXING: Flatness.ZERO_FACTOR,
}


def flatness(source: Value) -> Flatness:
    if source.op.has(Trait.SOFTMAX, Trait.NORMALISES) and 1 in source.inputs[0].shape:
        return Flatness.ONE_CLASS if source.op.has(Trait.CROSS_ENTROPY) else Flatness.SINGLE_AXIS
    return next((cause for trait, cause in _BY_TRAIT.items() if source.op.has(trait)), Flatness.OTHER)
