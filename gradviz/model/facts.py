"""The observations that capture hands to the rules. They describe; they do not judge."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass
from typing import Literal, final

from msgspec import Struct

from gradviz.model.census import Census, Exhaustion
from gradviz.model.experiments import Experiment
from gradviz.model.fingerprints import Fingerprinted
from gradviz.model.records import Document, Holding, Leaf, OptimizerRecord, Site, Taint, Value, Write
from gradviz.model.setup import Described
from gradviz.model.steps import Detail, Glance, StepSummary
from gradviz.model.training import Outlier, TrainingFact


@final
class Saved(Struct, eq=False, gc=False):
    """A tensor that a backward node keeps. `expected` is set when its version no longer matches."""

    slot: str
    freed: bool = False
    shape: tuple[int, ...] | None = None
    bytes: int | None = None
    storage: int = 0
    version: int | None = None
    expected: int | None = None
    address: int = 0
    leaf: Leaf | None = None
    names: tuple[str, ...] = ()
    writes: tuple[Write, ...] = ()


@final
class BackwardNode(Struct, eq=False, gc=False):
    """A node of the backward graph. `value` is the forward call that made it, if that was traced.

    `incoming` is the norm of the gradient that reached it, and `outgoing` that of what it sent to
    each child. `freed` means that this was so before the pass began.

    Nothing that it holds leads back to it, so Python's collector is spared a graph's many nodes.
    """

    number: int
    name: str
    children: list[BackwardNode | None] = []
    value: Value | None = None
    leaf: Leaf | None = None
    saved: tuple[Saved, ...] = ()
    freed: bool = False
    ran: bool = False
    incoming: float | None = None
    outgoing: tuple[float | None, ...] = ()

    def __repr__(self) -> str:  # the default would print the whole graph
        return f"<BackwardNode {self.number}: {self.name}>"


@final
class EarlierPass(Struct, frozen=True):
    """What is remembered of a finished backward pass. `clock` is the next node number after it."""

    site: Site
    step: int
    clock: int
    retained: bool
    accumulates: bool
    numbers: Container[int]
    turn: int = 0


@final
class BackwardPass(Struct, eq=False, kw_only=True):
    """A call of `backward`, or of `autograd.grad` if it does not `accumulate` into `.grad`.

    A pass that is due only `Detail.SUMMARY`, and that nothing sets apart, is not reported.

    `gradients` gives the norm of `.grad` afterwards for each leaf reached. `nodes` is filled in
    from `Detail.GRAPH` on, and on failure. `recent` and `escapes` are the calls since the last pass, and
    those among them that turned a tensor into Python or NumPy data. Nodes below `trace_clock` are
    older than the trace. A pass that was not `observed` is pieced together afterwards: there those
    nodes are older than the failing step, and `recurring` values are made anew in every step.

    Two passes have the same `turn` if no optimizer's update lies between them.
    From `Detail.GRAPH` on, it `may_be_tapped` if hooks or `retain_grad` can pass its gradients out.
    With `Detail.NODES`, it `is_given_zeros` if the gradients that it starts from are all zeros.
    A loss that has leapt may have an `outlier` among its data.
    """

    site: Site
    step: int
    turn: int = 0
    roots: tuple[Value, ...]
    accumulates: bool
    retained: bool
    nested: bool = False
    may_be_tapped: bool = False
    is_given_zeros: bool = False
    detail: Detail = Detail.GRADIENTS
    targets: tuple[Value, ...] = ()
    error: str | None = None
    loss: float | None = None
    loss_scale: float = 1.0
    reach: int = 0
    gradients: dict[Leaf, float] = {}
    nodes: list[BackwardNode] = []
    failed_node: BackwardNode | None = None
    earlier: tuple[EarlierPass, ...] = ()
    recent: list[Value] = []
    escapes: tuple[Value, ...] = ()
    trace_clock: int = 0
    observed: bool = True
    recurring: set[Value] = set()
    outlier: Outlier | None = None

    @property
    def trains(self) -> bool:
        """Whether it starts from a loss. `autograd.grad` does if it asks for parameters' gradients."""
        if self.nested or self.accumulates:
            return not self.nested
        return self.loss is not None and any(each.leaf and each.leaf.is_parameter for each in self.targets)


@final
class Precision(Struct, frozen=True):
    """A parameter narrower than float32: the `gap` between neighbouring numbers at its typical `size`."""

    dtype: str
    size: float
    gap: float


@final
class LeafUpdate(Struct):
    """What one update did with one leaf.

    `reused_from` is the step that had already used this gradient, and `lost_at` the place that
    cleared a gradient which nothing had used. `by_hand` means that `.grad` was assigned.
    `changed`, `ratio` and the learning `rate` are None unless sampled. A narrow leaf that did not change
    has its `precision`.
    """

    leaf: Leaf
    has_gradient: bool
    reused_from: int | None
    lost_at: Site | None
    by_hand: bool = False
    changed: bool | None = None
    ratio: float | None = None
    rate: float | None = None
    precision: Precision | None = None
    is_frozen: bool = False


@final
class Update(Struct, eq=False):
    """An optimizer step, or with no `optimizer` a hand-written update of one leaf.

    A step that only applied the gradients of passes too uneventful to report is not reported either.
    One that found no gradient at all has the `latest` calls before it. One that was measured has a
    `checksum` of the leaves that are replicated on other ranks.
    """

    site: Site
    step: int
    optimizer: OptimizerRecord | None
    leaves: list[LeafUpdate]
    latest: list[Value] = []
    checksum: float | None = None


