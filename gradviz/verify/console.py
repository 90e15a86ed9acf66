"""Verification as `Trace.verify` does it: the warning and the progress go to standard error."""

import sys
from collections.abc import Collection, Sequence

from gradviz.model.findings import Finding
from gradviz.model.places import Fix
from gradviz.render.characters import visible, wrap
from gradviz.render.text import WIDTH
from gradviz.verify.origin import Origin
from gradviz.verify.program import warning, without
from gradviz.verify.protocol import Progress
from gradviz.verify.results import Verification
from gradviz.verify.trial import verify


def verify_aloud(
    findings: Sequence[Finding], origin: Origin, fix: Fix | None, timeout: float, skip: Collection[int]
) -> Verification:
    finding, fix = _choose(findings, fix)
    program = without(origin(finding, fix), fix, skip)
    notice = f"gradviz: verifying the fix “{fix.title}”. {warning(program)} Interrupt to cancel."
    print("\n".join(wrap(notice, WIDTH)), file=sys.stderr, flush=True)
    line = _ProgressLine()
    try:
        return verify(program, finding, fix, timeout=timeout, on_progress=line.show)
    finally:
        line.clear()


def _choose(findings: Sequence[Finding], fix: Fix | None) -> tuple[Finding, Fix]:
    if not findings:
        raise ValueError("there is nothing to verify: this trace has no findings")
    if fix is None:
        offered = [(finding, each) for finding in findings for each in finding.fixes if each.edits]
        if not offered:
            raise ValueError("there is nothing to verify: no finding of this trace has a fix with edits")
        return offered[0]
    if not isinstance(fix, Fix):
        raise TypeError(f"expected a fix, such as trace.findings[0].fixes[1], not {type(fix).__name__}")
    if not fix.edits:
        raise ValueError(f"{fix.title!r} is advice: it has no edit to verify")
    return next((finding for finding in findings if fix in finding.fixes), findings[0]), fix


class _ProgressLine:
    """Rewrites one line where that works; a log gets one line for each run."""

    def __init__(self) -> None:
        self._rewrites = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._width = 0

    def show(self, progress: Progress) -> None:
        run = "with" if progress.fixed else "without"
        step = f", step {progress.step}" if progress.step else ""
        text = visible(f"gradviz: {run} the fix: {progress.part or 'starting'}{step}")
        if self._rewrites:
            self._width = max(self._width, len(text))
            print(f"\r{text:{self._width}}", end="", file=sys.stderr, flush=True)
        elif progress.part is None:
            print(text, file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._width:
            print(f"\r{'':{self._width}}\r", end="", file=sys.stderr, flush=True)
