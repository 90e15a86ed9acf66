"""Decides where rounds and steps end, and tells the parts that keep things for one."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from torch.optim import Optimizer

from gradviz.capture.clock import Clock
from gradviz.capture.outlet import Outlet
from gradviz.capture.probes import GraphCount
from gradviz.capture.record import CallLog, Optimizers, Sites, Values, log
from gradviz.capture.schedule import Schedule
from gradviz.capture.steps.summaries import Summaries
from gradviz.model.records import Leaf, OptimizerRecord, Site
from gradviz.source import flow

MAX_PASSES_PER_ROUND = 32


@dataclass(eq=False)
class Rounds:
    """Until an optimizer is in sight, each backward is counted as a step, whose summary stays open.

    Where there are several optimizers, a step stays open after an update while the others may take their
    turns. It ends when the program goes back to an earlier line, repeats a turn, or leaves the loop.

    The `_keepers` keep things for the length of a round. A round that was merely repeated gave them none.
    """

    _clock: Clock
    _schedule: Schedule
    _outlet: Outlet
    _log: CallLog
    _values: Values
    _keepers: Iterable[Callable[[], None]]
    _summaries: Summaries
    _graphs: GraphCount
    _sites: Sites
    _optimizers: Optimizers

    def __post_init__(self) -> None:
        self._passes = 0
        self._rounds_at_step = 0
        self._has_optimizer = False
        self._is_counted = False
        self._turns: list[tuple[OptimizerRecord, Site]] = []
        self._partners: set[OptimizerRecord] = set()
        self._last_turn: Site | None = None

    @property
    def steps(self) -> int:
        return self._clock.step + bool(self._turns)

    @property
    def is_between_steps(self) -> bool:
        """After an update: whether it ended its step, or is the one that ended the step before."""
        return not self._turns or self._turns[-1][1] is self._last_turn

    def before_backward(self) -> None:
        if self._is_counted:
            self._is_counted = False
            self._summaries.report(self._clock.step - 1)

    def after_backward(self, accumulates: bool, leaves: Collection[Leaf], is_repeat: bool) -> None:
        """A backward ends its round. Calls of `autograd.grad` do only if no backward follows for long."""
        self._passes += 1
        if accumulates or self._passes >= MAX_PASSES_PER_ROUND:
            self._passes = 0
            self._schedule.next_round()
            self._forget(is_repeat)
        if not self._has_optimizer and leaves and not any(leaf.optimizer for leaf in leaves):
            self._is_counted = True
            self._clock.end_turn()
            self._clock.end_step()
            if self._clock.step >= self._schedule.next_count:
                self._graphs.after_step()

    def before_update(self, optimizer: OptimizerRecord, site: Site) -> None:
        self._has_optimizer = True
        if self._turns and not self._goes_on(optimizer, site):
            self._end_step()
        if self._is_counted:
            self._is_counted = False
            self._clock.reopen_step()

    def _goes_on(self, optimizer: OptimizerRecord, site: Site) -> bool:
        """Whether an update belongs to the step that is open. A library's loop does not show."""
        ours, theirs = flow.loops_around(site), flow.loops_around(self._turns[-1][1])
        if any(optimizer is each for each, _ in self._turns):
            return bool(ours & theirs) and (optimizer, site) not in self._turns
        return optimizer in self._partners and bool(ours & theirs or not (ours or theirs))

    def after_update(self, site: Site | None, optimizer: Optimizer, is_repeat: bool = False) -> None:
        if self._passes and self._schedule.rounds == self._rounds_at_step:  # the gradients were set by hand
            self._passes = 0
            self._schedule.next_round()
            self._forget()
        self._rounds_at_step = self._schedule.rounds
        self._clock.end_turn()
        others = self._optimizers.besides(optimizer)
        if others and site is not None:
            self._partners = self._partners if self._turns else others
            self._turns.append((self._optimizers.record_of(optimizer), site))
            self._sites.on_return(site, self._end_step)
        else:
            self._end_step(is_repeat)

    def after_repeated_update(self) -> None:
        """By the only optimizer, while a light trace rests."""
        self._summaries.report(self._clock.step, may_wait=self._schedule.takes.postponed_summaries)
        self._clock.end_turn()
        self._clock.end_step()

    def _end_step(self, is_repeat: bool = False) -> None:
        self._last_turn = self._turns[-1][1] if self._turns else None
        self._turns.clear()
        self._sites.forget_return()
        self._summaries.report(
            self._clock.step, may_wait=is_repeat and self._schedule.takes.postponed_summaries
        )
        self._clock.end_step()
        if self._clock.step >= self._schedule.next_count:
            self._graphs.after_step()

    def overflow(self) -> None:
        self._outlet.cannot_see(
            f"Of over {log.MAX_CALLS:,} operations without a backward, only the latest were kept."
        )
        self._schedule.relax()
        self._forget()

    def finish(self) -> None:
        """Reports what there is of a step that has not ended."""
        self.before_backward()
        if self._turns:
            self._end_step()
        if self._summaries.has_gradients:
            self._summaries.report(self._clock.step)

    def _forget(self, is_repeat: bool = False) -> None:
        self._log.end_round()
        self._values.end_round()
        for end_round in () if is_repeat else self._keepers:
            end_round()
