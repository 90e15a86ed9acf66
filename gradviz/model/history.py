"""Losses, and each layer's gradients, updates and activations, over steps."""

from collections.abc import Sequence
from typing import Literal, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from gradviz.model.places import Place

Reading = float | Literal["nonfinite"] | None
"""A measurement. Null means that there was none: no gradient, no update, or not sampled."""

T = TypeVar("T")

MAX_ROUTINES = 8


class LayerHistory(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One module's own parameters taken together, with a gradient and an update for each of `History.steps`.

    Where they were measured, there is a reading for each of `History.activation_steps` of the root mean
    square of its output, and of the share of units that the `activation` after it leaves dead, or saturated
    if it `saturates`. `place` indexes `History.places`, and `objective` indexes `History.objectives`.
    """

    name: str
    gradient_norm: tuple[Reading, ...]
    update_ratio: tuple[Reading, ...]
    activation_scale: tuple[Reading, ...] = ()
    dead_share: tuple[Reading, ...] = ()
    activation: str | None = None
    saturates: bool = False
    parameters: int | None = None
    place: int | None = None
    objective: int | None = None


class ObjectiveHistory(Struct, frozen=True, kw_only=True):
    """What one optimizer descends, and the highest of its learning rates, at `steps` of its own.

    `spikes` are the steps in which the loss leapt.
    """

    name: str | None = None
    optimizer: str | None = None
    place: Place
    steps: tuple[int, ...]
    loss: tuple[Reading, ...]
    learning_rate: tuple[Reading, ...]
    spikes: tuple[int, ...] = ()


class Routine(Struct, frozen=True, kw_only=True):
    """What each step does from `step` on. `discards` are clearings of gradients that no update had used.

    `place` indexes `History.places`: that of the last discard, or else of the last backward pass.
    """

    step: int
    passes: int
    updates: int
    discards: int
    place: int | None = None

    @property
    def counts(self) -> tuple[int, int, int]:
        return self.passes, self.updates, self.discards


class History(Struct, frozen=True, kw_only=True):
    """Readings at `steps`, which thin out to one in `stride` as the run grows.

    `loss` is that of the last objective in each step; `objectives` has each one's own.
    `reach` is how many steps back the step's gradient went: 0 when it stayed in its own step.
    A new one of the `routines` begins whenever a step does something else, until there are eight.
    """

    steps: tuple[int, ...] = ()
    loss: tuple[Reading, ...] = ()
    reach: tuple[int, ...] = ()
    layers: tuple[LayerHistory, ...] = ()
    stride: int = 1
    omitted_layers: int = 0
    objectives: tuple[ObjectiveHistory, ...] = ()
    activation_steps: tuple[int, ...] = ()
    places: tuple[Place, ...] = ()
    routines: tuple[Routine, ...] = ()

    def place(self, index: int | None) -> Place | None:
        return self.places[index] if index is not None and 0 <= index < len(self.places) else None


def thinned(history: History, points: int, digits: int | None = None) -> History:
    """The same layers and objectives at fewer steps, and the layers' readings to so many `digits`.

    A layer keeps about `points` gradients and half as many activations. Losses are few, and keep more.
    """
    every = _stride(len(history.steps), points)
    kept = {*_spread(range(len(history.steps)), points), *_onset(history.loss)}
    moves = zip(*(layer.update_ratio for layer in history.layers), strict=False)
    measured = [at for at, ratios in enumerate(moves) if any(ratio is not None for ratio in ratios)]
    if len(kept.intersection(measured)) < (least := max(points // 4, 1)):  # they are rare, and easily missed
        kept.update(_spread(measured, least))
    steps, looks = sorted(kept), _spread(range(len(history.activation_steps)), max(points // 2, 1))

    def readings(all_of_them: Sequence[Reading], indices: Sequence[int]) -> tuple[Reading, ...]:
        chosen = _pick(all_of_them, indices)
        return tuple(rounded(e, digits) if isinstance(e, float) else e for e in chosen) if digits else chosen

    return replace(
        history,
        steps=_pick(history.steps, steps),
        loss=_pick(history.loss, steps),
        reach=_pick(history.reach, steps),
        layers=tuple(
            replace(
                layer,
                gradient_norm=readings(layer.gradient_norm, steps),
                update_ratio=readings(layer.update_ratio, steps),
                activation_scale=readings(layer.activation_scale, looks),
                dead_share=readings(layer.dead_share, looks),
            )
            for layer in history.layers
        ),
        stride=history.stride * every,
        objectives=tuple(_thinned_objective(each, max(2 * points, 100)) for each in history.objectives),
        activation_steps=_pick(history.activation_steps, looks),
    )


def rounded(number: float, digits: int) -> float:
    return float(f"{number:.{digits}g}")


def _thinned_objective(objective: ObjectiveHistory, points: int) -> ObjectiveHistory:
    spikes = set(objective.spikes)
    leaps = (at for at, step in enumerate(objective.steps) if step in spikes)
    kept = sorted({0, *_spread(range(len(objective.steps)), points), *_onset(objective.loss), *leaps})
    return replace(
        objective,
        steps=_pick(objective.steps, kept),
        loss=_pick(objective.loss, kept),
        learning_rate=_pick(objective.learning_rate, kept),
    )


def _stride(count: int, points: int) -> int:
    return max(-(-count // points), 1)


def _spread(indices: Sequence[int], points: int) -> Sequence[int]:
    """Counted from the end, since the last steps are where a run goes wrong."""
    every = _stride(len(indices), points)
    return indices[(len(indices) - 1) % every :: every]


def _onset(losses: Sequence[Reading]) -> list[int]:
    return [losses.index("nonfinite")] if "nonfinite" in losses else []


def _pick(values: Sequence[T], indices: Sequence[int]) -> tuple[T, ...]:
    return tuple(values[at] for at in indices if at < len(values))
