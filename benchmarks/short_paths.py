"""Measures what each short path saves. Fails if one saves under 2% on every workload."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import fields, replace

import torch

from benchmarks.workloads import CLIPPED, WORKLOADS
from gradviz.capture import schedule
from gradviz.capture.schedule import ShortPaths
from gradviz.session import Session

MIN_SAVING = 0.02
SETTLING_STEPS = 6
TIMED_STEPS = 16


def session_without(paths: list[str], light: bool) -> Session:
    schedule.SHORT_PATHS = replace(ShortPaths.all(are_on=True), **dict.fromkeys(paths, False))
    return Session(light=light)


def seconds(session: Session, train: Callable[[int], None]) -> float:
    """A session goes on where it stopped, so that two long traces can take turns in short stretches."""
    session.start()
    for steps in (SETTLING_STEPS, TIMED_STEPS):
        start = time.process_time()
        train(steps)
        spent = time.process_time() - start
    session.finish(None)
    return spent


def saving(paths: list[str], train: Callable[[int], None], rounds: int) -> float:
    """The share of a traced step's time that these paths take off."""
    light = paths == ["repeated_light_step"]
    sessions, shares = (session_without([], light), session_without(paths, light)), []
    for turn in range(rounds):
        spent = {session: seconds(session, train) for session in sessions[:: -1 if turn % 2 else 1]}
        shares.append(1 - spent[sessions[0]] / spent[sessions[1]])
    if any(session.snapshot().fault for session in sessions):
        raise SystemExit("the workload should trace cleanly")
    return statistics.median(shares)


def main() -> int:
    known = WORKLOADS | CLIPPED
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["mlp", "loop", "tower"], help=", ".join(known))
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--only", action="append", help="the name of one short path")
    options = parser.parse_args()
    torch.set_num_threads(1)
    trainers = [known[name].trainer() for name in options.workloads]
    print(f"| short path | {' | '.join(options.workloads)} |\n{'|---' * (len(trainers) + 1)}|")
    needless = []
    for name in options.only or [each.name for each in fields(ShortPaths)]:
        saved = [saving([name], train, options.rounds) for train in trainers]
        print(f"| {name} | {' | '.join(f'{share:.1%}' for share in saved)} |", flush=True)
        needless += [name] * (max(saved) < MIN_SAVING)
    if needless:
        print(f"\nSaving under {MIN_SAVING:.0%}: {', '.join(needless)}")
    return int(bool(needless))


if __name__ == "__main__":
    sys.exit(main())
