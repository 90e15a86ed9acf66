"""Says in a few lines how training went."""

import math
from collections.abc import Iterator, Sequence
from statistics import median

from gradviz.analysis import datasets, naming, progress, words
from gradviz.analysis.experiments import Experiments
from gradviz.analysis.progress import course
from gradviz.analysis.trends import MIN_FLAT_STEPS, Course, is_at_chance
from gradviz.model.experiments import LossSplit, Replayed
from gradviz.model.facts import BackwardPass, Fact, Update
from gradviz.model.health import Health, Loss, Remark, Replica
from gradviz.model.history import History
from gradviz.model.places import Place
from gradviz.model.records import Leaf, Site
from gradviz.model.steps import Glance
from gradviz.model.training import Objective, Spike
from gradviz.source import packages, places

MAX_CHECKSUMS = 64
MAX_LEAVES = 100_000
ROUNDING = 5e-7
TINY_MOVE, LARGE_MOVE = 1e-5, 3e-2
_RULED_OUT = (
    "gradients that are cut, zero, stale, dropped or vanishing; parameters that are unused or not updated; "
    "NaN; a misused loss, mode or scheduler; dead units"
)
_RULED_OUT_BESIDE_UNUSED = (
    "gradients that are zero, stale, dropped or vanishing; NaN; a misused loss, mode or scheduler; dead units"
)
_DEEPER = (
    "trace again with `--deep`, or `deep=True`, to test for wrong gradients, samples that mix and leaks "
    "from the future"
)


