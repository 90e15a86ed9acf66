"""Draws the graph of one backward pass, or of some values, in the model that the views use."""

import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from typing import Any, final

from msgspec.structs import replace

from gradviz import operators
from gradviz.analysis import naming
from gradviz.analysis.lineage import ancestors
from gradviz.model.facts import BackwardNode, BackwardPass, Saved
from gradviz.model.folding import fold
from gradviz.model.graph import Edge, GradientStats, Graph, Node, NodeKind, Progress, SavedTensor
from gradviz.model.places import Place
from gradviz.model.records import NO_NODE, Site, Value
from gradviz.source.names import shorten

MERGE_ABOVE = 900
MAX_NODES = 15_000
MAX_UNTRACED = 24

Item = Value | BackwardNode | None


@final
@dataclass(slots=True, eq=False)
class _Box:
    """A node in the making: one call, the same call repeated, or untraced backward nodes."""

    value: Value | None
    nodes: list[BackwardNode] = field(default_factory=list)
    calls: set[Hashable] = field(default_factory=set)
    is_inner: bool = False
    id: int = 0


class Drawing:
    """The graph behind `backward` and behind the `extra` values. `carriers` label their outgoing edges."""

    def __init__(
        self,
        backward: BackwardPass | None,
        extra: Iterable[Value | None] = (),
        carriers: Mapping[Value, str] | None = None,
    ) -> None:
        self._backward = backward
        self._carriers = carriers or {}
        self._boxes: dict[Value | BackwardNode, _Box] = {}
        self._places: dict[tuple[Site, str | None], int] = {}
        self._place_list: list[Place] = []
        self._place_of_site = cache(naming.place_of)  # like blocks share their sites
        roots = backward.roots if backward else ()
        nodes = backward.nodes if backward else []
        self._extra = set(wanted := list(filter(None, extra)))
        values = _worth_drawing([*wanted, *roots], [node.value for node in nodes if node.value], self._extra)
        boxes = self._group(values)
        boxes[:0] = self._attach(nodes)
        for index, box in enumerate(boxes):
            box.id = index
        edges = self._edges(values, nodes)
        drawn = tuple(map(self._node, boxes))
        root = self.id_of(roots[0]) if roots else None
        graph = Graph(nodes=drawn, edges=edges, places=tuple(self._place_list), root=root)
        self.graph, ids = fold(graph, MAX_NODES, self._ids_of([*wanted, backward and backward.failed_node]))
        for box in boxes:
            box.id = ids[box.id]

    def id_of(self, item: Item) -> int | None:
        box = self._boxes.get(item) if item is not None else None
        return box and box.id

    def _ids_of(self, items: Iterable[Item]) -> tuple[int, ...]:
        return tuple(dict.fromkeys(found for item in items if (found := self.id_of(item)) is not None))

    def showing(self, culprit: Iterable[Item], focus: Iterable[Item]) -> dict[str, Any]:
        """A finding's fields for this graph. The first of `culprit` that is drawn is marked."""
        marked = next(iter(self._ids_of(culprit)), None)
        return {"graph": self.graph, "culprit_node": marked, "focus": self._ids_of(focus)}

    def _group(self, values: list[Value]) -> list[_Box]:
        last_step = max((value.step for value in values), default=0)
        # A call's results share the tuple of inputs.
        calls: list[Hashable] = [id(value.inputs) if value.inputs else value for value in values]
        keys = calls
        if len(values) > MERGE_ABOVE:
            alike = [
                call if v.leaf or v in self._extra else (v.site, v.module, v.op, v.step == last_step)
                for v, call in zip(values, calls, strict=True)
            ]
            # That is for long loops. In a deep model it would only tie the residual sums into a cycle.
            keys = alike if 2 * len(set(alike)) < len(set(calls)) else calls
        by_key: dict[Hashable, _Box] = {}
        for value, call, key in zip(values, calls, keys, strict=True):
            box = self._boxes[value] = by_key.setdefault(key, _Box(value))
            box.calls.add(call)
            if box.value is None or (box.value not in self._extra and _rank(value) < _rank(box.value)):
                box.value = value
        return sorted(by_key.values(), key=lambda box: box.value.serial if box.value else 0)

    def _attach(self, nodes: list[BackwardNode]) -> list[_Box]:
        """Untraced nodes have no line to show, so all but the nearest share one box."""
        untraced: list[_Box] = []
        rest = _Box(None)
        failed = self._backward and self._backward.failed_node
        for node in nodes:
            if node.value is not None:
                box = self._boxes.get(node.value)
            elif len(untraced) < MAX_UNTRACED or node is failed:
                untraced.append(box := _Box(None))
            else:
                box = rest
            if box is not None:
                box.nodes.append(node)
                self._boxes[node] = box
        untraced.sort(key=lambda box: (box.nodes[0].leaf is None, box.nodes[0].number))
        return [rest, *untraced] if rest.nodes else untraced

    def _edges(self, values: list[Value], nodes: list[BackwardNode]) -> tuple[Edge, ...]:
        edges: dict[tuple[int, int], list[Edge]] = {}
        for value in values:
            for source in value.inputs:
                start, end = self._boxes.get(source), self._boxes.get(value)
                if start is None or end is None or start is end:
                    continue
                start.is_inner |= source.site.frames[:1] == value.site.frames[:1] and bool(source.inputs)
                edge = Edge(
                    source=start.id,
                    target=end.id,
                    shape=tuple(source.shape),
                    carrier=self._carriers.get(source) if self._is_new(value) else None,
                    detached=not source.requires_grad or value.first_node == NO_NODE,
                )
                parallel = edges.get((start.id, end.id), [])
                known = [each for each in parallel if each.carrier or not edge.carrier]
                if not known or (edge.carrier and all(each.carrier != edge.carrier for each in known)):
                    edges[start.id, end.id] = [*known, edge]
        for node in nodes:
            for child in node.children:
                start, end = child and self._boxes.get(child), self._boxes.get(node)
                if start and end and start is not end and (start.value is None or end.value is None):
                    edges.setdefault((start.id, end.id), [Edge(source=start.id, target=end.id)])
        return tuple(edge for parallel in edges.values() for edge in parallel)

    def _is_new(self, user: Value) -> bool:
        """Whether a use of a carrier belongs to the failing pass, and not to the one before."""
        earlier = self._backward.earlier if self._backward else ()
        return not any(user.last_node - 1 in each.numbers for each in earlier)

    def _node(self, box: _Box) -> Node:
        value, nodes = box.value, box.nodes
        incoming = next((node.incoming for node in nodes if node.incoming is not None), None)
        norm = float(f"{incoming:.6g}") if incoming is not None and math.isfinite(incoming) else None
        distinct = {node.number: node for node in reversed(nodes)}  # two passes can run one node
        slots = (each for node in nodes if distinct[node.number] is node for each in node.saved)
        saved = tuple(_saved(each, value) for each in islice(slots, 12))
        backward = tuple(dict.fromkeys(node.name for node in nodes if node.leaf is None))[:8]
        progress = self._progress(box)
        if value is None and len(nodes) > 1:
            return Node(
                id=box.id,
                kind="untraced",
                op="earlier nodes",
                progress=progress,
                repeats=len(nodes),
                folded=True,
            )
        if value is None:
            leaf = nodes[0].leaf
            kind: NodeKind = "parameter" if leaf else "untraced"
            op = "parameter" if leaf else nodes[0].name
            name = leaf and leaf.name
            return Node(
                id=box.id, kind=kind, op=op, progress=progress, name=name, backward=backward, saved=saved
            )
        kind = _kind(value, any(source in self._boxes for source in value.inputs))
        op = backward[0] if kind == "untraced" and backward else value.op.name
        return Node(
            id=box.id,
            kind=kind,
            op="parameter" if kind == "parameter" else op,
            progress=progress,
            name=self._carriers.get(value) or self._name(box, value, kind),
            place=None if kind in ("parameter", "untraced") else self._place(value),
            module=_module(value, kind),
            step=None if kind in ("parameter", "untraced") else value.step,
            shape=tuple(value.shape),
            dtype=str(value.dtype).removeprefix("torch.") if value.dtype else None,
            device=value.device,
            backward=backward,
            saved=saved,
            gradient=None if incoming is None else GradientStats(norm=norm),
            nonfinite=value.taint is not None and value.leaf is None,
            repeats=len(box.calls),
        )

    def _name(self, box: _Box, value: Value, kind: NodeKind) -> str | None:
        if kind == "input" and value.inputs and not value.site.library:
            return shorten(naming.text_of(value))
        return None if box.is_inner else naming.name_of(value)

    def _progress(self, box: _Box) -> Progress:
        if self._backward and self._backward.failed_node in box.nodes:
            return "failed"
        if any(node.freed for node in box.nodes):
            return "freed"
        if any(node.ran for node in box.nodes):
            return "ran"
        if box.value is not None and not box.value.requires_grad:
            return "no-gradient"
        unlisted = self._backward and not self._backward.nodes and self._backward.error is None
        return "ran" if unlisted else "pending"

    def _place(self, value: Value) -> int:
        key = value.site, naming.module_of(value)
        if key not in self._places:
            self._places[key] = len(self._place_list)
            self._place_list.append(replace(self._place_of_site(value.site), module=key[1]))
        return self._places[key]


