"""Walks the backward graph, and describes it in plain data."""

import re
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from gradviz.capture import chains, measure, private
from gradviz.capture.ledger import Ledger, address_of
from gradviz.model.facts import BackwardNode, Saved
from gradviz.model.records import NO_NODE, Value

Node = Any
"""Torch's node classes are made at run time and have no useful static type."""

MAX_NODES = 20_000
"""Describing and hooking a graph costs memory for each node."""

_TAME = re.compile(
    r"(Add|Sub|Rsub|Mul|Neg|Addmm|Baddbmm|Mm|Bmm|Mv|Dot|T|Transpose|Permute|View|UnsafeView|Reshape|"
    r"ReshapeAlias|Expand|Squeeze|Unsqueeze|Select|Slice|Split|SplitWithSizes|UnsafeSplit|Unbind|Cat|"
    r"Stack|Clone|Alias|AsStrided|Index|Gather|Sum|Mean|Relu|LeakyRelu|Gelu|Silu|Tanh|Sigmoid|Softmax|"
    r"LogSoftmax|NllLoss|MseLoss|Convolution|Embedding|NativeLayerNorm|NativeBatchNorm|NativeDropout|"
    r"SafeSoftmax|MaxPool2DWithIndices|AvgPool2D|MaskedFill|Where|Clamp|MkldnnRnnLayer)Backward\d*"
)
_tame_types: set[type] = set()


class Walk:
    """The nodes that a backward pass will run. Hold it no longer than the roots, as it keeps them alive.

    The derivative of a `wild` node may be NaN or Inf though all is finite forward, and nothing overflows.
    """

    def __init__(self, roots: Iterable[Node], targets: Iterable[Node] | None = None) -> None:
        self._roots = list(roots)
        self._targets = None if targets is None else list(targets)
        self.leaves: dict[Node, Tensor] = {}
        self.wild: list[Node] = []
        self._numbers: dict[Node, int] | None = None
        self.oldest = min(self.numbers.values(), default=NO_NODE)

    @property
    def numbers(self) -> dict[Node, int]:
        if self._numbers is None:
            numbers = self._walk()
            self._numbers = numbers if self._targets is None else self._above(self._targets, numbers)
        return self._numbers

    def let_go(self) -> None:
        """Frees the Python object made for each node. Edges outlast a pass, so they can be found again."""
        self._numbers = None

    def _walk(self) -> dict[Node, int]:
        numbers: dict[Node, int] = {}
        self.wild = []
        accumulator, pending = private.AccumulateGrad, self._roots.copy()
        while pending:
            node = pending.pop()
            kind = type(node)
            if kind is accumulator:
                if node not in self.leaves:
                    self.leaves[node] = node.variable
            elif node is not None and node not in numbers and len(numbers) < MAX_NODES:
                numbers[node] = private.node_number(node)
                if kind not in _tame_types and not _is_tame(kind):
                    self.wild.append(node)
                for child, _ in node.next_functions:
                    pending.append(child)
        if len(numbers) >= min(chains.SHORT, MAX_NODES):
            chains.secure(self._roots)
        return numbers

    def _above(self, targets: list[Any], numbers: dict[Node, int]) -> dict[Node, int]:
        """With `inputs=`, only the nodes on a path to a target run. Leaves are given as tensors."""
        wanted = {id(target) for target in targets}
        self.leaves = {node: tensor for node, tensor in self.leaves.items() if id(tensor) in wanted}
        parents: dict[Node, list[Node]] = {}
        for node in numbers:
            for child, _ in node.next_functions:
                parents.setdefault(child, []).append(node)
        pending = [*self.leaves, *(target for target in targets if not isinstance(target, Tensor))]
        needed = set()
        while pending:
            for parent in parents.pop(pending.pop(), ()):
                needed.add(parent)
                pending.append(parent)
        self.wild = [node for node in self.wild if node in needed]
        return {node: number for node, number in numbers.items() if node in needed}

    def in_running_order(self) -> list[Node]:
        """The engine runs the newest ready node first."""
        return sorted(self.numbers, key=self.numbers.__getitem__, reverse=True)


def _is_tame(kind: type) -> bool:
    if not issubclass(kind, private.CustomNode) and _TAME.fullmatch(kind.__name__):
        _tame_types.add(kind)
    return kind in _tame_types


def values_by_node(walk: Walk, roots: Iterable[Value], others: Iterable[Value]) -> dict[int, Value]:
    """The call that made each node. Of a call's several results, one that leads to a root is chosen."""
    found: dict[int, Value] = {}
    lineage = [root for root in roots if root.first_node != NO_NODE]
    seen = set(lineage)
    for value in lineage:
        for source in value.inputs:
            if source.first_node != NO_NODE and source not in seen:
                seen.add(source)
                lineage.append(source)
    for values in (sorted(lineage, key=attrgetter("serial")), others):
        for value in values:
            if value.first_node != NO_NODE and value.first_node not in found:
                for number in range(value.first_node, value.last_node):
                    found[number] = value
        if found.keys() >= set(walk.numbers.values()):
            break
    return found


def describe(walk: Walk, values: dict[int, Value], ledger: Ledger) -> dict[Node, BackwardNode]:
    """The walk as facts, in running order, with the leaves last."""
    numbers = walk.numbers
    described = {
        node: BackwardNode(numbers[node], type(node).__name__, value=values.get(numbers[node]))
        for node in walk.in_running_order()
    }
    for node, tensor in walk.leaves.items():
        described[node] = BackwardNode(
            NO_NODE, "AccumulateGrad", [], ledger.known(tensor), ledger.leaf_of(tensor)
        )
    for node in numbers:
        described[node].children = [described.get(child) for child, _ in node.next_functions]
    return described


def saved_by(node: Node, ledger: Ledger, verify: bool = False) -> tuple[Saved, ...]:
    """What a node keeps. To `verify` is to try each tensor as backward would, which costs more."""
    found = []
    for slot, tensor in private.saved_tensors(node):
        problem = private.unpack_problem(node, slot) if verify or tensor is None else None
        if isinstance(tensor, Tensor):
            shape, size = measure.shape_of(tensor), tensor.numel() * tensor.element_size()
            saved = Saved(slot, False, shape, size, private.storage_id(tensor), private.version(tensor))
            saved.address = address_of(tensor)
            owner = private.base(tensor)
            owner = tensor if owner is None else owner
            if isinstance(owner, torch.nn.Parameter):
                saved.leaf = ledger.leaf_of(owner)
            if isinstance(problem, tuple) and problem[0] == saved.version:
                saved.expected = problem[1]
            found.append(saved)
        elif problem == "freed":
            found.append(Saved(slot, freed=True))
    return tuple(found)


def is_freed(node: Node) -> bool:
    slots = (slot for slot, tensor in private.saved_tensors(node) if tensor is None)
    return any(private.unpack_problem(node, slot) == "freed" for slot in slots)
