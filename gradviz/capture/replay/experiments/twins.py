"""Plays a forward pass beside twins of it, in which part of the data is changed.

Twins share the base run's integers, so that no shape changes and no index can be out of range. A change
to tokens is only marked, and becomes a change of numbers where the tokens are looked up.
A free twin has tokens and integers of its own.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from gradviz.capture.record import tensors_in
from gradviz.capture.replay.flow import Flow, is_float
from gradviz.capture.replay.player import Player
from gradviz.capture.replay.tape import Op, Slot, Tape, fill, reads_of
from gradviz.model.operators import Trait

Part = Callable[[Slot], Tensor]
"""Gives the mask of the elements to change. It broadcasts to the slot's shape."""
NUDGE = 0.3
MOVES = Trait.VIEW, Trait.COPY, Trait.CAST, Trait.PADS


def along(slot: Slot, axis: int, chosen: Callable[[Tensor], Tensor]) -> Tensor:
    shape = [-1 if each == axis else 1 for each in range(len(slot.shape))]
    return chosen(torch.arange(slot.shape[axis], device=slot.device)).view(shape)


def project(mask: Tensor, axis: int) -> Tensor:
    return mask.movedim(axis, 0).reshape(mask.shape[axis], -1).any(1)


class Twin(Player):
    def __init__(self, tape: Tape, base: Player, part: Part) -> None:
        super().__init__(tape, graph=False)
        self._base, self._part = base, part
        self._marks: dict[Slot, Tensor] = {}
        self._noise = torch.Generator().manual_seed(0)

    def __getitem__(self, slot: Slot) -> Tensor:
        return super().__getitem__(slot) if is_float(slot) or slot in self.values else self._base[slot]

    def changed(self, slot: Slot) -> Tensor:
        if not is_float(slot):
            return self._marks[slot] != self._base[slot] if slot in self._marks else torch.tensor(False)
        ours, theirs = self[slot], self._base[slot]
        return (ours != theirs) & ~theirs.isnan()

    def distance(self, slot: Slot) -> Tensor:
        return (self[slot].detach() - self._base[slot].detach()).abs().float().nan_to_num(0, 0, 0)

    def undo(self, slot: Slot, where: Tensor) -> None:
        self[slot].data.copy_(torch.where(where, self._base[slot].detach(), self[slot].detach()))

    def nudge(self, slot: Slot) -> None:
        """Numbers stay within the range that the data has."""
        value, part = self[slot], self._part(slot)
        if not is_float(slot):
            self._marks[slot] = value ^ part.to(value.dtype)
            return
        plain = value.detach().real
        low, high = plain.min(), plain.max()
        aim = low + self._random(plain) * torch.where(high > low, high - low, 1)
        self.values[slot] = value.detach() + NUDGE * (aim - plain) * part

    def follow(self, op: Op) -> None:
        marked = [slot for slot in op.reads if slot in self._marks]
        is_moved = op.operator.has(*MOVES) and not op.writes
        carries = is_moved and not op.operator.has(Trait.LOOKS_UP) and marked == op.reads[:1] != []
        if carries or (marked and op.operator.has(Trait.JOINS)):
            args, kwargs = fill((op.args, op.kwargs), lambda slot: self._marks.get(slot, self[slot]))
            for slot, result in zip(op.results, tensors_in([op.func(*args, **kwargs)]), strict=True):
                if slot is not None:
                    (self.values if is_float(slot) else self._marks)[slot] = result
        elif op.operator.is_loss or op.roots:  # a loss may assert, and gradients mix by nature
            found = (slot for slot in op.made if slot in self._base.values)
            self.values |= {slot: self._base[slot].detach().clone() for slot in found}
        elif any(map(is_float, op.made)):
            self.play(op)
            self._mend(op, marked)

    def _mend(self, op: Op, marked: list[Slot]) -> None:
        for slot in op.made:
            if not is_float(slot):
                self.values.pop(slot, None)
        result, base = op.made[0] if op.made else None, self._base
        if result is None or not is_float(result):
            return
        if op.operator.has(
            Trait.BATCH_STATISTICS
        ):  # passes each change on, without what the statistics spread
            moved = self[op.reads[0]].detach() - base[op.reads[0]].detach()
            self[result].data.copy_(base[result].detach() + moved)
        elif len(marked) == 1 and op.operator.has(Trait.LOOKS_UP, Trait.PICKS_ROWS):
            tokens, rows = self.changed(marked[0]), self[result].data
            if rows.shape[:-1] == tokens.shape:
                rows += (self._random(rows) - 0.5) * tokens[..., None] * (rows.float().std() + 1e-3)

    def _random(self, like: Tensor) -> Tensor:
        return torch.rand(like.shape, generator=self._noise).to(like)


class Strayed(Exception):
    """A free twin made another shape, or raised. The recorded calls need not fit it from there on."""


class FreeTwin(Twin):
    def __getitem__(self, slot: Slot) -> Tensor:
        return Player.__getitem__(self, slot)

    def changed(self, slot: Slot) -> Tensor:
        return super().changed(slot) if is_float(slot) else self[slot] != self._base[slot]

    def nudge(self, slot: Slot) -> None:
        """Tokens are replaced by others of the same sequence, which are sure to be valid."""
        if is_float(slot):
            super().nudge(slot)
            return
        value, part = self[slot], self._part(slot)
        axes = [axis for axis, length in enumerate(part.shape) if length > 1]
        self.values[slot] = torch.where(part, value.flip(axes), value)

    def follow(self, op: Op) -> None:
        if op.operator.is_loss or op.roots:
            super().follow(op)
            return
        try:
            self.play(op)
        except (RuntimeError, IndexError, ValueError):
            raise Strayed from None
        if any(self[slot].shape != slot.shape for slot in op.made):
            raise Strayed
        if op.operator.has(Trait.BATCH_STATISTICS):
            self._mend(op, [])


def play(
    tape: Tape, flow: Flow, seeds: Sequence[Slot], parts: Sequence[Part], kind: type[Twin] = Twin
) -> Iterator[tuple[Op | None, list[Slot], list[Twin], Player]]:
    """After each call, gives the slots that it made. A seed from outside comes with no call."""
    last_use = {slot: op for op in flow.ops for slot in reads_of(op)}
    with Player(tape, graph=any(op.roots for op in flow.ops)) as base:
        twins = [kind(tape, base, part) for part in parts]
        try:
            for op in [None, *flow.ops]:
                made = [seed for seed in seeds if seed.copy is not None] if op is None else op.made
                if op is not None:
                    base.play(op)
                for twin in twins:
                    if op is not None:
                        twin.follow(op)
                    for seed in (each for each in seeds if each in made):
                        twin.nudge(seed)
                yield op, made, twins, base
                for slot in op.reads if op and not base.graph else ():
                    for player in (base, *twins) if last_use[slot] is op else ():
                        player.values.pop(slot, None)
        finally:
            for twin in twins:
                twin.values.clear()
