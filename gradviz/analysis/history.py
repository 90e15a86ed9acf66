"""Keeps a bounded history of the loss and of each layer's gradients."""

import math
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import NamedTuple

from gradviz.model.facts import BackwardPass, Fact, Update
from gradviz.model.history import History, LayerHistory, Reading
from gradviz.model.records import Leaf

MAX_POINTS = 240
MAX_LAYERS = 48


_Layers = dict[str, list[Leaf]]


class _Row(NamedTuple):
    """A point's readings for these layers."""

    layers: _Layers
    norms: list[Reading]
    ratios: list[Reading]


@dataclass(slots=True)
class _Point:
    step: int
    loss: float | None = None
    reach: int = 0
    landmark: bool = False
    gradients: dict[Leaf, float] = field(default_factory=dict)
    ratios: dict[Leaf, float] = field(default_factory=dict)
    scale: float = 1.0
    shown: _Row | None = None


class HistoryKeeper:
    facts = (BackwardPass, Update)

    def __init__(self) -> None:
        self._points: list[_Point] = []
        self._stride = 1
        self._was_finite = True
        self._landmarks = 0
        self._layers: _Layers = {}

    def observe(self, fact: Fact) -> None:
        if isinstance(fact, BackwardPass) and fact.accumulates and not fact.nested:
            point = self._point(fact.step)
            point.loss, point.reach, point.scale = fact.loss, max(point.reach, fact.reach), fact.loss_scale
            point.gradients = point.gradients | fact.gradients if point.gradients else fact.gradients
            finite = math.isfinite(sum(fact.gradients.values()) + (fact.loss or 0.0))
            if self._was_finite and not finite and self._landmarks < MAX_POINTS // 8:
                point.landmark = True  # thinning must not hide the step at which things went wrong
                self._landmarks += 1
            self._was_finite = finite
        elif isinstance(fact, Update) and fact.optimizer is not None and self._points:
            ratios = {use.leaf: use.ratio for use in fact.leaves if use.ratio is not None}
            if ratios and self._points[-1].step == fact.step:
                self._points[-1].ratios = self._points[-1].ratios | ratios

    def note_loss(self, step: int, loss: float) -> None:
        """A step's loss is known only when it ends, as the sum of its passes."""
        if self._points and self._points[-1].step == step:
            self._points[-1].loss = loss

    def _point(self, step: int) -> _Point:
        points = self._points
        if points and points[-1].step == step:
            return points[-1]
        if points and not self._keeps(points[-1]):
            points[-1] = _Point(step)
            return points[-1]
        if len(points) >= MAX_POINTS:
            self._stride *= 2
            points = list(filter(self._keeps, points))
        points.append(_Point(step))
        self._points = points
        return points[-1]

    def _keeps(self, point: _Point) -> bool:
        # Pairs of steps, so that two optimizers that take turns both stay in view.
        return point.landmark or self._stride == 1 or point.step % (2 * self._stride) < 2

    def history(self) -> History:
        points = self._points.copy()  # the training thread may be adding to it
        layers = _layers(list(dict.fromkeys(chain.from_iterable(point.gradients for point in points))))
        shown = dict(islice(layers.items(), MAX_LAYERS))
        if shown == self._layers:
            shown = self._layers
        self._layers = shown
        rows = [_row(point, shown, is_final=point is not points[-1]) for point in points]
        return History(
            steps=tuple(point.step for point in points),
            loss=tuple(_reading(point.loss) for point in points),
            reach=tuple(point.reach for point in points),
            layers=tuple(
                LayerHistory(
                    name=name,
                    gradient_norm=tuple([row.norms[index] for row in rows]),
                    update_ratio=tuple([row.ratios[index] for row in rows]),
                )
                for index, name in enumerate(shown)
            ),
            stride=self._stride,
            omitted_layers=len(layers) - len(shown),
        )


def _row(point: _Point, layers: _Layers, is_final: bool) -> _Row:
    """A live view asks several times a second, so a past step's readings are worked out once."""
    row = point.shown
    if row is None or row.layers is not layers:
        norms = [_norm(point, leaves) for leaves in layers.values()]
        row = _Row(layers, norms, [_ratio(point, leaves) for leaves in layers.values()])
        point.shown = row if is_final else None
    return row


def _layers(leaves: list[Leaf]) -> _Layers:
    """Leaves by module, in the order of their first use. With too many, by ever shorter paths."""
    named = sorted((leaf for leaf in leaves if leaf.name), key=lambda leaf: leaf.order)
    paths = {leaf: ((leaf.module and leaf.module.name) or leaf.name or "").split(".") for leaf in named}
    layers: _Layers = {}
    for depth in range(max(map(len, paths.values()), default=0), 0, -1):
        shorter: _Layers = {}
        for leaf, path in paths.items():
            shorter.setdefault(".".join(path[:depth]), []).append(leaf)
        if layers and len(shorter) < MAX_LAYERS // 8:
            break
        layers = shorter
        if len(layers) <= MAX_LAYERS:
            break
    return layers


def _norm(point: _Point, leaves: list[Leaf]) -> Reading:
    norms = [point.gradients[leaf] for leaf in leaves if leaf in point.gradients]
    return _reading(math.hypot(*norms) / point.scale) if norms else None


def _ratio(point: _Point, leaves: list[Leaf]) -> Reading:
    """That of the layer's largest parameter: a bias that starts at zero would swamp it."""
    measured = [leaf for leaf in leaves if leaf in point.ratios]
    return _reading(point.ratios[max(measured, key=lambda leaf: leaf.size)]) if measured else None


def _reading(number: float | None) -> Reading:
    if number is None:
        return None
    return float(f"{number:.4g}") if math.isfinite(number) else "nonfinite"
