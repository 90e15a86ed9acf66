"""Keeps a bounded history of the losses, and of each layer's gradients, updates and activations."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice

from msgspec.structs import replace

from gradviz.analysis import health, layers
from gradviz.analysis.layers import Layers, reading
from gradviz.model.facts import BackwardPass, Fact, Update
from gradviz.model.history import MAX_ROUTINES, History, LayerHistory, ObjectiveHistory, Reading, Routine
from gradviz.model.places import Place
from gradviz.model.records import Leaf, Site
from gradviz.model.steps import Clearing, Descent, Glance, Stepping, StepSummary
from gradviz.model.training import LayerOutput, Objective

MIN_POINTS, MAX_POINTS = 48, 240
MAX_NORMS = 60_000
"""Of all parameters at all points, so a deep model has fewer points."""
MAX_LOOKS = 16
MAX_LAYERS = 4096

_Readings = list[tuple[Reading, Reading]]


@dataclass(slots=True)
class _Point:
    """The gradients of the `applied` leaves are those that an update used."""

    step: int
    loss: float | None = None
    reach: int = 0
    landmark: bool = False
    gradients: dict[Leaf, float] = field(default_factory=dict)
    ratios: dict[Leaf, float] = field(default_factory=dict)
    applied: Sequence[Leaf] = ()
    scale: float = 1.0
    objectives: dict[Objective, tuple[float, float | None]] = field(default_factory=dict)
    shown: tuple[Layers, _Readings] | None = None

    def read(self, known: Layers) -> _Readings:
        return [
            (layers.gradient(self.gradients, leaves, self.scale), layers.update(self.ratios, leaves))
            for leaves in known.values()
        ]


@dataclass(slots=True)
class _Look:
    """The first output of each layer in a step that was looked at closely."""

    step: int
    outputs: dict[Hashable, LayerOutput] = field(default_factory=dict)
    shown: tuple[Layers, _Readings] | None = None

    def read(self, known: Layers) -> _Readings:
        named = layers.by_name([*self.outputs.values()])
        return [(layers.scale(output), layers.dead_share(output)) for output in map(named.get, known)]


class HistoryKeeper:
    facts = (StepSummary, BackwardPass, Glance, Update, LayerOutput)

    def __init__(self) -> None:
        self._points: list[_Point] = []
        self._looks: list[_Look] = []
        self._stride = 1
        self._room = MAX_POINTS
        self._was_finite = True
        self._landmarks = 0
        self._unused: dict[Leaf, None] = {}
        self._layers: Layers = {}
        self._routines: list[tuple[Routine, Site | None]] = []

    def observe(self, fact: Fact) -> None:
        if type(fact) is StepSummary:
            self._note_routine(fact)
        elif isinstance(fact, BackwardPass) and fact.accumulates and not fact.nested:
            self._note_pass(fact, fact.reach)
        elif isinstance(fact, Glance):
            self._note_pass(fact, 0)
        elif isinstance(fact, Update) and fact.optimizer is not None and self._points:
            self._note_update(fact, self._points[-1])
        elif isinstance(fact, LayerOutput):
            outputs = self._look(fact.step).outputs
            if len(outputs) < MAX_LAYERS:
                outputs.setdefault((fact.module, fact.leaf), fact)

    def _note_routine(self, summary: StepSummary) -> None:
        passes = updates = discards = 0
        site, known = None, self._routines
        for event in summary.events:
            if type(event) is Descent:
                passes, site = passes + 1, site if discards else event.site
            elif type(event) is not Clearing:
                updates += bool(event.leaves)
            elif event.unused:
                discards, site = discards + 1, event.site
        if summary.is_light and known:  # it does not show what a clearing lost
            discards = known[-1][0].discards
        if not known or (known[-1][0].counts != (passes, updates, discards) and len(known) < MAX_ROUTINES):
            routine = Routine(step=summary.step, passes=passes, updates=updates, discards=discards)
            known.append((routine, site))

    def _note_pass(self, backward: BackwardPass | Glance, reach: int) -> None:
        point, found = self._point(backward.step), backward.gradients
        point.loss, point.scale = backward.loss, backward.loss_scale
        point.reach = max(point.reach, reach)
        # A generator's pass leaves gradients on the critic too, which are not those that it learnt from.
        used = {leaf: point.gradients[leaf] for leaf in point.applied if leaf in point.gradients}
        point.gradients = point.gradients | found | used if point.gradients else found
        self._room = min(self._room, max(MAX_NORMS // (len(point.gradients) + 1), MIN_POINTS))
        finite = math.isfinite(sum(found.values()) + (backward.loss or 0.0))
        if self._was_finite and not finite and self._landmarks < self._room // 8:
            point.landmark = True  # thinning must not hide the step at which things went wrong
            self._landmarks += 1
        self._was_finite = finite

    def _note_update(self, update: Update, point: _Point) -> None:
        if point.step != update.step:
            return
        point.applied = [*point.applied, *(use.leaf for use in update.leaves)][-MAX_NORMS:]
        if ratios := {use.leaf: use.ratio for use in update.leaves if use.ratio is not None}:
            point.ratios = point.ratios | ratios
            if len(self._unused) < MAX_LAYERS:
                self._unused |= {u.leaf: None for u in update.leaves if not (u.has_gradient or u.is_frozen)}

    def note_loss(self, objective: Objective, stepping: Stepping, step: int) -> None:
        """A step's loss is known only when it ends, as the sum of its passes."""
        if self._points and (point := self._points[-1]).step == step:
            point.loss, point.applied = objective.latest, ()
            point.objectives[objective] = objective.latest, stepping.highest_rate

    def _point(self, step: int) -> _Point:
        points = self._points
        if points and points[-1].step == step:
            return points[-1]
        if points and not self._keeps(points[-1]):
            points[-1] = _Point(step)
            return points[-1]
        if len(points) >= self._room:
            self._stride *= 2
            points = list(filter(self._keeps, points))
        points.append(_Point(step))
        self._points = points
        return points[-1]

    def _keeps(self, point: _Point) -> bool:
        # Pairs of steps, so that two optimizers that take turns both stay in view.
        return point.landmark or self._stride == 1 or point.step % (2 * self._stride) < 2

    def _look(self, step: int) -> _Look:
        """With too many, the one whose neighbours are closest goes, so the rest spread over the run."""
        looks = self._looks
        if not looks or looks[-1].step < step:
            looks.append(_Look(step))
            if len(looks) > MAX_LOOKS:
                del looks[min(range(1, MAX_LOOKS), key=lambda at: looks[at + 1].step - looks[at - 1].step)]
        return looks[-1]

    def history(self, objectives: Sequence[Objective]) -> History:
        points, looks = self._points.copy(), self._looks.copy()  # the training thread may be adding to them
        outputs: dict[Hashable, LayerOutput] = {}
        for look in looks:
            outputs |= look.outputs
        leaves = dict.fromkeys(chain(*(point.gradients for point in points), self._unused.copy()))
        everything = layers.grouped(leaves, outputs.values())
        known = dict(islice(everything.items(), MAX_LAYERS))
        known = self._layers = self._layers if [*known.items()] == [*self._layers.items()] else known
        by_step, by_look, named = (
            _columns(points, known),
            _columns(looks, known),
            layers.by_name(outputs.values()),
        )
        places: dict[Place, int] = {}

        def index_of(site: Site | None) -> int | None:
            place = layers.line_of(site) if site else None
            return places.setdefault(place, len(places)) if place else None

        shown = []
        for index, (name, members) in enumerate(known.items()):
            output, (norms, ratios), (scales, shares) = named.get(name), by_step(index), by_look(index)
            trainers = (at for at, each in enumerate(objectives) if members[-1] in each.leaves)
            shown.append(
                LayerHistory(
                    name=name,
                    gradient_norm=norms,
                    update_ratio=ratios if _has_any(norms) else norms,
                    activation_scale=scales if _has_any(scales) else (),
                    dead_share=shares if _has_any(shares) else (),
                    activation=output and output.activation,
                    saturates=bool(output and output.saturates),
                    parameters=sum(leaf.size for leaf in members),
                    place=index_of(output.site if output else members[0].site),
                    objective=next(trainers, None),
                )
            )
        routines = tuple(replace(each, place=index_of(site)) for each, site in self._routines.copy())
        return History(
            steps=tuple(point.step for point in points),
            loss=tuple(reading(point.loss, 6) for point in points),
            reach=tuple(point.reach for point in points),
            layers=tuple(shown),
            stride=self._stride,
            omitted_layers=len(everything) - len(known),
            objectives=tuple(_curve(each, points) for each in objectives),
            activation_steps=tuple(look.step for look in looks),
            places=tuple(places),
            routines=routines,
        )


