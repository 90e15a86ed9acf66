"""What a scratch run reports, and the verdict on two of them."""

from statistics import fmean
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from gradviz.model.findings import Finding
from gradviz.model.history import Reading
from gradviz.render.characters import wrap
from gradviz.render.text import WIDTH

Outcome = Literal[
    "resolved", "still there", "another finding", "trains worse", "could not reproduce", "could not run"
]
_TOPICS = ("Steps", "Loss", "Parameters with gradients", "Parameters that moved")


class Replay(Struct, frozen=True, kw_only=True, tag=True):
    """One run in a scratch process.

    `with_gradients` names the `parameters` that got a finite gradient other than zero, and `moved`
    those that ended up finite and changed. `hidden` holds findings that the user chose to ignore.
    `unused` parameters exist but took no part. `cut_short` says why the run was ended early.
    `losses` were read at `loss_steps`, and `optimizers` took steps. The files in `written` were changed only
    in a scratch folder.
    """

    steps: int = 0
    operations: int = 0
    backward_calls: int = 0
    unseen_backward_calls: int = 0
    updates: int = 0
    error: str | None = None
    cut_short: Literal["steps", "time"] | None = None
    findings: tuple[Finding, ...] = ()
    hidden: tuple[Finding, ...] = ()
    loss_steps: tuple[int, ...] = ()
    losses: tuple[Reading, ...] = ()
    parameters: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()
    with_gradients: tuple[str, ...] = ()
    moved: tuple[str, ...] = ()
    optimizers: int = 0
    written: tuple[str, ...] = ()


class Verification(Struct, frozen=True, kw_only=True):
    """Whether a fix works. `before` is the run without it and `after` the run with it, if they ran."""

    outcome: Outcome
    reason: str
    notes: tuple[str, ...] = ()
    before: Replay | None = None
    after: Replay | None = None

    def table(self) -> list[tuple[str, str, str]]:
        """Rows of topic, value without the fix and value with it. There are none if nothing ran."""
        if self.before is None:
            return []
        return list(zip(_TOPICS, _column(self.before), _column(self.after), strict=True))

    def __str__(self) -> str:
        lines = ["\n  ".join(wrap(f"{self.outcome}: {self.reason}", WIDTH - 2))]
        if rows := self.table():
            rows = [("", "without the fix", "with the fix"), *rows]
            topics, values = (max(len(row[column]) for row in rows) for column in (0, 1))
            lines += ["", *(f"  {what.lower():{topics}}   {was:{values}}   {now}" for what, was, now in rows)]
        if self.notes:
            lines += ["", *("  note: " + "\n        ".join(wrap(note, WIDTH - 8)) for note in self.notes)]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<gradviz verification: {self.outcome}>"

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return {"text/plain": str(self)}


def without_evidence(finding: Finding) -> Finding:
    return replace(finding, graph=None, culprit_node=None, focus=(), timelines=(), path=())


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
