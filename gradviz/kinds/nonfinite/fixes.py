"""Fixes for NaN and Inf: chooses a stable form, or else guards the edge of a domain or mends a setting."""

import ast
from collections.abc import Callable
from functools import partial
from itertools import pairwise

from gradviz import operators
from gradviz.analysis import naming, words
from gradviz.analysis.constructions import optimizer_construction
from gradviz.analysis.rewrites.locate import call_at, layer_constructions, operand, own_call, torch_name
from gradviz.analysis.rewrites.offer import changing, need, offers, require, safe
from gradviz.kinds.nonfinite import stable_forms
from gradviz.kinds.nonfinite.stable_forms import Scene
from gradviz.model.facts import Damage
from gradviz.model.places import Fix
from gradviz.source import names
from gradviz.source.edits import Patch
from gradviz.source.search import called, calls_in, keyword, receiver
from gradviz.source.syntax import Span

ROUNDING = 1e-3
_NEAR_THE_EDGE = "Only values at the very edge change, and those get no gradient through it."


def for_reason(tag: str, scene: Scene) -> tuple[Fix, ...]:
    attempts = _ATTEMPTS.get(tag.removeprefix("unused-"), ())
    return offers(*(partial(attempt, scene) for attempt in attempts), most=1)


def for_divergence(damage: Damage, series: list[float]) -> tuple[Fix, ...]:
    return offers(partial(_lower_rate, damage, series))


def _lower_rate(damage: Damage, series: list[float]) -> Fix:
    """In plain gradient descent, growth by a steady factor g means a rate about g + 1 times too high."""
    leaves = damage.backward.gradients if damage.backward else {}
    optimizer = need(next((leaf.optimizer for leaf in leaves if leaf.optimizer), None))
    factors = [later / earlier for earlier, later in pairwise(series)]
    require(optimizer.kind == "SGD" and "lr" in optimizer.settings and max(factors) < 10 * min(factors))
    call, patch = need(optimizer_construction(optimizer, damage.site)), Patch()
    require(keyword(call, "lr"))
    patch.set_keyword(call, "lr", f"{optimizer.settings['lr'] / (4 * (max(factors) + 1)):.1g}")
    effect = (
        "The rate is estimated from how fast the values grew; standardised inputs would allow a higher one."
    )
    return changing(patch, "Lower the learning rate", effect)


def _clamp_above_zero(scene: Scene) -> Fix:
    lowest = scene.stop.samples[0].low if scene.stop.samples else None
    # Values well below 0 are a mistake further up, unless their branch is not used anyway.
    is_power = scene.call.op.family == "pow"
    require(scene.stop.phase == "backward" or is_power or lowest is None or lowest > -ROUNDING)
    patch = Patch()
    own_call(scene.call)
    least = "1e-4" if scene.is_half else "1e-8"
    require(scene.call.op.family != "log1p")
    patch.append(operand(scene.call, int(scene.call.op.family == "xlogy")), f".clamp(min={least})")
    # The other half of a hand-written cross entropy, `log(1 - p)` beside `log(p)`, would fail next.
    for twin in (
        calls_in([call_at(scene.call.site).statement], "log") if scene.call.op.family == "log" else ()
    ):
        given = names.operand(twin, 0)
        if given and receiver(twin) not in ("math", "np", "numpy") and "clamp" not in given.text:
            patch.append(given, f".clamp(min={least})")
    return changing(patch, f"Keep the argument of {words.code(scene.call.op.name)} above 0", _NEAR_THE_EDGE)


def _safe_divisor(scene: Scene) -> Fix:
    call, patch = scene.call, Patch()
    own_call(call)
    position = 0 if call.op.family == "reciprocal" else 1
    divisor = call.inputs[-1]
    require(len(call.inputs) == 2 or position == 0 or call.op.name == "rdiv")
    sample = next(
        (each for each in scene.stop.samples if each.source is divisor or each.label == "other"), None
    )
    least = "1" if "int" in str(divisor.dtype) else "1e-4" if scene.is_half else "1e-8"
    if sample is None or (sample.low or 0) >= 0:
        patch.append(operand(call, position), f".clamp(min={least})")
    else:
        patch.wrap(operand(call, position), "(", f" + {least})")
    return changing(
        patch,
        "Keep the divisor away from 0",
        "0 divided by 0 gives 0, and other results stay as they are."
        if scene.stop.has_nan
        else "Those results are then finite but can be huge; if they mean nothing, leave them out instead.",
    )


def _inside_unit(scene: Scene) -> Fix:
    sample, patch = next(iter(scene.stop.samples), None), Patch()
    require(sample is None or max(abs(sample.low or 0), abs(sample.high or 0)) < 1 + ROUNDING)
    own_call(scene.call)
    margin = "1e-2" if scene.is_half else "1e-6"
    patch.append(operand(scene.call, 0), f".clamp(-1 + {margin}, 1 - {margin})")
    return changing(patch, "Keep the argument just inside -1 and 1", _NEAR_THE_EDGE)


def _capped_exp(scene: Scene) -> Fix:
    # A cap would flatten a hand-written softmax, whose largest terms are the ones that matter.
    after = [stop.value for stop in scene.trail[scene.trail.index(scene.stop) + 1 :]]
    require(not any(value.op.family == "sum" and scene.call in value.inputs for value in after))
    require(
        not any(
            value.op.family == "div" and len(value.inputs) == 2 and value.inputs[1].op.family == "sum"
            for value in after
        )
    )
    own_call(scene.call)
    patch, most = Patch(), 5 if scene.is_half else 30
    patch.append(operand(scene.call, 0), f".clamp(max={most})")
    return changing(
        patch, f"Cap the exponent at {most}", "Larger exponents are cut off, and get no gradient through it."
    )


