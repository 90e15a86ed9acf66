"""Starts a scratch process, follows it, and leaves nothing of it running."""

import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO

import msgspec

from gradviz.model.storage import encode
from gradviz.verify.protocol import Failed, Message, Progress, Request
from gradviz.verify.results import Replay

IN_SCRATCH = "GRADVIZ_VERIFYING"
_UNATTENDED = {IN_SCRATCH: "1", "MPLBACKEND": "Agg", "PYTHONBREAKPOINT": "0"}
# Time for the step in progress to end, so that the steps so far can still be judged.
_GRACE_SECONDS = 5.0
_POLL_SECONDS = 0.1
_START = "import sys; sys.path.append(sys.argv[1]); from gradviz.scratch.main import main; main()"


class CannotRun(Exception):
    """The run gave no result; the message says why."""


def replay(
    request: Request, timeout: float, on_progress: Callable[[Progress], None], cancel: threading.Event
) -> Replay:
    limit = time.monotonic() + timeout + min(timeout, _GRACE_SECONDS)
    where = "while Python and PyTorch were starting"
    messages: queue.SimpleQueue[Message] = queue.SimpleQueue()
    with tempfile.TemporaryFile() as output, ThreadPoolExecutor(1) as starter:
        # On another thread, or an interrupt inside Popen would leave a process that nobody knows of.
        starting = starter.submit(_start, request, output)
        try:
            process = starting.result()
            threading.Thread(target=_talk, args=(process, request, messages.put), daemon=True).start()
            while not cancel.is_set():
                if time.monotonic() > limit:
                    raise CannotRun(f"the time limit of {timeout:g} s ran out {where}")
                ended = process.poll() is not None
                match _next(messages):
                    case Replay() as result:
                        return result
                    case Failed(reason):
                        raise CannotRun(reason)
                    case Progress(_, part, step) as progress:
                        part = part if request.program.cells else "the script"
                        where = f"in step {step} of {part}" if step else f"in {part}"
                        on_progress(progress)
                    case None if ended:
                        raise CannotRun(_death(process.returncode, where, output))
            raise CannotRun("it was cancelled")
        finally:
            _kill(starting.result())


def _start(request: Request, output: IO[bytes]) -> "subprocess.Popen[bytes]":
    program = request.program
    try:
        return subprocess.Popen(
            [sys.executable, "-P", "-c", _START, str(Path(__file__).parents[2])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=output,
            cwd=program.directory,
            env=os.environ | program.environment | _UNATTENDED | {"TMPDIR": request.folder},
            start_new_session=True,
        )
    except OSError as error:
        raise CannotRun(f"the scratch process did not start: {error}") from None


def _talk(process: "subprocess.Popen[bytes]", request: Request, deliver: Callable[[Message], None]) -> None:
    """Leaves the process's input open: it ends itself when that closes, as when the kernel is killed."""
    assert process.stdin is not None and process.stdout is not None
    with suppress(OSError, ValueError), process.stdout:
        process.stdin.write(encode(request) + b"\n")
        process.stdin.flush()
        for line in process.stdout:
            with suppress(msgspec.DecodeError):  # printed before the process took its output aside
                deliver(msgspec.json.decode(line, type=Message))


def _next(messages: "queue.SimpleQueue[Message]") -> Message | None:
    with suppress(queue.Empty):
        return messages.get(timeout=_POLL_SECONDS)
    return None


def _kill(process: "subprocess.Popen[bytes]") -> None:
    """The whole group, since data loaders have workers."""
    with suppress(ProcessLookupError, PermissionError):
        if sys.platform == "win32":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    with suppress(OSError):
        assert process.stdin is not None
        process.stdin.close()


def _death(status: int, where: str, output: IO[bytes]) -> str:
    how = f"exited with status {status}"
    if status < 0:
        how = f"was ended by signal {-status} ({signal.strsignal(-status)})"
        how += ", perhaps for lack of memory," if status == -signal.SIGKILL else ""
    output.seek(max(output.seek(0, os.SEEK_END) - 400, 0))
    printed = output.read().decode(errors="replace").strip().splitlines()
    return f"the scratch process {how} {where}" + (f"; it last printed `{printed[-1]}`" if printed else "")