def _worth_drawing(starts: list[Value], others: list[Value], extra: set[Value]) -> list[Value]:
    """All that has gradients, and of the rest what follows a cut. Data loading is one input node."""
    everything = ancestors(
        [*starts, *others], lambda value: value.leaf is None or not value.leaf.name or value in extra
    )
    downstream = set(extra)
    for value in sorted(everything, key=lambda value: value.serial):
        if value.requires_grad or any(source in downstream for source in value.inputs):
            downstream.add(value)

    def shows_inputs(value: Value) -> bool:
        if value.first_node != NO_NODE or value in extra:
            return True
        same_step = any(source in downstream and source.step == value.step for source in value.inputs)
        return same_step and not (value.leaf and value.leaf.optimizer)

    return ancestors([*starts, *others], shows_inputs)


def _rank(value: Value) -> tuple[bool, int]:
    """Of several calls in one box, the first that has a gradient stands for all."""
    return not value.requires_grad, value.serial


def _kind(value: Value, has_drawn_inputs: bool) -> NodeKind:
    if value.first_node != NO_NODE:
        return "untraced" if value.op is operators.OUTSIDE else "operation"
    if value.leaf is not None and (value.leaf.is_parameter or value.leaf.optimizer):
        return "parameter"
    if not has_drawn_inputs:
        return "input"
    return "cut" if any(source.requires_grad for source in value.inputs) else "operation"


