"""Decides from two runs whether a fix works. A finding that is gone is not enough: training must go on."""

import math
from collections.abc import Iterator
from statistics import fmean

from gradviz.analysis.words import counted, listed_code
from gradviz.model.findings import Finding
from gradviz.model.places import Fix
from gradviz.source import places
from gradviz.verify import matching
from gradviz.verify.program import Program
from gradviz.verify.results import Outcome, Replay, Verification

_FINDINGS_SHOWN = 3


def not_reproduced(finding: Finding, before: Replay, program: Program) -> Verification:
    if before.cut_short == "time":
        reason = f"The time limit ran out after {counted(before.steps, 'step')}, before the finding appeared."
        return Verification(outcome="could not run", reason=reason, before=before)
    errors = [each for each in before.findings if each.severity == "error"]
    if before.error and not errors:
        reason = f"Without the fix, the code raised another error. {before.error}"
        return Verification(outcome="could not run", reason=reason, before=before)
    notes = [f"Found instead: {_headline(each)}" for each in before.findings[:_FINDINGS_SHOWN]]
    notes.append(
        "It may depend on chance, or on what earlier runs left in the kernel. "
        "Restart the kernel, set a seed, run the cells in order and trace again."
        if program.cells
        else "It may depend on chance, or on files that have changed. Set a seed and trace again."
    )
    return Verification(
        outcome="could not reproduce",
        reason=f"Without the fix, {counted(before.steps, 'step')} ran and this {finding.kind} finding "
        "did not appear, so the fix was not tried.",
        notes=tuple(notes),
        before=before,
    )


def compare(finding: Finding, fix: Fix, before: Replay, after: Replay) -> Verification:
    """`finding` is the one in `before`."""
    outcome, reason = _decide(finding, fix, before, after)
    notes = tuple(_notes(finding, fix, before, after)) if outcome == "resolved" else ()
    return Verification(outcome=outcome, reason=reason, notes=notes, before=before, after=after)


def _decide(finding: Finding, fix: Fix, before: Replay, after: Replay) -> tuple[Outcome, str]:
    if survivor := matching.survivor(finding, fix, before, after):
        if survivor in after.hidden and finding not in before.hidden:
            return "still there", f"The fix only hides the finding: {_headline(survivor)}"
        return "still there", f"With the fix, {_headline(survivor)}"
    new, _ = matching.remaining(fix, before, after)
    if new:
        return "another finding", f"This finding is gone, but now {_headline(new[0])}"
    if after.error and (after.error != before.error or finding.severity == "error"):
        return "could not run", f"With the fix, the code raised an error. {after.error}"
    if after.cut_short == "time" and after.steps < _steps_needed(finding, before):
        steps = counted(after.steps, "step")
        return "could not run", f"With the fix, the time limit ran out after {steps}: too few to tell."
    if harm := _harm(finding, before, after):
        return "another finding", f"This finding is gone, but {harm}."
    ran = f"{counted(after.steps, 'step')} ran" if after.steps else "the code ran"
    return "resolved", f"The finding appeared without the fix. With it, {ran} and the finding did not appear."


def _steps_needed(finding: Finding, before: Replay) -> int:
    """Faults that build up are reported some steps after the step that they began in."""
    return finding.step + (2 if finding.severity == "error" else min(before.steps, 20))


def _harm(finding: Finding, before: Replay, after: Replay) -> str | None:
    if before.backward_calls and not after.backward_calls:
        return "backward no longer runs"
    if before.error and 0 < after.steps <= finding.step and after.operations < before.operations:
        return f"only because the run now ends before step {finding.step}"
    if (before.with_gradients or after.updates) and not after.with_gradients:
        return "no parameter gets a gradient"
    if (before.moved or after.updates) and not after.moved:
        return "no parameter moves: the learning has stopped"
    idle = {*after.parameters, *after.unused}.difference(_learning(after))
    stalled = [name for name in _learning(before) if name in idle]
    # A run that the clock ended sooner may not have reached the steps that train them.
    if stalled and not (after.cut_short == "time" and after.steps < before.steps):
        return f"{listed_code(stalled)} no longer {'learns' if len(stalled) == 1 else 'learn'}"
    return None


def _learning(run: Replay) -> list[str]:
    with_gradients = set(run.with_gradients)
    return [name for name in run.moved if name in with_gradients]


def _notes(finding: Finding, fix: Fix, before: Replay, after: Replay) -> Iterator[str]:
    lost = [name for name in before.with_gradients if name not in after.with_gradients]
    learned = set(_learning(before))
    gained = [name for name in _learning(after) if name not in learned]
    if lost:
        yield f"Gradients no longer reach {listed_code(lost)}."
    elif before.moved and not gained:
        yield "The same parameters get gradients and move."
    elif before.moved:
        yield "Every parameter that got gradients and moved still does."
    if gained and before.moved and not before.error:
        yield f"Now learning too: {listed_code(gained)}."
    if not after.moved and after.with_gradients:
        yield "This code updates no parameter, so only the gradients were checked."
    yield from _loss_notes(before, after)
    for old in matching.remaining(fix, before, after)[1]:
        yield f"Found both before and after: {_headline(old)}"
    if after.unseen_backward_calls:
        yield f"Not checked: {counted(after.unseen_backward_calls, 'backward call')} that ran out of sight."
    if after.error:
        yield f"Both runs end in the same error. {after.error}"
    if after.cut_short:
        why = "at the time limit" if after.cut_short == "time" else f"well past step {finding.step}"
        yield f"The run was ended after {counted(after.steps, 'step')}, {why}. Later steps were not checked."


def _loss_notes(before: Replay, after: Replay) -> Iterator[str]:
    was, now = ([loss for loss in run.losses if isinstance(loss, float | int)] for run in (before, after))
    if was and now and not math.isclose(was[0], now[0], rel_tol=0.05):
        yield "The two losses differ from the start, so compare their trends and not their levels."
    fifth = len(now) // 5
    if fifth >= 4 and fmean(now[-fifth:]) >= fmean(now[:fifth]):
        yield f"With the fix, the loss did not fall in these {counted(after.steps, 'step')}."


def _headline(finding: Finding) -> str:
    return f"{finding.title} ({finding.kind}, {places.describe(finding.culprit)})."
