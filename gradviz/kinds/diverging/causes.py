"""Tells from an objective's course whether it has blown up, and what did it."""

import math
from enum import Enum, auto
from itertools import pairwise
from statistics import median, quantiles
from typing import NamedTuple

from gradviz.analysis import progress
from gradviz.analysis.progress import Kick
from gradviz.analysis.trends import GROWN, MIN_FLAT_STEPS
from gradviz.model.training import Objective, Spike

MIN_STEPS = 5
MIN_STEPS_AFTER = 8
RUNAWAY = 1000
HOPELESS = 1e8
FAR_PAST_CHANCE = 100
STEADY = 0.9
SWEEP = 30
NOTABLE_SPIKE = 5


class Cause(Enum):
    MAXIMIZE = auto()
    BATCH = auto()
    RATE = auto()
    RUNAWAY = auto()
    SWEEP = auto()
    UNKNOWN = auto()
    RECOVERED = auto()


class Blowup(NamedTuple):
    """The loss went from `level` up to `peak`, and is now at `end`."""

    cause: Cause
    objective: Objective
    level: float
    peak: float
    end: float
    spike: Spike | None = None
    kick: Kick | None = None


def of_objective(objective: Objective) -> Blowup | None:
    losses, spikes = objective.losses, objective.spikes
    if not objective.is_finite or len(losses) < MIN_STEPS or losses[0] <= 0:
        return None
    first, end = losses[0], median(losses[-max(len(losses) // 10, 3) :])
    peak = max(*losses, *(each.peak for each in spikes))
    spike = _lasting(objective, end)
    is_ruined = peak > RUNAWAY * first and end > 0.9 * first
    is_long = len(losses) >= MIN_FLAT_STEPS  # enough to know its noise
    is_low = end < progress.CONVERGED * (_chance(objective) or 0.0)  # however much lower it began
    if is_low or (spike is None and end <= GROWN * first and not is_ruined):
        usual = max(first, quantiles(losses, n=10)[-1])
        notable = [each for each in spikes if each.outlier or (is_long and each.peak > NOTABLE_SPIKE * usual)]
        worst = max((each for each in notable if each.is_over), key=lambda each: each.peak, default=None)
        return worst and Blowup(Cause.RECOVERED, objective, worst.level, worst.peak, end, worst)
    kick = progress.kick(objective)
    cause = _cause(objective, spike, kick, end / first)
    if cause is Cause.UNKNOWN and (end < progress.LEAP * first or not is_long):
        return None
    level = spike.level if spike and spike.level < first else first
    return Blowup(cause, objective, level, peak, end, spike, kick)


def _chance(objective: Objective) -> float | None:
    """The loss of a blind guess. Unlike a target, a label cannot grow."""
    is_plain = objective.root is not None and objective.root.op.is_loss
    return math.log(objective.chance) if objective.chance and is_plain else None


def _lasting(objective: Objective, end: float) -> Spike | None:
    for spike in objective.spikes[-1:]:
        is_high = end > max(GROWN * spike.level, objective.losses[0] / 2)
        if is_high and not spike.is_over and objective.sampled[-1] - spike.step >= MIN_STEPS_AFTER:
            return spike
    return None


def _cause(objective: Objective, spike: Spike | None, kick: Kick | None, growth: float) -> Cause:
    if objective.optimizer and objective.optimizer.settings.get("maximize"):
        is_error = objective.root is not None and objective.root.op.is_loss
        trains_model = any(leaf.is_parameter and leaf.module for leaf in objective.leaves)
        return Cause.MAXIMIZE if is_error and trains_model else Cause.SWEEP
    if _is_sweep(objective.rates):
        return Cause.SWEEP
    if spike and spike.outlier and not (kick and kick.step < spike.step):
        return Cause.BATCH if spike.outlier.was_alone else Cause.UNKNOWN
    if kick:
        return Cause.RATE
    if growth * objective.losses[0] > FAR_PAST_CHANCE * (_chance(objective) or math.inf) and growth > GROWN:
        return Cause.RUNAWAY
    later = objective.losses[len(objective.losses) // 2 :]
    is_steady = sum(a < b for a, b in pairwise(later)) >= STEADY * (len(later) - 1)
    return Cause.RUNAWAY if growth > (RUNAWAY if is_steady else HOPELESS) else Cause.UNKNOWN


def _is_sweep(rates: list[float | None]) -> bool:
    """A range test multiplies the rate in every step, up to its last; a warm-up adds to it."""
    first, middle, last = rates[0], rates[len(rates) // 2], rates[-1]
    if not (first and middle and last) or last < max(filter(None, rates)) or last < SWEEP * first:
        return False
    return middle < 2 * math.sqrt(first * last)
