"""Writes a program that needs only torch, and raises on a finding's fault. It is run before it is written."""

import io
from collections.abc import Iterator
from pathlib import Path

import torch

from gradviz.capture.replay import apart
from gradviz.capture.replay.export import cuts, plans
from gradviz.capture.replay.export.plans import Plan
from gradviz.capture.replay.export.program import MARK, Program
from gradviz.capture.replay.tape import Slot, Tape
from gradviz.model.findings import Finding
from gradviz.model.storage import write_atomically


def write(tape: Tape, names: dict[str, Slot], alarm: Finding, path: Path) -> list[Path]:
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

    for group in plans.for_finding(tape, alarm):
        if found := list(programs(group)):
            break
    else:
        raise ValueError(f"no program made from step {tape.step} alone reproduces this {alarm.kind} finding")
    # The most context whose data fits into the text or, failing that, the least data.
    best = next((each for each in found if each.is_literal), None) or min(found, key=lambda each: each.size)
    if not best.is_literal:
        torch.save(best.data, content := io.BytesIO())
        write_atomically(data_path, content.getvalue())
    write_atomically(path, best.text().encode())
    return [path] if best.is_literal else [path, data_path]
