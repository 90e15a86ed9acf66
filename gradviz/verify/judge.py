"""Decides from two runs whether a fix works. A finding that is gone is not enough: training must go on."""

import math
from collections.abc import Iterator
from pathlib import Path

from gradviz.analysis.trends import Course, course_of
from gradviz.analysis.words import counted, listed_code, number
from gradviz.model.findings import Finding
from gradviz.model.places import Fix
from gradviz.source import places
from gradviz.verify import matching
from gradviz.verify.program import Program
from gradviz.verify.results import Outcome, Replay, Verification

_FINDINGS_SHOWN = 3
BLOWN_UP = 10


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
    if decline := _decline(finding, before, after):
        return "trains worse", f"This finding is gone, but with the fix {decline}."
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


def _decline(finding: Finding, before: Replay, after: Replay) -> str | None:
    """Losses that start alike are compared with each other, and others only with their own start."""
    was, now = _course(before), _course(after)
    if now is None:
        return None
    if after.losses[-1] == "nonfinite":
        return "the loss ends as NaN or Inf"
    goes = f"the loss goes from {number(now.first)} to {number(now.last)}"
    if now.trend == "rising" and now.first > 0 and now.last > BLOWN_UP * now.first:
        return goes
    if after.optimizers > 1:  # one's loss may rise as another learns
        return None
    if was is None or was.trend == "unknown" or not _start_alike(before, after):
        return goes if now.trend == "rising" else None
    has_stalled = was.trend == "falling" and now.trend == "flat" and finding.severity != "error"
    if (now.trend == "rising" or has_stalled) and now.last > was.last + math.hypot(was.error, now.error):
        return f"{goes}, and without it to {number(was.last)}"
    return None


def _numbers(run: Replay) -> list[float]:
    return [loss for loss in run.losses if isinstance(loss, float | int)]


def _course(run: Replay) -> Course | None:
    return course_of(losses) if (losses := _numbers(run)) else None


def _start_alike(before: Replay, after: Replay) -> bool:
    return all(
        math.isclose(a, b, rel_tol=0.05) for a, b in zip(_numbers(before)[:1], _numbers(after), strict=False)
    )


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
    if after.written:
        yield f"Written only to a scratch folder: {listed_code(Path(each).name for each in after.written)}."
    if after.unseen_backward_calls:
        yield f"Not checked: {counted(after.unseen_backward_calls, 'backward call')} that ran out of sight."
    if after.error:
        yield f"Both runs end in the same error. {after.error}"
    if after.cut_short:
        why = "at the time limit" if after.cut_short == "time" else f"well past step {finding.step}"
        yield f"The run was ended after {counted(after.steps, 'step')}, {why}. Later steps were not checked."


def _loss_notes(before: Replay, after: Replay) -> Iterator[str]:
    was, now = _course(before), _course(after)
    if not _start_alike(before, after):
        yield "The two losses differ from the start, so compare their trends and not their levels."
    elif was and now and now.trend == was.trend == "falling" and now.last > was.last + was.error + now.error:
        yield f"The loss falls with the fix too, but only to {number(now.last)}, against {number(was.last)}."
    if now and now.trend in ("flat", "rising"):
        yield f"With the fix, the loss did not fall in these {counted(after.steps, 'step')}."
    elif now and now.trend == "unknown":
        yield "The run is too short or too noisy to tell whether the loss falls."


def _headline(finding: Finding) -> str:
    return f"{finding.title} ({finding.kind}, {places.describe(finding.culprit)})."
