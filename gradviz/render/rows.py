"""The layers' readings as the rows of a table."""

import math
from collections.abc import Sequence
from itertools import islice

from gradviz.model.history import Reading
from gradviz.model.trace import TraceData

MAX_TERMS = 16
_MEASURES = ("gradient_norm", "update_ratio", "activation_scale", "dead_share")

Row = dict[str, str | int | float | bool | None]


def layer_rows(trace: TraceData) -> list[Row]:
    """A row for each layer and each step in which it was looked at, by step and then in the model's order."""
    history = trace.history
    curves = {
        index: (
            each.name or each.optimizer,
            _by_step(each.steps, each.loss),
            _by_step(each.steps, each.learning_rate),
        )
        for index, each in enumerate(history.objectives)
    }
    unknown = None, {} if curves else _by_step(history.steps, history.loss), dict[int, Reading]()
    terms = {f"gradient_from {term.name}": term for term in islice(trace.health.terms, MAX_TERMS)}
    rows: list[tuple[int, Row]] = []
    for layer in history.layers:
        name, losses, rates = unknown if layer.objective is None else curves.get(layer.objective, unknown)
        series: dict[str, dict[int, Reading]] = {
            "gradient_norm": _by_step(history.steps, layer.gradient_norm),
            "update_ratio": _by_step(history.steps, layer.update_ratio),
            "activation_scale": _by_step(history.activation_steps, layer.activation_scale),
            "dead_share": _by_step(history.activation_steps, layer.dead_share),
            **{key: {term.step: term.layers.get(layer.name)} for key, term in terms.items()},
        }
        for step in set[int]().union(*series.values()):
            readings = {key: each.get(step) for key, each in series.items()}
            readings |= {"loss": losses.get(step), "learning_rate": rates.get(step)}
            row: Row = {"step": step, "layer": layer.name, "parameters": layer.parameters, "objective": name}
            row |= {key: math.nan if each == "nonfinite" else each for key, each in readings.items()}
            # A data frame shows a reading that was not taken as NaN too.
            row["nonfinite"] = "nonfinite" in map(readings.get, _MEASURES)
            rows.append((step, row))
    return [row for _, row in sorted(rows, key=lambda pair: pair[0])]


def _by_step(steps: Sequence[int], readings: Sequence[Reading]) -> dict[int, Reading]:
    return dict(zip(steps, readings, strict=False))
