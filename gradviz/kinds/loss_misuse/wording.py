"""For each misuse: what follows "the loss ...", the evidence, and the advice."""

from gradviz.analysis import naming, words
from gradviz.kinds.loss_misuse.broadcasts import joint_shape
from gradviz.kinds.loss_misuse.causes import Flaw, Misuse
from gradviz.model.facts import Alignment, Distribution, LossCall
from gradviz.model.operators import Trait
from gradviz.model.records import Value

Words = tuple[str, str, str]


def of_call(misuse: Misuse, loss: LossCall) -> Words:
    given, target, axis, other = (
        loss.prediction,
        loss.target or loss.prediction,
        misuse.axis,
        misuse.normalised,
    )
    name, wanted = (words.code(naming.operand_text(loss.value, each.value)) for each in (given, target))
    shape = f"the shape is {words.shape(given.value.shape)}"
    match misuse.flaw:
        case Flaw.BROADCAST:
            return of_broadcast(loss.value, given.value, target.value)
        case Flaw.BLANK_IN_TARGET | Flaw.DROPPED_SAMPLES if loss.alignment:
            return _of_alignment(misuse.flaw, loss.alignment)
        case Flaw.SWAPPED:
            evidence = f"{name} looks like labels and has no graph, while the target {wanted} has one"
            return "was given its two arguments in the wrong order", evidence, "pass the prediction first"
        case Flaw.BATCH_AS_CLASSES:
            return (
                f"takes the {given.value.shape[0]} samples in {name} for the classes of one sample",
                f"{shape}, and the target adds up to {target.sums[0][0]:g}, not 1",
                "for one score per sample, use `BCEWithLogitsLoss`; as it is, the samples of a batch compete",
            )
        case Flaw.LOGS_OVER_OTHER_AXIS:
            problem = f"was given {name} normalised over axis {other}, but its classes are on axis {axis}"
            return problem, f"{_sums(given, name, axis)}; {shape}", "take `log_softmax` over the class axis"
        case Flaw.SCORES_OVER_OTHER_AXIS:
            problem = (
                f"takes its classes from axis {loss.class_axis}, but {name} was normalised over axis {other}"
            )
            return problem, shape, "pass raw scores, with the classes on axis 1"
        case Flaw.PROBABILITIES_FOR_LOGS:
            return (
                f"expects log-probabilities, but {name} holds probabilities",
                f"{name} lies between {words.between(given.low, given.high, 'and')}; "
                "log-probabilities are at most 0",
                "use `log_softmax` in place of `softmax`",
            )
        case Flaw.PROBABILITIES_FOR_SCORES:
            own = "softmax" if loss.value.op.has(Trait.CROSS_ENTROPY) else "sigmoid"
            return (
                f"expects raw scores, but {name} holds probabilities",
                f"{name} lies within [0, 1], and the loss applies {own} to it again, "
                "which flattens the gradients",
                "pass the raw scores, and turn them into probabilities only for reporting",
            )
        case Flaw.SCORES_FOR_LOGS:
            what = "is not normalised" if given.high <= 0 else "holds raw scores"
            return (
                f"expects log-probabilities, but {name} {what}",
                _sums(given, name, axis),
                f"apply `log_softmax(dim={axis})` first; "
                "without it the loss falls for ever as the scores grow",
            )
        case Flaw.CLASSES_LAST:
            return (
                f"takes its classes from axis 1 of {name}, but they are on its last axis",
                f"{shape}; it is accepted only because the sizes happen to fit",
                "move the classes to axis 1, with `transpose(1, -1)` or by flattening",
            )
        case Flaw.PLAIN_TARGET:
            problem = f"has `log_target=True`, but {wanted} holds probabilities"
            return problem, f"{wanted} adds up to 1", "pass log-probabilities, or `log_target=False`"
    holds_logs = misuse.flaw is Flaw.LOG_TARGET
    return (
        f"expects probabilities as its target, but {wanted} lies outside [0, 1]",
        f"{wanted} ranges from {words.between(target.low, target.high)}",
        "pass `log_target=True`, or probabilities" if holds_logs else "give it targets between 0 and 1",
    )


def of_broadcast(call: Value, *operands: Value) -> Words:
    named = (words.code(naming.operand_text(call, each)) for each in operands)
    shapes = (
        f"{name} has shape {words.shape(each.shape)}" for name, each in zip(named, operands, strict=True)
    )
    is_error = call.op.has(Trait.LOSS, Trait.SUBTRACTION) and any(each.requires_grad for each in operands)
    does = (
        "compares every prediction with every target" if is_error else "pairs every sample with every other"
    )
    harm = "the model learns the mean of the targets" if is_error else "the loss mixes up the samples"
    return (
        f"{does}, as their shapes broadcast to {joint_shape(*operands)}",
        " and ".join(shapes),
        f"give both the same shape, with `squeeze` or `view_as`; as it is, {harm}",
    )


def _sums(given: Distribution, name: str, axis: int) -> str:
    sums = words.between(*given.exp_sums[axis])
    return f"along axis {axis}, the exponentials of {name} add up to {sums}, not 1"


def _of_alignment(flaw: Flaw, batch: Alignment) -> Words:
    if flaw is Flaw.BLANK_IN_TARGET:
        return (
            "was given targets that contain the blank label",
            f"{words.samples(batch.with_blank)} of the batch: label {batch.blank} is reserved for the blank",
            "number the labels so that none equals `blank`, and leave padding out of the target lengths",
        )
    short, first = batch.too_short, batch.too_short[0]
    return (
        f"drops {len(short)} of {len(batch.frames)} samples, whose targets are too long to align",
        f"{words.samples(short)}: the first has {batch.frames[first]} frames and needs {batch.needed[first]}",
        "they add no gradient; downsample less, or filter such samples out",
    )
