"""Fixes for NaN and Inf: chooses a stable form, or else guards the edge of a domain or mends a setting."""

import ast
from collections.abc import Callable
from functools import partial

from gradviz.analysis import lineage, words
from gradviz.analysis.constructions import optimizer_construction
from gradviz.analysis.rewrites.locate import (
    call_at,
    definitions,
    operand,
    own_call,
    own_operand,
)
from gradviz.analysis.rewrites.offer import changing, first_of, need, offers, require, safe
from gradviz.kinds.nonfinite import stable_forms
from gradviz.kinds.nonfinite.growth import Growth
from gradviz.kinds.nonfinite.origins import Origin
from gradviz.kinds.nonfinite.stable_forms import Scene
from gradviz.model.facts import Damage
from gradviz.model.operators import Trait
from gradviz.model.places import Fix
from gradviz.model.records import Value
from gradviz.source import names, packages
from gradviz.source.edits import Patch
from gradviz.source.search import applies, called, calls_in, involves, keyword, parts, receiver, words_in
from gradviz.source.syntax import Span, innermost

ROUNDING = 1e-3
_NEAR_THE_EDGE = "Only values at the very edge change, and those get no gradient through it."


def for_origin(origin: Origin, scene: Scene) -> tuple[Fix, ...]:
    """A call inside a package cannot be edited, though the data and the optimizer that it is given can."""
    require(origin is Origin.DATA or scene.stop.phase == "update" or not packages.is_beneath(scene.call.site))
    fitting = (attempt for attempt, origins in _MENDS.items() if origin in origins)
    return offers(*(partial(attempt, scene) for attempt in fitting), most=1)


def for_divergence(damage: Damage, growth: Growth) -> tuple[Fix, ...]:
    """In plain gradient descent, growth by a steady factor g means a rate about g + 1 times too high."""
    require(not growth.is_slow)  # slow growth may come from a wrong sign, which a lower rate would hide
    leaves = damage.backward.gradients if damage.backward else {}
    optimizer = first_of(leaf.optimizer for leaf in leaves if leaf.optimizer)
    factors = growth.factors
    require(optimizer.kind == "SGD" and "lr" in optimizer.settings and max(factors) < 10 * min(factors))
    call, patch = need(optimizer_construction(optimizer, damage.site)), Patch()
    require(keyword(call, "lr"))
    patch.set_keyword(call, "lr", f"{optimizer.settings['lr'] / (4 * (max(factors) + 1)):.1g}")
    effect = (
        "The rate is estimated from how fast the values grew; standardised inputs would allow a higher one."
    )
    return (changing(patch, "Lower the learning rate", effect),)


def _clamp_above_zero(scene: Scene) -> Fix:
    op, position = scene.call.op, int(scene.call.op.has(Trait.WEIGHTED_LOG))
    given, source = own_operand(scene.call, position), scene.call.inputs[position]
    require(not op.has(Trait.LOG_OF_ONE_PLUS))
    require(_is_left_unused(scene) or (_is_at_the_edge(scene, source) and not _is_learned(source)))
    guarded, variables = {call_at(scene.call.site): given}, words_in(given)
    # The other half of a hand-written cross entropy, `log(1 - p)` beside `log(p)`, would fail next.
    for twin in parts(given.statement) if op.has(Trait.NATURAL_LOG) else ():
        other = names.operand(twin, 0) if applies(twin, Trait.NATURAL_LOG) else None
        if other and receiver(twin) not in ("math", "np", "numpy") and not involves(other, Trait.CLAMP):
            is_related = words_in(other) <= variables or variables <= words_in(other)
            guarded |= {twin: other} if is_related else {}
    require(all(innermost(each.site) in guarded for each in _births_from(source, scene)))
    patch = Patch()
    for each in guarded.values():
        patch.append(each, f".clamp(min={scene.epsilon})")
    return changing(patch, f"Keep the argument of {words.code(op.name)} above 0", _NEAR_THE_EDGE)


