"""Says in plain words why a call, or its derivative, gave NaN or Inf, and what usually cures it."""

import math

from gradviz import operators
from gradviz.analysis import words
from gradviz.analysis.words import Reason
from gradviz.model.records import Sample, Taint

_LOGS = {"log": 0.0, "log2": 0.0, "log10": 0.0, "log1p": -1.0, "xlogy": 0.0}
_ROOTS = ("sqrt", "rsqrt")
_DIVISIONS = ("div", "divide", "true_divide", "reciprocal", "remainder", "fmod", "addcdiv")
_ARCS = ("acos", "asin", "arccos", "arcsin", "atanh", "arctanh", "erfinv")
_SPREADS = ("std", "var", "std_mean", "var_mean", "cov", "corrcoef")
_SPECTRAL = ("eigh", "eig", "svd", "pinv", "eigvalsh", "svd_lowrank", "pca_lowrank")
_LARGEST = {"float16": "65,504", "bfloat16": "3.4e38", "float32": "3.4e38", "float64": "1.8e308"}


_CLAMP = "keep its argument inside the domain with `clamp`, or add a small epsilon before it"
_NEGATIVE = "find out why its argument is negative; `clamp` it only if that is a rounding error"
RESCALE = "scale the inputs down, lower the learning rate, or clip the gradients"


def of_forward(stop: Taint) -> Reason:
    family = stop.value.op.family.removeprefix("linalg_").removeprefix("special_")
    at = [sample.at for sample in stop.samples]
    first = at[0] if at else None
    if any(0 in sample.shape for sample in stop.samples):
        return Reason(
            "empty", "it averages over an empty selection", "skip the term when nothing is selected"
        )
    if stop.parent is not None:
        return _of_infinity(stop, family)
    if family in _LOGS:
        what = "a negative number" if stop.has_nan else "0"
        source = stop.value.inputs[0].op.family if stop.value.inputs else ""
        if source in ("softmax", "sigmoid") and not stop.has_nan:
            stable = "log_softmax" if source == "softmax" else "F.logsigmoid"
            return Reason(
                "log-" + source,
                f"log of 0, as the {source} underflowed",
                f"use `{stable}`, which cannot underflow",
            )
        return Reason(
            "log-negative" if stop.has_nan else "log", f"log of {what}", _NEGATIVE if stop.has_nan else _CLAMP
        )
    if family == "logdet":
        return Reason(
            "logdet", "the determinant is negative or 0", "use `torch.linalg.slogdet` for the log of its size"
        )
    if family in _ROOTS and stop.has_nan:
        return Reason("root", "square root of a negative number", _NEGATIVE)
    if family in _ROOTS:
        return Reason("root", "1 over the square root of 0", _CLAMP)
    if family in _DIVISIONS and (0 in at or None in at or not at):
        cause = "0 divided by 0" if stop.has_nan else "division by 0"
        return Reason(
            "division", cause, "keep the divisor away from 0, with `clamp(min=...)` or a small epsilon"
        )
    if family in _ARCS:
        return Reason(
            "arc", f"{family} of {_at(first, 'a value')}, outside (-1, 1)", "clamp it to just inside -1 and 1"
        )
    if family == "pow" and (stop.has_nan or first == 0):
        cause = "a negative number to a fractional power" if stop.has_nan else "0 to a negative power"
        return Reason("power", cause, _CLAMP)
    if family in _SPREADS and stop.has_nan:
        return Reason(
            "spread", f"the {family} of a single value is 0/0", "pass `correction=0`, or drop batches of one"
        )
    if family in ("cross_entropy", "nll_loss") and stop.has_nan:
        cure = 'skip such batches, or use `reduction="sum"` and divide by at least 1'
        return Reason("ignored", "every target is ignored or has weight 0, so the mean is 0/0", cure)
    if family == "ctc_loss":
        cure = (
            "give each sample at least as many frames as its target needs, "
            "or drop it with `zero_infinity=True`"
        )
        return Reason("ctc", "a target cannot be aligned with its input", cure)
    if family == "kl_div":
        return Reason(
            "other",
            "the target has negative values, so it is not a distribution",
            "pass probabilities, or `log_target=True`",
        )
    if family in operators.ATTENTION and "softmax" in (stop.inner or "softmax") and stop.has_nan:
        return _MASKED_ROW
    if family in ("normalize", "cosine_similarity"):
        return Reason(
            "other", "a vector of length 0 was divided by an `eps` that rounds to 0", "pass a larger `eps`"
        )
    if not stop.has_nan or any(_is_huge(sample) for sample in stop.samples):
        return _overflow(stop, family)
    return Reason(
        "other",
        "its operands are outside its domain",
        "check the operands shown for values that it cannot take",
    )


_MASKED_ROW = Reason(
    "masked-row",
    "a fully masked row, in which every score is -Inf",
    "leave one position unmasked in each row, or mask with `torch.finfo(dtype).min`",
)


def _of_infinity(stop: Taint, family: str) -> Reason:
    if family in operators.SOFTMAXES | operators.ATTENTION:
        positive = any(sample.at == math.inf for sample in stop.samples)
        return Reason("other", "a score is +Inf", "mask with -Inf") if positive else _MASKED_ROW
    if family in operators.PRODUCTS:
        cure = "replace the infinite entries before multiplying, with `masked_fill` or `torch.where`"
        return Reason(
            "zero-times-inf", "0 times Inf" if family.startswith("mul") else "Inf divided by Inf", cure
        )
    return Reason("masked", "it computes with infinite entries", "mask with a large finite number")


