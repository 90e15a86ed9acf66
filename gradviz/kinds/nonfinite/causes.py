"""Tells why a call, its derivative or an update gave NaN or Inf."""

import math

from gradviz import operators
from gradviz.analysis import lineage
from gradviz.kinds.nonfinite.births import ENTRIES, Birth
from gradviz.kinds.nonfinite.origins import Origin, Reason
from gradviz.model.facts import Damage
from gradviz.model.operators import Trait
from gradviz.model.records import NO_NODE, Sample, Taint, Value

_SLOPES = {
    Trait.LOG: Origin.LOG_SLOPE,
    Trait.DIVERGENCE: Origin.TARGET_SLOPE,
    Trait.HAS_DIVISOR: Origin.DIVISION_SLOPE,
    Trait.ARC: Origin.ARC_SLOPE,
    Trait.POLAR: Origin.POLAR_SLOPE,
    Trait.SPECTRAL: Origin.EQUAL_EIGENVALUES,
    Trait.EXPONENTIAL: Origin.EXP_SLOPE,
    Trait.ALIGNING_LOSS: Origin.LARGE_SCORES,
    Trait.LENGTH: Origin.LENGTH_SLOPE,
    Trait.SPREAD: Origin.LENGTH_SLOPE,
}
_AT_ZERO = {
    Origin.LOG_SLOPE,
    Origin.TARGET_SLOPE,
    Origin.DIVISION_SLOPE,
    Origin.LENGTH_SLOPE,
    Origin.ROOT_SLOPE,
}
_ONLY_OVERFLOW = (
    *(Trait.SUM, Trait.MULTIPLICATION, Trait.LAYER, Trait.MATRIX_PRODUCT, Trait.CAST, Trait.DISTANCE_LOSS),
    *(Trait.EXPONENTIAL, Trait.HYPERBOLIC),
)
"""These are defined for all finite operands, and so are their derivatives."""
TINY = 1e-3


def of_birth(birth: Birth, damage: Damage) -> Reason:
    stop = birth.stop
    if birth.phase == "input":
        return Reason(of_arrival(stop))
    if stop.value.op is operators.OUTSIDE:
        return Reason(Origin.UNTRACED)
    if stop.written_out:
        return Reason(Origin.CONSTANT)
    if birth.phase == "update" and stop.value.op is operators.OPTIMIZER_STEP:
        return Reason(_of_update(stop, damage.optimizer.settings if damage.optimizer else {}))
    if ignored_label(stop, damage) is not None:
        return Reason(Origin.ALL_IGNORED)
    # With no node, it is a line of a hand-written backward.
    return _of_derivative(stop) if birth.phase == "backward" and stop.node else Reason(_of_call(stop))


def ignored_label(stop: Taint, damage: Damage) -> int | None:
    """The label of a batch that has only ignored ones, if this is the mean of its loss."""
    call = stop.value
    is_mean = call.op.has(Trait.HAS_DIVISOR) and call.inputs and stop.has_nan and stop.node is None
    summed = (
        lineage.past(call.inputs[0], lambda op: op.has(Trait.SUM, Trait.VIEW, Trait.CAST))
        if is_mean
        else call
    )
    return next((loss.ignored_label for loss in damage.losses if loss.value is summed), None)


def of_arrival(arrival: Taint) -> Origin:
    value, op = arrival.value, arrival.value.op
    if is_exchanged(value):
        return Origin.WRITTEN_UNSEEN
    if any(each.op.has(Trait.UNINITIALISED) and math.prod(each.shape) for each in (value, *value.inputs)):
        return Origin.UNINITIALISED
    if lineage.is_parameter(value):
        return Origin.WEIGHTS_LATER if arrival.step else Origin.WEIGHTS_AT_START
    is_opaque = op is operators.OUTSIDE or (op.has(Trait.CUSTOM) and not value.inputs)
    if is_opaque and value.first_node != NO_NODE:
        return Origin.UNTRACED
    # `torch.load` and a data loader's workers give an empty tensor a storage that is already filled.
    is_data = op in ENTRIES or op.has(Trait.FROM_PYTHON, Trait.UNINITIALISED, Trait.ADOPTS_STORAGE)
    is_of_forgotten_data = op.view and not value.inputs  # the records of old rounds are cut loose
    return Origin.DATA if is_data or is_of_forgotten_data else Origin.WRITTEN_UNSEEN


def is_exchanged(value: Value) -> bool:
    collectives = ("distributed_c10d.py", "_functional_collectives.py")
    is_collective = any(frame.code.co_filename.endswith(collectives) for frame in value.site.library)
    return is_collective or operators.exchanges(value.op)


def dtype_of(stop: Taint) -> str:
    return stop.bad.dtype if stop.bad else str(stop.value.dtype).removeprefix("torch.")


