"""Judges whether a loss falls, against its own noise."""

import math
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from gradviz.model.health import Trend

MIN_STEPS = 8
MIN_FLAT_STEPS = 20
SIGMAS = 3
LEAST_CHANGE = 0.005
"""A smaller share of the loss is no change, however little noise there is."""
VISIBLE_CHANGE = 0.15
"""A loss is flat only if its noise could not hide a change of this share."""
GROWN = 3
NEAR_CHANCE = 0.03
_MEDIAN_ERROR = 1.25
_NOISE_IN_BEND = 0.6745 * math.sqrt(6)


class Course(NamedTuple):
    """`error` is how far `first` or `last` could be off through noise."""

    trend: Trend
    first: float
    last: float
    error: float = 0.0


def noise_of(losses: Sequence[float]) -> float:
    """The standard deviation about a smooth curve, unmoved by a few spikes."""
    bends = [abs(a - 2 * b + c) for a, b, c in zip(losses, losses[1:], losses[2:], strict=False)]
    return median(bends) / _NOISE_IN_BEND if bends else 0.0


def is_at_chance(loss: float, classes: int | None) -> bool:
    return classes is not None and classes > 1 and math.isclose(loss, math.log(classes), rel_tol=NEAR_CHANCE)


def course_of(losses: Sequence[float], classes: int | None = None) -> Course:
    """The losses must be finite, and at least one. Falling to the level of chance is not learning."""
    course, later = _course_of(losses), losses[len(losses) // 3 :]
    if course.trend == "falling" and classes:
        rest, is_above = _course_of(later), course.last >= math.log(classes)
        has_stopped = rest.trend == "flat" and (is_above or is_at_chance(course.last, classes))
        if has_stopped or (is_above and len(later) >= MIN_FLAT_STEPS and is_at_chance(rest.first, classes)):
            return course._replace(trend="flat")
    return course


def _course_of(losses: Sequence[float]) -> Course:
    count = len(losses)
    if count < MIN_STEPS:
        return Course("unknown", losses[0], losses[-1])
    quarter, noise = count // 4, noise_of(losses)
    last, end = median(losses[-quarter:]), median(losses[-max(count // 10, 1) :])

    def error(steps: int) -> float:
        return SIGMAS * _MEDIAN_ERROR * noise * math.sqrt(1 / steps + 1 / quarter)

    # A loss that has blown up has noise to match, and may well be falling from its peak.
    is_grown = min(losses[-quarter:]) > losses[0] > 0 and last > GROWN * losses[0]
    if is_grown:
        return Course("rising", losses[0], end, error(quarter))
    # It can do all its falling in the first few steps.
    for steps in (1, min(3, quarter), quarter):
        first = median(losses[:steps])
        is_leap = first > GROWN * losses[0] > 0
        if not is_leap and abs(last - first) > max(
            error(steps) * (2 if steps == 1 else 1), LEAST_CHANGE * abs(first)
        ):
            best = min(median(losses[at : at + quarter]) for at in range(0, 3 * quarter, quarter))
            began = min(first, best) if last > first else first
            return Course("falling" if last < first else "rising", began, end, error(quarter))
    is_flat = count >= MIN_FLAT_STEPS and error(quarter) <= VISIBLE_CHANGE * abs(last)
    return Course("flat" if is_flat else "unknown", losses[0] if is_leap else first, last, error(quarter))