def _overflow(stop: Taint, family: str) -> Reason:
    dtype = stop.bad.dtype if stop.bad else str(stop.value.dtype).removeprefix("torch.")
    cause = f"overflow in {dtype}" + (
        f", whose largest number is {_LARGEST[dtype]}" if dtype in _LARGEST else ""
    )
    if family in ("exp", "expm1", "sinh", "cosh") and stop.node is None:
        first = stop.samples[0].at if stop.samples else None
        cure = "clamp the exponent, or use a stable form such as `softplus`, `logsumexp` or `softmax`"
        return Reason("exp", f"{family} of {_at(first, 'a large value')} overflows {dtype}", cure)
    return Reason(
        "half" if dtype == "float16" else "overflow",
        cause,
        "compute this in float32" if dtype == "float16" else RESCALE,
    )


def of_backward(stop: Taint) -> Reason:
    if stop.node is None:  # a line of a hand-written backward
        return of_forward(stop)
    family = stop.value.op.family.removeprefix("linalg_")
    arrived = next((sample.at for sample in stop.samples if sample.label == "gradient"), None)
    if stop.parent is not None and not stop.parent.has_nan and family in ("logsumexp", "logaddexp"):
        cause = "where all its operands are -Inf, the slope is 0/0"
        return Reason("masked-row", cause, "mark what is impossible with a large finite number, such as -1e9")
    if stop.parent is not None:
        cure = "remove or replace the non-finite entries before this operation, not after it"
        return Reason(
            "masked-late", "its derivative multiplies by a non-finite operand, and 0 times that is NaN", cure
        )
    slope = _slope(stop, family)
    if slope is None:
        if family == "custom function" or not stop.samples:
            return Reason(
                "other", "its backward returned them", "check its backward for division by 0 and for overflow"
            )
        return _overflow(stop, family)
    if (
        arrived == 0
        and stop.has_nan
        and (healer := (stop.value.taint and stop.value.taint.healed_by) or stop.masked_by)
    ):
        cause = (
            f"{slope.cause}, in the unused branch of {words.code(healer.op.name)}, and 0 times that is NaN"
        )
        return Reason(
            "unused-" + slope.tag,
            cause,
            "make the argument safe before the operation; selecting afterwards is too late",
        )
    return slope


def _slope(stop: Taint, family: str) -> Reason | None:
    undefined = stop.value.taint is not None and stop.value.taint.has_nan
    if family in _ROOTS or (family == "pow" and not any(map(_is_huge, stop.samples))):
        what = "a fractional or negative power" if family == "pow" else family
        cause = f"{what} has no slope below 0" if undefined else f"the slope of {what} at 0 is infinite"
        return Reason("root", cause, "add a small epsilon to its argument, or clamp it away from 0")
    if family in _LOGS:
        return Reason("log", "the slope of log at 0 is infinite", _CLAMP)
    if family in _DIVISIONS:
        return Reason(
            "division",
            "the slope of a division is infinite where the divisor is 0 or tiny",
            "keep the divisor away from 0",
        )
    if family in _ARCS:
        return Reason(
            "arc", f"the slope of {family} at ±1 is infinite", "clamp its argument to just inside -1 and 1"
        )
    if family in ("atan2", "arctan2", "angle", "hypot"):
        return Reason(
            "origin", f"the slope of {family} near (0, 0) overflows", "add a small epsilon to one operand"
        )
    if family in _SPECTRAL:
        cure = "make the values distinct, by adding a small diagonal with unequal entries"
        return Reason(
            "spectral",
            "it divides by the gap between two equal eigenvalues or singular values",
            cure,
        )
    if family in ("exp", "expm1"):
        return Reason(
            "exp", "the slope of exp overflows", "clamp the exponent, or use `softplus` or `logsumexp`"
        )
    if family == "ctc_loss":
        cure = "find the input or the layer that makes the scores so large; a clamp would only hide it"
        return Reason(
            "ctc-scale", "the log-probabilities are too large for its derivative in floating point", cure
        )
    if "norm" in family or family in _SPREADS or "dist" in family:
        return Reason(
            "other",
            f"the slope of {family} is undefined where the length is 0",
            "add a small epsilon under the root",
        )
    return None


def of_update(stop: Taint, settings: dict[str, float | bool]) -> Reason:
    if stop.value.op is not operators.OPTIMIZER_STEP:
        return of_forward(stop)
    eps = settings.get("eps")
    if stop.bad and stop.bad.dtype == "float16" and eps is not None and eps < 1e-7:
        cure = "keep the parameters in float32 and use autocast, or set `eps=1e-4`"
        return Reason("half-eps", f"`eps={eps:g}` rounds to 0 in float16, so the update divides by 0", cure)
    if settings.get("centered"):
        cause = "with `centered=True`, rounding made the variance negative under the square root"
        return Reason("centered", cause, "drop `centered=True`; nearly constant gradients always risk this")
    if eps == 0:
        return Reason("half-eps", "with `eps=0` the update divides 0 by 0", "use a positive `eps`")
    if any(sample.at is not None and not math.isfinite(sample.at) for sample in stop.samples):
        return Reason(
            "other", "the optimizer's own state is not finite", "make a new optimizer, and clip the gradients"
        )
    return Reason(
        "overflow", "the update overflowed or divided by 0", "lower the learning rate, or clip the gradients"
    )


def _at(value: float | None, otherwise: str) -> str:
    return otherwise if value is None else words.number(value)


def _is_huge(sample: Sample) -> bool:
    return max(abs(sample.low or 0.0), abs(sample.high or 0.0)) > 1e9
