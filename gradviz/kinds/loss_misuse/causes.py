"""Compares what a loss was given with what it expects."""

import math
from enum import Enum, auto
from itertools import islice
from typing import NamedTuple

from gradviz.analysis import lineage
from gradviz.kinds.loss_misuse.broadcasts import crosses
from gradviz.model.facts import Alignment, Distribution, LossCall
from gradviz.model.findings import Severity
from gradviz.model.operators import Trait
from gradviz.model.records import Value

_TOLERANCE = 0.02


class Flaw(Enum):
    SWAPPED = auto()
    BATCH_AS_CLASSES = auto()
    LOGS_OVER_OTHER_AXIS = auto()
    SCORES_OVER_OTHER_AXIS = auto()
    PROBABILITIES_FOR_LOGS = auto()
    PROBABILITIES_FOR_SCORES = auto()
    SCORES_FOR_LOGS = auto()
    CLASSES_LAST = auto()
    PLAIN_TARGET = auto()
    LOG_TARGET = auto()
    TARGET_RANGE = auto()
    BLANK_IN_TARGET = auto()
    DROPPED_SAMPLES = auto()
    BROADCAST = auto()


class Misuse(NamedTuple):
    """`prepared` gave the input its wrong form. The classes are on `axis`, not on `normalised`.

    `also` are later calls that broadcast the same tensor, or what came of it. Those that are
    `evaluated` broadcast too, without a graph.
    """

    flaw: Flaw
    prepared: Value | None = None
    severity: Severity = "error"
    axis: int = 1
    normalised: int = 0
    also: tuple[Value, ...] = ()
    evaluated: tuple[Value, ...] = ()


def of_call(loss: LossCall) -> Misuse | None:
    op, given, target = loss.value.op, loss.prediction, loss.target
    if math.isnan(given.low) or (target is not None and math.isnan(target.low)):
        return None
    if op.has(Trait.DISTANCE_LOSS):
        if target is None or not crosses(given.value, target.value):
            return None
        is_pairwise = loss.reduction == "none" and len(given.value.shape) == len(target.value.shape)
        return None if is_pairwise else Misuse(Flaw.BROADCAST)
    misuse = target and (_judge_order(loss, target) or _judge_batch_as_classes(loss, target))
    if misuse is None and op.has(Trait.TAKES_LOG_PROBABILITIES):
        misuse = _judge_log_probabilities(loss)
    elif misuse is None and op.has(Trait.TAKES_SCORES):
        misuse = _judge_scores(loss)
    return misuse or (target and _judge_target(loss, target))


def _axes(ranges: tuple[tuple[float, float], ...], value: Value) -> list[int]:
    """The axes along which every sum is 1."""
    tolerance = _TOLERANCE * (1 if "32" in str(value.dtype) or "64" in str(value.dtype) else 3)
    return [axis for axis, (low, high) in enumerate(ranges) if abs(low - 1) < tolerance > abs(high - 1)]


def _judge_order(loss: LossCall, target: Distribution) -> Misuse | None:
    """Labels come first and the model's output second. `kl_div` is used that way round on purpose."""
    given = loss.prediction
    are_labels = not given.value.requires_grad and {given.low, given.high} <= {0, 1}
    takes_labels_last = loss.value.op.has(Trait.TAKES_SCORES, Trait.BINARY_LOSS)
    return Misuse(Flaw.SWAPPED) if takes_labels_last and are_labels and target.value.requires_grad else None


def _judge_batch_as_classes(loss: LossCall, target: Distribution) -> Misuse | None:
    """Ranking losses also take a softmax over one score per item, but their target is a distribution."""
    given = loss.prediction.value
    if not loss.value.op.has(Trait.CROSS_ENTROPY) or len(given.shape) != 1:
        return None
    one_score_each = tuple(lineage.producer(given).shape) == (*given.shape, 1)
    is_binary = (target.low, target.high) == (0, 1) and bool(target.sums) and target.sums[0][0] >= 2
    return Misuse(Flaw.BATCH_AS_CLASSES, severity="warning") if one_score_each and is_binary else None


