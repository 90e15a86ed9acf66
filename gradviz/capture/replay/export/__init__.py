"""Writes a program that needs only torch, and raises on a finding's fault. It is run before it is written."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from gradviz.capture.replay import apart
from gradviz.capture.replay.export import claims, cuts, errors, plans
from gradviz.capture.replay.export.plans import Plan
from gradviz.capture.replay.export.program import MARK, Program
from gradviz.capture.replay.tape import Slot, Tape
from gradviz.model.findings import Finding
from gradviz.model.storage import write_atomically

_LIMITS = {
    "graph-cut": "its values may have left torch, where a recording cannot follow them",
    "wrong-gradient": "the code at fault may compute outside torch",
    "graph-reused": "the graph may be older than the step before, or belong to a checkpoint",
    "inplace-modified": "the graph may be older than the step before, or the optimizer not one of torch's",
}
_OTHERWISE = "it may show only over several steps, or in code that a recording does not hold"


class Subject(NamedTuple):
    """`parameters` are those that the finding names."""

    tape: Tape
    earlier: Tape | None
    alarm: Finding
    names: dict[Slot, str]
    parameters: list[Slot]


def _plans(subject: Subject) -> Iterator[list[Plan]]:
    tape, earlier, alarm, _, parameters = subject
    if alarm.phase is not None:
        yield from plans.of_nonfinite(tape.eager[1] if tape.eager else tape, alarm)
        return
    yield from plans.of_trials(tape, alarm)
    if alarm.severity == "error" and alarm.kind != "loss-misuse":
        yield from errors.for_finding(tape, earlier, alarm)
    yield from claims.for_finding(tape, alarm, parameters)


def write(subject: Subject, path: Path) -> list[Path]:
    tape, _, alarm, names, _ = subject
    if path.exists() and MARK not in path.read_text(errors="replace")[:2000]:
        raise FileExistsError(f"{path} is not a program that gradviz wrote, and stays as it is")
    apart.announce("cutting down")
    data_path = path.with_suffix(".data.pt")

    def programs(group: list[Plan]) -> Iterator[Program]:
        for plan in group:
            for is_on_host in (True, False) if plan.uses_device else (True,):
                start = Program(plan, names, alarm, tape.step, data_path.name, is_on_host)
                if (program := cuts.smallest(start)) is not None:
                    yield program
                    break

    for group in _plans(subject):
        if found := list(programs(group)):
            break
    else:
        why = _LIMITS.get(alarm.kind, _OTHERWISE)
        raise ValueError(f"no program made from step {tape.step} reproduces this {alarm.kind} finding: {why}")
    # The most context whose data fits into the text or, failing that, the least data.
    best = next((each for each in found if each.is_literal), None) or min(found, key=lambda each: each.size)
    if not best.is_literal:
        torch.save(best.data, content := io.BytesIO())
        write_atomically(data_path, content.getvalue())
    write_atomically(path, best.text().encode())
    return [path] if best.is_literal else [path, data_path]
