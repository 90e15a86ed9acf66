"""Compares what a loss was given with what it expects."""

import math
from typing import NamedTuple

from gradviz import operators
from gradviz.analysis import lineage, naming, words
from gradviz.model.facts import Alignment, BackwardPass, LossCall
from gradviz.model.findings import Severity
from gradviz.model.records import Value

_TOLERANCE = 0.02
_WANT_LOG_PROBABILITIES = ("nll_loss", "ctc_loss", "kl_div")
_WANT_LOGITS = ("cross_entropy", "binary_cross_entropy_with_logits", "multilabel_soft_margin_loss")
_LOGARITHMS = ("log_softmax", "log", "logsumexp", "log_sigmoid", "logsigmoid")


class Misuse(NamedTuple):
    """`problem` completes "the loss ...". `prepared` is the call that gave its input the wrong form."""

    tag: str
    problem: str
    evidence: str
    cure: str
    prepared: Value | None = None
    severity: Severity = "error"
    axis: int = 1


def of_call(loss: LossCall) -> Misuse | None:
    family, given, target = loss.value.op.family, loss.prediction, loss.target
    if math.isnan(given.low) or (target is not None and math.isnan(target.low)):
        return None
    if family in operators.DISTANCE_LOSSES:
        crossed = target is not None and _crosses(given.value, target.value)
        pairwise = (
            target is not None
            and loss.reduction == "none"
            and len(given.value.shape) == len(target.value.shape)
        )
        return of_broadcast(given.value, target.value) if target and crossed and not pairwise else None
    name = words.code(naming.operand_text(loss.value, given.value))
    if misuse := _judge_order(loss, name) or _judge_batch_as_classes(loss, name):
        return misuse
    if family in _WANT_LOG_PROBABILITIES:
        return _judge_log_probabilities(loss, name) or _judge_target(loss)
    return (_judge_logits(loss, name) if family in _WANT_LOGITS else None) or _judge_target(loss)


def _axes(ranges: tuple[tuple[float, float], ...], value: Value) -> list[int]:
    """The axes along which every sum is 1."""
    tolerance = _TOLERANCE * (1 if "32" in str(value.dtype) or "64" in str(value.dtype) else 3)
    return [axis for axis, (low, high) in enumerate(ranges) if abs(low - 1) < tolerance > abs(high - 1)]


def _judge_order(loss: LossCall, name: str) -> Misuse | None:
    """Labels come first and the model's output second. `kl_div` is used that way round on purpose."""
    given, target = loss.prediction, loss.target
    if loss.value.op.family not in (*_WANT_LOGITS, "binary_cross_entropy") or target is None:
        return None
    if given.value.requires_grad or not target.value.requires_grad or not {given.low, given.high} <= {0, 1}:
        return None
    output = words.code(naming.operand_text(loss.value, target.value))
    evidence = f"{name} looks like labels and has no graph, while the target {output} has one"
    return Misuse(
        "swapped", "was given its two arguments in the wrong order", evidence, "pass the prediction first"
    )


def _judge_batch_as_classes(loss: LossCall, name: str) -> Misuse | None:
    """Ranking losses also take a softmax over one score per item, but their target is a distribution."""
    given, target = loss.prediction.value, loss.target
    if loss.value.op.family != "cross_entropy" or target is None or len(given.shape) != 1:
        return None
    one_score_each = tuple(lineage.producer(given).shape) == (*given.shape, 1)
    is_binary = (target.low, target.high) == (0, 1) and bool(target.sums) and target.sums[0][0] >= 2
    if not one_score_each or not is_binary:
        return None
    return Misuse(
        "batch-as-classes",
        f"takes the {given.shape[0]} samples in {name} for the classes of one sample",
        f"the shape is {words.shape(given.shape)}, and the target adds up to {target.sums[0][0]:g}, not 1",
        "for one score per sample, use `BCEWithLogitsLoss`; as it is, the samples of a batch compete",
        severity="warning",
    )