def _judge_log_probabilities(loss: LossCall) -> Misuse | None:
    given, maker = loss.prediction, lineage.producer(loss.prediction.value)
    axes = _axes(given.exp_sums, given.value)
    any_axis = loss.value.op.has(Trait.DIVERGENCE)  # it is elementwise, so the target shows the axis
    wanted = _axes(loss.target.sums, loss.target.value) if any_axis and loss.target else [loss.class_axis]
    if not given.exp_sums or set(axes) & set(wanted) or (any_axis and axes and not wanted):
        return None
    axis = wanted[-1] if wanted else len(given.value.shape) - 1
    if axes and maker.op.has(Trait.GIVES_LOGS):
        return Misuse(Flaw.LOGS_OVER_OTHER_AXIS, maker, axis=axis, normalised=axes[0])
    if _axes(given.sums, given.value) or maker.op.has(Trait.PLAIN_SOFTMAX, Trait.SIGMOID):
        return Misuse(Flaw.PROBABILITIES_FOR_LOGS, maker if maker.inputs else None)
    # Focal weights, priors and slices of real log-probabilities are deliberate.
    unmixed = lineage.walk([given.value], lambda value: not value.op.has(Trait.MIXING))
    nearby = {trait for value in islice(unmixed, 32) for trait in value.op.traits}
    if Trait.SOFTMAX in nearby or (given.high <= 0 and Trait.MIXING not in nearby):
        return None
    return Misuse(Flaw.SCORES_FOR_LOGS, axis=axis)


def _judge_scores(loss: LossCall) -> Misuse | None:
    given, target, maker = loss.prediction, loss.target, lineage.producer(loss.prediction.value)
    if maker.op.has(Trait.PLAIN_SOFTMAX, Trait.SIGMOID):
        return Misuse(Flaw.PROBABILITIES_FOR_SCORES, maker)
    if not loss.value.op.has(Trait.CROSS_ENTROPY):
        return None
    if any(given.value.shape[axis] > 1 for axis in _axes(given.sums, given.value)):
        return Misuse(Flaw.PROBABILITIES_FOR_SCORES)
    axes = _axes(given.exp_sums, given.value)
    if maker.op.has(Trait.LOG_SOFTMAX) and axes and loss.class_axis not in axes:
        return Misuse(Flaw.SCORES_OVER_OTHER_AXIS, maker, normalised=axes[0])
    if target is None or len(given.value.shape) < 3:
        return None
    # A linear layer puts its features last, which is not where the loss looks for classes.
    soft = _axes(target.sums, target.value)
    are_last = (given.value.op.has(Trait.LINEAR) and not target.sums) or (soft and 1 not in soft)
    return Misuse(Flaw.CLASSES_LAST) if are_last else None


def _judge_target(loss: LossCall, target: Distribution) -> Misuse | None:
    op = loss.value.op
    if loss.log_target:
        return Misuse(Flaw.PLAIN_TARGET) if target.low >= 0 and _axes(target.sums, target.value) else None
    if op.has(Trait.TAKES_LABELS) or "int" in str(target.value.dtype):
        return None
    if target.low >= -1e-3 and not (op.has(Trait.BINARY_LOSS) and target.high > 1.001):
        return None
    holds_logs = op.has(Trait.DIVERGENCE) and _axes(target.exp_sums, target.value)
    return Misuse(Flaw.LOG_TARGET if holds_logs else Flaw.TARGET_RANGE)


def of_alignment(alignment: Alignment | None) -> Misuse | None:
    if alignment is None:
        return None
    if alignment.with_blank:
        return Misuse(Flaw.BLANK_IN_TARGET)
    short, samples = len(alignment.too_short), len(alignment.frames)
    if not short or not alignment.zero_infinity:
        return None
    return Misuse(Flaw.DROPPED_SAMPLES, severity="note" if 2 * short <= samples or samples < 3 else "warning")
