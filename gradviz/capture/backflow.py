"""Follows NaN and Inf through a finished backward pass, to the gradients that it leaves."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from gradviz import operators
from gradviz.capture import measure, private
from gradviz.capture.chains import grad_fn
from gradviz.capture.finite import inherited_taint, is_mask
from gradviz.capture.ledger import Ledger
from gradviz.capture.nodes import Node
from gradviz.capture.passes import Running
from gradviz.capture.transforms import TransformWatch
from gradviz.model.facts import BackwardNode, BackwardPass
from gradviz.model.records import Leaf, Taint, Value


def arrivals(running: Running, ledger: Ledger, transforms: TransformWatch) -> dict[Node, Taint]:
    """The taint of the gradient that arrived at each node. A reported one is not followed again."""
    start = running.spoiled_root
    if start.reported if start else not running.watch.saw_nonfinite:
        return {}
    described = running.describe(ledger)
    entries = _entries(described.values())

    def value_of(node: Node) -> Value:
        own = described[node]
        unseen = own in entries and (transforms.call_behind(own.number) or entries[own])
        return unseen or _value_of(own, running.fact)

    return running.watch.trace(value_of, start)


def arrival_so_far(running: Running, node: Node, ledger: Ledger, transforms: TransformWatch) -> Taint:
    """The taint of a gradient in mid-pass. The search is kept, as every leaf may have a hook."""
    if running.spoiled_root is not None:
        return running.spoiled_root
    if node not in running.so_far:
        running.so_far = arrivals(running, ledger, transforms)
    return running.so_far.get(node) or _unchecked(running, node, ledger)


def note_carried(running: Running, ledger: Ledger) -> None:
    """A pass may replace the `.grad` that it adds to, as DDP does with a view of its bucket."""
    for leaf, tensor in running.leaves.items():
        value = None if tensor.grad is None else ledger.known(tensor.grad)
        if value is not None and value.taint is not None:
            running.carried[leaf] = value.taint


def taint_gradients(running: Running, arriving: dict[Node, Taint], ledger: Ledger) -> dict[Leaf, Taint]:
    """Marks each non-finite `.grad`, so that what is computed from it can be traced back."""
    fact, start = running.fact, running.spoiled_root
    spoiled: dict[Leaf, Taint] = {}
    for node, tensor in running.walk.leaves.items():
        leaf = ledger.leaf_of(tensor)
        if measure.is_bad(fact.gradients.get(leaf)) and tensor.grad is not None:
            value = ledger.value_of(tensor.grad, fact.site)
            earlier = value.taint or running.carried.get(leaf)
            known = start or arriving.get(node) or earlier or next(iter(spoiled.values()), None)
            value.taint = spoiled[leaf] = known or _unchecked(running, node, ledger)
    return spoiled


def record_results(running: Running, result: Any, arriving: dict[Node, Taint], ledger: Ledger) -> None:
    """Records what `autograd.grad` returned."""
    fact, start = running.fact, running.spoiled_root
    gradients = result.values() if isinstance(result, Mapping) else result
    for index, (target, gradient) in enumerate(zip(running.targets, gradients, strict=False)):
        if isinstance(gradient, Tensor):
            value = ledger.add(operators.AUTOGRAD_GRAD, fact.site, None, fact.roots, gradient)
            value.index = index
            if value.requires_grad and private.next_node_number() > running.clock:
                value.first_node, value.last_node = running.clock, private.next_node_number()
            taint = start or arriving.get(running.node_of(target) or grad_fn(target))
            if taint is not None and measure.bad_elements(gradient):
                value.taint = taint


def _entries(nodes: Iterable[BackwardNode]) -> dict[BackwardNode, Value]:
    """For each node of code that was not traced, the tensor with which that code's result came in."""
    found: dict[BackwardNode, Value] = {}
    for node in nodes:
        if node.value is not None and node.value.op is operators.OUTSIDE and node.leaf is None:
            found[node] = node.value
        for child in node.children if node in found else ():
            if child is not None and child.value is None and child.leaf is None:
                found.setdefault(child, found[node])
    return found


def _value_of(node: BackwardNode, fact: BackwardPass) -> Value:
    if node.value is None:
        op = operators.custom_function(node.name)
        node.value = Value(op, fact.site, None, fact.step, -node.number, (), (), None, True, lambda: None)
    return node.value


def _unchecked(running: Running, leaf_node: Node, ledger: Ledger) -> Taint:
    """A gradient went bad where no hook was looking: at a node with a bad operand, or else by overflow."""
    described, fact = running.describe(ledger), running.fact
    leaf = described[leaf_node]
    above = {leaf}
    for node in reversed(described.values()):
        if not above.isdisjoint(node.children):
            above.add(node)
    for own, node in described.items():
        value = node.value
        if node in above and value and value.op.creates_nonfinite and own not in running.watch.sent:
            operand = next(filter(None, map(inherited_taint, value.inputs)), None)
            if operand is not None and not is_mask(operand):
                depth = operand.depth + 1
                return Taint(value, "backward", fact.step, operand, has_nan=True, node=node.name, depth=depth)
    # For an overflow, the leaf's own operation is all that is known.
    user = next((node for node in described.values() if leaf in node.children), leaf)
    return Taint(_value_of(user, fact), "backward", fact.step, has_nan=True, exact=False, node=user.name)
