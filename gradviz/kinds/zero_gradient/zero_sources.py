"""Finds the calls that receive a gradient and pass on only zeros, and says why they do."""

from gradviz import operators
from gradviz.analysis import lineage, words
from gradviz.analysis.words import Reason
from gradviz.model.facts import BackwardNode, BackwardPass
from gradviz.model.records import Leaf, Value

STEP_FUNCTIONS = ("round", "floor", "ceil", "trunc", "sign", "sgn", "floor_divide", "heaviside")
_SATURATING = ("tanh", "sigmoid", "hardsigmoid", "softsign", "erf")
_CHOOSING = (
    "matmul bmm einsum where max min maximum minimum setitem index_add index_put scatter scatter_add lerp"
)
_ROUTING = operators.PRODUCTS | operators.COPIES | operators.VIEWS | set(_CHOOSING.split())


def find(backward: BackwardPass) -> dict[BackwardNode, Value]:
    """For each node that got only zeros, the call that turned a live gradient into them."""
    satisfied = _under_satisfied_terms(backward)
    found: dict[BackwardNode, Value] = {}
    for node in backward.nodes:
        is_root = node.value in backward.roots and node.incoming is None
        for child, sent in zip(node.children, node.outgoing, strict=False):
            if child is None or sent != 0 or child.incoming or child in found:
                continue
            if node in found:
                found[child] = found[node]
            elif (
                (node.incoming or is_root)
                and node.value
                and node.value not in satisfied
                and _blocks(node, child)
            ):
                found[child] = _canceller(node, backward) or node.value
    return found


def behind_constants(backward: BackwardPass) -> dict[Leaf, Value]:
    """Leaves whose only path is a layer norm of one feature: its slope is 0, give or take rounding."""
    norms = [node.value for node in backward.nodes if node.value and node.value.op.family == "layer_norm"]
    constant = [
        value for value in norms if value.shape[-1] == 1 and all(map(lineage.is_scalar, value.inputs[1:]))
    ]
    if not constant:
        return {}
    live = lineage.ancestors(backward.roots, lambda value: value.requires_grad and value not in constant)
    behind = ((source, value) for value in constant for source in lineage.ancestors(value.inputs[:1]))
    return {source.leaf: value for source, value in behind if source.leaf and source not in live}


def _canceller(node: BackwardNode, backward: BackwardPass) -> Value | None:
    """A layer sends zeros back when the gradients that reach it add up to zero, as in `x - x.mean(-1)`."""
    if node.value is None or node.value.op.family not in operators.LAYERS or any(node.outgoing):
        return None
    senders = [other.value for other in backward.nodes if node in other.children and other.incoming]
    return senders[0] if len(senders) > 1 else None


def _blocks(node: BackwardNode, child: BackwardNode) -> bool:
    value = node.value
    if value is None or any(0 in source.shape for source in value.inputs):
        return False
    if value.op.family in _ROUTING and any(node.outgoing):
        return False  # the gradient went to another operand this time
    tracked = [source for source in value.inputs if source.requires_grad]
    # A layer's own weight gets no gradient from an input of zeros, such as an initial state.
    own_weight = child.leaf is not None or child.value is value
    return len(tracked) == 1 or not (
        own_weight and (child.leaf is not None or (any(node.outgoing) and _ends_in_leaf(child)))
    )


def _ends_in_leaf(node: BackwardNode) -> bool:
    return all(child is None or child.leaf is not None for child in node.children)


def _under_satisfied_terms(backward: BackwardPass) -> set[Value]:
    """A penalty that is 0 has no gradient by design."""
    zero = [
        t
        for root in backward.roots
        if root.total
        for t in lineage.terms(root)
        if t.total == 0 and lineage.is_scalar(t)
    ]
    live = {node.value for node in backward.nodes if node.incoming and node.value and node.value.total}
    return set(lineage.ancestors(zero, lambda value: value not in live))


def reason(blocker: Value) -> Reason:
    family, op = blocker.op.family, words.code(blocker.op.name)
    if family in STEP_FUNCTIONS:
        cure = "use a smooth stand-in, or a straight-through estimator: `x + (f(x) - x).detach()`"
        return Reason("step", f"{op} is a step function, whose slope is 0 everywhere", cure)
    normalises = family in operators.SOFTMAXES | {"layer_norm", "cross_entropy", "normalize"}
    if normalises and 1 in blocker.inputs[0].shape:
        shape = words.shape(blocker.inputs[0].shape)
        cause = f"its input has shape {shape}; normalising over an axis of size 1 gives a constant"
        if family == "cross_entropy":
            return Reason("one-class", cause, "give it one score per class, or use `BCEWithLogitsLoss`")
        return Reason("single-axis", cause, "normalise over the axis that holds the alternatives")
    if family in _SATURATING or family in operators.SOFTMAXES:
        cause = f"{op} is saturated: all its inputs are so large that its slope rounds to 0"
        return Reason("saturated", cause, "standardise the inputs, or start from smaller weights")
    if family in ("relu", "relu6", "threshold"):
        cure = (
            "start from non-zero weights, lower the learning rate, or use `leaky_relu`, "
            "whose slope is never 0"
        )
        return Reason(family, f"every input of {op} is 0 or below, where its slope is 0", cure)
    if family == "sub":
        cause = "both its operands come from the same tensor, and their gradients cancel"
        return Reason(
            "cancel", cause, "check the axis of the reduction that is subtracted; it may have size 1"
        )
    if family.startswith(("clamp", "clip", "hardtanh")):
        cause = f"every input of {op} lies outside its limits, where its slope is 0"
        return Reason("clamp", cause, "start inside the limits, or use a smooth bound such as a sigmoid")
    if family in operators.MIXING:
        return Reason("zeros", f"the other operand of {op} is all zeros", "initialise the weights randomly")
    cure = "check its other operands for a mask or factor that is all zeros"
    return Reason("other", f"the slope of {op} is 0 for every element", cure)
