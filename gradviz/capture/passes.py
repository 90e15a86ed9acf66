"""The state of one backward pass while it runs."""

from collections.abc import Container
from dataclasses import dataclass, field

from torch import Tensor

from gradviz.capture import nodes
from gradviz.capture.gradients import GradientWatch
from gradviz.capture.ledger import Ledger
from gradviz.capture.mutations import Change
from gradviz.capture.nodes import Node, Walk
from gradviz.model.facts import BackwardNode, BackwardPass, EarlierPass
from gradviz.model.records import Leaf, Taint
from gradviz.model.steps import Detail


@dataclass(slots=True, eq=False)
class Running:
    """It holds nodes and tensors, and so must not outlive the pass.

    `inflow` is the taint of a gradient that an outer pass handed in, and `carried` are those of the
    gradients that this one adds to. `so_far` are the taints at each node, as last worked out for a hook.
    """

    fact: BackwardPass
    walk: Walk
    watch: GradientWatch
    targets: list[Tensor]
    clock: int
    numbers: Container[int]
    leaves: dict[Leaf, Tensor]
    described: dict[Node, BackwardNode] = field(default_factory=dict)
    freed: set[Node] = field(default_factory=set)
    changes: list[Change] = field(default_factory=list)
    inflow: Taint | None = None
    carried: dict[Leaf, Taint] = field(default_factory=dict)
    has_hooks: bool = False
    so_far: dict[Node, Taint] = field(default_factory=dict)
    _leaf_nodes: dict[int, Node] = field(default_factory=dict)

    @property
    def memory(self) -> EarlierPass:
        fact = self.fact
        return EarlierPass(fact.site, fact.step, self.clock, fact.retained, fact.accumulates, self.numbers)

    @property
    def spoiled_root(self) -> Taint | None:
        for root in self.fact.roots:
            if root.taint is not None:
                return root.taint
        return self.inflow

    def node_of(self, leaf: Tensor) -> Node | None:
        if not self._leaf_nodes:
            self._leaf_nodes = {id(tensor): node for node, tensor in self.walk.leaves.items()}
        return self._leaf_nodes.get(id(leaf))

    def describe(self, ledger: Ledger) -> dict[Node, BackwardNode]:
        """The graph as facts. Most passes never need it."""
        if not self.described:
            values = nodes.values_by_node(self.walk, self.fact.roots, ledger.kept_values())
            self.described = nodes.describe(self.walk, values, ledger)
            self.fact.nodes = list(self.described.values())
            for node in self.freed:
                self.described[node].freed = True
        return self.described

    def fill_in_flow(self, succeeded: bool) -> None:
        """Notes which nodes ran, and the norms of what they passed on."""
        for node, described in self.described.items():
            row = self.watch.sent.get(node)
            described.ran = succeeded or row is not None
            if row is not None and self.fact.detail is Detail.NODES:
                described.outgoing = tuple(row)
                for child, norm in zip(described.children, row, strict=False):
                    if child is not None and norm is not None:
                        child.incoming = norm + (child.incoming or 0.0)