@final
@dataclass(slots=True, eq=False)
class GradientDropped:
    """A gradient was cleared before any update had used it."""

    leaf: Leaf
    site: Site


@final
@dataclass(slots=True, eq=False)
class Distribution:
    """The range of a loss's operand and, along each axis, of its sums and of its exponentials' sums.

    Sums that the range alone shows to be pointless are left empty.
    """

    value: Value
    low: float
    high: float
    sums: tuple[tuple[float, float], ...] = ()
    exp_sums: tuple[tuple[float, float], ...] = ()


@final
@dataclass(slots=True, eq=False)
class Alignment:
    """CTC's samples: the frames that each has, and how many its target needs."""

    frames: tuple[int, ...]
    needed: tuple[int, ...]
    with_blank: tuple[int, ...]
    blank: int
    zero_infinity: bool

    @property
    def too_short(self) -> list[int]:
        return [i for i, (has, needs) in enumerate(zip(self.frames, self.needed, strict=True)) if has < needs]


@final
@dataclass(slots=True, eq=False)
class LossCall:
    """A call of one of torch's losses. `used_by` is the backward pass that followed, if any.

    `ignored_label` is set if every label is the one that the loss ignores.
    """

    value: Value
    prediction: Distribution
    target: Distribution | None
    class_axis: int
    reduction: str
    log_target: bool = False
    ignored_label: int | None = None
    alignment: Alignment | None = None
    used_by: BackwardPass | None = None


@final
@dataclass(slots=True, eq=False, kw_only=True)
class Damage:
    """Non-finite values have reached something that matters.

    "unapplied" is a gradient that no update went on to use, "reading" a loss that was only read
    out, and "error" an exception that they provoked. "withheld" is a training loss that the program
    kept from backward so many `times` in a row, and did not get over. "discarded" are gradients that it
    skipped or replaced, and then went on.
    """

    taint: Taint
    to: Literal[
        "loss", "gradient", "parameter", "buffer", "unapplied", "error", "reading", "withheld", "discarded"
    ]
    site: Site
    step: int
    names: tuple[str, ...] = ()
    value: Value | None = None
    backward: BackwardPass | None = None
    optimizer: OptimizerRecord | None = None
    losses: tuple[LossCall, ...] = ()
    error: str | None = None
    times: int = 1

    @property
    def is_harmless(self) -> bool:
        return self.to in ("reading", "discarded")


@final
@dataclass(slots=True, eq=False, kw_only=True)
class FailedCall:
    """A call other than backward raised. The rest describes the tensor that it would have written."""

    call: Value
    error: str
    observed: bool = True
    writes: bool = False
    target: Value | None = None
    base: Value | None = None
    is_leaf: bool = False
    view_kind: str | None = None
    overlapping: bool = False
    inference: bool = False
    last_write: Write | None = None


@final
@dataclass(slots=True, eq=False)
class Mutation:
    """A saved tensor had changed when backward used it, and PyTorch did not notice.

    With no `write`, the change came from outside torch, through the memory shared by `alias`.
    """

    backward: BackwardPass
    node: BackwardNode
    saved: Saved
    write: Write | None
    alias: Value | None = None


@final
@dataclass(slots=True, eq=False)
class Holder:
    """A variable that keeps graphs alive: those of `steps`, or `losses` that await a backward.

    Unless the count is `complete`, `steps` are only the latest of them. `latest` has the newest tensor
    of each call that it holds results of.
    """

    name: str
    newest: Value
    tensors: int
    steps: tuple[int, ...]
    losses: tuple[Value, ...]
    nodes: int
    bytes: int
    full: bool
    documents: tuple[Document, ...]
    complete: bool = True
    latest: tuple[tuple[Value, Holding], ...] = ()


@final
@dataclass(slots=True, eq=False)
class RetainedGraphs:
    """The variables that hold the graphs of several steps or forward passes."""

    step: int
    holders: list[Holder]


@final
@dataclass(slots=True, eq=False)
class NonfiniteState:
    """The names of the parameters and gradients that untraced code has left non-finite."""

    site: Site
    parameters: tuple[str, ...]
    gradients: tuple[str, ...]


@final
@dataclass(slots=True, eq=False)
class UnseenForward:
    """While a light trace rested, a loss was computed after the last `backward`, and is gone again.

    The program `has_exited` if it ended by an exception or by `exit`.
    """

    backward: Site
    step: int
    has_exited: bool


@final
@dataclass(slots=True, eq=False)
class End:
    """The traced code has ended.

    If it died of a `None`, `last_calls` are those since the last backward, and it did so at `site`.
    """

    steps: int
    site: Site | None = None
    last_calls: tuple[Value, ...] = ()


Fact = (
    StepSummary
    | Glance
    | Outlier
    | BackwardPass
    | Update
    | GradientDropped
    | LossCall
    | Damage
    | FailedCall
    | Mutation
    | RetainedGraphs
    | NonfiniteState
    | UnseenForward
    | Census
    | Exhaustion
    | End
    | TrainingFact
    | Experiment
    | Described
    | Fingerprinted
)
