"""Decides when a light trace rests, with the function mode out, and when it is woken."""

from dataclasses import dataclass
from enum import Enum, auto

FIRST_STEPS = 4
MAX_OVERTIME = 32
"""For so many steps more, a look goes on while the rules have a question open."""
LOOK_EVERY = 1024
FLAT_CHECKS = (64, 256)
MIN_FALL = 0.02
MIN_PAUSE, MAX_PAUSE = 16, 1024


class Alarm(Enum):
    NONFINITE = auto()
    SPIKE = auto()
    CHANGE = auto()
    """Other parameters get gradients, another line calls backward, or an update gets old ones or none."""
    EVALUATION = auto()
    NEW_TRAINING = auto()
    ROUTINE = auto()


_STEPS = {Alarm.NONFINITE: 16, Alarm.SPIKE: 8, Alarm.CHANGE: 8, Alarm.NEW_TRAINING: FIRST_STEPS}
_SHORTEST = 3
_PACED = (Alarm.SPIKE, Alarm.CHANGE)
"""Healthy training can raise these in every step, so each has to wait twice as long as the last time."""


@dataclass(slots=True)
class _Pace:
    pause: int = 0
    until: int = 0


class Rests:
    """`full_steps` counts the steps that ended with the mode in."""

    def __init__(self) -> None:
        self.is_resting = self.has_rested = False
        self.full_steps = 0
        self._owed = FIRST_STEPS
        self._overtime = MAX_OVERTIME
        self._alarms: set[Alarm] = set()
        self._paces = {alarm: _Pace() for alarm in _PACED}
        self._next_look = LOOK_EVERY
        self._checks = [*FLAT_CHECKS]
        self._losses: list[float] = []

    def sound(self, alarm: Alarm) -> None:
        """One that sounds at rest is answered when the step ends, or once its pause is over."""
        if self.is_resting:
            self._alarms.add(alarm)
        elif alarm not in _PACED:
            self._owed = max(self._owed, _STEPS.get(alarm, _SHORTEST))

    def note_loss(self, loss: float, step: int) -> None:
        if step < FLAT_CHECKS[-1] and len(self._losses) < 16 * FLAT_CHECKS[-1]:
            self._losses.append(loss)

    def wake(self, *alarms: Alarm) -> None:
        self.is_resting, self._overtime = False, MAX_OVERTIME
        self._alarms.difference_update(alarms)
        self._owed = max(_STEPS.get(alarm, _SHORTEST) for alarm in alarms)

    def may_rest(self, has_question: bool) -> bool:
        """Counts a step that was traced in full, and rests if that was the last that is owed."""
        self._owed, self.full_steps = self._owed - 1, self.full_steps + 1
        if self._owed <= 0 and has_question and self._overtime:
            self._overtime -= 1
        elif self._owed <= 0:
            self.is_resting = self.has_rested = True
        return self.is_resting

    def due(self, step: int) -> list[Alarm]:
        """The alarms to answer before this step."""
        is_check = bool(self._checks) and step >= self._checks[0]
        self._checks = [each for each in self._checks if each > step] if is_check else self._checks
        if step >= self._next_look or (is_check and self._is_flat()):
            self._next_look = (step // LOOK_EVERY + 1) * LOOK_EVERY
            self._alarms.add(Alarm.ROUTINE)
        return [alarm for alarm in self._alarms if self._take_turn(alarm, step)] if self._alarms else []

    def _take_turn(self, alarm: Alarm, step: int) -> bool:
        if (pace := self._paces.get(alarm)) is None:
            return True
        if step < pace.until:
            return False
        is_again = pace.pause and step < pace.until + MAX_PAUSE
        pace.pause = min(2 * pace.pause, MAX_PAUSE) if is_again else MIN_PAUSE
        pace.until = step + pace.pause
        return True

    def _is_flat(self) -> bool:
        """Whether the last quarter of the losses is hardly below the first."""
        quarter = len(self._losses) // 4
        first, last = sum(self._losses[:quarter]), sum(self._losses[-quarter:])
        return bool(quarter) and last > first - MIN_FALL * abs(first)
