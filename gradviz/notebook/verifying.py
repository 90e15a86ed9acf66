"""Serves JupyterLab's Verify button over a comm.

The browser only chooses among the fixes that this kernel made. No code that it sends is ever run,
so a notebook's saved output, which anyone may have written, cannot make a button run anything.
"""

import contextvars
import threading
from typing import Any

import msgspec
from msgspec.structs import asdict

from gradviz.notebook import offers
from gradviz.verify.program import UNCAUGHT, is_required, without
from gradviz.verify.protocol import Progress
from gradviz.verify.results import Replay, Verification
from gradviz.verify.trial import TIMEOUT, step_limit, verify

TARGET = "gradviz.verify"


class _Order(msgspec.Struct):
    timeout: float
    skip: tuple[int, ...] = ()


def opened(comm: Any, message: dict[str, Any]) -> None:
    """Answers with the plan. Nothing runs until the browser, having shown it, sends `start`."""
    try:
        finding, fix, origin = offers.chosen(msgspec.convert(message["content"]["data"], offers.Choice))
    except (LookupError, msgspec.ValidationError):
        comm.close()
        return
    program, cancel, started = origin(finding, fix), threading.Event(), threading.Lock()

    def send(kind: str, **content: object) -> None:
        if not cancel.is_set():
            comm.send({"type": kind, **content})

    def report(progress: Progress) -> None:
        send("progress", **asdict(progress))

    def run(request: object) -> None:
        try:
            order = msgspec.convert(request, _Order)
            chosen = without(program, fix, order.skip)
            result = verify(chosen, finding, fix, timeout=order.timeout, on_progress=report, cancel=cancel)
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
    cells = [
        {"count": cell.count, "text": cell.text, "required": is_required(cell, program, fix)}
        for cell in program.cells
    ]
    send("plan", warning=UNCAUGHT, cells=cells, steps=step_limit(finding), timeout=TIMEOUT)


def _losses(run: Replay | None) -> list[tuple[int, float]]:
    readings = zip(run.loss_steps, run.losses, strict=True) if run else ()
    return [(step, loss) for step, loss in readings if isinstance(loss, float | int)]
