"""Chooses the calls, the data and the check that reproduce a finding."""

import inspect
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from gradviz.capture.replay import births
from gradviz.capture.replay.births import Birth
from gradviz.capture.replay.flow import size
from gradviz.capture.replay.player import Player
from gradviz.capture.replay.tape import (
    Backward,
    Op,
    Slot,
    Stepped,
    Tape,
    Trial,
    needed,
    nested,
    reads_of,
    runs_of,
)
from gradviz.model.findings import Finding
from gradviz.source import places

CONTEXTS = (8, 3, 1)
"""How many calls lead up to the one at fault, in the programs that are tried."""


@dataclass(frozen=True)
class Claim:
    """An assertion, and a statement to go `before` it. `{0}` in them stands for the first of the `slots`."""

    condition: str
    message: str
    before: str = ""
    slots: tuple[Slot, ...] = ()


@dataclass
class Plan:
    """`data` is what the calls read and do not make, and `extra` what the check needs besides.

    The check is for one of: a `birth`, an optimizer's `update`, an experiment's `trial`, a `claim`,
    an `error` that the last call raises or, with none of these, the gradients after the last call.
    """

    ops: list[Op]
    data: dict[Slot, Tensor]
    extra: dict[str, Tensor] = field(default_factory=dict)
    birth: Birth | None = None
    update: Stepped | None = None
    trial: Trial | None = None
    claim: Claim | None = None
    error: str | None = None

    @property
    def uses_device(self) -> bool:
        return any(not each.is_cpu for each in self.data.values())


def of_trials(tape: Tape, alarm: Finding) -> Iterator[list[Plan]]:
    at = alarm.culprit
    for trial in tape.trials:
        place = places.of_site(trial.blamed.site)
        if (trial.kind, place.file, place.cell, place.line) == (alarm.kind, at.file, at.cell, at.line):
            hooks = [trial.hook] if trial.hook else []
            data = data_of(
                tape, trial.ops, [trial.seed, *(slot for each in hooks for slot in _given(each.run))]
            )
            yield [Plan(trial.ops, data, trial.extra, trial=trial)]


def of_nonfinite(tape: Tape, alarm: Finding) -> Iterator[list[Plan]]:
    """Groups of plans, from the likeliest. The first group in which one works is used."""
    if alarm.phase == "update":
        yield from ([plan] for update in tape.updates if (plan := _of_update(tape, update)))
    for birth in _births(tape, alarm):
        extra = {f"upstream{at or ''}": each for at, each in enumerate((birth.given or {}).values())}
        contexts = {tuple(context(tape, birth.op, most)): None for most in CONTEXTS}
        yield [Plan([*ops], data_of(tape, ops), extra, birth) for ops in contexts]
    for call in tape.completed():
        ops = computed(needed(tape.ops, call.roots))
        yield [Plan([*ops, call], data_of(tape, [*ops, call]))]


def _births(tape: Tape, alarm: Finding) -> Iterator[Birth]:
    """That at the culprit and, as that may lie inside a Function or in no call, that anywhere in the step."""
    anywhere = [op for op in tape.ops if op.error is None and not op.backward]
    if found := births.find(tape, alarm):
        yield found
    if alarm.phase == "backward":
        found = births.in_backward(tape, anywhere, tape.completed())
    else:
        found = None if alarm.phase == "input" else births.in_forward(tape, anywhere)
        found = found if found and found.is_nan else births.of_data(tape, anywhere) or found
    if found:
        yield found


def context(tape: Tape, last: Op, most: int) -> list[Op]:
    """The nearest calls before one, short of any layer, whose weights would be most of the data."""
    makers = {slot: op for op in tape.ops for slot in op.made}
    chosen = [last]
    for op in chosen:
        for maker in (makers.get(slot) for slot in op.reads):
            is_plain = maker and not (maker.roots or maker.random or maker.applied or maker.writes)
            if maker and is_plain and maker not in chosen and len(chosen) < most:
                chosen += [] if any(s.is_parameter and size(s) > 1 for s in maker.reads) else [maker]
    return [op for op in tape.ops if op in chosen]


def computed(ops: list[Op]) -> list[Op]:
    """Without the calls that only prepare data."""
    written = {slot.memory for op in ops for slot in op.writes}
    slots = {op: (*op.reads, *op.made) for op in ops}
    return [op for op in ops if any(slot.requires_grad or slot.memory in written for slot in slots[op])]


def _of_update(tape: Tape, update: Stepped) -> Plan | None:
    with Player(tape) as player:
        player.run(needed(tape.ops, [update.gradient, update.parameter]))
        parameter, gradient = (player[slot].detach().clone() for slot in (update.parameter, update.gradient))
    if births.badness([parameter, gradient]):
        return None
    state = {name: each for name, each in update.state.items() if isinstance(each, Tensor)}
    return Plan([], {update.parameter: parameter}, {"gradient": gradient, **state}, update=update)


def settings_of(update: Stepped) -> dict[str, Any]:
    """Those that the optimizer is made with, where they are not its defaults."""
    declared = inspect.signature(update.kind).parameters
    plain = {
        name: each.item() if isinstance(each, Tensor) else each for name, each in update.settings.items()
    }
    return {name: each for name, each in plain.items() if name in declared and each != declared[name].default}


def _given(run: Backward) -> list[Slot]:
    """What a hook or a `backward` reads besides its gradients and its own results."""
    own = {*run.given, *(slot for op in nested(run.ops) for slot in op.made)}
    reads = (*(slot for op in nested(run.ops) for slot in op.reads), *run.returned)
    return [slot for slot in reads if slot and slot not in own]


def data_of(tape: Tape, ops: Iterable[Op], besides: Iterable[Slot] = ()) -> dict[Slot, Tensor]:
    """Each tensor as it was when the first of these calls read it."""
    chosen, found = set(ops), {}
    made = {slot for op in nested(chosen) for slot in op.made}
    made |= {slot for op in chosen for run in runs_of(op) for slot in run.given if slot}
    made |= {slot for op in chosen if op.backward for slot in op.backward.before if slot}
    late = [*besides, *(slot for op in chosen for run in runs_of(op) for slot in _given(run))]
    with Player(tape) as player:
        for op in needed(tape.ops, late, chosen):
            for slot in reads_of(op) if op in chosen else ():
                if (
                    slot not in made
                    and slot not in found
                    and (slot in player.values or slot.copy is not None)
                ):
                    found[slot] = player[slot].detach().clone()
            with suppress(*[Exception] * (op.error is not None)):
                player.play(op)
        missing = (slot for slot in late if slot not in made and slot not in found)
        return found | {slot: player[slot].detach().clone() for slot in missing}


def gist(error: str) -> str:
    """Its beginning, without the shapes and versions that may differ."""
    return re.sub(r"[\d\W]+", " ", error)[:70]
