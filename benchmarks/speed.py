"""Times the three tiers and `detect_anomaly` against plain training. Fails if a limit is broken."""

import argparse
import gc
import json
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import torch

import gradviz
from benchmarks.workloads import PRETRAINED, WORKLOADS, Workload
from gradviz.notebook.stream import Stream
from gradviz.session import Session

Setting = Callable[[], AbstractContextManager[object]]
LIGHT_LENGTH = 10
"""A light trace is for long runs, so it is timed over this many times the steps, in a third of the rounds."""


def check_last_trace() -> None:
    """A tracer that had given up would look fast."""
    data = gradviz.last().to_dict()
    alarms = [each for each in data["findings"] if each["severity"] != "note"]
    if data["fault"] or data["failed_rules"] or alarms or not data["operations"]:
        raise SystemExit(f"the workload should trace cleanly:\n{gradviz.last()}")


@contextmanager
def live() -> Iterator[None]:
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


SETTINGS: dict[str, Setting] = {
    "plain": nullcontext,
    "default": gradviz.trace,
    "live view": live,
    "deep": partial(gradviz.trace, deep=True),
    "detect_anomaly": torch.autograd.detect_anomaly,
}


def seconds(train: Callable[[int], None], steps: int, setting: Setting, device: str) -> float:
    """The CPU time of all threads; on CUDA, the wall time until the device is idle."""
    clock = time.process_time if device == "cpu" else time.perf_counter
    gc.collect()
    start = clock()
    with setting():
        train(steps)
    if device != "cpu":
        torch.cuda.synchronize()
    return clock() - start


def measure(
    workload: Workload, settings: dict[str, Setting], rounds: int, device: str = "cpu"
) -> dict[str, list[float]]:
    """Each setting's time in each round. The order rotates, so that no setting always follows another."""
    train = workload.trainer(device)
    names = list(settings)
    for name in names:
        seconds(train, 2, settings[name], device)
    times: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            times[name].append(seconds(train, workload.steps, settings[name], device))
        check_last_trace()
    return times


def measure_light(workload: Workload, rounds: int, device: str) -> dict[str, list[float]]:
    """Each run has a new model, since one that has converged computes at another speed."""
    settings: dict[str, Setting] = {"plain": nullcontext, "light": partial(gradviz.trace, light=True)}
    times: dict[str, list[float]] = {name: [] for name in settings}
    for turn in range(rounds):
        for name in [*settings][:: -1 if turn % 2 else 1]:
            train = workload.trainer(device)
            seconds(train, 2, settings[name], device)
            times[name].append(seconds(train, LIGHT_LENGTH * workload.steps, settings[name], device))
        check_last_trace()
    return times


def ratios(times: dict[str, list[float]], name: str) -> list[float]:
    return [spent / plain for spent, plain in zip(times[name], times["plain"], strict=True)]


def _cell(measured: list[float]) -> str:
    low, middle, high = statistics.quantiles(measured, n=4, method="inclusive")
    return f"{middle:.3f} ({low:.2f} to {high:.2f})"


def main() -> int:
    known = WORKLOADS | PRETRAINED
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(known))
    parser.add_argument("--rounds", type=int, help="for every workload, instead of its own number")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    columns = ["light", *list(SETTINGS)[1:]]
    parser.add_argument("--only", action="append", choices=columns, help="time this column; may be repeated")
    options = parser.parse_args()
    if unknown := set(options.workloads) - known.keys():
        parser.error(f"unknown workload {unknown.pop()!r}")
    if options.device == "cuda" and not torch.cuda.is_available():
        print("Skipped: this torch has no CUDA device.")
        return 0
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Anomaly Detection")
    columns = [each for each in columns if each in (options.only or columns)]
    settings = {name: setting for name, setting in SETTINGS.items() if name in ("plain", *columns)}
    print(f"torch {torch.__version__}; time over plain: median (quartiles) of the rounds\n")
    print(f"| workload | steps | plain step | {' | '.join(columns)} | light limit | default limit |")
    print("|---" * (len(columns) + 5) + "|")
    broken = []
    for name in options.workloads:
        workload, found = known[name], {}
        rounds = options.rounds or workload.rounds
        if "light" in columns:
            times = measure_light(workload, max(rounds // 3, 2), options.device)
            found["light"] = ratios(times, "light")
            step = statistics.median(times["plain"]) / workload.steps / LIGHT_LENGTH
        if len(settings) > 1:
            times = measure(workload, settings, rounds, options.device)
            found |= {column: ratios(times, column) for column in list(settings)[1:]}
            step = statistics.median(times["plain"]) / workload.steps
        limits = {"light": workload.light_limit, "default": workload.limit}
        cells = [*map(_cell, found.values()), *(str(limit or "-") for limit in limits.values())]
        print(f"| {name} | {workload.steps} | {step * 1e3:.1f} ms | {' | '.join(cells)} |", flush=True)
        for tier, limit in limits.items():
            if limit and tier in found and statistics.median(found[tier]) > limit:
                broken.append(f"{name} ({tier})")
    if broken and options.device == "cpu":
        print(f"\nOver the limit: {', '.join(broken)}")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
