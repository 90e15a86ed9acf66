"""What a deep trace found by experiment on copies of a step. Like all facts, these do not judge."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, final

from gradviz.model.records import Leaf, Site, Value


class Batch(NamedTuple):
    """The dataset's row for each sample, or None, and the rows `beneath` it if the dataset is a `Subset`.

    It `is_loaded` by a `DataLoader`, or else picked by indices. If it `is_stacked`, its samples are known to
    lie along the first axis, in this order.
    """

    rows: tuple[int | None, ...]
    beneath: tuple[int, ...] | None
    is_loaded: bool
    is_stacked: bool


@final
@dataclass(slots=True, eq=False, kw_only=True)
class FunctionTested:
    """What a custom Function's `backward` gave for one operand, against finite differences of its `forward`.

    `measured` and `claimed` are the two slopes along the direction in which they differ most, and `error` is
    their relative distance over all directions. `factor` is set if one is the same multiple of the other
    throughout. It `passes_on` the gradient that it is given, whole or in part.
    It `jumps` if `forward` rounds or thresholds, and `limits` if `backward` alone clamps.
    A `forward` that computes outside torch `was_called` again; any other was played in float64.
    """

    call: Value
    returned_by: Value | None
    position: int
    leaf: Leaf | None
    measured: float
    claimed: float
    error: float
    rounding: float
    was_called: bool = False
    factor: float | None = None
    is_missing: bool = False
    is_flat: bool = False
    is_identity: bool = False
    passes_on: bool = False
    jumps: bool = False
    limits: bool = False
    differs_only_where_flat: bool = False


class Slopes(NamedTuple):
    """Of a whole loss, along one direction of the parameters. So much of the difference arises `here`."""

    measured: float
    claimed: float
    here: float


@final
@dataclass(slots=True, eq=False, kw_only=True)
class HookTested:
    """A hook changed the gradient of a `tensor`, by this `call`.

    The `cosine` is between the two gradients, if neither is 0. It `projects` if it only took a part away,
    and `is_simple` if it used neither another tensor nor a product of matrices.
    There are no `slopes` where a part of the loss cannot be played in float64.
    """

    call: Value
    name: str
    tensor: Value
    slopes: Slopes | None
    cosine: float | None
    keeps_signs: bool
    projects: bool
    draws: bool
    is_simple: bool
    returns_nothing: bool


@final
@dataclass(slots=True, eq=False, kw_only=True)
class WriteTested:
    """A `call` that autograd does not see changed a computed `tensor`, and how it moves with the parameters.

    `error` is the relative size of the latter change. It `jumps` if it rounds, clamps or decides, and the
    tensor `is_replaced` if its new values are not made from the old.
    """

    call: Value
    tensor: Value
    slopes: Slopes | None
    error: float
    jumps: bool
    differs_only_where_flat: bool
    is_replaced: bool


@final
@dataclass(slots=True, eq=False, kw_only=True)
class DerivativeTested:
    """A derivative that was taken without `create_graph` reaches a loss.

    Along one direction of the `leaves`, the loss has the `measured` slope. Backward gives the `claimed` one
    and, with `create_graph`, the `mended` one. `error` is the relative distance between the two gradients.
    """

    call: Value
    backward: Site
    leaves: tuple[Leaf, ...]
    measured: float
    claimed: float
    mended: float
    error: float


@final
@dataclass(slots=True, eq=False, kw_only=True)
class SamplesMixed:
    """After `call`, some elements depend both on one `sample` of the `data` and on the others.

    `reshaped_by` had put them where no axis tells them apart. `evidence` is why the data's `axis` is taken
    for the batch; plain `rows` could also be one sequence, or one set.
    The `operand` of the call had that axis at `operand_axis`. The mixed values go on to
    a `layer`, or else to one of torch's losses, and the loss may still get a `row_per_sample`.
    Attention `is_aimed` at the batch if the samples have no sequence, or other attention runs along that.
    """

    call: Value
    data: Value
    axis: int
    size: int
    sample: int
    evidence: Literal["loader", "indices", "shift", "targets", "rows"]
    operand: tuple[int, ...]
    operand_axis: int | None
    reshaped_by: Value | None
    change: float
    uses_parameters: bool
    is_reduced: bool
    layer: bool
    row_per_sample: bool
    is_aimed: bool = False
    leaves: tuple[Leaf, ...]


@final
@dataclass(slots=True, eq=False, kw_only=True)
class FutureSeen:
    """Changing the `data` from one `position` on changed a scored prediction at an `earlier` one.

    The targets are the data `shift`ed by so many positions, or else a causal mask or padding is the `sign`
    that the model is meant to be causal. `call` is where the change moved back. If it applies a `mask`,
    `mask_adds` is the largest size of what that adds to the scores, where that is finite.
    It `is_sampled` if noise with no time axis is mixed in further on. It may go `through` integers: a
    `choice` of the model's, a `shift` of the input that goes into a layer, or else the input's `layout`.
    """

    call: Value
    data: Value
    axis: int
    size: int
    position: int
    earlier: int
    change: float
    shift: int | None
    sign: Value | None
    is_masked: bool
    mask: Value | None
    mask_adds: float | None
    is_sampled: bool
    through: Literal["choice", "shift", "layout"] | None = None


class Term(NamedTuple):
    """A part of a loss, and the norm of the gradient that it gives to each leaf."""

    call: Value
    value: float
    norms: dict[Leaf, float]


@final
@dataclass(slots=True, eq=False)
class LossSplit:
    """`cosines` has the angle between the gradients of each pair of terms, on the leaves that they share."""

    step: int
    backward: Site
    terms: list[Term]
    cosines: dict[tuple[int, int], float]


@final
@dataclass(slots=True, eq=False)
class BadSamples:
    """These samples hold non-finite values or, with others of the batch in their place, none were born.

    The only sample of a batch is named untested. `first_step` is that of the finding, whose values may have
    lain in the data since an earlier step.
    """

    first_step: int
    step: int
    samples: tuple[int, ...]
    batch: Batch
    is_in_data: bool


@final
@dataclass(slots=True, eq=False)
class BornEagerly:
    """Compiled code was run eagerly on copies, and this `call`, or its derivative, made NaN or Inf."""

    step: int
    call: Value
    is_backward: bool
    is_nan: bool


@final
@dataclass(slots=True, eq=False)
class Replayed:
    """A step was played again, and agreed with the real one."""

    step: int
    is_exact: bool


Experiment = (
    FunctionTested
    | HookTested
    | WriteTested
    | DerivativeTested
    | SamplesMixed
    | FutureSeen
    | LossSplit
    | BadSamples
    | BornEagerly
    | Replayed
)