def _is_left_unused(scene: Scene) -> bool:
    """Whether the bad results are not picked. Those that are only replaced would come out otherwise."""
    own = scene.call.taint
    picker = (own and own.healed_by) or scene.stop.masked_by
    return (
        scene.stop.phase == "backward" and picker is not None and not picker.op.has(Trait.REPLACES_NONFINITE)
    )


def _is_at_the_edge(scene: Scene, source: Value) -> bool:
    """Whether no value is further below 0 than rounding explains. Others are a mistake further up."""
    own = scene.call.taint
    samples = (*(own.samples if own else ()), *scene.stop.samples)
    seen = next((each for each in samples if each.source is source and each.low is not None), None)
    if seen is None:
        return not (own and own.has_nan)
    return -(seen.low or 0) <= max(1e-6, (1e-2 if scene.is_half else 1e-4) * (seen.high or 0))


def _is_learned(value: Value) -> bool:
    """Nothing keeps a parameter in a range, and beyond a clamp it would never move again."""
    return any(each.leaf and (each.leaf.is_parameter or each.leaf.optimizer) for each in lineage.terms(value))


def _births_from(source: Value, scene: Scene) -> list[Value]:
    """The calls that have made NaN or Inf from this tensor or what it is a function of, and would go on."""
    sources = set(lineage.walk([source], lambda value: len(value.inputs) == 1))
    recent = scene.damage.backward.recent if scene.damage.backward else []
    born = (
        value for value in recent if value.taint and not value.taint.parent and not value.taint.written_out
    )
    return [value for value in born if not sources.isdisjoint(lineage.nearest(8, value.inputs))]


def _advise_positive(scene: Scene) -> Fix:
    require(_is_learned(scene.call.inputs[0]))
    title = f"Learn the logarithm of {words.code(own_operand(scene.call).text)}, and use its `exp()`"
    effect = "It then stays positive whatever the step; a clamp would stop it from learning at the edge."
    return Fix(title=title, safety="advice", effect=effect)


def _target_above_zero(scene: Scene) -> Fix:
    patch = Patch()
    patch.append(operand(scene.call, 1), f".clamp(min={scene.epsilon})")
    return changing(patch, "Keep the target above 0", _NEAR_THE_EDGE)


def _safe_divisor(scene: Scene) -> Fix:
    call, divisor, patch = scene.call, scene.call.inputs[-1], Patch()
    require(len(call.inputs) == 2 or call.op.has(Trait.RECIPROCAL, Trait.NUMBER_OVER_TENSOR))
    given = own_operand(call, 0 if call.op.has(Trait.RECIPROCAL) else 1)
    lows = (each.low for each in scene.stop.samples if each.source is divisor or each.label == "other")
    # No epsilon keeps a divisor from 0 that can have either sign.
    require((next(lows, None) or 0) >= 0 and not _may_change_sign(divisor))
    require(all(each.site.is_like(call.site) for each in _births_from(divisor, scene)))
    patch.append(given, f".clamp(min={'1' if 'int' in str(divisor.dtype) else scene.epsilon})")
    effect = "Those results are then finite but can be huge; if they mean nothing, leave them out instead."
    if scene.stop.has_nan:
        effect = "0 divided by 0 gives 0, and other results stay as they are."
    return changing(patch, "Keep the divisor away from 0", effect)


def _may_change_sign(value: Value) -> bool:
    """Whether a trained tensor reaches it by a way that leaves the sign open."""

    def is_open(each: Value) -> bool:
        is_square = each.op.has(Trait.MAGNITUDE) and each.inputs[1:] == each.inputs[:1] * (
            len(each.inputs) - 1
        )
        is_scaled = each.op.has(Trait.MULTIPLICATION) and len(each.inputs) == 1
        return each.requires_grad and not each.op.has(Trait.NEVER_NEGATIVE) and (is_scaled or not is_square)

    return any(each.leaf for each in lineage.walk([value], is_open))


