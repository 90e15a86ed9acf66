"""The computation graph as views draw it: one node per call of a torch function."""

from typing import Literal

from msgspec import Struct

from gradviz.model.places import Place

NodeKind = Literal["operation", "parameter", "input", "cut", "untraced"]
Progress = Literal["no-gradient", "pending", "ran", "failed", "freed"]


class SavedTensor(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A tensor that a node keeps for backward. `slot` is PyTorch's name for it, e.g. "mat2"."""

    slot: str
    name: str | None = None
    shape: tuple[int, ...] | None = None
    bytes: int | None = None
    saved_version: int | None = None
    current_version: int | None = None
    freed: bool = False


class GradientStats(Struct, frozen=True, kw_only=True):
    """The gradient that arrived at a node. `norm` is null when it is not finite."""

    norm: float | None


class Node(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A forward call, a tensor from outside, or a backward node whose forward was not traced.

    `progress` tells how far backward got: it "ran" here, "failed" here, had not got here
    ("pending"), or an earlier backward had "freed" this node. `place` indexes `Graph.places`.
    `module` is a dotted path. `repeats` above 1 means that so many calls were merged into this one:
    like calls or, if it is `folded`, different ones that did not fit one by one.
    """

    id: int
    kind: NodeKind
    op: str
    progress: Progress
    name: str | None = None
    place: int | None = None
    module: str | None = None
    step: int | None = None
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    device: str | None = None
    backward: tuple[str, ...] = ()
    saved: tuple[SavedTensor, ...] = ()
    gradient: GradientStats | None = None
    nonfinite: bool = False
    repeats: int = 1
    folded: bool = False


class Edge(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A tensor going forward from `source` to `target`.

    `carrier` names the variable when the edge takes an old graph into a new backward pass.
    `detached` edges carry values but no gradient.
    """

    source: int
    target: int
    shape: tuple[int, ...] | None = None
    carrier: str | None = None
    detached: bool = False


class Graph(Struct, frozen=True, kw_only=True):
    """Nodes in the order they ran. Merged nodes can make cycles. Only older traces have `omitted` any."""

    nodes: tuple[Node, ...]
    edges: tuple[Edge, ...]
    places: tuple[Place, ...]
    root: int | None = None
    omitted: int = 0
