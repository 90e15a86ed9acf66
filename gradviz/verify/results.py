"""What a scratch run reports, and the verdict on two of them."""

from typing import Literal

from msgspec import Struct

from gradviz.model.findings import Finding
from gradviz.model.history import Reading

Outcome = Literal["resolved", "still there", "another finding", "could not reproduce", "could not run"]


class Replay(Struct, frozen=True, kw_only=True):
    """One run in a scratch process.

    `with_gradients` names the `parameters` that got a finite gradient other than zero, and `moved`
    those that ended up finite and changed. `hidden` holds findings that the user chose to ignore.
    `unused` parameters exist but took no part. `cut_short` says why the run was ended early.
    `losses` were read at `loss_steps`.
    """

    steps: int = 0
    operations: int = 0
    backward_calls: int = 0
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


class Verification(Struct, frozen=True, kw_only=True):
    """Whether a fix works. `before` is the run without it and `after` the run with it, if they ran."""

    outcome: Outcome
    reason: str
    notes: tuple[str, ...] = ()
    before: Replay | None = None
    after: Replay | None = None

    def __str__(self) -> str:
        from gradviz.verify.report import render_verification

        return render_verification(self)

    def __repr__(self) -> str:
        return f"<gradviz verification: {self.outcome}>"

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return {"text/plain": str(self)}
