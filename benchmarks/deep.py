"""Times 100 steps under a deep trace, experiments included. Also sizes its file. Fails past a limit."""

import argparse
import statistics
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import nn

import gradviz
from benchmarks.timing import timer
from benchmarks.workloads import WORKLOADS
from gradviz.model.storage import MAX_DEEP_BYTES

STEPS = 100
LIMITS = {"transformer": 1.5}


def longest_file() -> int:
    """The bytes of a deep trace of 300 layers, which has run until its later steps were thinned."""
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Tanh()) for _ in range(300)))
    optimizer = torch.optim.Adam(model.parameters())
    with gradviz.trace(deep=True) as trace:
        for _ in range(160):
            optimizer.zero_grad()
            model(torch.randn(2, 4)).square().mean().backward()
            optimizer.step()
    with TemporaryDirectory() as folder:
        trace.save(path := Path(folder, "long.gradtrace"))
        return path.stat().st_size


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("| workload | plain step | deep | limit |\n|---|---|---|---|")
    is_broken = False
    with timer() as measure:
        for name in options.workloads:
            timing = measure(WORKLOADS[name], "deep", STEPS, options.rounds)
            step = statistics.median(timing.plain)
            print(f"| {name} | {step * 1e3:.1f} ms | {timing} | {LIMITS.get(name, '-')} |", flush=True)
            is_broken |= timing.ratio > LIMITS.get(name, float("inf"))
    size = longest_file()
    print(f"\nThe longest saved trace: {size / 1e6:.1f} MB, against a limit of {MAX_DEEP_BYTES / 1e6:.0f}")
    return int(is_broken or size > MAX_DEEP_BYTES)


if __name__ == "__main__":
    sys.exit(main())
