"""Runs a program without a fix and with it, and judges the two runs."""

import os
import tempfile
import threading
import time
from collections.abc import Callable

from msgspec.structs import replace

from gradviz.kinds import KINDS
from gradviz.model.findings import Finding
from gradviz.model.places import Fix
from gradviz.verify import judge, matching
from gradviz.verify.edits import CannotApply
from gradviz.verify.process import IN_SCRATCH, CannotRun, replay
from gradviz.verify.program import Program, with_fix
from gradviz.verify.protocol import Progress, Request
from gradviz.verify.results import Replay, Verification

TIMEOUT = 120.0
# Training may take hours. Each run goes twice as far as the finding, and this many steps more.
EXTRA_STEPS = 200


def step_limit(finding: Finding) -> int:
    return 2 * finding.step + EXTRA_STEPS


def verify(
    program: Program,
    finding: Finding,
    fix: Fix,
    *,
    timeout: float = TIMEOUT,
    on_progress: Callable[[Progress], None] = lambda _: None,
    cancel: threading.Event | None = None,
) -> Verification:
    """Blocks until there is an outcome. `timeout` is in seconds, for each of the two runs.

    Setting `cancel`, or a KeyboardInterrupt, kills the scratch process and its children.
    """
    if not timeout > 0:
        raise ValueError(f"the timeout must be a positive number of seconds, not {timeout!r}")
    if not fix.edits:
        raise ValueError(f"{fix.title!r} is advice: it has no edit to verify")
    if IN_SCRATCH in os.environ:
        return Verification(
            outcome="could not run", reason="This code is itself being run by a verification."
        )

    def run(version: Program, fixed: bool) -> Replay:
        on_progress(Progress(fixed))
        with tempfile.TemporaryDirectory(prefix="gradviz-", ignore_cleanup_errors=True) as folder:
            request = Request(version, fixed, step_limit(finding), time.time() + timeout, folder)
            return replay(request, timeout, on_progress, cancel or threading.Event())

    before = None
    if finding.kind in KINDS and KINDS[finding.kind].needs_experiment:
        program = replace(program, deep=True)
    try:
        fixed_program = with_fix(program, fix)
        before = run(program, fixed=False)
        reproduced = matching.reproduction(finding, before)
        if reproduced is None:
            return judge.not_reproduced(finding, before, program)
        return judge.compare(reproduced, fix, before, run(fixed_program, fixed=True))
    except CannotApply as refusal:
        return Verification(outcome="could not run", reason=f"The fix does not apply: {refusal}.")
    except CannotRun as failure:
        reason = f"{'With' if before else 'Without'} the fix, {failure}."
        if cancel is not None and cancel.is_set():
            reason = "The verification was cancelled."
        return Verification(outcome="could not run", reason=reason, before=before)