def _inside_unit(scene: Scene) -> Fix:
    sample, patch = next(iter(scene.stop.samples), None), Patch()
    require(sample is None or max(abs(sample.low or 0), abs(sample.high or 0)) < 1 + ROUNDING)
    margin = "1e-2" if scene.is_half else "1e-6"
    patch.append(own_operand(scene.call, 0), f".clamp(-1 + {margin}, 1 - {margin})")
    return changing(patch, "Keep the argument just inside -1 and 1", _NEAR_THE_EDGE)


def _capped_exp(scene: Scene) -> Fix:
    # A cap would flatten a hand-written softmax, whose largest terms are the ones that matter.
    after = [stop.value for stop in scene.trail[scene.trail.index(scene.stop) + 1 :]]
    require(not any(value.op.has(Trait.TOTAL) and scene.call in value.inputs for value in after))
    divisors = (value.inputs[1] for value in after if value.op.has(Trait.DIVISION) and len(value.inputs) == 2)
    require(not any(divisor.op.has(Trait.TOTAL) for divisor in divisors))
    patch, most = Patch(), 5 if scene.is_half else 30
    patch.append(own_operand(scene.call, 0), f".clamp(max={most})")
    effect = "Larger exponents are cut off, and get no gradient through it."
    return changing(patch, f"Cap the exponent at {most}", effect)


def _population_spread(scene: Scene) -> Fix:
    call, patch = own_call(scene.call), Patch()
    patch.set_keyword(call, *(("unbiased", "False") if keyword(call, "unbiased") else ("correction", "0")))
    effect = "One value has a spread of 0, and larger batches get a slightly smaller one."
    return changing(patch, "Divide by n, not n - 1", effect)


def _off_the_origin(scene: Scene) -> Fix:
    patch = Patch()
    patch.wrap(own_operand(scene.call, len(scene.call.inputs) - 1), "", " + 1e-10")
    effect = "Only points within about 1e-10 of (0, 0) change."
    return changing(patch, "Move the operand off the origin", effect)


def _distinct_values(scene: Scene) -> Fix:
    matrix, patch = operand(scene.call, 0), Patch()
    require(isinstance(matrix.node, ast.Name) and scene.call.op.has(Trait.SYMMETRIC_SPECTRAL))
    ramp = f"torch.linspace(0, 1e-3, {matrix.text}.shape[-1]).to({matrix.text})"
    patch.wrap(matrix, "", f" + torch.diag({ramp})")
    return changing(patch, "Separate the eigenvalues", "Each moves by at most 0.001, and none repeats.")


def _drop_unalignable(scene: Scene) -> Fix:
    patch = Patch()
    for call in definitions(scene.call):
        patch.set_keyword(call, "zero_infinity", "True")
    effect = "They add no gradient, and the rest of the batch trains."
    return changing(patch, "Leave such samples out of the loss", effect)


def _advise_rescaling(scene: Scene) -> Fix:
    scores = first_of(loss.prediction for loss in scene.damage.losses if loss.value is scene.call)
    title = f"Standardise the input features: the log-probabilities reach {words.number(scores.low)}"
    effect = "Features of about unit size are the usual way to keep the gradients finite."
    return Fix(title=title, safety="advice", effect=effect)


def _optimizer(scene: Scene) -> Span:
    return need(optimizer_construction(need(scene.damage.optimizer), scene.damage.site))


def _larger_eps(scene: Scene) -> Fix:
    patch = Patch()
    patch.set_keyword(_optimizer(scene), "eps", scene.epsilon)
    effect = "Parameters with tiny gradients take smaller steps."
    return changing(patch, "Use an `eps` that this precision can hold", effect)


def _not_centered(scene: Scene) -> Fix:
    patch = Patch()
    patch.drop_keyword(_optimizer(scene), "centered")
    effect = "Steps are scaled by the size of the gradients, not their variance."
    return changing(patch, "Drop `centered=True`", effect)


