"""The scratch process: runs one program under a trace, reports, and ends."""

import os
import signal
import sys
import threading
import time
import traceback
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, Any, NoReturn

import msgspec
from msgspec.structs import replace

import gradviz
from gradviz import api
from gradviz.capture.scratch import seed
from gradviz.cli.run import python
from gradviz.model.storage import encode
from gradviz.scratch.observer import Observer
from gradviz.scratch.overlay import Overlay
from gradviz.scratch.redirect import redirect_to
from gradviz.verify.program import name_of
from gradviz.verify.protocol import Failed, Message, Progress, Request

_SECONDS_BETWEEN_REPORTS = 0.2
_CACHE_VARIABLES = ("XDG_CACHE_HOME", "HF_HOME", "TORCH_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def main() -> None:
    """Takes the standard streams aside first, so that the user's code can neither read nor garble them."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    request = msgspec.json.decode(requests.readline(), type=Request)
    threading.Thread(target=_end_with_parent, args=(requests.fileno(),), daemon=True).start()
    _Run(request, replies).run()


def _end_with_parent(requests: int) -> None:
    os.read(requests, 1)
    if sys.platform != "win32":
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


class _Run:
    def __init__(self, request: Request, replies: IO[bytes]) -> None:
        self._request, self._program, self._replies = request, request.program, replies
        self._overlay = Overlay(self._program.files)
        self._observer = Observer(self._program.ignore, self._program.deep, self._between_passes)
        self._part = self._blocks = self._first_step = 0
        self._report_due = 0.0
        self._trace = api.trace
        self._mirror = redirect_to(Path(request.folder).resolve(), _caches())

    def run(self) -> NoReturn:
        program = self._program
        sys.path[:] = program.search_path
        self._overlay.install()
        gradviz.trace = api.trace = self._trace_block
        seed()
        error = self._run_cells() if program.cells else self._run_script()
        if program.block is None:
            self._conclude(error)
        raised = f", since the code raised `{_last_line(error)}`" if error else ""
        self._end(Failed(f"the `with gradviz.trace()` block was never reached{raised}"))

    def _run_script(self) -> BaseException | None:
        program = self._program
        self._enter_part(0)
        try:
            if program.module:
                python.run_module(program.module, program.arguments)
            else:
                script = Path(program.script or "").absolute()
                sys.path.insert(0, str(script.resolve().parent))
                python.run_script(str(script), program.arguments, self._overlay.code_of(str(script)))
        except BaseException as error:
            return error
        return None

    def _run_cells(self) -> BaseException | None:
        from gradviz.scratch.shell import ScratchShell
        from gradviz.verify.cells.effects import effects_of

        shell = ScratchShell.instance(self._overlay)
        *earlier, last = self._program.cells
        for part, cell in enumerate(earlier):
            self._enter_part(part)
            error = shell.replay(cell)
            if error is not None and cell.failed is False:
                if cell.traced:
                    return error
                # The trace that such a cell looked at does not exist here.
                if "gradviz.last" in effects_of(cell.text).functions:
                    continue
                self._end(Failed(f"{name_of(cell)} raised `{_last_line(error)}`"))
            if cell.traced:
                self._observer.finish(error)
        self._enter_part(len(earlier))
        return shell.replay(last)

    @property
    def _in_last_part(self) -> bool:
        return self._part >= len(self._program.cells) - 1

    def _enter_part(self, part: int) -> None:
        self._part, self._first_step = part, self._observer.steps
        self._report()
        if self._program.block is None if self._in_last_part else self._program.cells[part].traced:
            self._observer.start()

    def _trace_block(self, **options: Any) -> AbstractContextManager[api.Trace, None]:
        """Stands in for `gradviz.trace`, and gives the block that is being verified to the observer."""
        self._blocks += self._in_last_part
        if not self._in_last_part or self._blocks - 1 != self._program.block:
            return self._trace(**options)
        return api.Tracing(self._observer.snapshot, self._observer.start, self._conclude, None)

    def _between_passes(self) -> None:
        steps, now = self._observer.steps - self._first_step, time.time()
        if now >= self._report_due:
            self._report_due = now + _SECONDS_BETWEEN_REPORTS
            self._report(steps)
        if (self._in_last_part and steps >= self._request.steps) or now > self._request.deadline:
            self._conclude(None, cut_short=True)

    def _conclude(self, error: BaseException | None, *, cut_short: bool = False) -> NoReturn:
        observer = self._observer
        enough = self._in_last_part and observer.steps - self._first_step >= self._request.steps
        observer.finish(error)
        trace = observer.snapshot()
        if trace.fault:
            self._end(Failed(f"gradviz stopped tracing after a fault of its own: {trace.fault}"))
        if rule := next(iter(trace.failed_rules), None):
            self._end(Failed(f"gradviz's rule for {rule.kind} failed: {rule.fault}"))
        if self._overlay.unused and error is None:
            self._end(Failed(f"{min(self._overlay.unused)} was not imported, so its edit had no effect"))
        files = [path for path in [*self._mirror.changed] if not path.is_dir()]
        written = tuple(str(path) for path in files if "profile_default" not in path.parts)  # IPython's own
        replay = replace(
            observer.replay(), unseen_backward_calls=trace.unseen_backward_calls, written=written
        )
        self._end(replace(replay, cut_short="steps" if enough else "time") if cut_short else replay)

    def _report(self, step: int | None = None) -> None:
        part = name_of(self._program.cells[self._part]) if self._program.cells else "running"
        self._send(Progress(self._request.fixed, part, step))

    def _send(self, message: Message) -> None:
        self._replies.write(b"\n" + encode(message) + b"\n")
        self._replies.flush()

    def _end(self, message: Message) -> NoReturn:
        """No exception is raised: a handler for it might save a half-trained model over a good one."""
        self._send(message)
        os._exit(0)


def _caches() -> list[Path]:
    """Downloads and compiled kernels are shared with other processes, and slow to make again."""
    named = filter(None, map(os.environ.get, _CACHE_VARIABLES))
    folders = [
        path.resolve() for path in (*map(Path, named), Path.home() / ".cache", Path.home() / ".triton")
    ]
    return [Path("/proc"), *(each for each in folders if not Path.cwd().is_relative_to(each))]


def _last_line(error: BaseException) -> str:
    """A SyntaxError's indented excerpt comes first."""
    lines = "".join(traceback.format_exception_only(error)).splitlines()
    return next(line for line in lines if not line.startswith(" "))[:300]
