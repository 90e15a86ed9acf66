"""Decides which recorded steps are kept, and when experiments run on one."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial

from gradviz.capture.outlet import Outlet
from gradviz.capture.record import Modules
from gradviz.capture.replay import apart, experiments
from gradviz.capture.replay.step import Step
from gradviz.capture.replay.tape import Tape, Unplayable
from gradviz.model.findings import Finding
from gradviz.source.syntax import location

MAX_EXAMINED = 4
MAX_ATTEMPTS = 2


@dataclass(eq=False)
class Keeper:
    """`first_alarm` gives the error or warning of the earliest step.

    A loop is known by the lines of its backward calls. Its second step is examined, because in the first,
    layers that start at zero hide what passes through them.
    """

    _outlet: Outlet
    _modules: Modules
    _first_alarm: Callable[[], Finding | None]

    def __post_init__(self) -> None:
        self._latest: Step | None = None
        self._kept: Step | None = None
        self._kept_for = 0
        self._explained: set[str] = set()
        self._problems: set[str] = set()
        self.resume()

    def resume(self) -> None:
        self._met: dict[Hashable, int] = {}
        self._examined: set[Hashable] = set()
        self._failures = 0

    def hold_back(self) -> None:
        """After an interrupt, the user wants their prompt and no more experiments."""
        self._failures = MAX_ATTEMPTS

    @property
    def step(self) -> Step | None:
        return self._kept or self._latest

    def take(self, tape: Tape) -> None:
        new, previous = Step(tape, self._modules), self._latest
        if previous is not None and any(op.error for op in tape.ops):
            new.earlier = previous.tape
        if tape.has_pass or (tape.has_graph and previous is None):
            self._latest = new
        if tape.problem is not None and tape.has_pass:
            self._cannot_play(tape, tape.problem)
        alarm = self._first_alarm()
        if alarm is not None and (self._kept is None or alarm.step > self._kept_for):
            # A fault can be noticed a step late, and the code after the last step can have one of its own.
            found = [each for each in (previous, new) if each is not None and each.tape.step == alarm.step]
            self._keep(kept := found[0] if found else self._latest or new, alarm)
            self._examine(kept)
        elif tape.has_pass and tape.problem is None:
            loop = _loop_of(tape)
            if len(self._met) < 1000:
                self._met[loop] = self._met.get(loop, 0) + 1
            if self._met.get(loop, 0) > 1 and loop not in self._examined:
                self._examine(new)
        self._settle(new)

    def finish(self) -> None:
        if self._latest is not None and not self._examined:
            self._examine(self._latest)
            self._settle(self._latest)
        if (step := self.step) is not None and self._failures < MAX_ATTEMPTS:
            try:
                step.sum_up()
            except Exception as problem:
                self._cannot_play(step.tape, str(problem))
        if self._latest is not None and not self._examined and not self._problems:
            self._outlet.cannot_see("No step was replayed, so no experiment ran.")

    def _keep(self, step: Step, alarm: Finding) -> None:
        self._kept, self._kept_for = step, alarm.step

    def _settle(self, new: Step) -> None:
        """An experiment may have given the first finding, and a rule may have withdrawn its own."""
        if (alarm := self._first_alarm()) is None:
            self._kept = None
        elif self._kept is None:
            self._keep(new, alarm)
        if self._kept is not None and alarm is not None:
            self._kept.alarm = alarm
            is_due = alarm.phase and self._failures < MAX_ATTEMPTS
            if is_due and alarm.id not in self._explained:
                self._explained.add(alarm.id)
                self._run(self._kept, partial(experiments.explain, alarm=alarm))
                self._kept.alarm = self._first_alarm() or alarm  # it may have a new culprit

    def _examine(self, step: Step) -> None:
        is_allowed = len(self._examined) < MAX_EXAMINED or step is self._kept
        if is_allowed and self._failures < MAX_ATTEMPTS and step.tape.has_pass:
            if step.is_examined or self._run(step, experiments.examine):
                step.is_examined = True
                self._examined.add(_loop_of(step.tape))
            else:
                self._failures += 1

    def _run(self, step: Step, action: Callable[..., experiments.Outcome]) -> bool:
        tape = step.tape
        try:
            agreement = step.check()
        except Unplayable as problem:
            self._cannot_play(tape, str(problem))
            return False
        facts, blind_spots = apart.run(tape, partial(action, tape, agreement))
        for sentence in blind_spots:
            self._outlet.cannot_see(sentence)
        for fact in facts:
            self._outlet.report(fact)
        return True

    def _cannot_play(self, tape: Tape, problem: str) -> None:
        if (reason := problem.partition("(")[0]) not in self._problems:
            self._problems.add(reason)
            self._outlet.cannot_see(f"Step {tape.step} could not be replayed: {problem}.")


def _loop_of(tape: Tape) -> Hashable:
    return frozenset(location(op.site, None) for op in tape.passes())
