"""Finds the nodes that a backward pass will run."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from gradviz import operators
from gradviz.capture.compat import api, chains, saved
from gradviz.model.records import NO_NODE

Node = Any
"""Torch's node classes are made at run time and have no useful static type."""

MAX_NODES = 20_000
"""Describing and hooking a graph costs memory for each node."""

_safe_types: set[type] = set()


class Walk:
    """Hold it no longer than the roots, as it keeps them alive.

    `times` has the nodes that will run, and `seen` also some that will not. The derivative of a `risky`
    node may be NaN or Inf though all is finite forward, and nothing overflows. Among `targets`, leaves
    are given as tensors.
    """

    def __init__(
        self, time_of: Callable[[Node], int], roots: Iterable[Node], targets: list[Any] | None = None
    ) -> None:
        self._time_of = time_of
        self.leaves: dict[Node, Tensor] = {}
        self.risky: list[Node] = []
        self.times: dict[Node, int] = {}
        # A node older than every target leads to none, and torch does not visit it either.
        has_floor = targets and not any(isinstance(target, Tensor) for target in targets)
        self._visit(time_of, list(roots), min(map(time_of, targets or ())) if has_floor else -1)
        self.seen = self.times
        self.is_partial = len(self.times) >= MAX_NODES
        if targets:
            self._keep_above(targets)
        self.oldest = min(self.times.values(), default=NO_NODE)

    def extend(self, roots: list[Node]) -> None:
        self._visit(self._time_of, roots, -1)
        self.is_partial = len(self.times) >= MAX_NODES

    def _visit(self, time_of: Callable[[Node], int], roots: list[Node], floor: int) -> None:
        times, accumulator, pending = self.times, api.AccumulateGrad, roots.copy()
        while pending:
            node = pending.pop()
            kind = type(node)
            if kind is accumulator:
                if node not in self.leaves:
                    self.leaves[node] = node.variable
            elif node is not None and node not in times and len(times) < MAX_NODES:
                times[node] = time = time_of(node)
                if kind not in _safe_types and not _is_safe(node):
                    self.risky.append(node)
                if time >= floor:
                    for child, _ in node.next_functions:
                        pending.append(child)
        if floor >= 0 or len(times) >= min(chains.SHORT, MAX_NODES):
            chains.secure(roots)

    def _keep_above(self, targets: list[Any]) -> None:
        """With `inputs=`, only the nodes on a path to a target run."""
        wanted = {id(target) for target in targets}
        self.leaves = {node: tensor for node, tensor in self.leaves.items() if id(tensor) in wanted}
        parents: dict[Node, list[Node]] = {}
        for node in self.times:
            for child, _ in node.next_functions:
                parents.setdefault(child, []).append(node)
        pending = [*self.leaves, *(target for target in targets if not isinstance(target, Tensor))]
        needed = set()
        while pending:
            for parent in parents.pop(pending.pop(), ()):
                needed.add(parent)
                pending.append(parent)
        self.risky = [node for node in self.risky if node in needed]
        self.times = {node: time for node, time in self.times.items() if node in needed}

    def in_running_order(self) -> list[Node]:
        """The engine runs the newest ready node first."""
        return sorted(self.times, key=self.times.__getitem__, reverse=True)


def risky_near(time_of: Callable[[Node], int], root: Node, depth: int) -> list[Node]:
    """The risky nodes that were made at most this long before the root. The rest is not walked."""
    risky, seen, pending = [], set(), [root]
    floor = time_of(root) - depth if root is not None else 0
    while pending:
        node = pending.pop()
        if (
            node is None
            or node in seen
            or type(node) is api.AccumulateGrad
            or (time := time_of(node)) < floor
        ):
            continue
        seen.add(node)
        if type(node) not in _safe_types and not _is_safe(node):
            risky.append(node)
        for child, _ in chains.edges_of(node) if time > floor else ():
            pending.append(child)
    return risky


def _is_safe(node: Node) -> bool:
    kind = type(node)
    if not issubclass(kind, api.CustomNode) and operators.has_safe_derivative(kind.__name__):
        _safe_types.add(kind)
    return kind in _safe_types or saved.is_square(node)


def is_freed(node: Node) -> bool:
    slots = (slot for slot, tensor in saved.saved_tensors(node) if tensor is None)
    return any(saved.unpack_problem(node, slot) == "freed" for slot in slots)
