"""A verification as a table and as text."""

from statistics import fmean

from gradviz.model.history import Reading
from gradviz.render.characters import wrap
from gradviz.render.text import WIDTH
from gradviz.verify.results import Replay, Verification

_TOPICS = ("Steps", "Loss", "Parameters with gradients", "Parameters that moved")


def table(verification: Verification) -> list[tuple[str, str, str]]:
    """Rows of topic, value without the fix and value with it. There are none if nothing ran."""
    if verification.before is None:
        return []
    return list(zip(_TOPICS, _column(verification.before), _column(verification.after), strict=True))


def render_verification(verification: Verification, width: int = WIDTH) -> str:
    first, *others = wrap(f"{verification.outcome}: {verification.reason}", width - 2)
    lines = [first, *(f"  {line}" for line in others)]
    if rows := table(verification):
        rows = [("", "without the fix", "with the fix"), *rows]
        topics, values = (max(len(row[column]) for row in rows) for column in (0, 1))
        lines += ["", *(f"  {topic.lower():{topics}}   {was:{values}}   {now}" for topic, was, now in rows)]
    if verification.notes:
        lines.append("")
    for note in verification.notes:
        first, *others = wrap(note, width - 8)
        lines += [f"  note: {first}", *(f"        {line}" for line in others)]
    return "\n".join(lines)


def _column(run: Replay | None) -> tuple[str, ...]:
    if run is None:
        return ("not run",) * len(_TOPICS)
    total = len(run.parameters)
    return (
        f"{run.steps:,}{' (error)' if run.error else ''}",
        _course([loss for loss in run.losses if loss is not None]),
        f"{len(run.with_gradients)} of {total}",
        f"{len(run.moved)} of {total}",
    )


def _course(losses: list[Reading]) -> str:
    """From the first tenth of the run to the last, since single batches are noisy."""
    if len(losses) < 2:
        return _mean(losses) if losses else "none"
    tenth = max(len(losses) // 10, 1)
    return f"{_mean(losses[:tenth])} → {_mean(losses[-tenth:])}"


def _mean(losses: list[Reading]) -> str:
    numbers = [loss for loss in losses if isinstance(loss, float | int)]
    return f"{fmean(numbers):.3g}" if len(numbers) == len(losses) else "not finite"
