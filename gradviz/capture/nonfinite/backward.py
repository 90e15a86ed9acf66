"""Follows NaN and Inf through a backward pass: from its roots, through hooks, to the gradients it leaves."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from gradviz import operators
from gradviz.capture.measure import elements, numbers
from gradviz.capture.measure.numbers import Numbers
from gradviz.capture.measure.readings import Readings
from gradviz.capture.nonfinite.derivatives import Derivatives
from gradviz.capture.nonfinite.gradients import GradientWatch
from gradviz.capture.nonfinite.taints import Taints, inherited_taint, is_mask
from gradviz.capture.nonfinite.transforms import TransformWatch
from gradviz.capture.record import Node, PassGraph, Values
from gradviz.model.facts import BackwardNode, BackwardPass
from gradviz.model.records import Leaf, Taint, Value


@dataclass(slots=True, eq=False)
class Flow:
    """The non-finite values in one pass.

    `inflow` is the taint of a gradient that the `outer` pass handed in, and `carried` are those of the
    gradients that this one adds to. `so_far` are the taints at each node, as last worked out for a hook.
    """

    fact: BackwardPass
    graph: PassGraph
    watch: GradientWatch
    outer: GradientWatch | None = None
    inflow: Taint | None = None
    carried: dict[Leaf, Taint] = field(default_factory=dict)
    so_far: dict[Node, Taint] = field(default_factory=dict)

    @property
    def spoiled_root(self) -> Taint | None:
        for root in self.fact.roots:
            if root.taint is not None:
                return root.taint
        return self.inflow


@dataclass(eq=False)
class BackwardCheck:
    _values: Values
    _readings: Readings
    _taints: Taints
    _transforms: TransformWatch
    _derivatives: Derivatives

    def begin(self, fact: BackwardPass, graph: PassGraph) -> Flow:
        return Flow(
            fact, graph, GradientWatch(fact.step, graph.walk, self._values, self._readings, self._taints)
        )

    def note_carried(self, flow: Flow, leaves: dict[Leaf, Tensor]) -> None:
        """A pass may replace the `.grad` that it adds to, as DDP does with a view of its bucket."""
        for leaf, tensor in leaves.items() if self._taints.seen_any else ():
            value = None if tensor.grad is None else self._values.known(tensor.grad)
            if value is not None and value.taint is not None:
                flow.carried[leaf] = value.taint

    def note_inflow(self, flow: Flow, outer: Flow, given: list[Tensor]) -> None:
        """What the outer pass has met may lie on another branch than the gradients that it has `given`."""
        flow.outer, norms = outer.watch, numbers.norms(given)
        if not norms or None in norms or any(map(numbers.is_bad, norms)):
            flow.inflow = next(reversed(self.arrivals(outer).values()), None)
        flow.inflow = outer.spoiled_root or flow.inflow

    def arrivals(self, flow: Flow) -> dict[Node, Taint]:
        """The taint of the gradient that arrived at each node. A reported one is not followed again."""
        start = flow.spoiled_root
        if start.reported if start else not flow.watch.saw_nonfinite:
            return {}
        described = flow.graph.describe()
        entries = _entries(described.values())

        def value_of(node: Node) -> Value:
            own = described[node]
            unseen = own in entries and (self._transforms.call_behind(own.number) or entries[own])
            return unseen or _value_of(own, flow.fact)

        if found := flow.watch.trace(value_of, self._derivatives.call_behind, start):
            self._taints.note_seen()
        return found

    def mark_gradients(self, flow: Flow, arriving: dict[Node, Taint]) -> dict[Leaf, Taint]:
        """Marks each non-finite `.grad`, so that what is computed from it can be traced back."""
        fact, start = flow.fact, flow.spoiled_root
        spoiled: dict[Leaf, Taint] = {}
        for node, tensor in flow.graph.walk.leaves.items():
            leaf = self._values.leaves.leaf_of(tensor)
            if not numbers.is_bad(fact.gradients.get(leaf)):
                continue
            if (gradient := getattr(leaf.alive(), "grad", None)) is not None:  # under FSDP, on the shard
                value = self._values.value_of(gradient, fact.site)
                earlier = value.taint or flow.carried.get(leaf)
                known = start or arriving.get(node) or earlier or next(iter(spoiled.values()), None)
                spoiled[leaf] = known or _unchecked(flow, node)
                self._taints.mark(value, spoiled[leaf])
        if flow.outer is not None and spoiled and start is None:
            flow.outer.note_inner(next(iter(spoiled.values())))
        return spoiled

    def mark_returned(self, flow: Flow, value: Value, gradient: Tensor, arrived: Taint | None) -> None:
        taint = flow.spoiled_root or arrived
        if taint is not None and elements.bad_elements(gradient):
            self._taints.mark(value, taint)

    def before_hook(self, flow: Flow, node: Node, gradient: Tensor) -> None:
        """A gradient that comes in spoiled gets its cause, so that the hook is not taken for it."""
        value = self._values.value_of(gradient, flow.fact.site)
        if value.op is operators.OUTSIDE:
            value.op = operators.GRADIENT
        self._readings.ask([numbers.lazy_total(gradient)], partial(self._link, flow, node, value))

    def after_hook(self, flow: Flow, node: Node, values: list[Value], gradient: Tensor) -> None:
        """`values` are the gradient's records on its way through the node's hooks."""
        if len(values) > 1 and (values[-2].taint is not None or self._readings.waiting):
            self._readings.ask([numbers.lazy_total(gradient)], partial(self._pass_on, values[-2], values[-1]))
        if node not in flow.graph.walk.leaves:  # it may have healed or spoiled all that lies below
            self._readings.after(lambda: flow.so_far.clear())

    def _link(self, flow: Flow, node: Node, value: Value, read: Numbers) -> None:
        if not numbers.is_bad(read[0]):
            self._taints.mark(value, None)
        elif value.taint is None:
            if flow.spoiled_root is None and node not in flow.so_far:  # every leaf may have a hook
                flow.so_far = self.arrivals(flow)
            self._taints.mark(value, flow.spoiled_root or flow.so_far.get(node) or _unchecked(flow, node))

    def _pass_on(self, given: Value, returned: Value, read: Numbers) -> None:
        """The way from one to the other may lead out of sight, as through NumPy."""
        is_linked = returned.taint is not None and given.taint in returned.taint.trail()
        if given.taint is not None and numbers.is_bad(read[0]) and not is_linked:
            self._taints.mark(returned, given.taint)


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


def _unchecked(flow: Flow, leaf_node: Node) -> Taint:
    """A gradient went bad where no hook was looking: at a node with a bad operand, or else by overflow."""
    described, fact = flow.graph.describe(), flow.fact
    leaf = described[leaf_node]
    above = {leaf}
    for node in reversed(described.values()):
        if not above.isdisjoint(node.children):
            above.add(node)
    for own, node in described.items():
        value = node.value
        if node in above and value and value.op.creates_nonfinite and own not in flow.watch.sent:
            operand = next(filter(None, map(inherited_taint, value.inputs)), None)
            if operand is not None and not is_mask(operand):
                depth = operand.depth + 1
                return Taint(value, "backward", fact.step, operand, has_nan=True, node=node.name, depth=depth)
    # For an overflow, the leaf's own operation is all that is known.
    user = next((node for node in described.values() if leaf in node.children), leaf)
    return Taint(_value_of(user, fact), "backward", fact.step, has_nan=True, exact=False, node=user.name)
