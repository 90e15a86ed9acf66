"""Decides how closely each step is looked at. Errors and non-finite values are looked for in all of them.

A round runs from one backward to the next. Rounds are looked at closely on a fixed plan that thins out,
and whenever a rule asks or something departs from the last pass that was reported.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields

from gradviz.capture.clock import Clock
from gradviz.model.facts import BackwardPass
from gradviz.model.records import OptimizerRecord, Site, Value
from gradviz.model.steps import Detail

MEASURED_NODES = 300
"""Of the first passes, those after the very first are measured node by node only up to this total."""
MAX_LOSS_GROWTH = 2
LEAP = 1e6
"""A loss that grows this many times may overflow in any derivative."""
MAX_SITES = 50_000
COUNT_AGAIN_AFTER = 2
_SUMMARY, _GRAPH = Detail.SUMMARY, Detail.GRAPH


@dataclass(frozen=True, slots=True)
class ShortPaths:
    """Cheaper ways to the same facts. Each has to save 2% of some workload's time, or go."""

    usual_call: bool
    peek: bool
    paced_freeing: bool
    stack_prediction: bool
    repeated_pass: bool
    same_wiring: bool
    repeated_step: bool
    unseen_clearing: bool
    unseen_clipping: bool
    unseen_counting: bool
    repeated_light_step: bool
    postponed_summaries: bool

    @classmethod
    def all(cls, are_on: bool) -> "ShortPaths":
        return cls(*(are_on for _ in fields(cls)))


SHORT_PATHS = ShortPaths.all(are_on=True)
"""Those that a new trace takes. Tests and benchmarks turn them off."""


