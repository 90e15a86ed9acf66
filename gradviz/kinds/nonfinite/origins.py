"""The ways in which NaN and Inf come about, each with its reason and its advice."""

from enum import unique
from typing import NamedTuple

from gradviz.analysis.words import Cause
from gradviz.model.records import Value
from gradviz.source import packages

RESCALE = "scale the inputs down, lower the learning rate, or clip the gradients"
_CLAMP = "keep its argument inside the domain with `clamp`, or add a small epsilon before it"
_NEGATIVE = "find out why its argument is negative; `clamp` it only if that is a rounding error"
_DIVISOR = "keep the divisor away from 0, with `clamp(min=...)` or a small epsilon"
_EPSILON = "add a small epsilon to its argument, or clamp it away from 0"
_REPLACE = "replace the infinite entries before multiplying, with `masked_fill` or `torch.where`"
_RESTART = (
    "make the model and the optimizer again, or load a checkpoint, and trace from the start to see the birth"
)


@unique
class Origin(Cause):
    # They turned up in a tensor.
    DATA = "it came in with the data", "drop or fill in those entries before any computation uses them"
    UNINITIALISED = "its memory was never initialised", "fill all of it first, or make it with `torch.zeros`"
    WRITTEN_UNSEEN = (
        "it was written out of sight, as by a collective call or through NumPy",
        "check what is sent or copied into it; after a collective call, look at the other ranks",
    )
    UNTRACED = (
        "it was made by code that was not traced, such as compiled or scripted code",
        "run that code once as plain Python inside the trace, to see the line",
    )
    WEIGHTS_AT_START = "it did when the trace began", _RESTART
    WEIGHTS_LATER = "no traced operation put it there", _RESTART
    # A call made them.
    CONSTANT = (
        "it writes them as a constant, and nothing masks them later",
        "use a finite value, or keep those entries out of the loss",
    )
    EMPTY = "it averages over an empty selection", "skip the term when nothing is selected"
    LOG_OF_SOFTMAX = "log of 0, as the softmax underflowed", "use `log_softmax`, which cannot underflow"
    LOG_OF_SIGMOID = "log of 0, as the sigmoid underflowed", "use `F.logsigmoid`, which cannot underflow"
    LOG_OF_ZERO = "log of 0", _CLAMP
    LOG_OF_NEGATIVE = "log of a negative number", _NEGATIVE
    DETERMINANT = "the determinant is negative or 0", "use `torch.linalg.slogdet` for the log of its size"
    ROOT_OF_NEGATIVE = "square root of a negative number", _NEGATIVE
    ROOT_OF_ZERO = "1 over the square root of 0", _CLAMP
    ZERO_BY_ZERO = "0 divided by 0", _DIVISOR
    BY_ZERO = "division by 0", _DIVISOR
    ARC = "{function} of {operand}, outside (-1, 1)", "clamp it to just inside -1 and 1"
    POWER_OF_NEGATIVE = "a negative number to a fractional power", _NEGATIVE
    POWER_OF_ZERO = "0 to a negative power", _CLAMP
    SPREAD = "the {function} of a single value is 0/0", "pass `correction=0`, or drop batches of one"
    ALL_IGNORED = (
        "{ignored}, so the mean is 0/0",
        'skip such batches, or use `reduction="sum"` and divide by at least 1',
    )
    UNALIGNED = (
        "a target cannot be aligned with its input",
        "give each sample at least as many frames as its target needs, or drop it with `zero_infinity=True`",
    )
    NEGATIVE_TARGET = (
        "the target has negative values, so it is not a distribution",
        "pass probabilities, or `log_target=True`",
    )
    ZERO_LENGTH = "a vector of length 0 was divided by an `eps` that rounds to 0", "pass a larger `eps`"
    EXP = (
        "{function} of {operand} overflows {dtype}",
        "clamp the exponent, or use a stable form such as `softplus`, `logsumexp` or `softmax`",
    )
    HALF_OVERFLOW = "overflow in {dtype}{limit}", "compute this in float32"
    OVERFLOW = "overflow in {dtype}{limit}", RESCALE
    UNKNOWN = "", "look at the operands, and compare them with what the operation is defined for"
    # A call made them from an Inf.
    MASKED_ROW = (
        "a fully masked row, in which every score is -Inf",
        "leave one position unmasked in each row, or mask with `torch.finfo(dtype).min`",
    )
    INFINITE_SCORE = "a score is +Inf", "mask with -Inf"
    ZERO_TIMES_INF = "0 times Inf", _REPLACE
    INF_BY_INF = "Inf divided by Inf", _REPLACE
    INFINITE_OPERAND = "it computes with infinite entries", "mask with a large finite number"
    # A derivative made them.
    ALL_IMPOSSIBLE = (
        "where all its operands are -Inf, the slope is 0/0",
        "mark what is impossible with a large finite number, such as -1e9",
    )
    MASKED_LATE = (
        "its derivative multiplies by a non-finite operand, and 0 times that is NaN",
        "remove or replace the non-finite entries before this operation, not after it",
    )
    OWN_BACKWARD = "its backward returned them", "check its backward for division by 0 and for overflow"
    NO_SLOPE = "{root} has no slope below 0", _EPSILON
    ROOT_SLOPE = "the slope of {root} at 0 is infinite", _EPSILON
    LOG_SLOPE = "the slope of log at 0 is infinite", _CLAMP
    TARGET_SLOPE = (
        "the target has a graph and holds 0, where the slope of its log is infinite",
        "clamp the target away from 0, pass its `log_softmax` with `log_target=True`, or detach it",
    )
    DIVISION_SLOPE = (
        "the slope of a division is infinite where the divisor is 0 or tiny",
        "keep the divisor away from 0",
    )
    ARC_SLOPE = "the slope of {function} at ±1 is infinite", "clamp its argument to just inside -1 and 1"
    POLAR_SLOPE = "the slope of {function} near (0, 0) overflows", "add a small epsilon to one operand"
    EQUAL_EIGENVALUES = (
        "it divides by the gap between two equal eigenvalues or singular values",
        "make the values distinct, by adding a small diagonal with unequal entries",
    )
    EXP_SLOPE = "the slope of exp overflows", "clamp the exponent, or use `softplus` or `logsumexp`"
    LARGE_SCORES = (
        "the log-probabilities are too large for its derivative in floating point",
        "find the input or the layer that makes the scores so large; a clamp would only hide it",
    )
    LENGTH_SLOPE = (
        "the slope of {function} is undefined where the length is 0",
        "add a small epsilon under the root",
    )
    # An optimizer made them.
    HALF_EPS = (
        "`eps={eps:g}` rounds to 0 in float16, so the update divides by 0",
        "keep the parameters in float32 and use autocast, or set `eps=1e-4`",
    )
    ZERO_EPS = "with `eps=0` the update divides 0 by 0", "use a positive `eps`"
    CENTERED = (
        "with `centered=True`, rounding made the variance negative under the square root",
        "drop `centered=True`; nearly constant gradients always risk this",
    )
    STATE = "the optimizer's own state is not finite", "make a new optimizer, and clip the gradients"
    UPDATE = "the update overflowed or divided by 0", "lower the learning rate, or clip the gradients"
    BAD_RATE = "its learning rate is not finite", "look at what sets the rate, such as a scheduler's formula"
    UNREAD_UPDATE = (
        "its gradients and state were not read in that step",
        "lower the learning rate, or clip the gradients; after a resume, check the optimizer's state",
    )