def _of_call(stop: Taint) -> Origin:
    has, nan, at = stop.value.op.has, stop.has_nan, [sample.at for sample in stop.samples]
    if any(0 in sample.shape for sample in stop.samples):
        return Origin.EMPTY
    if stop.parent is not None:
        return _of_infinity(stop)
    source = (stop.value.inputs or [stop.value])[0].op
    in_softmax = not stop.inner or operators.operator(stop.inner).has(Trait.SOFTMAX_KERNEL)
    divides_by_zero = has(Trait.HAS_DIVISOR) and (0 in at or None in at or not at)
    likeliest_first = {
        Origin.LOG_OF_SOFTMAX: has(Trait.LOG) and not nan and source.has(Trait.PLAIN_SOFTMAX),
        Origin.LOG_OF_SIGMOID: has(Trait.LOG) and not nan and source.has(Trait.SIGMOID),
        Origin.LOG_OF_NEGATIVE if nan else Origin.LOG_OF_ZERO: has(Trait.LOG),
        Origin.DETERMINANT: has(Trait.LOG_DETERMINANT),
        Origin.ROOT_OF_NEGATIVE if nan else Origin.ROOT_OF_ZERO: has(Trait.ROOT),
        Origin.ZERO_BY_ZERO if nan else Origin.BY_ZERO: divides_by_zero,
        Origin.ARC: has(Trait.ARC),
        Origin.POWER_OF_NEGATIVE: has(Trait.POWER) and nan,
        Origin.POWER_OF_ZERO: has(Trait.POWER) and at[:1] == [0],
        Origin.SPREAD: has(Trait.SPREAD) and nan and not any(map(_is_huge, stop.samples)),
        Origin.ALL_IGNORED: has(Trait.CLASS_LOSS) and nan,
        Origin.UNALIGNED: has(Trait.ALIGNING_LOSS),
        Origin.NEGATIVE_TARGET: has(Trait.DIVERGENCE) and all((s.low or 0) < 0 for s in stop.samples[1:2]),
        Origin.MASKED_ROW: has(Trait.ATTENTION) and nan and in_softmax,
        Origin.ZERO_LENGTH: has(Trait.UNIT_LENGTH),
    }
    return next((origin for origin, fits in likeliest_first.items() if fits), _overflow(stop))


def _of_infinity(stop: Taint) -> Origin:
    has = stop.value.op.has
    if has(Trait.SOFTMAX, Trait.ATTENTION):
        is_positive = any(sample.at == math.inf for sample in stop.samples)
        return Origin.INFINITE_SCORE if is_positive else Origin.MASKED_ROW
    if has(Trait.PRODUCT):
        return Origin.ZERO_TIMES_INF if has(Trait.MULTIPLICATION) else Origin.INF_BY_INF
    return Origin.INFINITE_OPERAND


def _overflow(stop: Taint) -> Origin:
    if stop.value.op.has(Trait.EXPONENTIAL, Trait.HYPERBOLIC) and stop.node is None:
        return Origin.EXP
    is_half, has = dtype_of(stop) == "float16", stop.value.op.has
    is_large = any(_largest(sample) > (200 if is_half else 1e9) for sample in stop.samples)
    has_outgrown = not stop.has_nan and has(Trait.MIXING, Trait.ARITHMETIC, Trait.MAGNITUDE)
    if not (is_large or has_outgrown or has(*_ONLY_OVERFLOW)):
        return Origin.UNKNOWN
    return Origin.HALF_OVERFLOW if is_half else Origin.OVERFLOW


def _of_derivative(stop: Taint) -> Reason:
    has, own = stop.value.op.has, stop.value.taint
    if stop.parent is not None:
        is_impossible = not stop.parent.has_nan and has(Trait.ADDS_EXPONENTIALS)
        return Reason(Origin.ALL_IMPOSSIBLE if is_impossible else Origin.MASKED_LATE)
    slope = next((origin for trait, origin in _SLOPES.items() if has(trait)), None)
    if has(Trait.ROOT) or (has(Trait.POWER) and not any(map(_is_huge, stop.samples))):
        slope = Origin.NO_SLOPE if own and own.has_nan else Origin.ROOT_SLOPE
    if slope in _AT_ZERO and stop.samples and not any(map(_is_near_zero, stop.samples)):
        slope = None
    if slope is None:
        return Reason(Origin.OWN_BACKWARD if has(Trait.CUSTOM) else _overflow(stop))
    is_unused = stop.has_nan and (arrived := gradient_of(stop)) is not None and arrived.at == 0
    return Reason(slope, (own and own.healed_by) or stop.masked_by) if is_unused else Reason(slope)


def gradient_of(stop: Taint) -> Sample | None:
    return next((sample for sample in stop.samples if sample.label == "gradient"), None)


def _of_update(stop: Taint, settings: dict[str, float | bool]) -> Origin:
    eps = settings.get("eps")
    if not math.isfinite(settings.get("lr", 0.0)):
        return Origin.BAD_RATE
    if stop.bad and stop.bad.dtype == "float16" and eps is not None and eps < 1e-7:
        return Origin.HALF_EPS
    if settings.get("centered"):
        return Origin.CENTERED
    if eps == 0:
        return Origin.ZERO_EPS
    if not stop.samples:
        return Origin.UNREAD_UPDATE
    return Origin.UPDATE if all(math.isfinite(sample.at or 0) for sample in stop.samples) else Origin.STATE


def _is_huge(sample: Sample) -> bool:
    return _largest(sample) > 1e9


def _largest(sample: Sample) -> float:
    return max(abs(sample.low or 0.0), abs(sample.high or 0.0))


def _is_near_zero(sample: Sample) -> bool:
    if sample.at is not None:
        return abs(sample.at) < TINY and sample.label != "gradient"
    return (sample.low or 0.0) < TINY and (sample.high or 0.0) > -TINY and sample.label != "gradient"
