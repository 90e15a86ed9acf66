"""Finds, in a replay, the call at which a finding's NaN or Inf is born."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from gradviz.capture.replay.flow import is_float
from gradviz.capture.replay.player import Player
from gradviz.capture.replay.tape import Op, Slot, Tape, needed
from gradviz.model.findings import Finding
from gradviz.model.places import Place
from gradviz.source import places


class Birth(NamedTuple):
    """`bad` marks the elements of the slot or, if the call was `given` gradients, those of its gradient."""

    op: Op
    slot: Slot
    bad: Tensor
    given: dict[Slot, Tensor] | None = None
    is_nan: bool = False


def badness(tensors: Iterable[Tensor | None]) -> int:
    """2 for NaN, 1 for Inf alone, and else 0."""
    dense = [each for each in tensors if each is not None and each.layout is torch.strided]
    return 2 if any(each.isnan().any() for each in dense) else int(any(each.isinf().any() for each in dense))


def calls_at(tape: Tape, culprit: Place) -> list[Op]:
    """The calls at a place or, if there is none, on its line."""
    found = {site: places.of_site(site) for site in {op.site for op in tape.ops}}
    line = {
        s
        for s, at in found.items()
        if (at.file, at.cell, at.line) == (culprit.file, culprit.cell, culprit.line)
    }
    span = {s for s in line if (found[s].column, found[s].end_column) == (culprit.column, culprit.end_column)}
    return [op for op in tape.ops if op.site in (span or line) and op.error is None and not op.backward]


def find(tape: Tape, alarm: Finding, prepare: Callable[[Player], None] = lambda _: None) -> Birth | None:
    calls = calls_at(tape, alarm.culprit)
    if alarm.phase == "backward":
        return in_backward(tape, calls, tape.completed(), prepare)
    return in_forward(tape, calls, prepare) if alarm.phase != "input" else None


def in_forward(
    tape: Tape, calls: list[Op], prepare: Callable[[Player], None] = lambda _: None
) -> Birth | None:
    """The first call that makes NaN out of none or, failing that, Inf out of none."""
    found, watched = None, set(calls)
    with Player(tape) as player:
        prepare(player)
        for op in needed(tape.ops, (), calls):
            before = badness(player[slot] for slot in op.reads) if op in watched else 2
            player.play(op)
            for slot in op.made if before < 2 and not op.operator.fills else ():
                if (after := badness([player[slot]])) == 2:
                    return Birth(op, slot, player[slot].isnan(), is_nan=True)
                if after > before and found is None:
                    found = Birth(op, slot, player[slot].isinf())
    return found


def behind(tape: Tape, slots: list[Slot]) -> Birth | None:
    """The call that made the first of the values that spoil these slots. A mask's Inf is no birth."""
    born: dict[Slot, Birth] = {}
    with Player(tape) as player:
        for op in needed(tape.ops, slots):
            given = {slot: badness([player[slot]]) for slot in op.reads}
            worst = max(given.values(), default=0)
            source = next((born[slot] for slot in given if given[slot] == worst and slot in born), None)
            player.play(op)
            for slot in op.made:
                if (level := badness([value := player[slot]])) and source:
                    born[slot] = source
                elif level > worst and not op.operator.fills:
                    born[slot] = Birth(
                        op, slot, value.isnan() if level == 2 else value.isinf(), None, level == 2
                    )
    return next((born[slot] for slot in slots if slot in born), None)


def of_data(tape: Tape, calls: list[Op]) -> Birth | None:
    """The first call that computes with NaN or Inf from outside the step, and passes some on."""
    ends = [*tape.witnesses, *(slot for op in tape.ops if op.error for slot in op.reads)]
    with Player(tape) as player:
        for op in needed(tape.ops, ends):
            player.play(op)
            for slot in op.made[:1] if op in calls and op.operator.creates_nonfinite else ():
                if badness([player[slot]]) == 2:
                    return Birth(op, slot, player[slot].isnan(), is_nan=True)
    return None


def in_backward(
    tape: Tape, calls: list[Op], passes: list[Op], prepare: Callable[[Player], None] = lambda _: None
) -> Birth | None:
    """Each watched call gets views of its operands, so that what it sends them is seen by itself."""
    arrived: dict[Slot, Tensor] = {}
    found: list[Birth] = []

    def note_arrived(slot: Slot, gradient: Tensor | None) -> None:
        if gradient is not None:
            arrived[slot] = gradient.detach().clone()

    def note_sent(op: Op, slot: Slot, gradient: Tensor | None) -> None:
        given = {each: arrived[each] for each in op.made if each in arrived}
        if gradient is not None and given and badness([gradient]) > badness(given.values()):
            found.append(Birth(op, slot, ~gradient.isfinite(), given))

    with Player(tape) as player, torch.enable_grad():
        prepare(player)
        watched = {op for op in calls if op.grad and not op.writes and not op.roots}
        for op in needed(tape.ops, (), passes):
            real = {slot: player[slot] for slot in op.reads} if op in watched else {}
            for slot, value in real.items():
                if value.requires_grad and value.layout is torch.strided:
                    player.values[slot] = value.view_as(value)
                    player[slot].register_hook(partial(note_sent, op, slot))
            player.play(op)
            player.values |= real
            for slot in op.made if op in watched else ():
                if is_float(slot) and player[slot].requires_grad:
                    player[slot].register_hook(partial(note_arrived, slot))
            if found:
                break
    return found[0] if found else None
