"""What an objective's losses say of its training."""

import math
from bisect import bisect_right
from collections.abc import Iterable
from typing import NamedTuple

from gradviz.analysis.trends import GROWN, MIN_FLAT_STEPS, Course, course_of
from gradviz.model.records import Leaf
from gradviz.model.training import Objective

CONVERGED = 0.03
"""Of the first loss."""
LARGE_MOVE = 0.3
LEAP = 10
LEAP_STEPS = 4


class Kick(NamedTuple):
    """A step at this `rate` changed the largest weight by the share `move`."""

    step: int
    move: float
    rate: float | None


def course(objective: Objective) -> Course:
    losses = objective.losses[:]
    if not objective.is_finite:
        return Course("unknown", losses[0] if losses else math.nan, objective.latest)
    return course_of(losses, objective.chance)


def of_leaves(objectives: Iterable[Objective], leaves: Iterable[Leaf]) -> Objective | None:
    """The latest that trains any of these."""
    wanted = set(leaves)
    return next((each for each in reversed(list(objectives)) if not wanted.isdisjoint(each.leaves)), None)


def has_converged(objective: Objective) -> bool:
    return 0 <= course(objective).last < CONVERGED * objective.losses[0]


def is_held_back(objective: Objective) -> bool:
    """Whether, given time, the loss has not halved, or has stopped falling well short of 0."""
    if len(objective.losses) < MIN_FLAT_STEPS or not objective.is_finite or has_converged(objective):
        return False
    whole, later = course(objective), course_of(objective.losses[len(objective.losses) // 3 :])
    if min(objective.losses) < 0:
        return whole.trend in ("flat", "rising")
    return whole.last > objective.losses[0] / 2 or later.trend != "falling"


def large_moves(objective: Objective) -> list[Kick]:
    found = ((step, move) for step, move in objective.moves.items() if LARGE_MOVE <= move < math.inf)
    return [Kick(step, move, objective.rates[_position(objective, step)]) for step, move in found]


def kick(objective: Objective) -> Kick | None:
    """The first large move that the loss leapt after, or that was made while it was high."""
    for each in large_moves(objective):
        at = _position(objective, each.step)
        before, *after = objective.losses[at : at + 1 + LEAP_STEPS]
        if max(after, default=0) > GROWN * before > 0 or before > LEAP * objective.losses[0] > 0:
            return each
    return None


def _position(objective: Objective, step: int) -> int:
    return max(bisect_right(objective.sampled, step) - 1, 0)
