"""Times training in one setting against plain training, on a host whose speed keeps changing.

Two processes train the same new model, and take turns on one core in short stretches, so that a change of
speed falls on both. They swap roles in each round, so that whatever sets the processes apart does too.
"""

import gc
import json
import multiprocessing
import os
import statistics
import time
import warnings
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import torch

import gradviz
from benchmarks.workloads import Workload
from gradviz.notebook.stream import Stream
from gradviz.session import Session

STRETCHES = 10
"""In a workload's usual number of steps."""
STEADY_HEAP = {"MALLOC_TRIM_THRESHOLD_": str(2**32), "MALLOC_MMAP_THRESHOLD_": str(2**25)}
"""Left to itself, glibc hands memory back after each step in some processes, which slows those by a fifth."""


@contextmanager
def _live() -> Iterator[None]:
    """A trace with the thread that feeds the sidebar. Its messages are serialised and dropped."""

    def send(message: dict[str, object]) -> None:
        json.dumps(message)

    session = Session()
    session.start()
    stream = Stream(session.snapshot, send, lambda _: None)
    try:
        yield
    finally:
        session.finish(None)
        stream.end()


SETTINGS: dict[str, Callable[[], AbstractContextManager[object]]] = {
    "plain": nullcontext,
    "light": partial(gradviz.trace, light=True),
    "default": gradviz.trace,
    "live view": _live,
    "deep": partial(gradviz.trace, deep=True),
    "detect_anomaly": torch.autograd.detect_anomaly,
}


class Timing(NamedTuple):
    """The seconds of a step in each round."""

    plain: list[float]
    own: list[float]

    @property
    def ratios(self) -> list[float]:
        return [own / plain for own, plain in zip(self.own, self.plain, strict=True)]

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)

    def __str__(self) -> str:
        low, middle, high = statistics.quantiles(self.ratios, n=4, method="inclusive")
        return f"{middle:.3f} ({low:.2f} to {high:.2f})"


@contextmanager
def timer(device: str = "cpu") -> Iterator[Callable[[Workload, str, int, int], Timing]]:
    """Gives a function of the workload, the setting, the steps and the rounds."""
    os.environ.update(STEADY_HEAP)
    new = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"), partial(_prepare, device))
    with new() as first, new() as second:
        yield partial(_measure, (first, second), device)


def _measure(
    pair: tuple[ProcessPoolExecutor, ...], device: str, workload: Workload, name: str, steps: int, rounds: int
) -> Timing:
    # The live view works by the clock, also while its process waits, so it runs in one go.
    stretch = steps if name == "live view" else max(workload.steps // STRETCHES, 1)
    stretches = [min(stretch, steps - done) for done in range(0, steps, stretch)]
    timing = Timing([], [])
    for turn in range(rounds):
        runners = dict(zip(("plain", name), pair[:: -1 if turn % 2 else 1], strict=True))
        for setting, runner in runners.items():
            runner.submit(_begin, workload, setting, stretches, device).result()
        spent = [[runner.submit(_go_on).result() for runner in runners.values()] for _ in stretches]
        for seconds, own in zip(timing, zip(*spent, strict=True), strict=True):
            seconds.append(sum(own) / steps)
    return timing


_run: Generator[float, None, None]


def _prepare(device: str) -> None:
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Anomaly Detection")
    if device == "cpu" and hasattr(os, "sched_setaffinity"):  # a GPU's backward has a thread of its own
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])


def _begin(workload: Workload, name: str, stretches: list[int], device: str) -> None:
    global _run
    train = workload.trainer(device)
    with SETTINGS[name]():
        train(2)
    gc.collect()
    _run = _stretches(train, name, stretches, device)


def _go_on() -> float:
    return next(_run)


def _stretches(
    train: Callable[[int], None], name: str, stretches: list[int], device: str
) -> Generator[float, None, None]:
    """The CPU time of all threads in each; on CUDA, the wall time until the device is idle."""

    def now() -> float:
        if device == "cpu":
            return time.process_time()
        torch.cuda.synchronize()
        return time.perf_counter()

    start = now()
    with SETTINGS[name]() as trace:
        for index, steps in enumerate(stretches):
            if index:
                yield now() - start
                start = now()
            train(steps)
    spent = now() - start
    if isinstance(trace, gradviz.Trace):
        _check(trace, name)
    yield spent


def _check(trace: gradviz.Trace, name: str) -> None:
    """A tracer that had given up would look fast."""
    data = trace.to_dict()
    alarms = [each for each in data["findings"] if each["severity"] != "note"]
    is_idle = not data["operations"] or (name == "deep" and "replayed:" not in str(trace))
    if data["fault"] or data["failed_rules"] or data["unseen_backward_calls"] or alarms or is_idle:
        raise RuntimeError(f"the workload should trace cleanly:\n{trace}")
