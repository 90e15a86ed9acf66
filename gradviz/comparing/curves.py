"""Both runs' curves, in pairs."""

import math
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from gradviz.analysis import words
from gradviz.comparing.names import Names
from gradviz.model.comparison import Curve, CurvePair, Difference
from gradviz.model.history import LayerHistory, ObjectiveHistory, Reading, rounded
from gradviz.model.places import Place
from gradviz.model.trace import TraceData

MAX_OBJECTIVES = 4


def objectives(trace: TraceData) -> Sequence[ObjectiveHistory]:
    """A trace without an optimizer, or an older one, has only one loss for each step."""
    history, known = trace.history, next(iter(trace.health.losses), None)
    name, place = (known.name, known.place) if known else (None, Place())
    only = ObjectiveHistory(name=name, place=place, steps=history.steps, loss=history.loss, learning_rate=())
    return history.objectives or [only]


def both(a: TraceData, b: TraceData, names: tuple[Names, Names], first: Difference | None) -> list[CurvePair]:
    found = _pairs(a, b, names, first)
    return [pair for pair in found if any(each is not None for each in (*pair.a.values, *pair.b.values))]


def _pairs(
    a: TraceData, b: TraceData, names: tuple[Names, Names], first: Difference | None
) -> Iterator[CurvePair]:
    pairs = list(zip_longest(objectives(a), objectives(b)))[:MAX_OBJECTIVES]
    for ours, theirs in pairs:
        name = (theirs or ours).name
        x, y = (Curve(steps=each.steps, values=each.loss) if each else Curve() for each in (ours, theirs))
        yield CurvePair(title=words.code(name) if name and name != "loss" else "Loss", a=x, b=y)
    for ours, theirs in pairs:
        whose = f" of {words.code(name)}" if len(pairs) > 1 and (name := (theirs or ours).optimizer) else ""
        x, y = (
            Curve(steps=each.steps, values=each.learning_rate) if each else Curve() for each in (ours, theirs)
        )
        if len({*x.values, *y.values}) > 1:
            yield CurvePair(title=f"Learning rate{whose}", a=x, b=y)
    yield _gradients("Gradient norm", a, a.history.layers, b, b.history.layers)
    named = {path for name in first.names[:2] for path in (name, name.rpartition(".")[0])} if first else set()
    if layer := next((each for each in b.history.layers if each.name in named), None):
        same = [each for each in a.history.layers if names[0](each.name) == names[1](layer.name)]
        yield _gradients(f"Gradient of {words.code(layer.name)}", a, same, b, [layer])


def _gradients(
    title: str, a: TraceData, ours: Sequence[LayerHistory], b: TraceData, theirs: Sequence[LayerHistory]
) -> CurvePair:
    x, y = (
        Curve(
            steps=run.history.steps,
            values=tuple(map(_norm, zip(*(each.gradient_norm for each in layers), strict=False))),
        )
        for run, layers in ((a, ours), (b, theirs))
    )
    return CurvePair(title=title, is_logarithmic=True, a=x, b=y)


def _norm(readings: tuple[Reading, ...]) -> Reading:
    numbers = [each for each in readings if isinstance(each, float | int)]
    if "nonfinite" in readings or math.isinf(total := math.hypot(*numbers)):
        return "nonfinite"
    return rounded(total, 4) if numbers else None
