"""Takes the mode out when a light trace rests, stands in for it around backward, and puts it back."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from gradviz.capture.backward import PassLog
from gradviz.capture.clock import Clock
from gradviz.capture.compat import api, streams
from gradviz.capture.compat.modes import Below, is_inside_a_mode
from gradviz.capture.intercept.guard import Guard
from gradviz.capture.intercept.mode import Mode
from gradviz.capture.light import GradientMarks, LightPass, LightPasses, LightRepeats, LightSteps, Spoilage
from gradviz.capture.rests import Alarm, Rests
from gradviz.capture.schedule import Schedule
from gradviz.capture.steps import Gradients, Rounds, StepWatch

SPARE_PASSES = 8
"""With so many more passes than any step had, the program may have stopped stepping."""
MAX_EVALUATED = 8

Sequel = Callable[[bool], None]
"""Is told whether the pass has succeeded."""


@dataclass(eq=False)
class Light:
    """The mode goes out between two steps. It comes back there too, or after a pass that went wrong."""

    _guard: Guard
    _mode: Mode
    _clock: Clock
    _schedule: Schedule
    _rests: Rests
    _gradients: Gradients
    _rounds: Rounds
    _watch: StepWatch
    _log: PassLog
    _marks: GradientMarks
    _repeats: LightRepeats
    _passes: LightPasses
    _spoilage: Spoilage
    steps: LightSteps

    def __post_init__(self) -> None:
        self._below: Below | None = None
        self._calls_at_step = self._most_passes = 0
        self._evaluated: set[int] = set()

    @property
    def is_resting(self) -> bool:
        return self._rests.is_resting

    def restart(self) -> None:
        """Each cell of a notebook begins in full. The tracer itself puts the mode in."""
        self._below = None
        if self.is_resting:
            self._begin_look([Alarm.NEW_TRAINING])
        self._rests.sound(Alarm.NEW_TRAINING)

    def after_update(self, was_repeat: bool) -> None:
        passes, self._calls_at_step = self._log.calls - self._calls_at_step, self._log.calls
        if not was_repeat and self._clock.is_home and not self._clock.backward_depth:
            self._most_passes = max(self._most_passes, passes)
            self._guard.run(self._decide, may_stop=False)
            self._move_mode()

    def before_new_optimizer(self) -> None:
        if self.is_resting and self._clock.is_home:
            self._wake(Alarm.NEW_TRAINING)

    def before_switch(self, module: object, arguments: tuple[Any, ...]) -> None:
        """Each model's first evaluation is traced, with the steps after it."""
        is_new = id(module) not in self._evaluated and len(self._evaluated) < MAX_EVALUATED
        if arguments and arguments[0] is False and is_new and self.is_resting and self._clock.is_home:
            self._evaluated.add(id(module))
            self._wake(Alarm.EVALUATION)

    def around_pass(self, outputs: Any, accumulates: bool) -> Sequel | None:
        if streams.HAS_CUDA and self._mode.is_making_graph():
            self._mode.pass_before_capture = self._clock.last_pass
            return None
        running = self._guard.run(self._passes.begin, outputs, may_stop=False) if accumulates else None
        handles: list[Any] = []
        if running is not None and running.watch is not None:
            look = partial(self._guard.run, running.watch.after_node, may_stop=False)
            handles += [node.register_hook(partial(look, node)) for node in running.risky]
        return partial(self._after_pass, running, handles)

    def _after_pass(self, running: LightPass | None, handles: list[Any], has_succeeded: bool) -> None:
        for handle in handles:
            handle.remove()
        is_bad = False
        if running is not None and has_succeeded:
            is_bad = bool(self._guard.run(self._passes.end, running, may_stop=False))
        else:
            self._guard.run(self._passes.pass_by, may_stop=False)
        if is_bad or self._log.calls - self._calls_at_step > self._most_passes + SPARE_PASSES:
            self._wake(Alarm.NONFINITE if is_bad else Alarm.ROUTINE)
        elif not has_succeeded:
            self._rests.sound(Alarm.CHANGE)
        if has_succeeded and self._guard.may_stop:
            self._guard.stop_if_due()

    def _decide(self) -> None:
        if not self._rounds.is_between_steps:
            return
        if not self.is_resting:
            if self._schedule.guards_an_assert:
                self._rests.sound(Alarm.ROUTINE)
            if self._rests.may_rest(self._schedule.has_question):
                self._schedule.rest()
                self._marks.begin()
        elif alarms := self._rests.due(self._rounds.steps):
            self._end_rest(alarms)

    def _wake(self, alarm: Alarm) -> None:
        """Another mode is off the stack while it passes a call on, so ours would land in its place.

        Nor can it come in during an update or a pass. The alarm then waits for the end of the step.
        """
        if is_inside_a_mode() or self._clock.updating or api.graph_task() != -1:
            self._rests.sound(alarm)
        else:
            self._guard.run(self._end_rest, [alarm], may_stop=False)
            self._move_mode()

    def _end_rest(self, alarms: list[Alarm]) -> None:
        self._spoilage.audit_statistics()
        self._begin_look(alarms)

    def _begin_look(self, alarms: list[Alarm]) -> None:
        self._rests.wake(*alarms)
        self._schedule.look()
        self._clock.watch_from_now()
        self._gradients.forget()
        self._watch.forget_last()
        self._repeats.forget()

    def _move_mode(self) -> None:
        """It can be repeated, so an interrupt at any point is made good after the next update."""
        if self.is_resting and (below := self._mode.below()) is not None:
            self._below = below
            self._mode.remove()
        elif not self.is_resting and self._below is not None:
            self._mode.restore_above(self._below)
            self._below = None