class HealthKeeper:
    facts = (BackwardPass, Glance, Update, LossSplit, Replayed)

    def __init__(self, is_deep: bool = False) -> None:
        self._is_deep, self._experiments = is_deep, Experiments()
        self._has_rested = False
        self._learns: dict[Leaf, bool] = {}
        self._unused: set[Leaf] = set()
        self._gradients: dict[Leaf, float] = {}
        self._replica: tuple[Site, list[Leaf]] | None = None
        self._checksums: dict[int, float] = {}

    def observe(self, fact: Fact) -> None:
        learns = self._learns
        if isinstance(fact, LossSplit | Replayed):
            self._experiments.observe(fact)
        self._has_rested |= isinstance(fact, Glance)
        if isinstance(fact, BackwardPass | Glance) and fact.gradients:
            self._gradients = fact.gradients
        if isinstance(fact, BackwardPass) and fact.nodes:
            self._learns = learns = {
                leaf: does for leaf, does in learns.items() if does or leaf.alive() is not None
            }
            self._unused &= learns.keys()
            learns.update(
                {leaf: False for leaf in fact.gradients if leaf.is_parameter and leaf not in learns}
            )
        elif isinstance(fact, Update) and len(learns) < MAX_LEAVES:
            for use in fact.leaves:
                if use.has_gradient:
                    self._unused.discard(use.leaf)
                elif use.leaf not in learns and not use.is_frozen:
                    self._unused.add(use.leaf)
                if use.leaf not in learns or (use.has_gradient and use.changed is not None):
                    is_rounding = 0 < (use.ratio or 0) < ROUNDING
                    learns[use.leaf] = use.has_gradient and use.changed is not False and not is_rounding
            if fact.checksum is not None and math.isfinite(fact.checksum):
                self._replica = self._replica or (
                    fact.site,
                    [u.leaf for u in fact.leaves if u.leaf.is_replicated],
                )
                self._checksums[fact.step] = self._checksums.get(fact.step, 0.0) + fact.checksum
                if len(self._checksums) > MAX_CHECKSUMS:
                    del self._checksums[list(self._checksums)[MAX_CHECKSUMS // 2]]

    def health(self, objectives: Sequence[Objective], history: History) -> Health:
        judged = [(each, course(each)) for each in objectives if each.losses or not each.is_finite]
        summary = [Remark("loss", _of_loss(*pair, len(judged) > 1)) for pair in judged]
        summary += [Remark("spike", text) for each, _ in judged for text in _of_spikes(each)]
        if judged and not any(each.is_by_hand for each in objectives):
            summary.append(Remark("learning", self._of_learning(objectives)))
        summary += _of_layers(history, self._has_rested) if judged else ()
        stuck = [pair for pair in judged if pair[1].trend in ("flat", "rising")]
        summary += self._experiments.remarks()
        return Health(
            losses=tuple(_loss(*pair) for pair in judged),
            summary=tuple(dict.fromkeys(summary)),
            advice=tuple(self._advice(*stuck[0], len(judged))) if stuck else (),
            replica=self._replicated(),
            terms=self._experiments.terms(),
        )

    def _advice(self, stuck: Objective, course: Course, objectives: int) -> Iterator[Remark]:
        if not stuck.is_by_hand:
            ruled_out = _RULED_OUT_BESIDE_UNUSED if self._unused else _RULED_OUT
            yield Remark("ruled out", "in the steps traced in full, " * self._has_rested + ruled_out)
        yield Remark("next", _next_step(stuck, course, objectives))
        if not self._is_deep:
            yield Remark("deeper", _DEEPER)

    def _of_learning(self, objectives: Sequence[Objective]) -> str:
        lost = {leaf for each in objectives if not each.is_finite for leaf in each.leaves}
        learns = [
            (leaf, does and self._gradients.get(leaf) != 0 and leaf not in lost)
            for leaf, does in list(self._learns.items())
        ]
        total = sum(leaf.size for leaf, _ in learns)
        learning = sum(leaf.size for leaf, does in learns if does)
        share = f"all {total:,}" if learning == total > 1 else f"{learning:,} of {total:,}"
        rates = dict.fromkeys(filter(None, map(_of_rates, objectives)))
        return f"{share} parameters learn" + (f"; the rate {words.listed(rates)}" if rates else "")

    def _replicated(self) -> Replica | None:
        """Replicas that the program writes to, as to average them, may be meant to differ."""
        if self._replica is None or any(leaf.rewritten for leaf in self._replica[1]):
            return None
        (site, leaves), checksums = self._replica, self._checksums.copy()
        names = tuple(naming.one_per_layer(naming.leaf_names(leaves))[:8])
        return Replica(
            place=places.of_site(site),
            names=names,
            steps=tuple(checksums),
            checksums=tuple(checksums.values()),
        )


def name_of(objective: Objective) -> str | None:
    return objective.root and naming.name_of(objective.root)


def subject(objective: Objective) -> str:
    """Words for an objective's loss."""
    name = name_of(objective)
    return words.code(name) if name else f"the loss on {places.describe(place_of(objective))}"


def place_of(objective: Objective) -> Place:
    """Where a library calls backward, the user's line is the one that computed the loss."""
    is_hidden = objective.root is not None and packages.is_beneath(objective.descent)
    return places.of_site(objective.root.site if objective.root and is_hidden else objective.descent)


def _loss(objective: Objective, course: Course) -> Loss:
    first, last = (each if math.isfinite(each) else None for each in (course.first, course.last))
    place = place_of(objective)
    return Loss(
        place=place,
        name=name_of(objective),
        trend=course.trend,
        first=first,
        last=last,
        steps=objective.count,
    )


def _of_loss(objective: Objective, course: Course, has_company: bool) -> str:
    owner = objective.optimizer and objective.optimizer.name
    who = subject(objective) + (f", for {words.code(owner)}," if owner and has_company else "")
    first, last = words.rounded(course.first), words.rounded(course.last)
    chance = (
        f", which is ln {objective.chance:,}: no better than chance"
        if is_at_chance(course.last, objective.chance)
        else ""
    )
    if (
        not chance
        and objective.chance
        and course.last > math.log(objective.chance)
        and objective.count >= MIN_FLAT_STEPS
    ):
        chance = f", which is worse than chance, ln {objective.chance:,}"
    if not objective.count:
        return f"{who} was never finite"
    if not objective.is_finite:
        return f"{who} went from {first} to {last}"
    if objective.zero_since is not None and objective.count > 1:
        return f"{who} went from {first} to exactly 0, in step {objective.zero_since}"
    if course.trend == "flat":
        return f"{who} is flat at {last}{chance}"
    if course.trend != "unknown":
        return f"{who} is {course.trend}, from {first} to {last}{chance}"
    if objective.count == 1:
        return f"{who} was {first}, in the one step that it took"
    why = "too few" if objective.count < MIN_FLAT_STEPS else "too noisy"
    return f"{who} went from {first} to {last}; {objective.count:,} steps are {why} to tell a trend"


def describe_course(objective: Objective) -> str:
    trend, first, last, _ = course(objective)
    way = "is flat at" if trend == "flat" else f"went from {words.rounded(first)} to"
    return f"{subject(objective)} {way} {words.rounded(last)}"


def describe_spike(spike: Spike) -> str:
    return f"from {words.rounded(spike.level)} to {words.rounded(spike.peak)} in step {spike.step}"


def describe_outlier(spike: Spike) -> str | None:
    if (outlier := spike.outlier) is None:
        return None
    batch = words.code(naming.operand_text(outlier.user, outlier.source))
    where = f"{words.samples(outlier.rows)} of {batch}" if outlier.rows else batch
    peak, usual = words.rounded(outlier.peak), words.rounded(outlier.usual)
    rows = datasets.rows(outlier.batch, outlier.rows)
    return f"{where}{rows and rows + ','} reached {peak}, against {usual} in the first batch"


def _of_spikes(objective: Objective) -> Iterator[str]:
    spikes = objective.spikes[:]
    for spike in spikes[:3]:
        ending = "and fell again" if spike.is_over else "and stayed up"
        yield "; ".join(filter(None, [f"{describe_spike(spike)}, {ending}", describe_outlier(spike)]))
    if spikes[3:]:
        steps = [str(each.step) for each in spikes[3:]]
        yield f"also in {words.agreeing(steps, 'step', 'steps')} {words.listed(steps, 8)}"


def _of_rates(objective: Objective) -> str | None:
    rates = [rate for rate in objective.rates if rate is not None]
    if not rates:
        return None
    first, peak, last, least = (
        words.number(float(f"{each:.3g}")) for each in (rates[0], max(rates), rates[-1], min(rates))
    )
    if least == peak:
        return f"stayed at {first}"
    return f"went from {first}{'' if peak in (first, last) else f' up to {peak} and'} to {last}"


def _of_layers(history: History, has_rested: bool) -> Iterator[Remark]:
    readings = {
        "gradients": {layer.name: _recent(layer.gradient_norm) for layer in history.layers},
        "updates": {layer.name: _recent(layer.update_ratio) for layer in history.layers},
    }
    for topic, layers in readings.items():
        known = sorted((reading, name) for name, reading in layers.items() if reading is not None)
        if len(known) > 1 and not known[-1][0]:
            yield Remark(topic, "0 in every layer")
        elif len(known) > 1:
            low, high = (
                f"{words.rounded(reading)} in {words.code(name)}" for reading, name in (known[0], known[-1])
            )
            measure = ", as a share of the weights" + " when last traced in full" * has_rested
            yield Remark(topic, f"least {low}, most {high}" + measure * (topic == "updates"))


def _recent(readings: Sequence[object]) -> float | None:
    numbers = [each for each in readings if isinstance(each, float)][-3:]
    return median(numbers) if numbers else None


def _next_step(objective: Objective, course: Course, objectives: int) -> str:
    moves = list(objective.moves.values())[-4:]
    move = median(moves) if moves else None
    if objective.optimizer and objective.optimizer.settings.get("maximize") and course.trend == "rising":
        return "nothing, if `maximize=True` is meant: it asks for the loss to rise"
    if objective.is_by_hand:
        return (
            "check that the model's own gradients are cleared in each step, and that updates get back to it"
        )
    if objectives > 1:
        return (
            "losses that compete, as in a GAN or an actor and its critic, need not fall; judge by the results"
        )
    if is_at_chance(course.last, objective.chance) and (not move or TINY_MOVE <= move < progress.LARGE_MOVE):
        return "check that each input still goes with its own label, after any shuffling or reshaping"
    if move and not TINY_MOVE <= move <= LARGE_MOVE:
        direction = "higher" if move < TINY_MOVE else "lower"
        return f"try a rate ten times {direction}: a step moves a weight by {words.rounded(move)} of its size"
    if course.trend == "rising":
        return "try a lower rate, unless the targets move as it learns, as in reinforcement learning"
    if objective.root is not None and not objective.root.op.is_loss:
        return (
            "if the targets move as it learns, as in reinforcement learning, judge by the results; "
            "otherwise, unless it has converged, try to fit one small batch"
        )
    return "unless it has converged, try to fit one small batch; if that works, look at the data"
