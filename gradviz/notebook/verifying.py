"""Serves JupyterLab's Verify button over a comm.

The browser only chooses among the fixes that this kernel made. No code that it sends is ever run,
so a notebook's saved output, which anyone may have written, cannot make a button run anything.
"""

import contextvars
import threading
from collections import OrderedDict
from typing import Any

import msgspec
from IPython.core.interactiveshell import InteractiveShell
from msgspec.structs import replace

from gradviz.model.findings import Finding
from gradviz.model.places import Fix
from gradviz.model.trace import TraceData
from gradviz.verify.origin import Origin
from gradviz.verify.program import Program, warning
from gradviz.verify.results import Replay, Verification
from gradviz.verify.trial import TIMEOUT, Progress, step_limit, verify

TARGET = "gradviz.verify"
MAX_TRACES = 64

_offered: OrderedDict[str, tuple[list[Finding], Origin]] = OrderedDict()


class _Choice(msgspec.Struct):
    trace: str
    finding: str
    fix: Fix


class _Start(msgspec.Struct):
    timeout: float


def offer(shell: InteractiveShell | None, trace: TraceData, origin: Origin | None) -> None:
    """Lets the button verify this trace's fixes."""
    findings = [replace(each, graph=None, timelines=(), path=()) for each in trace.findings if each.fixes]
    if origin is None or not findings or getattr(shell, "kernel", None) is None:
        return
    import comm

    comm.get_comm_manager().register_target(TARGET, _opened)
    _offered[trace.id] = findings, origin
    while len(_offered) > MAX_TRACES:
        _offered.popitem(last=False)


def _opened(comm: Any, message: dict[str, Any]) -> None:
    """Answers with the plan. Nothing runs until the browser, having shown it, sends `start`."""
    try:
        choice = msgspec.convert(message["content"]["data"], _Choice)
        findings, origin = _offered[choice.trace]
        (finding,) = (each for each in findings if each.id == choice.finding and choice.fix in each.fixes)
    except (KeyError, ValueError, msgspec.ValidationError):
        comm.close()
        return
    program = origin(finding, choice.fix)
    job = _Job(comm, program, finding, choice.fix)
    comm.on_msg(job.start)
    comm.on_close(lambda _: job.cancel.set())
    comm.send(
        {
            "type": "plan",
            "warning": warning(program),
            "cells": [{"count": cell.count, "text": cell.text} for cell in program.cells],
            "steps": step_limit(finding),
            "timeout": TIMEOUT,
        }
    )


class _Job:
    """Runs on a thread of its own, so that the kernel stays free. Closing the comm cancels it."""

    def __init__(self, comm: Any, program: Program, finding: Finding, fix: Fix) -> None:
        self._comm, self._program, self._finding, self._fix = comm, program, finding, fix
        self._started = False
        self.cancel = threading.Event()

    def start(self, message: dict[str, Any]) -> None:
        if not self._started:
            self._started = True
            arguments = self._run, message["content"]["data"]
            threading.Thread(target=contextvars.copy_context().run, args=arguments, daemon=True).start()

    def _run(self, request: object) -> None:
        try:
            timeout = msgspec.convert(request, _Start).timeout
            result = verify(
                self._program,
                self._finding,
                self._fix,
                timeout=timeout,
                on_progress=self._report,
                cancel=self.cancel,
            )
        except Exception as fault:
            result = Verification(outcome="could not run", reason=f"{type(fault).__name__}: {fault}")
        self._send(
            type="result",
            outcome=result.outcome,
            reason=result.reason,
            notes=result.notes,
            table=result.table(),
            before=_losses(result.before),
            after=_losses(result.after),
        )

    def _report(self, progress: Progress) -> None:
        self._send(type="progress", fixed=progress.fixed, part=progress.part, step=progress.step)

    def _send(self, **content: object) -> None:
        if not self.cancel.is_set():
            self._comm.send(content)


def _losses(run: Replay | None) -> list[tuple[int, float]]:
    readings = zip(run.loss_steps, run.losses, strict=True) if run else ()
    return [(step, loss) for step, loss in readings if isinstance(loss, float | int)]
