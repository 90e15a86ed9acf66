"""Times 100 steps under a deep trace, experiments included. Fails if the transformer's limit is broken."""

import argparse
import statistics
import sys
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch

import gradviz
from benchmarks.speed import Setting, measure, ratios
from benchmarks.workloads import WORKLOADS

STEPS = 100
LIMITS = {"transformer": 1.5}
SETTINGS: dict[str, Setting] = {"plain": nullcontext, "deep": partial(gradviz.trace, deep=True)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("| workload | plain step | deep | limit |\n|---|---|---|---|")
    is_broken = False
    for name in options.workloads:
        times = measure(replace(WORKLOADS[name], steps=STEPS), SETTINGS, options.rounds)
        if "replayed:" not in str(gradviz.last()):
            raise SystemExit(f"no experiment ran:\n{gradviz.last()}")
        found, step = ratios(times, "deep"), statistics.median(times["plain"]) / STEPS
        cell = f"{statistics.median(found):.2f} ({min(found):.2f} to {max(found):.2f})"
        print(f"| {name} | {step * 1e3:.1f} ms | {cell} | {LIMITS.get(name, '-')} |", flush=True)
        is_broken |= statistics.median(found) > LIMITS.get(name, float("inf"))
    return int(is_broken)


if __name__ == "__main__":
    sys.exit(main())
