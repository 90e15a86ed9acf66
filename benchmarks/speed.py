"""Times traced training against plain training and `detect_anomaly`. Fails if a limit is broken."""

import argparse
import gc
import json
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

import gradviz
from benchmarks.workloads import PRETRAINED, WORKLOADS, Workload
from gradviz.notebook.stream import Stream
from gradviz.session import Session

Setting = Callable[[], AbstractContextManager[object]]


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
    "traced": gradviz.trace,
    "live view": live,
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


def ratios(times: dict[str, list[float]], name: str) -> list[float]:
    return [spent / plain for spent, plain in zip(times[name], times["plain"], strict=True)]


def _cell(measured: list[float]) -> str:
    low, middle, high = statistics.quantiles(measured, n=4, method="inclusive")
    return f"{middle:.2f} ({low:.2f} to {high:.2f})"


def main() -> int:
    known = WORKLOADS | PRETRAINED
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(known))
    parser.add_argument("--rounds", type=int, help="for every workload, instead of its own number")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--traced-only", action="store_true", help="leave out the live view and anomaly mode")
    options = parser.parse_args()
    if unknown := set(options.workloads) - known.keys():
        parser.error(f"unknown workload {unknown.pop()!r}")
    if options.device == "cuda" and not torch.cuda.is_available():
        print("Skipped: this torch has no CUDA device.")
        return 0
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Anomaly Detection")
    settings = dict(list(SETTINGS.items())[: 2 if options.traced_only else None])
    others = list(settings)[1:]
    print(f"torch {torch.__version__}; time over plain: median (quartiles) of the rounds\n")
    print(f"| workload | steps | rounds | plain step | {' | '.join(others)} | limit | aim |")
    print("|---" * (len(others) + 6) + "|")
    broken = []
    for name in options.workloads:
        workload = known[name]
        rounds = options.rounds or workload.rounds
        times = measure(workload, settings, rounds, options.device)
        step = statistics.median(times["plain"]) / workload.steps
        cells = " | ".join(_cell(ratios(times, other)) for other in others)
        targets = f"{workload.limit or '-'} | {workload.aim or '-'}"
        sizes = f"{workload.steps} | {rounds} | {step * 1e3:.1f} ms"
        print(f"| {name} | {sizes} | {cells} | {targets} |", flush=True)
        if workload.limit and statistics.median(ratios(times, "traced")) > workload.limit:
            broken.append(name)
    if broken and options.device == "cpu":
        print(f"\nOver the limit: {', '.join(broken)}")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
