"""Fixes that replace an operation whose slope is 0."""

from collections.abc import Callable
from functools import partial

from gradviz.analysis import naming
from gradviz.analysis.rewrites.arguments import set_axis
from gradviz.analysis.rewrites.locate import call_at, layer_constructions, operand, own_call
from gradviz.analysis.rewrites.offer import changing, first_of, need, require
from gradviz.kinds.zero_gradient.causes import Flatness
from gradviz.model.operators import Trait
from gradviz.model.places import Fix
from gradviz.model.records import Value
from gradviz.source import edits, names
from gradviz.source.edits import Patch
from gradviz.source.search import applies, called, calls_in, parts, prefix, receiver


def for_source(cause: Flatness, source: Value, starved: list[str]) -> tuple[Fix, ...]:
    attempts: dict[Flatness, Callable[[Value], Fix]] = {
        Flatness.ZERO_FACTOR: partial(_random_start, starved),
        Flatness.STEP: _straight_through,
        Flatness.CLAMPED: _straight_through,
        Flatness.SINGLE_AXIS: _other_axis,
        Flatness.BELOW_ZERO: _leaky,
    }
    return (need(attempts.get(cause))(source),)


def _random_start(starved: list[str], source: Value) -> Fix:
    made = (each for name in starved for each in names.bindings(name, naming.documents_near(source.site)))
    zeros = first_of(part for each in made for part in parts(each) if applies(part, Trait.ZEROS))
    patch = Patch()
    require(calls_in([zeros.statement], "Parameter"))
    patch.wrap(zeros, "0.1 * ", "")
    patch.rename(zeros, "randn")
    effect = "The product still starts at 0, and each factor then gives the other a gradient."
    return changing(patch, "Start one factor from random values", effect)


def _straight_through(source: Value) -> Fix:
    call, given, patch = own_call(source), operand(source, 0), Patch()
    require(len(source.inputs) == 1 and not any(applies(part, Trait.RANDOM) for part in parts(given)))
    patch.wrap(call, f"({edits.atom(given)} + (", f" - {edits.atom(given)}).detach())")
    effect = "The forward values stay the same, and the gradient passes as if the operation were not there."
    return changing(patch, "Use a straight-through estimator", effect)


def _other_axis(source: Value) -> Fix:
    axes = [axis for axis, size in enumerate(source.shape) if size > 1]
    require(source.op.has(Trait.PLAIN_SOFTMAX, Trait.LOG_SOFTMAX))
    require((len(axes) == 2 and axes[0] == 0) or len(axes) == 1)
    patch = Patch()
    set_axis(source, axes[-1], patch)
    effect = f"The weights then compete along axis {axes[-1]}; check that this is the one you meant."
    return changing(patch, f"Normalise over axis {axes[-1]}", effect)


def _leaky(source: Value) -> Fix:
    require(source.op.has(Trait.PLAIN_RELU))
    call, patch = call_at(source.site), Patch()
    if naming.in_library_module(source):
        for layer in layer_constructions(source):
            require(called(layer) == "ReLU")
            patch.replace(layer, f"{prefix(layer)}LeakyReLU()")
    elif receiver(call) in ("F", "nn.functional", "torch.nn.functional"):
        patch.rename(call, "leaky_relu")
    else:
        patch.unwrap(call, operand(source, 0), ("torch.nn.functional.leaky_relu(", ")"))
    effect = "Negative inputs keep 1% of their value and gradient, so dead units can recover."
    return changing(patch, "Use a leaky ReLU", effect)
