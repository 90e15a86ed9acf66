"""Tells whether the loss leapt when a new optimizer took over."""

from gradviz.analysis import progress
from gradviz.analysis.rewrites.offer import need
from gradviz.model.facts import Update
from gradviz.model.training import Objective

WINDOW = 10
SETBACK = 3
MIN_LEAPS = 8


def of_takeover(first: Update, objectives: list[Objective]) -> tuple[float, float] | None:
    """The loss before and after an optimizer's first steps, if it went on from another's and then leapt."""
    optimizer = need(first.optimizer)
    sizes = sorted(use.leaf.size for use in first.leaves if use.has_gradient)
    course = sorted(
        (step, loss, rate or 0.0)
        for each in objectives
        if each.optimizer
        and each.optimizer.kind == optimizer.kind
        and sorted(leaf.size for leaf in each.leaves) == sizes
        for step, loss, rate in zip(each.sampled, each.losses, each.rates, strict=True)
    )
    before = [each for each in course if each[0] < first.step][-WINDOW:]
    after = [each for each in course if first.step <= each[0] < first.step + WINDOW]
    if len(before) < WINDOW or not after or after[0][0] != first.step or after[0][2] > before[-1][2]:
        return None
    usual, peak = max(loss for _, loss, _ in before), max(loss for _, loss, _ in after)
    return (after[0][1], peak) if 0 < after[0][1] <= 1.5 * usual and peak > SETBACK * usual else None


def is_sawtooth(fresh: list[Update], objectives: list[Objective]) -> bool:
    """Whether most of the optimizers that one line makes set the loss back. By chance, a quarter would."""
    leaps = []
    for first in fresh:
        objective = progress.of_leaves(objectives, (use.leaf for use in first.leaves))
        if objective and len(objective.losses) == objective.count and first.step in objective.sampled[1:-3]:
            reached, *after = objective.losses[objective.sampled.index(first.step) :][:4]
            leaps.append(reached > 0 and max(after) > (1.5 if min(after) > reached else SETBACK) * reached)
    return sum(leaps) >= max(MIN_LEAPS, 2 * len(leaps) / 3)
