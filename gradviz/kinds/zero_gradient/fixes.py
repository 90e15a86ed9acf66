"""Fixes that replace an operation whose slope is 0."""

import ast
from functools import partial

from gradviz.analysis import naming
from gradviz.analysis.rewrites.arguments import set_axis
from gradviz.analysis.rewrites.locate import call_at, layer_constructions, operand, own_call, torch_name
from gradviz.analysis.rewrites.offer import changing, need, offers, require
from gradviz.model.places import Fix
from gradviz.model.records import Value
from gradviz.source import edits, names
from gradviz.source.edits import Patch
from gradviz.source.search import called, calls_in, parts, receiver


def for_blocker(tag: str, blocker: Value, starved: list[str]) -> tuple[Fix, ...]:
    if tag == "zeros":
        return offers(partial(_random_start, blocker, starved))
    attempts = {
        "step": _straight_through,
        "clamp": _straight_through,
        "single-axis": _other_axis,
        "relu": _leaky,
    }
    return offers(partial(attempts[tag], blocker)) if tag in attempts else ()


def _random_start(blocker: Value, starved: list[str]) -> Fix:
    made = (each for name in starved for each in names.bindings(name, naming.documents_near(blocker.site)))
    zeros, patch = need(next(iter(calls_in(made, "zeros")), None)), Patch()
    require("Parameter" in zeros.statement.text)
    patch.wrap(zeros, "0.1 * ", "")
    patch.rename(zeros, "randn")
    effect = "The product still starts at 0, and each factor then gives the other a gradient."
    return changing(patch, "Start one factor from random values", effect)


def _straight_through(blocker: Value) -> Fix:
    call, given, patch = own_call(blocker), operand(blocker, 0), Patch()
    require(
        len(blocker.inputs) == 1
        and not any(isinstance(part.node, ast.Call) and "rand" in called(part) for part in parts(given))
    )
    patch.wrap(call, f"({edits.atom(given)} + (", f" - {edits.atom(given)}).detach())")
    effect = "The forward values stay the same, and the gradient passes as if the operation were not there."
    return changing(patch, "Use a straight-through estimator", effect)


def _other_axis(blocker: Value) -> Fix:
    axes = [axis for axis, size in enumerate(blocker.shape) if size > 1]
    require(
        blocker.op.family in ("softmax", "log_softmax")
        and ((len(axes) == 2 and axes[0] == 0) or len(axes) == 1)
    )
    patch = Patch()
    set_axis(blocker, axes[-1], patch)
    effect = f"The weights then compete along axis {axes[-1]}; check that this is the one you meant."
    return changing(patch, f"Normalise over axis {axes[-1]}", effect)


def _leaky(blocker: Value) -> Fix:
    patch = Patch()
    if naming.in_library_module(blocker):
        for call in layer_constructions(blocker):
            patch.replace(call, call.text.partition("(")[0].replace("ReLU", "LeakyReLU") + "()")
    else:
        call = call_at(blocker.site)
        if receiver(call) in ("F", "nn.functional", "torch.nn.functional"):
            patch.rename(call, "leaky_relu")
        else:
            patch.unwrap(
                call,
                operand(blocker, 0),
                around=(f"{torch_name(blocker.site)}.nn.functional.leaky_relu(", ")"),
            )
    effect = "Negative inputs keep 1% of their value and gradient, so dead units can recover."
    return changing(patch, "Use a leaky ReLU", effect)
