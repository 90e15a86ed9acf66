"""Plans for an error that torch raised. They take in the step before, and updates, where it needs them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

from torch import Tensor

from gradviz import operators
from gradviz.capture.replay import births
from gradviz.capture.replay.export.plans import Plan, computed, data_of, gist, settings_of
from gradviz.capture.replay.player import Player
from gradviz.capture.replay.tape import Op, Slot, Stepped, Tape, needed, nested, reads_of
from gradviz.model.findings import Finding

MAX_DROPS = 12
LEAD_IN = 3


def for_finding(tape: Tape, earlier: Tape | None, alarm: Finding) -> Iterator[list[Plan]]:
    for failed in (op for op in tape.ops if op.error):
        for tapes in [[tape]] + [[earlier, tape]] * (earlier is not None):
            whole, ops = _joined([each for each in tapes if each], failed)
            if ops:
                # From the first line that the finding mentions, or else from the start.
                places = (alarm.culprit, *alarm.related)
                mentioned = {op for place in places for op in births.calls_at(whole, place)}
                first = next((at for at, op in enumerate(ops) if op in mentioned or op.roots), 0)
                for start in dict.fromkeys((max(first - LEAD_IN, 0), 0)):
                    yield [Plan(ops[start:], data_of(whole, ops[start:]), error=failed.error)]


def _joined(tapes: list[Tape], failed: Op) -> tuple[Tape, list[Op]]:
    """One tape of these steps, and the calls on it that make the error, if any do."""
    before, updates = _in_order(tapes, failed)
    # The gradients that earlier passes left make no error, and would bring those passes in.
    stale = failed.backward.before if failed.backward else []
    wanted = [slot for slot in failed.reads if slot not in stale]
    failed = replace(failed, reads=wanted, backward=None)
    behind = set(needed(before, wanted))
    memories = {slot.memory for op in (*behind, failed) for slot in (*op.reads, *op.made)}
    for op in before:
        if op.operator is operators.OUTSIDE and op.reads[0].memory in memories:
            memories.add(op.made[0].memory)
    for at, stepped in sorted(updates.items(), reverse=True):
        if reached := [each for each in stepped if each.parameter.memory in memories]:
            before.insert(at[0], _update(reached))
    whole = Tape(tapes[-1].step, [*before, failed])

    def is_involved(op: Op) -> bool:
        """It wrote to the failed call's tensors, or ran backward through them."""
        touched = (
            (slot for each in needed(before, op.roots) for slot in each.reads) if op.roots else op.writes
        )
        return op.operator is not operators.OUTSIDE and any(slot.memory in memories for slot in touched)

    others = list(filter(is_involved, before))
    if not _raises(whole, others):
        return whole, []
    for op in others[:MAX_DROPS]:
        if _raises(whole, fewer := [each for each in others if each is not op]):
            others = fewer
    return whole, [*computed(needed(before, wanted, others)), failed]


def _in_order(tapes: list[Tape], failed: Op) -> tuple[list[Op], dict[tuple[int, int], list[Stepped]]]:
    """The calls before the failed one, and the updates by their place among them.

    A tensor that was copied anew, though it lives on, gets a call that hands it over.
    """
    ops: list[Op] = []
    updates: dict[tuple[int, int], list[Stepped]] = {}
    slots: dict[int | None, Slot] = {}
    written = {slot.memory for tape in tapes for op in nested(tape.ops) for slot in op.writes}
    for tape in tapes:
        due = {at: list(group) for at, group in groupby(tape.updates, lambda each: each.at)}
        for at, op in enumerate([*tape.ops, None]):
            for _, group in groupby(due.get(at, ()), lambda each: each.site):
                updates[len(ops), len(updates)] = list(group)
            for slot in reads_of(op) if op else ():
                matters = slot.requires_grad or slot.memory in written
                if matters and id(slot) not in slots and slot.was in slots:
                    ops.append(_handover(slots[slot.was], slot, op))
                slots[id(slot)] = slot
            if op is failed:
                return ops, updates
            if op is not None and op.error is None:
                ops.append(op)
                slots |= {id(slot): slot for slot in op.made}
    return ops, updates


def _written(slot: Slot) -> Slot:
    return replace(slot, copy=None, before=slot)


def _handover(old: Slot, new: Slot, user: Any) -> Op:
    """It counts as a write, so that a player keeps the tape's own copy safe from later ones."""
    op = Op(lambda tensor: tensor, operators.OUTSIDE, (old,), {}, [old], user.site, None, True)
    op.results, op.writes = [new], [_written(old)]
    return op


def _update(stepped: list[Stepped]) -> Op:
    """By a new optimizer: its state changes no version."""
    first, parameters = stepped[0], [each.parameter for each in stepped]
    step = partial(_step, first.kind)
    op = Op(
        step, operators.OPTIMIZER_STEP, (parameters,), settings_of(first), parameters, first.site, None, True
    )
    op.writes = list(map(_written, parameters))
    return op


def _step(kind: type, parameters: list[Tensor], **settings: Any) -> None:
    kind(parameters, **settings).step()


def _raises(whole: Tape, others: list[Op]) -> bool:
    *before, failed = whole.ops
    with Player(whole) as player:
        try:
            player.run(needed(before, failed.reads, others))
        except Exception:
            return False
        try:
            player.play(failed)
        except Exception as error:
            return gist(f"{type(error).__name__}: {error}") == gist(failed.error or "")
    return False