def _zeros_for_empty(scene: Scene) -> Fix:
    call, patch = own_call(scene.call), Patch()
    require(scene.call.op.has(Trait.UNINITIALISED) and applies(call, Trait.EMPTY))
    require(not calls_in([call.statement], "Parameter"))
    patch.rename(call, called(call).replace("empty", "zeros"))
    return safe(patch, "Start from zeros", "Elements that are never written are 0.")


def _fill_missing(scene: Scene) -> Fix:
    """Sound for a feature, and for a target that is masked anyway; not for a target that is used."""
    calls = [stop.value for stop in scene.trail]
    user = first_of(call for call in calls if call.requires_grad and call.inputs)
    position = first_of(i for i, each in enumerate(user.inputs) if each.taint and not each.requires_grad)
    products = (call for call in calls if call.op.has(Trait.MULTIPLICATION))
    weighted = any(not factor.requires_grad for product in products for factor in product.inputs)
    is_feature = user.op.has(Trait.LAYER, Trait.TAKES_FEATURES)
    require(is_feature or scene.is_masked or weighted)
    patch, filled = Patch(), ".nan_to_num()" if scene.stop.has_nan else ".nan_to_num(posinf=0, neginf=0)"
    at_entry = is_feature and not scene.is_masked and scene.call.op.has(Trait.FROM_PYTHON)
    patch.append(own_call(scene.call) if at_entry else operand(user, position), filled)
    effect = "Entries that are masked out then add nothing to the gradient either."
    if is_feature:
        effect = "Missing features count as 0; drop those rows if 0 is not neutral."
    return changing(patch, "Fill in the missing values before they are used", effect)


_SQUASHED = {Origin.LOG_OF_SOFTMAX, Origin.LOG_OF_SIGMOID}
_LOGS = {Origin.LOG_OF_ZERO, Origin.LOG_OF_NEGATIVE, Origin.LOG_SLOPE, *_SQUASHED}
_ROOTS = {Origin.ROOT_OF_NEGATIVE, Origin.ROOT_OF_ZERO, Origin.ROOT_SLOPE, Origin.NO_SLOPE}
_EXPONENTIALS = {Origin.EXP, Origin.EXP_SLOPE}
_MENDS: dict[Callable[[Scene], Fix], set[Origin]] = {
    stable_forms.log_of_squashed: _SQUASHED,
    stable_forms.log_abs_det: {Origin.DETERMINANT},
    stable_forms.in_float32: {Origin.HALF_OVERFLOW},
    stable_forms.stable_exp: _EXPONENTIALS,
    stable_forms.shifted_exp: _EXPONENTIALS,
    stable_forms.mean_of_nothing: {Origin.EMPTY},
    stable_forms.mean_of_ignored: {Origin.ALL_IGNORED},
    stable_forms.finite_mask: {
        Origin.MASKED_ROW,
        Origin.ALL_IMPOSSIBLE,
        Origin.ZERO_TIMES_INF,
        Origin.INF_BY_INF,
    },
    _clamp_above_zero: {*_LOGS, *_ROOTS, Origin.POWER_OF_NEGATIVE, Origin.POWER_OF_ZERO},
    _advise_positive: {*_LOGS, *_ROOTS},
    _target_above_zero: {Origin.TARGET_SLOPE},
    _safe_divisor: {Origin.ZERO_BY_ZERO, Origin.BY_ZERO, Origin.DIVISION_SLOPE},
    _inside_unit: {Origin.ARC, Origin.ARC_SLOPE},
    _capped_exp: _EXPONENTIALS,
    _population_spread: {Origin.SPREAD},
    _off_the_origin: {Origin.POLAR_SLOPE},
    _distinct_values: {Origin.EQUAL_EIGENVALUES},
    _drop_unalignable: {Origin.UNALIGNED},
    _advise_rescaling: {Origin.LARGE_SCORES},
    _larger_eps: {Origin.HALF_EPS, Origin.ZERO_EPS},
    _not_centered: {Origin.CENTERED},
    _zeros_for_empty: {Origin.UNINITIALISED},
    _fill_missing: {Origin.DATA},
}
"""Best first."""