def _judge_log_probabilities(loss: LossCall, name: str) -> Misuse | None:
    given, maker = loss.prediction, lineage.producer(loss.prediction.value)
    axes = _axes(given.exp_sums, given.value)
    any_axis = loss.value.op.family == "kl_div"  # it is elementwise, so the target shows the axis
    wanted = _axes(loss.target.sums, loss.target.value) if any_axis and loss.target else [loss.class_axis]
    if not given.exp_sums or set(axes) & set(wanted) or (any_axis and axes and not wanted):
        return None
    axis = wanted[-1] if wanted else len(given.value.shape) - 1
    sums = (
        f"along axis {axis}, "
        f"the exponentials of {name} add up to {words.between(*given.exp_sums[axis])}, not 1"
    )
    if axes and maker.op.family in _LOGARITHMS:
        problem = f"was given {name} normalised over axis {axes[0]}, but its classes are on axis {axis}"
        cure = "take `log_softmax` over the class axis"
        return Misuse(
            "axis", problem, f"{sums}; the shape is {words.shape(given.value.shape)}", cure, maker, axis=axis
        )
    if _axes(given.sums, given.value) or maker.op.family in ("softmax", "sigmoid"):
        evidence = (
            f"{name} lies between {words.between(given.low, given.high).replace('to', 'and')}; "
            "log-probabilities are at most 0"
        )
        problem = f"expects log-probabilities, but {name} holds probabilities"
        return Misuse(
            "probabilities",
            problem,
            evidence,
            "use `log_softmax` in place of `softmax`",
            maker if maker.inputs else None,
        )
    # Focal weights, priors and slices of real log-probabilities are deliberate.
    nearby = lineage.ancestors([given.value], lambda value: value.op.family not in operators.MIXING)
    if any(value.op.family in operators.SOFTMAXES for value in nearby[:32]):
        return None
    if given.high <= 0 and not any(value.op.family in operators.MIXING for value in nearby[:32]):
        return None
    what = "is not normalised" if given.high <= 0 else "holds raw scores"
    cure = f"apply `log_softmax(dim={axis})` first; without it the loss falls for ever as the scores grow"
    return Misuse("raw-scores", f"expects log-probabilities, but {name} {what}", sums, cure, axis=axis)


def _judge_logits(loss: LossCall, name: str) -> Misuse | None:
    given, maker = loss.prediction, lineage.producer(loss.prediction.value)
    multiclass = loss.value.op.family == "cross_entropy"
    axes = [axis for axis in _axes(given.sums, given.value) if given.value.shape[axis] > 1]
    if maker.op.family in ("softmax", "sigmoid") or (multiclass and axes):
        own = "softmax" if multiclass else "sigmoid"
        evidence = (
            f"{name} lies within [0, 1], and the loss applies {own} to it again, which flattens the gradients"
        )
        cure = "pass the raw scores, and turn them into probabilities only for reporting"
        prepared = maker if maker.op.family in ("softmax", "sigmoid") else None
        return Misuse(
            "logits", f"expects raw scores, but {name} holds probabilities", evidence, cure, prepared
        )
    axes = _axes(given.exp_sums, given.value)
    if multiclass and maker.op.family == "log_softmax" and axes and loss.class_axis not in axes:
        problem = (
            f"takes its classes from axis {loss.class_axis}, but {name} was normalised over axis {axes[0]}"
        )
        evidence = f"the shape is {words.shape(given.value.shape)}"
        return Misuse("axis", problem, evidence, "pass raw scores, with the classes on axis 1", maker)
    return _judge_class_axis(loss, name) if multiclass else None


def _judge_class_axis(loss: LossCall, name: str) -> Misuse | None:
    """A layer puts its features last, which is not where the loss looks for classes."""
    given, target = loss.prediction.value, loss.target
    if target is None or len(given.shape) < 3:
        return None
    soft = _axes(target.sums, target.value)
    if (given.op.family == "linear" and not target.sums) or (soft and 1 not in soft):
        problem = f"takes its classes from axis 1 of {name}, but they are on its last axis"
        evidence = (
            f"the shape is {words.shape(given.shape)}; it is accepted only because the sizes happen to fit"
        )
        return Misuse(
            "class-axis",
            problem,
            evidence,
            "move the classes to axis 1, with `transpose(1, -1)` or by flattening",
        )
    return None