def _columns(
    moments: Sequence[_Point] | Sequence[_Look], known: Layers
) -> Callable[[int], list[tuple[Reading, ...]]]:
    """A live view asks several times a second, so a past step's readings are worked out once."""
    rows = []
    for moment in moments:
        shown = moment.shown if moment.shown and moment.shown[0] is known else (known, moment.read(known))
        moment.shown = None if moment is moments[-1] else shown
        rows.append(shown[1])
    return lambda layer: [*zip(*(row[layer] for row in rows), strict=True)] or [(), ()]


def _has_any(readings: tuple[Reading, ...]) -> bool:
    return readings.count(None) < len(readings)


def _curve(objective: Objective, points: list[_Point]) -> ObjectiveHistory:
    """Its own even sample has only finite losses, and may skip a spike or one of the points."""
    spikes = objective.spikes[:]
    found: dict[int, tuple[float, float | None]] = {each.peak_step: (each.peak, None) for each in spikes}
    sampled, losses, rates = objective.sampled[:], objective.losses[:], objective.rates[:]
    found |= zip(sampled, zip(losses, rates, strict=False), strict=False)
    found |= {point.step: point.objectives[objective] for point in points if objective in point.objectives}
    steps = tuple(sorted(found))
    return ObjectiveHistory(
        name=health.name_of(objective),
        optimizer=objective.optimizer and (objective.optimizer.name or objective.optimizer.kind),
        place=health.place_of(objective),
        steps=steps,
        loss=tuple(reading(found[step][0], 6) for step in steps),
        learning_rate=tuple(reading(found[step][1], 6) for step in steps),
        spikes=tuple(each.step for each in spikes),
    )
