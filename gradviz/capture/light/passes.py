"""Reads the loss before a backward pass, and the gradients' norms after it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec import Struct
from torch import Tensor

from gradviz.capture.backward import PassLog
from gradviz.capture.clock import Clock
from gradviz.capture.compat import chains, saved
from gradviz.capture.light.births import Births
from gradviz.capture.light.gradients import GradientMarks
from gradviz.capture.light.habits import Habit, Habits
from gradviz.capture.light.repeats import LightRepeats
from gradviz.capture.light.spoilage import Spoilage
from gradviz.capture.measure import numbers
from gradviz.capture.measure.numbers import Numbers
from gradviz.capture.measure.readings import Readings
from gradviz.capture.nonfinite import Taints
from gradviz.capture.nonfinite.gradients import GradientWatch
from gradviz.capture.outlet import Outlet
from gradviz.capture.probes import Outliers
from gradviz.capture.record import Node, Sites, Values, Walk
from gradviz.capture.record.walk import risky_near
from gradviz.capture.schedule import is_sampled_at_rest
from gradviz.capture.steps import Summaries
from gradviz.model.records import Leaf, Site, Taint
from gradviz.model.steps import Clearing, Descent, Glance
from gradviz.model.training import Outlier

_NOWHERE, _NONE = Site(), frozenset[Leaf]()


class LightPass(Struct):
    """It holds nodes and tensors, and so must not outlive the pass. Its `risky` nodes are to be watched."""

    site: Site
    habit: Habit
    root: Tensor | None
    loss: float | None = None
    is_repeat: bool = False
    scale: float = 1.0
    spoiled_by: Taint | None = None
    outlier: Outlier | None = None
    risky: Sequence[Node] = ()
    walk: Walk | None = None
    watch: GradientWatch | None = None


@dataclass(eq=False)
class LightPasses:
    """The one wait for a device comes before the pass, while the graph can still tell where a NaN is from.

    The gradients are then read with the next loss, unless the trace `may_stop` the program.
    """

    _clock: Clock
    _outlet: Outlet
    _sites: Sites
    _values: Values
    _readings: Readings
    _taints: Taints
    _summaries: Summaries
    _log: PassLog
    _habits: Habits
    _marks: GradientMarks
    _spoilage: Spoilage
    _births: Births
    _outliers: Outliers
    _repeats: LightRepeats
    _may_stop: bool

    def __post_init__(self) -> None:
        self._latest_loss = 0.0
        self._has_risky = True

    def begin(self, outputs: list[Any]) -> LightPass:
        site = self._sites.current(4)[0]
        if (repeat := self._repeats.admit(outputs, site)) is None:
            running = self._open(outputs, site)
        else:
            running = LightPass(site, repeat[0], outputs[0], repeat[1], True)
        depth, root = running.habit.depth, running.root
        if depth is None or root is None or running.spoiled_by is not None:
            return running
        if (self._has_risky or not running.is_repeat) and (self._may_stop or numbers.reads_at_once(root)):
            risky = risky_near(self._clock.time_of, chains.root_of(root), depth)
            self._has_risky = bool(risky)
            if risky:
                self._watch(running, risky)
        return running

    def _watch(self, running: LightPass, risky: list[Node]) -> None:
        """The walk stays empty unless a gradient goes bad."""
        running.risky, running.walk = risky, Walk(self._clock.time_of, ())
        running.watch = GradientWatch(
            self._clock.step, running.walk, self._values, self._readings, self._taints
        )
        running.watch.choose(is_thorough=False, with_norms=False, may_peek=True)
        running.watch.read_arrivals()

    def _open(self, outputs: list[Any], site: Site) -> LightPass:
        habit = self._habits.at(site)
        self._sites.come_to(habit.site)
        if cleared := self._marks.cleared():
            self._summaries.add(Clearing(_NOWHERE, cleared, _NONE))
        roots = [each for each in outputs if isinstance(each, Tensor)]
        running = LightPass(site, habit, roots[0] if roots else None)
        scale = saved.factor_of(chains.root_of(roots[0])) if habit.is_scaled and roots else None
        *totals, factor = self._read([*roots, scale])
        running.scale = factor or 1.0
        if len(roots) == 1 and totals[0] is not None and roots[0].numel() == 1:
            running.loss = totals[0] / running.scale
        for root, total in zip(roots, totals, strict=True):
            if numbers.is_bad(total) and numbers.is_bad(numbers.norms([root])[0]):
                running.spoiled_by = self._spoilage.in_loss(root, habit.site, running.loss)
                return running
        if habit.is_spike(running.loss) and self._outliers.may_look:
            running.outlier = self._outliers.find(habit.site, self._births.batches(roots[0], habit.site))
        return running

    def end(self, running: LightPass) -> bool:
        """Returns whether the loss or a gradient is known not to be finite."""
        if running.is_repeat and self._repeats.confirm(running.loss):
            return False
        self._summaries.note_light()
        habit, step, reached = running.habit, self._clock.step, self._marks.compare()[0]
        gradients, norm = [*reached.values()], None
        follow = partial(self._follow, habit, step, running.loss, running.scale)
        norms: Numbers | None = [*(numbers.plain_norms(gradients) or ())] or None
        leaves = dict.fromkeys(reached).keys()  # those of `reached` would keep the gradients alive
        is_plain = bool(norms) and not (habit.is_scaled or running.spoiled_by or running.loss is None)
        self._repeats.note_pass(running.site, habit, leaves, is_plain)
        if norms is None and (
            self._may_stop or running.spoiled_by or all(map(numbers.reads_at_once, gradients))
        ):
            norms = self._readings.norms(gradients)
        if norms is None:
            self._readings.ask(
                numbers.lazy_norms(gradients),
                partial(self._answer, follow, habit.site, step, running.scale, [*reached]),
            )
        elif not math.isfinite(norm := follow(_by_leaf([*reached], norms))):
            self._spoilage.in_gradients(
                dict(numbers.bad_among(reached.items(), norms)),
                habit.site,
                running.spoiled_by,
                running.root,
                running.walk,
                running.watch,
                running.scale,
            )
        if running.outlier is not None:
            self._outlet.report(running.outlier)
        self._marks.note_norm(norm or 0.0)
        if reached:
            self._summaries.add(Descent(habit.site, running.loss, norm, leaves))
        self._log.end_light_pass()
        return running.spoiled_by is not None or numbers.is_bad(norm)

    def pass_by(self) -> None:
        """For a pass that leaves no gradients, or has failed."""
        self._log.end_light_pass()

    def _read(self, tensors: list[Tensor | None]) -> Numbers:
        if not self._readings.waiting and all(
            each is None or numbers.reads_at_once(each) for each in tensors
        ):
            return [None if each is None else numbers.total(each) for each in tensors]
        return self._readings.settle(
            *(None if each is None else numbers.lazy_total(each) for each in tensors)
        )

    def _answer(
        self,
        follow: Callable[[dict[Leaf, float]], float],
        site: Site,
        step: int,
        scale: float,
        leaves: list[Leaf],
        norms: Numbers,
    ) -> None:
        if not follow(_by_leaf(leaves, norms)) <= numbers.LARGE:
            self._spoilage.after_late_pass(leaves, norms, site, step, scale)

    def _follow(
        self, habit: Habit, step: int, loss: float | None, scale: float, norms: dict[Leaf, float]
    ) -> float:
        """Returns the norm of all the gradients."""
        size, latest = abs(loss or 0.0), self._latest_loss
        is_news = self._habits.follow(habit, step, loss, norms, scale) or size > 2 * latest
        self._latest_loss = size
        if is_news or is_sampled_at_rest(step):
            self._outlet.report(Glance(habit.site, step, loss, scale, norms))
        return math.hypot(*norms.values()) / scale


def _by_leaf(leaves: list[Leaf], norms: Numbers) -> dict[Leaf, float]:
    """A gradient that cannot be read counts as healthy."""
    return {leaf: 1.0 if norm is None else norm for leaf, norm in zip(leaves, norms, strict=True)}
