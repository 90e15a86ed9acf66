"""Runs replays so that the user's program cannot tell.

They get a thread of their own, which has none of the program's modes, hooks on saved tensors or autocast.
What threads share is put back afterwards. The calling thread waits, and so takes any interrupt.
"""

import sys
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import torch

from gradviz.capture.compat import patches
from gradviz.capture.replay import modes
from gradviz.capture.replay.tape import Tape, nested

T = TypeVar("T")
PATIENCE = 3.0
"""Seconds between the lines that show progress."""
_SILENCE = ("ignore", None, Warning, None, 0)


class Cancelled(BaseException):
    """Ends a replay after an interrupt."""


class _Worker(threading.Thread):
    def __init__(self, action: Callable[[], Any]) -> None:
        super().__init__(name=patches.REPLAY_THREAD, daemon=True)
        self.action, self.done = action, threading.Event()
        self.result: Any = None
        self.error: BaseException | None = None
        self.is_cancelled, self.doing, self.played = False, "", 0

    def run(self) -> None:
        try:
            # One thread runs every node, so that the order of their numbers is the order of the calls.
            with torch.autograd.set_multithreading_enabled(False):
                self.result = self.action()
        except BaseException as error:
            self.error = error
        finally:
            self.done.set()


def tick() -> None:
    """Called for each operation that is played."""
    if isinstance(worker := threading.current_thread(), _Worker):
        worker.played += 1
        if worker.is_cancelled:
            raise Cancelled


def announce(doing: str) -> None:
    if isinstance(worker := threading.current_thread(), _Worker):
        worker.doing = doing


def run(tape: Tape, action: Callable[[], T]) -> T:
    devices = {slot.device for op in nested(tape.ops) for slot in op.reads} - {modes.CPU}
    for device in devices:  # the copies may have been made on another stream
        torch.accelerator.synchronize(device)
    states = [modes.random_state(device) for device in (*devices, modes.CPU)]
    anomaly = torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()
    worker, began = _Worker(action), time.monotonic()
    filters: Any = warnings.filters
    try:
        filters.insert(0, _SILENCE)  # `catch_warnings` would have Python show old warnings again
        torch.set_anomaly_enabled(False)
        worker.start()
        while not worker.done.wait(PATIENCE):
            progress = f"{worker.played:,} operations in {time.monotonic() - began:.0f} s"
            print(f"gradviz: {worker.doing or 'playing'} step {tape.step}; {progress}", file=sys.stderr)
    finally:
        worker.is_cancelled = True
        try:
            if worker.ident is not None:
                worker.done.wait()
                worker.join()
        finally:
            for state in states:
                modes.set_random_state(state)
            torch.set_anomaly_enabled(*anomaly)
            with suppress(ValueError):
                filters.remove(_SILENCE)
    if (error := worker.error) is not None:
        try:
            raise error
        finally:
            worker.error = error = None  # or its frames would keep the copies until the collector comes
    result: T = worker.result
    return result
