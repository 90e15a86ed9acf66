"""Learns what each line that calls backward usually does, and sounds an alarm when it does otherwise."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from gradviz import operators
from gradviz.capture.rests import Alarm, Rests
from gradviz.model.facts import BackwardPass, Damage, Fact, Update
from gradviz.model.records import Frame, Leaf, Site
from gradviz.model.steps import Stepping, StepSummary

MAX_LINES = 64
MAX_PRECEDENTS = 4
MAX_WATCHED = 32
MAX_SEARCHED = 1_024
LOSS_SPIKE, GRADIENT_SPIKE = 5, 20
DECAY = 0.98
"""A spike is measured against the highest so far, which fades by this factor with each step."""
RECENT_STEPS = 128


@dataclass(slots=True, eq=False)
class Habit:
    """`precedents` are passes that were traced in full, one of each shape, and the latest last.

    Within `depth` of a pass's first node, counted in time, lie the nearest whose derivative can be infinite.
    `reached` gives the last step in which each set of parameters got gradients.
    """

    site: Site
    is_scaled: bool = False
    depth: int | None = None
    step: int = 0
    loss: float = 0.0
    norm: float = 0.0
    precedents: dict[int, BackwardPass] = field(default_factory=dict)
    reached: dict[frozenset[Leaf], int] = field(default_factory=dict)

    def note_sizes(self, step: int, loss: float, norm: float) -> None:
        fading, self.step = DECAY ** (step - self.step), step
        self.loss = loss if loss > (faded := fading * self.loss) else faded
        self.norm = norm if norm > (faded := fading * self.norm) else faded

    def is_spike(self, loss: float | None) -> bool:
        return loss is not None and abs(loss) > LOSS_SPIKE * self.loss > 0


class Habits:
    def __init__(self, rests: Rests) -> None:
        self._rests = rests
        self._by_line: dict[tuple[Frame, ...], Habit] = {}
        self._by_site: dict[Site, Habit] = {}
        self._inner: dict[Leaf, float] = {}

    def precedents(self, site: Site | None) -> list[BackwardPass]:
        """Those of the line that calls backward, or else of the lines that have done so last."""
        latest = max((habit.step for habit in self._by_line.values()), default=0)
        habits = [self.at(site)] if site else [each for each in self._by_line.values() if each.step == latest]
        return [each for habit in habits for each in habit.precedents.values()]

    def at(self, site: Site) -> Habit:
        """Torch's part of the stack differs with the mode, so a line goes by the user's part."""
        if (habit := self._by_site.get(site)) is None:
            if len(self._by_site) >= 2 * MAX_LINES:
                self._by_line, self._by_site = {}, {}
            habit = self._by_site[site] = self._by_line.setdefault(site.frames, Habit(site))
        return habit

    def observe(self, fact: Fact) -> None:
        """Hears all that the trace reports."""
        if type(fact) is BackwardPass and fact.accumulates and fact.error is None:
            self._learn(fact)
        elif type(fact) is Update and fact.optimizer is None:
            self._rests.sound(Alarm.ROUTINE)  # at rest, an update by hand would go unseen
        elif type(fact) is StepSummary and not fact.is_light and _has_stalled(fact):
            self._rests.sound(Alarm.ROUTINE)
        elif type(fact) is Damage and not fact.is_harmless:
            self._rests.sound(Alarm.NONFINITE)

    def follow(
        self, habit: Habit, step: int, loss: float | None, norms: dict[Leaf, float], scale: float
    ) -> bool:
        """Returns whether the pass departs from the habit."""
        norm, size = math.hypot(*norms.values()) / scale, abs(loss or 0.0)
        if not math.isfinite(norm + size):
            self._rests.sound(Alarm.NONFINITE)
            return True
        if loss is not None:
            self._rests.note_loss(loss, step)
        is_spike = habit.is_spike(loss) or norm > GRADIENT_SPIKE * habit.norm > 0
        habit.note_sizes(step, size, norm)
        reached = frozenset([leaf for leaf, own in norms.items() if own and is_trained(leaf)])
        is_change = step - habit.reached.get(reached, -math.inf) > RECENT_STEPS
        if is_change and len(habit.reached) >= RECENT_STEPS:
            habit.reached.clear()
        habit.reached[reached] = step
        if is_spike:
            self._rests.sound(Alarm.SPIKE)
        if is_change:
            self._rests.sound(Alarm.CHANGE)
        return is_spike or is_change

    def _learn(self, fact: BackwardPass) -> None:
        if fact.nested:  # as under reentrant checkpointing; at rest, only the outer pass is seen
            self._inner |= fact.gradients
            return
        habit, norms, self._inner = self.at(fact.site), self._inner | fact.gradients, {}
        habit.is_scaled = fact.loss_scale != 1
        self.follow(habit, fact.step, fact.loss, norms, fact.loss_scale)
        if fact.nodes and math.isfinite(sum(norms.values()) + (fact.loss or 0.0)):
            shape = hash(tuple([(node.name, node.value and node.value.site) for node in fact.nodes]))
            habit.precedents.pop(shape, None)
            habit.precedents[shape] = fact
            if len(habit.precedents) > MAX_PRECEDENTS:
                del habit.precedents[next(iter(habit.precedents))]
            habit.depth = _depth_of_risk((node.number, node.name) for node in fact.nodes if not node.leaf)


def is_trained(leaf: Leaf) -> bool:
    """Other leaves, such as inputs that require grad, are often made anew in each step."""
    return leaf.is_parameter or leaf.optimizer is not None


def _has_stalled(summary: StepSummary) -> bool:
    updates = [event for event in summary.events if type(event) is Stepping]
    return bool(updates) and not any(each.leaves for each in updates)


def _depth_of_risk(nodes: Iterable[tuple[int, str]]) -> int | None:
    newest = [*nodes][:MAX_SEARCHED]
    risky = [time for time, name in newest if not operators.has_safe_derivative(name)][:MAX_WATCHED]
    return newest[0][0] - risky[-1] if risky else None
