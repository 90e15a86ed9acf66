"""The recorded step, as the user sees it."""

import difflib
from collections.abc import Iterator
from functools import partial

from torch import Tensor

from gradviz.capture.replay import apart, names
from gradviz.capture.replay.player import Player, gradients
from gradviz.capture.replay.step import Step
from gradviz.capture.replay.tape import Op, Slot, Tape, needed, nested, reads_of


class Recording:
    """The tensors of one step, by variable, parameter or module path. Each is computed anew, on copies."""

    def __init__(self, step: Step) -> None:
        self._step, self._tape = step, step.tape

    @property
    def step(self) -> int:
        return self._tape.step

    def __getitem__(self, name: str) -> Tensor:
        """A copy of the tensor, as it was when backward began. A module's path gives its last result."""
        self._step.agreed()
        slot, ops = self._find(name), self._tape.ops
        if (number := self._number(name)) is None:
            ops = _until_backward(self._tape, slot)
        return apart.run(
            self._tape, partial(_value, self._tape, slot, ops[: None if number is None else number + 1])
        )

    def grad(self, name: str) -> Tensor | None:
        """The sum of the gradients that the step's `backward` calls gave the tensor, or None if none did."""
        if not self._step.agreed().gradients:
            has_any = self._tape.completed()
            why = "its replay gives others than the real ones" if has_any else "no backward pass finished"
            raise LookupError(f"the gradients of step {self.step} are not available: {why}")
        return apart.run(self._tape, partial(_gradient, self._tape, self._find(name)))

    def keys(self) -> list[str]:
        return list(self._step.slots)

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def _ipython_key_completions_(self) -> list[str]:
        return self.keys()

    def __repr__(self) -> str:
        return f"<gradviz recording of step {self.step}: {len(self.keys()):,} names>"

    def _number(self, name: str) -> int | None:
        ops, digits = self._tape.ops, str(name).rpartition("#")[2]
        at = int(digits) if digits.isdecimal() else len(ops)
        return at if at < len(ops) and ops[at].made and names.numbered(ops[at], at) == name else None

    def _find(self, name: str) -> Slot:
        """The name of the model itself may be left out of a path, as `named_parameters` leaves it out."""
        if (number := self._number(name)) is not None:
            return self._tape.ops[number].made[0]
        slots, wanted = self._step.slots, names.dotted(str(name))
        paths = {names.dotted(each): each for each in slots}
        found = [each for path, each in paths.items() if path == wanted]
        found = found or [each for path, each in paths.items() if path.partition(".")[2] == wanted]
        if len({slots[each] for each in found}) == 1:
            return slots[found[0]]
        near = found or difflib.get_close_matches(str(name), slots, 4, 0.5)
        hint = f"did you mean {', '.join(map(repr, near))}?" if near else "`.keys()` lists the names"
        raise KeyError(f"step {self.step} has no tensor called {name!r}; {hint}")


def _until_backward(tape: Tape, slot: Slot) -> list[Op]:
    """The calls up to the first `backward` at which the tensor exists."""
    found: list[Op] = []
    exists = False
    for op in tape.ops:
        if exists and op.backward:
            break
        exists = exists or slot in reads_of(op) or any(slot in each.made for each in nested([op]))
        found += [op] if op.error is None else []
    return found


def _value(tape: Tape, slot: Slot, ops: list[Op]) -> Tensor:
    with Player(tape) as player:
        player.run(needed(ops, [slot]))
        return player[slot].detach().clone()


def _gradient(tape: Tape, slot: Slot) -> Tensor | None:
    """After a write in place, that of the tensor's last state."""
    for op in _until_backward(tape, slot):
        slot = next((each for each in op.writes if each.before is slot), slot)
    return gradients(tape, [slot]).get(slot)