def _module(value: Value, kind: NodeKind) -> str | None:
    if kind == "parameter" and value.leaf and value.leaf.module:
        return value.leaf.module.name or value.leaf.module.kind
    return None if value.op is operators.OUTSIDE else naming.module_of(value)


def saved_name(saved: Saved, call: Value | None) -> str | None:
    """What the user calls a saved tensor."""
    if saved.leaf is not None and saved.leaf.name:
        return saved.leaf.name
    owner = saved_value(saved, call)
    return (owner and naming.name_of(owner)) or next(iter(saved.names), None)


def saved_value(saved: Saved, call: Value | None) -> Value | None:
    """The call's result or operand that a saved tensor is."""
    if call is None:
        return None
    if saved.slot.startswith("result"):
        return call if saved.shape == tuple(call.shape) else None
    if saved.leaf is not None:
        return next((source for source in call.inputs if source.leaf is saved.leaf), None)
    exact = [value for value in (*call.inputs, call) if saved.address and value.address == saved.address]
    # What is known to lie elsewhere is the call's own, as dropout's mask is.
    unknown = (source for source in call.inputs if not (saved.address and source.address))
    alike = [source for source in unknown if tuple(source.shape) == saved.shape and source.leaf is None]
    return exact[0] if exact else alike[0] if len(alike) == 1 else None


def _saved(saved: Saved, call: Value | None) -> SavedTensor:
    return SavedTensor(
        slot=saved.slot,
        name=saved_name(saved, call),
        shape=saved.shape,
        bytes=saved.bytes,
        saved_version=saved.version if saved.expected is None else saved.expected,
        current_version=saved.version,
        freed=saved.freed,
    )
