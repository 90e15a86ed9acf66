"""Serves JupyterLab's Verify button over a comm.

The browser only chooses among the fixes that this kernel made. No code that it sends is ever run,
so a notebook's saved output, which anyone may have written, cannot make a button run anything.
"""

import contextvars
import threading
from typing import Any

import msgspec
from IPython.core.interactiveshell import InteractiveShell
from msgspec.structs import asdict

from gradviz.model.findings import Finding
from gradviz.model.places import Fix
from gradviz.model.trace import TraceData
from gradviz.verify.origin import Origin
from gradviz.verify.program import warning
from gradviz.verify.protocol import Progress
from gradviz.verify.results import Replay, Verification, without_evidence
from gradviz.verify.trial import TIMEOUT, step_limit, verify

TARGET = "gradviz.verify"
MAX_TRACES = 64

_offered: dict[str, tuple[list[Finding], Origin]] = {}


class _Choice(msgspec.Struct):
    trace: str
    finding: str
    fix: Fix


def offer(shell: InteractiveShell | None, trace: TraceData, origin: Origin | None) -> None:
    """Lets the button verify this trace's fixes."""
    findings = [without_evidence(each) for each in trace.findings if each.fixes]
    if origin is None or not findings or getattr(shell, "kernel", None) is None:
        return
    import comm

    comm.get_comm_manager().register_target(TARGET, _opened)
    _offered[trace.id] = findings, origin
    while len(_offered) > MAX_TRACES:
        del _offered[next(iter(_offered))]


def _opened(comm: Any, message: dict[str, Any]) -> None:
    """Answers with the plan. Nothing runs until the browser, having shown it, sends `start`."""
    try:
        choice = msgspec.convert(message["content"]["data"], _Choice)
        findings, origin = _offered[choice.trace]
        (finding,) = (each for each in findings if each.id == choice.finding and choice.fix in each.fixes)
    except (KeyError, ValueError, msgspec.ValidationError):
        comm.close()
        return
    program, cancel, started = origin(finding, choice.fix), threading.Event(), threading.Lock()

    def send(kind: str, **content: object) -> None:
        if not cancel.is_set():
            comm.send({"type": kind, **content})

    def report(progress: Progress) -> None:
        send("progress", **asdict(progress))

    def run(request: object) -> None:
        try:
            timeout = msgspec.convert(request, dict[str, float])["timeout"]
            result = verify(program, finding, choice.fix, timeout=timeout, on_progress=report, cancel=cancel)
        except Exception as fault:
            result = Verification(outcome="could not run", reason=f"{type(fault).__name__}: {fault}")
        losses = {"before": _losses(result.before), "after": _losses(result.after)}
        send("result", **asdict(result) | losses, table=result.table())

    def start(message: dict[str, Any]) -> None:
        """Only once, and on a thread of its own, so that the kernel stays free."""
        if started.acquire(blocking=False):
            arguments = run, message["content"]["data"]
            threading.Thread(target=contextvars.copy_context().run, args=arguments, daemon=True).start()

    comm.on_msg(start)
    comm.on_close(lambda _: cancel.set())
    cells = [{"count": cell.count, "text": cell.text} for cell in program.cells]
    send("plan", warning=warning(program), cells=cells, steps=step_limit(finding), timeout=TIMEOUT)


def _losses(run: Replay | None) -> list[tuple[int, float]]:
    readings = zip(run.loss_steps, run.losses, strict=True) if run else ()
    return [(step, loss) for step, loss in readings if isinstance(loss, float | int)]
