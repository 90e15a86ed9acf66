"""Times the three tiers and `detect_anomaly` against plain training. Fails if a limit is broken."""

import argparse
import statistics
import sys

import torch

from benchmarks.timing import SETTINGS, timer
from benchmarks.workloads import GPU_SIZED, PRETRAINED, WORKLOADS

LIGHT_LENGTH = 10
"""A light trace is for long runs, so it is timed over this many times the steps."""
ROUNDS = {"default": 16}
FEW_ROUNDS = 4


def main() -> int:
    known, columns = WORKLOADS | PRETRAINED | GPU_SIZED, list(SETTINGS)[1:]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(known))
    parser.add_argument("--rounds", type=int, help="for every column, instead of its own number")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--only", action="append", choices=columns, help="time this column; may be repeated")
    options = parser.parse_args()
    if unknown := set(options.workloads) - known.keys():
        parser.error(f"unknown workload {unknown.pop()!r}")
    if options.device == "cuda" and not torch.cuda.is_available():
        print("Skipped: this torch has no CUDA device.")
        return 0
    columns = [each for each in columns if each in (options.only or columns)]
    print(f"torch {torch.__version__}; time over plain: median (quartiles) of the rounds\n")
    print(f"| workload | steps | plain step | {' | '.join(columns)} | light limit | default limit |")
    print("|---" * (len(columns) + 5) + "|")
    broken = []
    with timer(options.device) as measure:
        for name in options.workloads:
            workload, found = known[name], {}
            for column in columns:
                steps = workload.steps * (LIGHT_LENGTH if column == "light" else 1)
                rounds = options.rounds or ROUNDS.get(column, FEW_ROUNDS)
                found[column] = measure(workload, column, steps, rounds)
            step = statistics.median(each for timing in found.values() for each in timing.plain)
            limits = {"light": workload.light_limit, "default": workload.limit}
            cells = [*map(str, found.values()), *(str(limit or "-") for limit in limits.values())]
            print(f"| {name} | {workload.steps} | {step * 1e3:.1f} ms | {' | '.join(cells)} |", flush=True)
            over = (
                tier
                for tier, limit in limits.items()
                if limit and tier in found and found[tier].ratio > limit
            )
            broken += [f"{name} ({tier})" for tier in over]
    if broken and options.device == "cpu":
        print(f"\nOver the limit: {', '.join(broken)}")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