def _judge_target(loss: LossCall) -> Misuse | None:
    target, family = loss.target, loss.value.op.family
    if target is not None and loss.log_target and target.low >= 0 and _axes(target.sums, target.value):
        name = words.code(naming.operand_text(loss.value, target.value))
        problem = f"has `log_target=True`, but {name} holds probabilities"
        return Misuse(
            "plain-target", problem, f"{name} adds up to 1", "pass log-probabilities, or `log_target=False`"
        )
    if (
        target is None
        or family in ("nll_loss", "ctc_loss")
        or loss.log_target
        or "int" in str(target.value.dtype)
    ):
        return None
    binary = family.startswith("binary")
    if target.low >= -1e-3 and not (binary and target.high > 1.001):
        return None
    name = words.code(naming.operand_text(loss.value, target.value))
    problem = f"expects probabilities as its target, but {name} lies outside [0, 1]"
    evidence = f"{name} ranges from {words.between(target.low, target.high)}"
    if family == "kl_div" and _axes(target.exp_sums, target.value):
        return Misuse("log-target", problem, evidence, "pass `log_target=True`, or probabilities")
    return Misuse("target", problem, evidence, "give it targets between 0 and 1")


def of_alignment(alignment: Alignment) -> Misuse | None:
    if alignment.with_blank:
        evidence = (
            f"{words.samples(alignment.with_blank)} of the batch: "
            f"label {alignment.blank} is reserved for the blank"
        )
        cure = "number the labels so that none equals `blank`, and leave padding out of the target lengths"
        return Misuse("blank", "was given targets that contain the blank label", evidence, cure)
    short = alignment.too_short
    if not short or not alignment.zero_infinity:
        return None
    few = 2 * len(short) <= len(alignment.frames)
    evidence = (
        f"{words.samples(short)}: "
        f"the first has {alignment.frames[short[0]]} frames and needs {alignment.needed[short[0]]}"
    )
    problem = f"drops {len(short)} of {len(alignment.frames)} samples, whose targets are too long to align"
    cure = "they add no gradient; downsample less, or filter such samples out"
    return Misuse(
        "dropped", problem, evidence, cure, severity="note" if few or len(alignment.frames) < 3 else "warning"
    )


def _joint_shape(first: Value, second: Value) -> list[int]:
    rank = max(len(first.shape), len(second.shape))
    padded = [(1,) * (rank - len(value.shape)) + tuple(value.shape) for value in (first, second)]
    return list(map(max, *padded))


def _crosses(first: Value, second: Value) -> bool:
    """Whether broadcasting makes both operands larger."""
    size = math.prod(_joint_shape(first, second))
    return size > math.prod(first.shape) and size > math.prod(second.shape)


def of_broadcast(first: Value, second: Value) -> Misuse:
    named = [
        f"{words.code(naming.text_of(value))} has shape {words.shape(value.shape)}"
        for value in (first, second)
    ]
    problem = (
        "compares every prediction with every target, "
        f"as their shapes broadcast to {words.shape(_joint_shape(first, second))}"
    )
    cure = (
        "give both the same shape, with `squeeze` or `view_as`; as it is, "
        "the model learns the mean of the targets"
    )
    return Misuse("broadcast", problem, " and ".join(named), cure)


def broadcast_differences(backward: BackwardPass) -> list[Value]:
    """Hand-written squared or absolute errors between a column and a row of the same length."""
    found = []
    for term in (term for root in backward.roots for term in lineage.terms(root)):
        if term.op.family in ("pow", "square", "abs", "mul") and len(set(term.inputs)) == 1:
            difference = term.inputs[0]
            if difference.op.family == "sub" and len(difference.inputs) == 2:
                first, second = difference.inputs
                same_count = math.prod(first.shape) == math.prod(second.shape)
                if (
                    first.requires_grad != second.requires_grad
                    and same_count
                    and len(first.shape) != len(second.shape)
                ):
                    found += [difference] if _crosses(first, second) else []
    return found