class Schedule:
    """`is_close` means that this round gets `Detail.GRAPH` or more.

    The `model` is the last pass that was reported, if its gradients were neither zero nor large.
    `next_count` is the step at which the graphs that variables keep alive are next counted.
    A light trace reports every pass between its rests.
    """

    def __init__(self, clock: Clock, needs: Callable[[], Detail], is_light: bool = False) -> None:
        self._is_light = is_light
        self._has_unmoved = False
        self._clock = clock
        self._needs = needs
        self.takes = SHORT_PATHS
        self.is_close = True
        self.rounds = 0
        self.model: BackwardPass | None = None
        self.is_wary = False
        self._needed = Detail.SUMMARY
        self._saw_zero = False
        self._has_stepped = False
        self._pass_sites: set[Site] = set()
        self._loss_sites: set[Site] = set()
        self._measured_nodes = 0
        self._asserted_in = -2
        self.next_count = 4
        self._is_recount = False
        self._measured_until = self._close_until = -1

    def resume(self) -> None:
        self.is_close = True

    def rest(self) -> None:
        self.is_close = False

    def look(self) -> None:
        """After a rest, two rounds are close and their updates measured."""
        self.is_close, self._close_until = True, self.rounds + 1
        self._measured_until = self._clock.step + 1

    @property
    def has_question(self) -> bool:
        """Whether a rule asks for more, gradients are zero or large, or a count or measure goes on."""
        return self._needs() is not _SUMMARY or self.model is None or self._is_recount or self._has_unmoved

    def note_asserting_call(self) -> None:
        self._asserted_in = self._clock.step

    @property
    def guards_an_assert(self) -> bool:
        """Whether this step or the last made a call on a device that a NaN must not reach unread."""
        return self._clock.step <= self._asserted_in + 1

    def relax(self) -> None:
        """Gives up the close look at a round that has gone on for too long."""
        self.is_close = False

    def next_round(self) -> None:
        """The first three are close, then ever rarer pairs, so as to see both of two updates in turn."""
        self.rounds = rounds = self.rounds + 1
        self._needed, pair = self._needs(), rounds // 2
        is_planned = rounds < 3 or pair in (4, 16, 64) or pair % 256 == 0 or rounds <= self._close_until
        self.is_close = is_planned or self._needed >= _GRAPH

    def report_this_round(self) -> None:
        self._needed = max(self._needed, Detail.GRADIENTS)

    def is_due(self) -> bool:
        """Whether this round's passes are reported in any case."""
        return self.is_close or is_sampled(self._clock.step) or self._needed is not _SUMMARY or self._is_light

    def is_first_pass(self, site: Site) -> bool:
        return _is_new(site, self._pass_sites)

    def detail_of_graph(self, size: int, is_first: bool) -> Detail:
        """How closely to look at a graph of this many nodes, if at all."""
        if not self.is_close and not is_first:
            return Detail.GRADIENTS if self.is_due() else Detail.SUMMARY
        self._measured_nodes += size
        is_early = self.rounds < 3 and self._measured_nodes <= MEASURED_NODES
        is_asked = self._needed is Detail.NODES
        return Detail.NODES if is_first or is_early or is_asked or self._saw_zero else Detail.GRAPH

    def note_reported(self, backward: BackwardPass, is_wary: bool) -> None:
        """It `is_wary` after a pass with large or non-finite gradients."""
        self.is_wary, backward.detail = is_wary, max(backward.detail, Detail.GRADIENTS)
        if backward.gradients:
            self._saw_zero = 0 in backward.gradients.values()
        if is_wary or self._saw_zero:
            self.model = None
        elif backward.gradients:
            self.model = backward

    def note_stepped(self, optimizer: OptimizerRecord) -> None:
        self._has_stepped = True
        self._has_unmoved = optimizer.steps < 16 and not optimizer.all_moved

    def model_for(self, loss: float | None) -> BackwardPass | None:
        """The pass that one with this loss may merely repeat, unless a closer look is due."""
        model = self.model
        if model is None or loss is None or self.is_close or not self._has_stepped:
            return None
        return model if abs(loss) <= MAX_LOSS_GROWTH * abs(model.loss or 0.0) else None

    def is_repeat(self, backward: BackwardPass) -> bool:
        """Whether nothing sets a pass apart from the model."""
        model = self.model_for(backward.loss)
        if model is None or backward.detail >= Detail.GRAPH or backward.nested:
            return False
        is_alike = backward.site is model.site and backward.reach == model.reach
        return is_alike and backward.gradients.keys() == model.gradients.keys()

    def hooks_every_node(self, backward: BackwardPass) -> bool:
        model, loss = self.model, abs(backward.loss or 0.0)
        has_leapt = model is not None and loss > LEAP * max(abs(model.loss or 0.0), 1.0)
        return backward.detail is Detail.NODES or self.is_wary or has_leapt

    def measures_loss(self, site: Site) -> bool:
        return _is_new(site, self._loss_sites) or self.is_close

    def measure_next_update(self) -> None:
        self._measured_until = max(self._measured_until, self._clock.step)

    def measures_update(self, optimizer: OptimizerRecord) -> bool:
        """An optimizer's first 3 steps, or up to 16 until all its parameters have moved; then ever fewer."""
        steps = optimizer.steps
        is_planned = steps < (3 if optimizer.all_moved else 16) or steps in (8, 16, 32, 96) or steps % 64 == 0
        return is_planned or self._clock.step <= self._measured_until

    def note_counted(self, found_any: bool) -> None:
        """Counts come at ever longer intervals. One that finds something is repeated, to show the trend."""
        step = self._clock.step
        self._is_recount = found_any and not self._is_recount
        self.next_count = step + (COUNT_AGAIN_AFTER if self._is_recount else min(step * 3 // 4, 1021))

    def counts_graphs_at_loss(self, unspent: int, loss: Value) -> bool:
        """`unspent` is the number of losses since the last backward."""
        if unspent not in (5, 17, 65, 257, 1025):
            return False
        return self.is_close or unspent > 65 or any(source.evaluated for source in loss.inputs)


def is_sampled(step: int) -> bool:
    """Whether the norm of each gradient is reported in this step."""
    return step < 32 or step % (16 if step < 1024 else 64) < 2


def is_sampled_at_rest(step: int) -> bool:
    return step < 32 or step % (16 if step < 128 else 64) < 2


def _is_new(site: Site, seen: set[Site]) -> bool:
    if site in seen:
        return False
    if len(seen) >= MAX_SITES:
        seen.clear()
    seen.add(site)
    return True
