"""Tells whether training was diverging before a birth: overflow is often only the end of that."""

import math
from collections import deque
from itertools import pairwise
from typing import NamedTuple

from gradviz.model.facts import BackwardPass
from gradviz.model.steps import Descent, Glance, StepSummary

RECENT_PASSES = 6
FACTOR = 1000
RUNG = 10
MIN_RUNGS = 4


class Growth(NamedTuple):
    """The loss, or else the largest gradient norm, before a birth.

    A `series` that skips steps begins in the step `since`. `factors` give the growth per step along it.
    """

    of_loss: bool
    series: list[float]
    since: int | None = None
    is_slow: bool = False
    factors: tuple[float, ...] = ()


class Growths:
    """The rungs begin at the first loss, or at 1, and gain one whenever the loss is tenfold the last."""

    def __init__(self) -> None:
        self._recent: deque[tuple[int, float | None, float]] = deque(maxlen=RECENT_PASSES)
        self._rungs: list[tuple[int, float]] = []

    def note_pass(self, backward: BackwardPass | Glance) -> None:
        largest = max(backward.gradients.values(), default=0.0) / backward.loss_scale
        self._recent.append((backward.step, backward.loss, largest))

    def note_step(self, summary: StepSummary) -> None:
        loss, rungs = 0.0, self._rungs
        for event in summary.events:
            if type(event) is Descent and event.loss and loss < abs(event.loss) < math.inf:
                loss = abs(event.loss)
        if loss and (not rungs or loss > RUNG * rungs[-1][1]):
            rungs.append((summary.step, max(loss, 1.0)))
        while len(rungs) > 1 and 0 < loss < rungs[-2][1]:
            rungs.pop()

    def sudden(self, step: int) -> Growth | None:
        """Growth in each of the last passes."""
        before = [each for each in self._recent if each[0] < step]
        for of_loss in (False, True):
            series = [abs(loss or 0.0) if of_loss else norm for _, loss, norm in before]
            while series and not all(a < b < math.inf for a, b in pairwise(series)):
                series.pop(0)
            if len(series) >= 3 and series[-1] > FACTOR * series[0] > 0:
                steps = [each[0] for each in before[-len(series) :]]
                stretches = zip(pairwise(series), pairwise(steps), strict=True)
                factors = tuple((b / a) ** (1 / max(last - first, 1)) for (a, b), (first, last) in stretches)
                since = steps[0] if steps[-1] - steps[0] >= len(steps) else None
                return Growth(of_loss, series, since, factors=factors)
        return None

    def slow(self, step: int) -> Growth | None:
        """Growth of the loss over any number of steps, with any dips between."""
        climbed = [each for each in self._rungs[1:] if each[0] < step]
        if len(climbed) < MIN_RUNGS:
            return None
        shown = (climbed[at * (len(climbed) - 1) // (MIN_RUNGS - 1)] for at in range(MIN_RUNGS))
        return Growth(True, [loss for _, loss in shown], since=climbed[0][0], is_slow=True)