class Reason(NamedTuple):
    """`unused_by` is the call that left unused the elements whose slope is not finite."""

    origin: Origin
    unused_by: Value | None = None


OVERFLOWS = {
    Origin.OVERFLOW,
    Origin.HALF_OVERFLOW,
    Origin.EXP,
    Origin.EXP_SLOPE,
    Origin.UPDATE,
    Origin.STATE,
    Origin.UNREAD_UPDATE,
}
_ABOUT_THE_RUN = {Origin.DATA, Origin.WEIGHTS_AT_START, Origin.WEIGHTS_LATER, Origin.OVERFLOW, Origin.UNKNOWN}
_AWAY_FROM_ZERO = "keep what you pass away from exactly 0, as by starting from small random values"
_FROM_OUTSIDE = {
    Origin.ALL_IGNORED: "leave such batches out, or give each a real label; truncation can remove them all",
    Origin.SPREAD: "give it more than one value, as with a larger batch, or turn off what needs it",
    Origin.LOG_OF_NEGATIVE: "the library takes its log, so give it positive values, such as probabilities",
    Origin.UNALIGNED: "give each sample at least as many frames as its target needs, or leave it out",
    Origin.ROOT_SLOPE: _AWAY_FROM_ZERO,
    Origin.LENGTH_SLOPE: _AWAY_FROM_ZERO,
    Origin.MASKED_ROW: "leave one position unmasked in each row of the mask that you pass",
    Origin.HALF_OVERFLOW: "run the model in bfloat16 or float32",
}
"""What can be done about a call inside a package, which the user cannot edit."""


def advice(reason: Reason, call: Value) -> str:
    too_late = "make the argument safe before the operation; selecting afterwards is too late"
    own = too_late if reason.unused_by else reason.origin.advice
    if reason.origin in _ABOUT_THE_RUN or not packages.is_beneath(call.site):
        return own
    return (
        _FROM_OUTSIDE.get(reason.origin) or f"change what you pass or set; the library's own line could {own}"
    )
