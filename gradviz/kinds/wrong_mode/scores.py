"""Finds the layers that were still in training mode when a model's answers were scored."""

from itertools import islice
from typing import NamedTuple

from gradviz.analysis import lineage
from gradviz.model.operators import Trait
from gradviz.model.records import Value

MAX_CALLS = 4096


class Score(NamedTuple):
    """The `comparison` took answers that these `layers` had a part in, and that began as the `batch`."""

    comparison: Value
    layers: list[Value]
    batch: Value
    is_whole_model: bool


def of_comparison(comparison: Value) -> Score | None:
    """Answers to one batch that are drawn several times are samples, as in Monte Carlo dropout."""
    pair = lineage.producer(comparison.inputs[0]) if len(comparison.inputs) == 1 else comparison
    if len(pair.inputs) < 2 or not (pair is comparison or pair.op.has(Trait.SUBTRACTION)):
        return None
    sides = [side for each in pair.inputs[:2] if (side := _model_calls(each))]
    if len(sides) != 1 or not all(call.no_grad for call in sides[0]):
        return None
    training = [call for call in sides[0] if not call.evaluated]
    # Where only dropout or normalisation is left on, that was done on purpose.
    plain = (call for call in training if not _depends_on_mode(call))
    weights = (source.leaf for call in plain for source in call.inputs if source.leaf)
    layers = [call for call in reversed(training) if _depends_on_mode(call)]
    draws = {(layer.site, layer.module, _batch_of(layer)) for layer in layers}
    if (
        not layers
        or len(draws) < len(layers)
        or not any(leaf.optimizer and leaf.optimizer.steps for leaf in weights)
    ):
        return None
    return Score(comparison, layers, _batch_of(layers[0]), len(training) == len(sides[0]))


def _model_calls(value: Value) -> list[Value]:
    behind = islice(lineage.walk([value], lambda each: each.leaf is None), MAX_CALLS)
    return [
        each
        for each in behind
        if each.module and each.inputs and each.leaf is None and each.step == value.step
    ]


def _depends_on_mode(call: Value) -> bool:
    has_statistics = (
        call.op.has(Trait.KEEPS_STATISTICS) and sum(not v.requires_grad for v in call.inputs) >= 3
    )
    return has_statistics or call.op.has(Trait.DROPOUT)


def _batch_of(layer: Value) -> Value:
    for _ in range(MAX_CALLS):
        if layer.module is None or not layer.inputs:
            break
        layer = layer.inputs[0]
    return layer
