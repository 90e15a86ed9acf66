import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial

from gradviz.analysis import health, lineage, naming, progress, rates
from gradviz.analysis.drawing import Drawing
from gradviz.analysis.progress import Kick
from gradviz.analysis.rewrites.offer import offers
from gradviz.kinds.base import Rule
from gradviz.model.facts import BackwardPass, Fact
from gradviz.model.findings import Finding
from gradviz.model.operators import Trait
from gradviz.model.records import Leaf, Value
from gradviz.model.training import Activity, Objective, Review
from gradviz.report import Report, Symptom, mistrained

MOST = 0.75
"""In a healthy ReLU layer that is given similar samples, about half are off."""
MIN_LOOKS = 2
LONG = 32


@dataclass(slots=True)
class _Layer:
    """The `leaves` before it are known if it is a hidden layer of this `backward` pass."""

    first: Activity
    latest: Activity
    leaves: list[Leaf] = field(default_factory=list)
    backward: BackwardPass | None = None


def _is_dead(activity: Activity) -> bool:
    by_chance = activity.units / 2 + 1.5 * math.sqrt(activity.units)
    return activity.flat >= max(MOST * activity.units, by_chance)


class DeadUnits(Rule):
    """Most units of a hidden layer are dead or saturated on every sample, and the loss is held back.

    A ReLU below 0, or a `tanh` or sigmoid at its limit, passes no gradient, so a unit that is there for every
    sample cannot leave. Inputs in raw units or a wrong initial bias put units there from the start; a step
    that is too large puts them there later, and then the finding names the rate.

    Units are counted in the steps that are looked at closely. It is a warning when three in four were flat in
    two batches in a row, and either they have been from the start and the loss has not converged, or the loss
    is flat, or it is held back after a step that was too large. Sparse codes and a model that has converged
    are not reported. If every unit is flat and no such step came first, the kind is `zero-gradient`.

    The culprit is the activation.
    """

    kind = "dead-units"
    order = 130
    facts = (Activity, BackwardPass, Review)
    spoils_weights = True

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self._layers: dict[Hashable, _Layer] = {}
        self._unplaced: list[_Layer] = []

    def observe(self, fact: Fact) -> None:
        if isinstance(fact, Activity):
            layer = self._layers.setdefault(
                (fact.value.site, fact.value.module, fact.position), _Layer(fact, fact)
            )
            layer.latest = fact
            if _is_dead(fact) and layer not in self._unplaced:
                self._unplaced.append(layer)
        elif isinstance(fact, BackwardPass) and self._unplaced:
            self._place(fact)
        elif isinstance(fact, Review):
            self._review(fact)

    def _place(self, backward: BackwardPass) -> None:
        graph = lineage.ancestors(backward.roots, _has_gradient)
        layers = (
            each
            for each in graph
            if each.op.has(Trait.MIXING) and any(map(lineage.is_parameter, each.inputs))
        )
        hidden = set(lineage.walk(layers, _has_gradient))
        for layer in self._unplaced:
            if layer.latest.value in hidden:
                before = lineage.walk([layer.latest.value], _has_gradient)
                layer.leaves, layer.backward = [each.leaf for each in before if each.leaf], backward
        self._unplaced = []

    def _review(self, review: Review) -> None:
        """Of the layers that one objective trains, the first is the cause of those after it."""
        found: dict[Objective, _Layer] = {}
        for layer in self._layers.values():
            is_dead = layer.leaves and layer.latest.looks >= MIN_LOOKS and _is_dead(layer.latest)
            objective = progress.of_leaves(review.objectives, layer.leaves) if is_dead else None
            if objective is not None and _is_harmed(objective, layer):
                found.setdefault(objective, layer)
        self.restate(
            {objective: partial(self._finding, objective, layer) for objective, layer in found.items()}
        )
        for objective, layer in found.items():
            reasons = mistrained(objective.leaves)
            if _kick(objective, layer):  # it is the cause even if the last unit has died too
                self.explain(objective, Symptom.BLOWN_UP.of(objective.leaves))
                reasons -= Symptom.NO_GRADIENT.of(objective.leaves)
            self.yield_to(objective, reasons)

    def _finding(self, objective: Objective, layer: _Layer) -> Finding:
        first, latest, value = layer.first, layer.latest, layer.latest.value
        is_rectifier, course = value.op.has(Trait.RECTIFIER), progress.course(objective)
        kick = _kick(objective, layer)
        starved = naming.leaf_names(layer.leaves)
        units = f"{latest.flat} of the {latest.units} units of {_subject(value)}"
        is_old = _is_dead(first) or (not is_rectifier and first.flat > first.units / 2)
        return self.finding(
            "warning" if kick or is_old or course.trend == "flat" else "note",
            f"{units} are {'dead' if is_rectifier else 'saturated'} on every sample",
            value,
            label="gives 0, and passes no gradient"
            if is_rectifier
            else "at its limit, where it has no slope",
            step=kick.step if kick else first.step if is_old else latest.step,
            names=[*naming.one_per_layer(starved)[:4], naming.name_of(value)],
            related=[naming.mention(kick and rates.construction(objective), "created", "sets the rate")],
            notes=[
                f"counted in step {latest.step}, against {first.flat} in step {first.step}",
                kick and rates.describe(kick),
                health.describe_course(objective),
            ],
            help=[_advice(kick, is_old, is_rectifier)],
            fixes=partial(offers, partial(rates.lower, objective, kick)) if kick else tuple,
            **Drawing(layer.backward, [value]).showing([value], [*value.inputs[:1], value]),
        )


def _is_harmed(objective: Objective, layer: _Layer) -> bool:
    """A layer that has been dead all along has had its say in however far the loss fell."""
    is_old = _is_dead(layer.first) and layer.latest.step - layer.first.step >= LONG
    return progress.is_held_back(objective) or (
        is_old and objective.is_finite and not progress.has_converged(objective)
    )


def _kick(objective: Objective, layer: _Layer) -> Kick | None:
    kicks = [] if _is_dead(layer.first) else progress.large_moves(objective)
    return next((each for each in kicks if each.step < layer.latest.step), None)


def _has_gradient(value: Value) -> bool:
    return value.requires_grad


def _subject(value: Value) -> str:
    return naming.operation(value) if naming.in_library_module(value) else naming.quoted(value)


def _advice(kick: Kick | None, from_the_start: bool, is_rectifier: bool) -> str:
    if kick is not None:
        return rates.advice(kick)
    if from_the_start:
        return "standardise the inputs, and check how the layer before is initialised, above all its bias"
    return "lower the learning rate, or " + ("use a leaky ReLU" if is_rectifier else "normalise before it")
