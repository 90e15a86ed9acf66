"""What every pass leaves behind, however closely it was looked at."""

import math
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass

from torch import Tensor

from gradviz.capture.clock import Clock
from gradviz.capture.probes import Setups
from gradviz.capture.record import CallLog
from gradviz.capture.schedule import Schedule
from gradviz.capture.steps import ByHand, Gradients, Rounds, StepWatch, Summaries
from gradviz.model.facts import BackwardPass, EarlierPass
from gradviz.model.records import Leaf, Site, Value
from gradviz.model.steps import Descent

REMEMBERED_PASSES = 16


@dataclass(eq=False)
class PassLog:
    """`calls` counts the passes that were not inside another."""

    _clock: Clock
    _schedule: Schedule
    _log: CallLog
    _gradients: Gradients
    _by_hand: ByHand
    _steps: StepWatch
    _summaries: Summaries
    _rounds: Rounds
    _setups: Setups

    def __post_init__(self) -> None:
        self._earlier: deque[EarlierPass] = deque(maxlen=REMEMBERED_PASSES)
        self.calls = 0

    def new_fact(
        self, site: Site, roots: tuple[Value, ...], accumulates: bool, retained: bool
    ) -> BackwardPass:
        clock = self._clock
        return BackwardPass(
            site=site,
            step=clock.step,
            turn=clock.turn,
            roots=roots,
            accumulates=accumulates,
            retained=retained,
            nested=clock.backward_depth > 0,
            recent=self._log.recent,
            escapes=tuple(self._log.escapes),
            earlier=tuple(self._earlier),
            trace_clock=clock.start,
        )

    def before_pass(self, leaves: dict[Leaf, Tensor]) -> None:
        if not self._clock.backward_depth:
            self._rounds.before_backward()
        self._gradients.before_backward(leaves)

    def note_gradients(
        self,
        site: Site,
        loss: float | None,
        norms: dict[Leaf, float],
        are_ordinary: bool,
        is_repeat: bool,
        scale: float = 1.0,
    ) -> None:
        self._gradients.after_backward(norms)
        self._by_hand.note_new_gradients(norms)
        self._steps.note_gradients(norms.keys(), are_ordinary, is_repeat, self._schedule.is_due())
        self._summaries.add(Descent(site, loss, math.hypot(*norms.values()) / scale, norms.keys()))

    def end_light_pass(self) -> None:
        self._clock.end_pass()
        self.calls += 1

    def end_pass(
        self, memory: EarlierPass | None, leaves: Collection[Leaf], is_nested: bool, was_let_by: bool = False
    ) -> None:
        """A pass that failed leaves no `memory`."""
        self._clock.end_pass()
        self.calls += not is_nested
        if memory is not None:
            self._earlier.append(memory)
            if not is_nested:
                self._setups.note_pass(memory.site, leaves)
                self._rounds.after_backward(memory.accumulates, leaves, was_let_by)
