"""Measures memory and scaling, each figure in a process of its own. Fails if a limit is broken."""

import gc
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TypeVar

import psutil
import torch
from torch import nn

import gradviz
from benchmarks.timing import timer
from benchmarks.workloads import WORKLOADS, Task, Workload, loop

T = TypeVar("T")
MEGABYTE = 1e6


def resident() -> float:
    gc.collect()
    return float(psutil.Process().memory_info().rss) / MEGABYTE


def peak() -> float:
    return (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        * (1 if sys.platform == "darwin" else 1024)
        / MEGABYTE
    )


def small_network() -> Task:
    """Small enough for 20,000 steps, with an in-place write and a mask, which the tracer remembers."""
    model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(inplace=True), nn.Linear(16, 8))
    hidden = torch.eye(8, dtype=torch.bool)
    return Task(model, lambda: model(torch.randn(8, 16)).masked_fill(hidden, -torch.inf).softmax(1)[0, 1])


def long_run() -> tuple[float, float]:
    """The growth of the process from step 2,000 to step 20,000, and the size of the saved trace."""
    train = Workload(small_network, steps=0).trainer()
    with gradviz.trace() as trace:
        train(2_000)
        early = resident()
        train(18_000)
        growth = resident() - early
    assert trace.to_dict()["steps"] == 20_000
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "long.gradtrace")
        trace.save(path)
        return growth, path.stat().st_size / MEGABYTE


def light_run() -> float:
    """The growth of the process over a million steps of a light trace, from its very start."""
    weight = torch.zeros(4, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=1e-3)

    def train(steps: int) -> None:
        for _ in range(steps):
            optimizer.zero_grad()
            (weight - torch.randn(4)).square().sum().backward()
            optimizer.step()

    with gradviz.trace():  # what is imported on first use is no growth
        train(5)
    early = resident()
    with gradviz.trace(light=True) as trace:
        train(1_000_000)
        growth = resident() - early
    data = trace.to_dict()
    assert (data["steps"], data["fault"]) == (1_000_000, None)
    return growth


def transformer_peak(traced: bool) -> float:
    workload = WORKLOADS["transformer"]
    train = workload.trainer()
    with gradviz.trace() if traced else nullcontext():
        train(workload.steps)
    return peak()


def extra_per_operation(length: int) -> float:
    """The microseconds that tracing adds to each operation of the loop."""
    workload = Workload(partial(loop, length), steps=10)
    with timer() as measure:
        timing = measure(workload, "default", workload.steps, 4)
    extra = statistics.median(own - plain for plain, own in zip(*timing, strict=True))
    return extra / (4 * length) * 1e6


def million_operations(with_backward: bool, traced: bool) -> tuple[float, float]:
    """The CPU seconds and the peak memory of one step."""
    state, start = torch.ones(1, requires_grad=with_backward), time.process_time()
    with gradviz.trace() if traced else nullcontext() as trace:
        for _ in range(1_000_000):
            state = state.neg()
        if with_backward:
            torch.autograd.backward(state)
    if trace is not None:
        data = trace.to_dict()
        assert data["fault"] is None and "only the latest were kept" in " ".join(data["blind_spots"])
    return time.process_time() - start, peak()


def in_new_process(function: Callable[..., T], *args: object) -> T:
    with multiprocessing.get_context("spawn").Pool(1, torch.set_num_threads, (1,)) as pool:
        return pool.apply(function, args)


def report(what: str, figure: float, unit: str, limit: float) -> bool:
    print(f"| {what} | {figure:.2f}{unit} | {limit}{unit} |", flush=True)
    return figure <= limit


def main() -> int:
    print("| measure | figure | limit |\n|---|---|---|")
    growth, size = in_new_process(long_run)
    plain, traced = (in_new_process(transformer_peak, each) for each in (False, True))
    small, large = map(extra_per_operation, (200, 2_000))
    within = [
        report("growth from step 2,000 to step 20,000", growth, " MB", 20),
        report("growth over a million light steps", in_new_process(light_run), " MB", 20),
        report("saved trace after 20,000 steps", size, " MB", 2),
        report(f"peak on the transformer, over plain ({plain:.0f} MB)", traced / plain, "x", 1.1),
        report(f"cost per operation, 8,000 a step over 800 ({small:.0f} µs)", large / small, "x", 1.5),
    ]
    for with_backward in (True, False):
        runs = [in_new_process(million_operations, with_backward, each) for each in (True, False)]
        figures = ", plain ".join(f"{seconds:.0f} s and {megabytes:.0f} MB" for seconds, megabytes in runs)
        print(f"| a million operations, {'then' if with_backward else 'no'} backward | {figures} | |")
    return not all(within)


if __name__ == "__main__":
    sys.exit(main())
