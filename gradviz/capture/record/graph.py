"""Describes a backward graph in plain data."""

from collections.abc import Iterable
from itertools import takewhile
from operator import attrgetter

import torch
from torch import Tensor

from gradviz.capture.compat import api, saved
from gradviz.capture.measure.layout import address_of, shape_of
from gradviz.capture.record.leaves import Leaves
from gradviz.capture.record.log import CallLog
from gradviz.capture.record.values import Values
from gradviz.capture.record.walk import Node, Walk
from gradviz.model.facts import BackwardNode, BackwardPass, Saved
from gradviz.model.records import NO_NODE, Value


class PassGraph:
    """The graph of one pass. It holds nodes, and so must not outlive the pass.

    `freed` are the nodes that an earlier pass had freed.
    """

    def __init__(
        self, fact: BackwardPass, walk: Walk, freed: set[Node], values: Values, log: CallLog
    ) -> None:
        self.walk = walk
        self.described: dict[Node, BackwardNode] = {}
        self._fact = fact
        self._freed = freed
        self._values = values
        self._log = log
        self._leaf_nodes: dict[int, Node] = {}

    def node_of(self, leaf: Tensor) -> Node | None:
        if not self._leaf_nodes:
            self._leaf_nodes = {id(tensor): node for node, tensor in self.walk.leaves.items()}
        return self._leaf_nodes.get(id(leaf))

    def describe(self) -> dict[Node, BackwardNode]:
        """Fills in the pass's `nodes`. Most passes never need it."""
        if not self.described:
            described = describe(
                self.walk, calls_by_time(self.walk, self._fact.roots, self._log), self._values
            )
            for node in self._freed:
                described[node].freed = True
            self.described, self._fact.nodes = described, list(described.values())
        return self.described


def calls_by_time(walk: Walk, roots: Iterable[Value], log: CallLog) -> dict[int, Value]:
    """The call that made each node. Of a call's several results, one that leads to a root is chosen."""
    oldest = walk.oldest
    lineage = [root for root in roots if root.first_node != NO_NODE]
    seen = set(lineage)
    for value in lineage:
        for source in value.inputs:
            if oldest < source.last_node < NO_NODE and source not in seen:
                seen.add(source)
                lineage.append(source)
    found: dict[int, Value] = {}
    _claim(sorted(lineage, key=attrgetter("serial")), found)
    if not found.keys() >= set(walk.times.values()):
        _claim(reversed(list(takewhile(lambda v: v.last_node > oldest, log.newest_first()))), found)
    return found


def _claim(values: Iterable[Value], found: dict[int, Value]) -> None:
    for value in values:
        if value.first_node != NO_NODE and value.first_node not in found:
            found.update(dict.fromkeys(range(value.first_node, value.last_node), value))


def describe(walk: Walk, calls: dict[int, Value], values: Values) -> dict[Node, BackwardNode]:
    """The walk as facts, in running order, with the leaves last."""
    times = walk.times
    described = {
        node: BackwardNode(times[node], type(node).__name__, value=calls.get(times[node]))
        for node in walk.in_running_order()
    }
    for node, tensor in walk.leaves.items():
        leaf = values.leaves.leaf_of(tensor)
        described[node] = BackwardNode(NO_NODE, type(node).__name__, [], values.known(tensor), leaf)
    for node in times:
        described[node].children = [described.get(child) for child, _ in node.next_functions]
    return described


def saved_by(node: Node, leaves: Leaves, verify: bool = False) -> tuple[Saved, ...]:
    """What a node keeps. To `verify` is to try each tensor as backward would, which costs more."""
    found = []
    for slot, tensor in saved.saved_tensors(node):
        problem = saved.unpack_problem(node, slot) if verify or tensor is None else None
        if isinstance(tensor, Tensor):
            size = tensor.numel() * tensor.element_size()
            kept = Saved(slot, False, shape_of(tensor), size, api.storage_id(tensor), api.version(tensor))
            kept.address = address_of(tensor)
            owner = api.base(tensor)
            owner = tensor if owner is None else owner
            if isinstance(owner, torch.nn.Parameter):
                kept.leaf = leaves.leaf_of(owner)
            if isinstance(problem, tuple) and problem[0] == kept.version:
                kept.expected = problem[1]
            found.append(kept)
        elif problem == "freed":
            found.append(Saved(slot, freed=True))
    return tuple(found)