def _population_spread(scene: Scene) -> Fix:
    call, patch = own_call(scene.call), Patch()
    patch.set_keyword(call, *(("unbiased", "False") if keyword(call, "unbiased") else ("correction", "0")))
    return changing(
        patch,
        "Divide by n, not n - 1",
        "One value has a spread of 0, and larger batches get a slightly smaller one.",
    )


def _off_the_origin(scene: Scene) -> Fix:
    patch = Patch()
    own_call(scene.call)
    patch.wrap(operand(scene.call, len(scene.call.inputs) - 1), "", " + 1e-10")
    return changing(
        patch, "Move the operand off the origin", "Only points within about 1e-10 of (0, 0) change."
    )


def _distinct_values(scene: Scene) -> Fix:
    matrix, patch, torch = operand(scene.call, 0), Patch(), torch_name(scene.call.site)
    require(isinstance(matrix.node, ast.Name) and "eigh" in scene.call.op.family)
    ramp = f"{torch}.linspace(0, 1e-3, {matrix.text}.shape[-1]).to({matrix.text})"
    patch.wrap(matrix, "", f" + {torch}.diag({ramp})")
    return changing(patch, "Separate the eigenvalues", "Each moves by at most 0.001, and none repeats.")


def _drop_unalignable(scene: Scene) -> Fix:
    patch = Patch()
    for call in (
        layer_constructions(scene.call)
        if naming.in_library_module(scene.call)
        else [call_at(scene.call.site)]
    ):
        patch.set_keyword(call, "zero_infinity", "True")
    return changing(
        patch, "Leave such samples out of the loss", "They add no gradient, and the rest of the batch trains."
    )


def _advise_rescaling(scene: Scene) -> Fix:
    scores = need(next((loss.prediction for loss in scene.damage.losses if loss.value is scene.call), None))
    title = f"Standardise the input features: the log-probabilities reach {words.number(scores.low)}"
    effect = "Features of about unit size are the usual way to keep the gradients finite."
    return Fix(title=title, safety="advice", effect=effect)


def _optimizer(scene: Scene) -> Span:
    return need(optimizer_construction(need(scene.damage.optimizer), scene.damage.site))


def _larger_eps(scene: Scene) -> Fix:
    patch = Patch()
    patch.set_keyword(_optimizer(scene), "eps", "1e-4" if scene.is_half else "1e-8")
    return changing(
        patch,
        "Use an `eps` that this precision can hold",
        "Parameters with tiny gradients take smaller steps.",
    )


def _not_centered(scene: Scene) -> Fix:
    patch = Patch()
    patch.drop_keyword(_optimizer(scene), "centered")
    return changing(
        patch, "Drop `centered=True`", "Steps are scaled by the size of the gradients, not their variance."
    )


def _zeros_for_empty(scene: Scene) -> Fix:
    call, patch = own_call(scene.call), Patch()
    require(
        scene.call.op.family in operators.UNINITIALISED
        and "empty" in called(call)
        and "Parameter" not in call.statement.text
    )
    patch.rename(call, called(call).replace("empty", "zeros"))
    return safe(patch, "Start from zeros", "Elements that are never written are 0.")


def _fill_missing(scene: Scene) -> Fix:
    """Sound for a feature, and for a target that is masked anyway; not for a target that is used."""
    stop = need(next((each for each in scene.trail if each.value.requires_grad and each.value.inputs), None))
    user = stop.value
    position = need(
        next((i for i, source in enumerate(user.inputs) if source.taint and not source.requires_grad), None)
    )
    weighted = any(
        each.value.op.family == "mul" and not all(s.requires_grad for s in each.value.inputs)
        for each in scene.trail
    )
    is_feature = user.op.family in operators.LAYERS | {"batch_norm", "layer_norm", "matmul"}
    require(is_feature or scene.is_masked or weighted)
    patch, filled = Patch(), ".nan_to_num()" if scene.stop.has_nan else ".nan_to_num(posinf=0, neginf=0)"
    at_entry = is_feature and not scene.is_masked and scene.call.op.family in operators.FROM_PYTHON
    patch.append(own_call(scene.call) if at_entry else operand(user, position), filled)
    effect = (
        "Missing features count as 0; drop those rows if 0 is not neutral."
        if is_feature
        else "Entries that are masked out then add nothing to the gradient either."
    )
    return changing(patch, "Fill in the missing values before they are used", effect)


_ATTEMPTS: dict[str, tuple[Callable[[Scene], Fix], ...]] = {
    "log": (_clamp_above_zero,),
    "log-negative": (_clamp_above_zero,),
    "log-softmax": (stable_forms.log_of_squashed, _clamp_above_zero),
    "log-sigmoid": (stable_forms.log_of_squashed, _clamp_above_zero),
    "root": (_clamp_above_zero,),
    "power": (_clamp_above_zero,),
    "logdet": (stable_forms.log_abs_det,),
    "half": (stable_forms.in_float32,),
    "division": (_safe_divisor,),
    "arc": (_inside_unit,),
    "exp": (stable_forms.stable_exp, stable_forms.shifted_exp, _capped_exp),
    "spread": (_population_spread,),
    "empty": (stable_forms.mean_of_nothing,),
    "ignored": (stable_forms.mean_of_ignored,),
    "masked-row": (stable_forms.finite_mask,),
    "zero-times-inf": (stable_forms.finite_mask,),
    "origin": (_off_the_origin,),
    "spectral": (_distinct_values,),
    "ctc": (_drop_unalignable,),
    "ctc-scale": (_advise_rescaling,),
    "half-eps": (_larger_eps,),
    "centered": (_not_centered,),
    "uninitialised": (_zeros_for_empty,),
    "data": (_fill_missing,),
}
