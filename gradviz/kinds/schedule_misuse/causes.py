"""Sets a scheduler's plan against the course that the learning rate took."""

import math
from enum import Enum, auto
from fractions import Fraction
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from gradviz.analysis import progress
from gradviz.analysis.constructions import constructions
from gradviz.analysis.trends import course_of
from gradviz.model.training import Objective, Scheduler
from gradviz.source import flow
from gradviz.source.search import called, keyword, parts
from gradviz.source.syntax import Span

MIN_STEPS = 20
DEAD = 1e-3
"""Of the highest rate."""
MIN_METRICS = 5
MAX_SAMPLES = 5000


class Cause(Enum):
    DIED = auto()
    WRONG_WAY = auto()
    OVERRUN = auto()
    UNDERRUN = auto()


class Misuse(NamedTuple):
    """From `step` on the rate was of no use. It `is_sure` if the program contradicts itself, or is harmed."""

    cause: Cause
    objective: Objective
    scheduler: Scheduler | None
    step: int
    is_sure: bool


def of_objective(objective: Objective, scheduler: Scheduler | None) -> Misuse | None:
    rates = [rate or 0.0 for rate in objective.rates]
    if objective.count < MIN_STEPS or not objective.is_finite or None in objective.rates or not any(rates):
        return None
    is_plateau = scheduler is not None and "mode" in scheduler.settings
    if scheduler and is_plateau and (misuse := _of_plateau(objective, scheduler, rates)):
        return misuse
    floor = DEAD * max(rates)
    alive = max(at for at, rate in enumerate(rates) if rate >= floor) + 1
    dead_share = 1 - alive / len(rates)
    if dead_share >= 0.5 or (rates[-1] == 0 and dead_share >= 0.2):
        since = course_of(objective.losses[alive:])
        if since.trend == "falling" and since.last < 0.8 * since.first:  # its peak was what was wrong
            return None
        if is_plateau and progress.has_converged(objective):
            return None
        if scheduler is None:  # nothing shows what was planned, so it takes more harm
            is_hasty = dead_share >= 0.8 and since.last > objective.losses[0] / 2 > 0
        else:
            is_hasty = not is_plateau and (dead_share >= 0.8 or is_stepped_per_batch(scheduler))
        is_sure = is_hasty and dead_share >= 0.5 and not progress.has_converged(objective)
        return Misuse(Cause.DIED, objective, scheduler, objective.sampled[alive], is_sure)
    return scheduler and _of_plan(objective, scheduler)


def steps_taken(scheduler: Scheduler) -> int:
    """By its optimizer, from the one before the scheduler's first."""
    return scheduler.optimizer.steps - max(scheduler.began - 1, 0)


def is_stepped_per_batch(scheduler: Scheduler) -> bool:
    return scheduler.steps >= 0.9 * steps_taken(scheduler) and len(flow.loops_around(scheduler.site)) > 1


def construction(scheduler: Scheduler) -> Span | None:
    found = constructions(scheduler.kind, scheduler.site, scheduler.optimizer.documents)
    return found[0] if len(found) == 1 else None


def planned_steps(scheduler: Scheduler) -> int:
    return int(scheduler.settings.get("T_max") or scheduler.settings.get("total_steps") or 0)


def _of_plan(objective: Objective, scheduler: Scheduler) -> Misuse | None:
    planned, first = planned_steps(scheduler), objective.sampled[0]
    if planned and scheduler.steps > 2 * planned and is_stepped_per_batch(scheduler):
        return Misuse(Cause.OVERRUN, objective, scheduler, first + planned, _counts_epochs(scheduler))
    if (
        3 * scheduler.steps < planned <= 1.1 * scheduler.optimizer.steps <= 1.25 * planned
        and scheduler.steps > 1
    ):
        return Misuse(Cause.UNDERRUN, objective, scheduler, first, is_sure=True)
    return None


def _counts_epochs(scheduler: Scheduler) -> bool:
    """Whether its length is written as that of a loop around the one that steps it."""
    call = construction(scheduler)
    length = call and (keyword(call, "T_max") or next(iter(call.arguments[1:]), None))
    counts = (each for loop in flow.loops_around(scheduler.site) if (each := loop.part("iter")))
    bounds = {part.text for each in counts if called(each).endswith("range") for part in parts(each)}
    return length is not None and not bounds.isdisjoint([length.text, str(planned_steps(scheduler))])


def _of_plateau(objective: Objective, scheduler: Scheduler, rates: list[float]) -> Misuse | None:
    """A validation loss can rise too, but only once the training loss is far down."""
    metrics, course = scheduler.metrics, progress.course(objective)
    if len(metrics) < MIN_METRICS or rates[-1] >= rates[0] or course.trend != "falling":
        return None
    badness = metrics if scheduler.settings["mode"] == "min" else [-each for each in metrics]
    began, ended = min(badness[:2]), median(badness[-len(badness) // 2 :])
    is_steady = all(earlier <= later + 1e-6 * abs(later) for earlier, later in pairwise(badness))
    is_large = ended - began >= 0.1 * abs(began)
    if min(badness[2:]) < began or not (is_large or (is_steady and ended > began)):
        return None
    is_early = course.last > course.first / 2 and (is_large or rates[-1] < DEAD * rates[0])
    is_sure = scheduler.settings["mode"] == "max" or _are_shares(metrics) or is_early
    cut = next(at for at, rate in enumerate(rates) if rate < rates[0])
    return Misuse(Cause.WRONG_WAY, objective, scheduler, objective.sampled[cut], is_sure)


def _are_shares(metrics: list[float]) -> bool:
    """Whether all are counts out of one total, as accuracies are."""
    if not all(0 <= each <= 100 for each in metrics):
        return False
    fractions = {each: Fraction(each).limit_denominator(MAX_SAMPLES) for each in metrics}
    is_exact = all(math.isclose(number, fraction, rel_tol=3e-7) for number, fraction in fractions.items())
    return is_exact and math.lcm(*(each.denominator for each in fractions.values())) <= MAX_SAMPLES
