"""Facts about the course of training, and about the calls that steer it."""

from collections.abc import Set
from dataclasses import dataclass, field
from typing import NamedTuple, final

from gradviz.model.experiments import Batch
from gradviz.model.records import Document, Leaf, ModuleRecord, OptimizerRecord, Site, Value


@final
@dataclass(slots=True, eq=False)
class Outlier:
    """Data that reaches `peak`, where `usual` is typical, in these `rows` or else in the whole batch.

    It `was_alone` if the next batch that was looked at was usual again.
    """

    source: Value
    user: Value
    rows: tuple[int, ...]
    peak: float
    usual: float
    batch: Batch | None = None
    was_alone: bool = False


@final
@dataclass(slots=True, eq=False)
class Spike:
    """The loss leapt from its `level` to above where it began."""

    step: int
    level: float
    peak: float
    outlier: Outlier | None = None
    is_over: bool = False
    peak_step: int = 0


@final
@dataclass(slots=True, eq=False)
class Objective:
    """What one optimizer descends, or several that replace one another, or an update by hand.

    The `losses` and `rates` are those of its `sampled` steps, which thin out; `count` counts all its steps.
    `root` is a loss of the pass at `descent`, and `chance` the number of classes if it is a plain mean over
    them. `moves` has the share by which its largest parameter changed, in each step that was measured.
    It `is_by_hand` if the program gives the optimizer gradients that no pass has put there.
    """

    optimizer: OptimizerRecord | None
    site: Site
    descent: Site
    leaves: Set[Leaf]
    count: int = 0
    sampled: list[int] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    rates: list[float | None] = field(default_factory=list)
    latest: float = 0.0
    is_finite: bool = True
    zero_since: int | None = None
    spikes: list[Spike] = field(default_factory=list)
    moves: dict[int, float] = field(default_factory=dict)
    root: Value | None = None
    chance: int | None = None
    is_by_hand: bool = False


@final
@dataclass(slots=True, eq=False)
class Review:
    """Training so far. It comes now and then, and when the trace ends."""

    objectives: list[Objective]
    steps: int
    is_final: bool


class Layer(NamedTuple):
    """A dropout or batch normalisation layer, and its mode before a switch."""

    module: ModuleRecord
    keeps_statistics: bool
    was_training: bool


@final
@dataclass(slots=True, eq=False)
class ModeSwitch:
    """A call of `train` or `eval`. Its module has these `layers` and, if it went to eval, these `leaves`."""

    site: Site
    step: int
    module: ModuleRecord
    training: bool
    layers: list[Layer]
    members: Set[ModuleRecord]
    leaves: Set[Leaf]


@final
@dataclass(slots=True, eq=False)
class Inference:
    """Without gradients, a result was compared with something, or dropout ran in a module in eval mode.

    It is reported the first time at each site, and ever more rarely after that.
    """

    value: Value


@final
@dataclass(slots=True, eq=False)
class DropoutSkipped:
    """With gradients on, dropout did nothing, as its module is in eval mode."""

    module: ModuleRecord


@final
@dataclass(slots=True, eq=False)
class Scheduler:
    """It is reported when it first steps, and kept up to date. `metrics` are the first that it was given.

    `began` is how many steps its optimizer had taken by then.
    """

    kind: str
    site: Site
    optimizer: OptimizerRecord
    settings: dict[str, float | str]
    began: int
    steps: int = 0
    metrics: list[float] = field(default_factory=list)


@final
@dataclass(slots=True, eq=False)
class StateLoaded:
    """An optimizer of these leaves was given saved moments."""

    site: Site
    optimizer: OptimizerRecord
    leaves: Set[Leaf]


@final
@dataclass(slots=True, eq=False)
class Scaled:
    """The program wrote a multiple of a parameter to it. If it `is_frozen`, it has never had a gradient."""

    site: Site
    step: int
    leaf: Leaf
    is_frozen: bool


@final
@dataclass(slots=True, eq=False)
class Activity:
    """Of the `units` of an activation, so many were `flat` on every sample in its last `looks`."""

    value: Value
    step: int
    units: int
    flat: int
    looks: int
    position: int = 0


@final
@dataclass(slots=True, eq=False)
class LayerOutput:
    """A call applied a parameter to data, and the root mean square of its result was `scale`.

    It is kept up to date with the `units` of the `activation` that follows, and how many of them were `flat`.
    """

    site: Site
    module: ModuleRecord | None
    leaf: Leaf
    step: int
    scale: float | None = None
    activation: str | None = None
    saturates: bool = False
    units: int = 0
    flat: int = 0


@final
@dataclass(slots=True, eq=False)
class Recomputed:
    """A checkpointed function did something else the second time. `site` is its checkpoint.

    `first` is the forward call that was repeated with other values, shapes or weights, if any. Before it, the
    second run may have `parted` from the first, at this call.
    """

    site: Site
    step: int
    first: Value | None
    parted: Site | None
    weights: tuple[Leaf, ...] = ()
    shape: tuple[int, ...] | None = None


@final
@dataclass(slots=True, eq=False)
class NonLeafRefused:
    """An optimizer was given a tensor that is no leaf."""

    site: Site
    error: str
    value: Value
    names: tuple[str, ...]


@final
@dataclass(slots=True, eq=False)
class ReductionUnfinished:
    """DistributedDataParallel was still waiting for the gradients of these leaves, of all the `trained`."""

    site: Site
    error: str
    leaves: list[Leaf]
    trained: list[Leaf]
    documents: tuple[Document, ...]


TrainingFact = (
    Review
    | ModeSwitch
    | Inference
    | DropoutSkipped
    | Scheduler
    | StateLoaded
    | Scaled
    | Activity
    | LayerOutput
    | Recomputed
    | NonLeafRefused
    | ReductionUnfinished
)
