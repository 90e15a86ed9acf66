"""Where two runs first make other numbers of backward passes, updates or clearings in a step."""

from bisect import bisect
from typing import NamedTuple

from gradviz.analysis import words
from gradviz.model.comparison import Difference, Stage
from gradviz.model.history import MAX_ROUTINES, History, Routine
from gradviz.model.places import Place


class Departure(NamedTuple):
    step: int
    a: Routine
    b: Routine


def first_departure(a: History, b: History) -> Departure | None:
    if not (a.routines and b.routines):
        return None
    for step in sorted({each.step for each in (*a.routines, *b.routines)}):
        ours, theirs = _in_step(a, step), _in_step(b, step)
        if ours and theirs and ours.counts != theirs.counts:
            return Departure(step, ours, theirs)
    return None


def _in_step(history: History, step: int) -> Routine | None:
    routines = history.routines
    if step < routines[0].step or (len(routines) >= MAX_ROUTINES and step > routines[-1].step):
        return None
    return routines[bisect(routines, step, key=lambda each: each.step) - 1]


def describe(departure: Departure, effect: Difference, histories: tuple[History, History]) -> Difference:
    """`effect` is the first difference in the readings. The line is in the run that does more."""
    step, a, b = departure
    stage: Stage = "update"
    notes = [f"in step {effect.step}, {effect.title}"]
    if a.passes != b.passes:
        is_a, title = a.passes > b.passes, _counts(a.passes, b.passes, "backward pass")
        notes.append("a step ends with an optimizer's update, so a skipped update joins two steps")
    elif a.discards != b.discards:
        is_a, stage = a.discards > b.discards, "gradient"
        title = f"{'A' if is_a else 'B'} clears gradients that no update has used"
        notes += [_counts(a.discards, b.discards, "such clearing")] if a.discards and b.discards else []
    else:
        is_a, title = a.updates > b.updates, _counts(a.updates, b.updates, "update")
    return Difference(
        step=step,
        stage=stage,
        names=effect.names,
        place=(histories[0].place(a.place) if is_a else histories[1].place(b.place)) or Place(),
        run="A" if is_a else "B",
        title=title,
        notes=tuple(notes),
    )


def _counts(ours: int, theirs: int, noun: str) -> str:
    return f"the step has {words.counted(ours, noun)} in A and {theirs} in B"
