"""Plays recorded calls on copies of the tensors that they were given."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradviz.capture.record import tensors_in
from gradviz.capture.replay import apart, modes
from gradviz.capture.replay.tape import Backward, Drawn, Hook, Op, Slot, Tape, fill, needed, nested
from gradviz.model.operators import Trait

Observed = tuple[list[Tensor | None], list[Tensor | None]]
"""What a hook or a Function's `backward` was given, and what it returned."""


class Player:
    """Use it in a `with` block. If it `is_precise`, it computes in float64.

    Without a `graph` it makes none, unless it `forces_graph` on the values that it is handed.
    Hooks run only `during` the pass in which they did. Given a table, it notes what is `observed`.
    """

    def __init__(
        self, tape: Tape, is_precise: bool = False, graph: bool = True, forces_graph: bool = False
    ) -> None:
        self.values: dict[Slot, Tensor] = {}
        self.is_precise, self.graph, self._forces_graph = is_precise, graph, forces_graph
        self._written = {slot.memory for op in nested(tape.ops) for slot in op.writes}
        self.during: Op | None = None
        self.observed: dict[Backward, Observed] | None = None
        self._hooks: dict[Slot, list[Hook]] = {}
        for hook in (hook for op in tape.ops for hook in op.hooks):
            self._hooks.setdefault(hook.slot, []).append(hook)

    def __enter__(self) -> "Player":
        return self

    def __exit__(self, *_: object) -> None:
        self.values.clear()  # a custom Function's node holds the player, and Python cannot see that cycle

    def __getitem__(self, slot: Slot) -> Tensor:
        if slot not in self.values and slot.copy is not None:
            # Some calls write to buffers without saying so, as batch normalisation does.
            is_safe = slot.is_parameter and slot.memory not in self._written
            value = self.widened(slot.copy.detach().to(slot.device, copy=not is_safe))
            value.requires_grad_(slot.requires_grad and self.graph)
            with torch.enable_grad():  # one that came with a graph may be written to, as a leaf may not
                self.values[slot] = value.clone() if slot.unseen and slot.memory in self._written else value
            self._attach(slot)
        return self.values[slot]

    def widened(self, tensor: Tensor) -> Tensor:
        return tensor.double() if self.is_precise and tensor.is_floating_point() else tensor

    def run(self, ops: Iterable[Op]) -> None:
        for op in ops:
            self.play(op)

    def play(self, op: Op, **options: Any) -> None:
        apart.tick()
        args, kwargs = fill((op.args, op.kwargs | options), self._argument)
        if op.backward:
            for leaf, before in zip(op.backward.leaves, op.backward.before, strict=True):
                if leaf in self.values or before:
                    self._set_gradient(leaf, before)
        if op.random:
            modes.set_random_state(op.random)
        outer, self.during = self.during, op if op.roots else self.during
        casting = torch.autocast(*op.autocast) if op.autocast and not self.is_precise else nullcontext()
        with torch.set_grad_enabled(self._forces_graph or (op.grad and self.graph)), casting:
            if op.applied:
                results = list(_Played.apply(self, op, *args))  # type: ignore[no-untyped-call]
            elif self.is_precise and self._only_rounds(op):
                results = [args[0].to(op.made[0].device)]
            else:
                results = tensors_in([op.func(*args, **kwargs)])
            for slot, result in zip(op.results, results, strict=bool(op.results)):
                if slot is not None:
                    self.values[slot] = self.widened(result)
        self.during = outer
        for slot in op.writes:
            self.values[slot] = self[slot.before or slot]
        for slot in op.made if self._hooks else ():
            self._attach(slot)
        if op.backward:
            for leaf, after in zip(op.backward.leaves, op.backward.after, strict=False):
                if after and (gradient := self.gradient_of(leaf)) is not None:
                    self.values[after] = gradient

    def gradient_of(self, leaf: Slot) -> Tensor | None:
        return self.values[leaf].grad if leaf in self.values else None

    def play_backward(self, run: Backward, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        before = [] if self.observed is None else _copies(gradients)
        for slot, gradient in zip(run.given, gradients, strict=True):
            if slot is not None and gradient is not None:
                self.values[slot] = gradient
        self.run(run.ops)
        returned = [None if slot is None else self[slot] for slot in run.returned]
        if self.observed is not None:
            self.observed[run] = before, _copies(returned)
        return returned

    def _attach(self, slot: Slot) -> None:
        for hook in self._hooks.get(slot, ()):
            if slot in self.values and self.values[slot].requires_grad:
                self.values[slot].register_hook(partial(self._play_hook, hook.run))

    def _play_hook(self, run: Backward, gradient: Tensor | None) -> Tensor | None:
        is_due = run.during == id(self.during) and gradient is not None
        return self.play_backward(run, [gradient])[0] if is_due else None

    def _set_gradient(self, leaf: Slot, before: Slot | None) -> None:
        if leaf in self.values or leaf.copy is not None:
            self[leaf].grad = None if before is None else self[before]

    def _only_rounds(self, op: Op) -> bool:
        is_cast = op.operator.has(Trait.CAST) and len(op.made) == 1
        return is_cast and op.reads[0].dtype.is_floating_point and op.made[0].dtype.is_floating_point

    def _argument(self, item: Slot | Drawn) -> Any:
        if isinstance(item, Drawn):
            return torch.Generator(item.device).set_state(item.state)
        return self[item]


def _copies(tensors: Iterable[Tensor | None]) -> list[Tensor | None]:
    return [None if each is None else each.detach().clone() for each in tensors]


class _Played(torch.autograd.Function):
    """Stands for any custom Function, and runs none of its code."""

    @staticmethod
    def forward(ctx: Any, player: Player, op: Op, *given: Any) -> tuple[Tensor | None, ...]:
        assert op.applied is not None
        ctx.player, ctx.op = player, op
        player.run(op.applied.forward)
        outputs = [None if slot is None else player[slot] for slot in op.applied.outputs]
        written = {slot.memory for each in op.applied.forward for slot in each.writes}
        operands = (
            each for slot, each in zip(op.args, given, strict=True) if slot and slot.memory in written
        )
        ctx.mark_dirty(*(each for each in operands if any(each is output for output in outputs)))
        pairs = zip(op.results, outputs, strict=True)
        ctx.mark_non_differentiable(*(each for slot, each in pairs if slot and not slot.requires_grad))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        runs, count = ctx.op.applied.backwards, len(ctx.op.args)
        run = next((each for each in runs if each.during == id(ctx.player.during)), runs[0])
        return None, None, *[*ctx.player.play_backward(run, gradients), *[None] * count][:count]


def gradients(tape: Tape, slots: list[Slot]) -> dict[Slot, Tensor]:
    """The sum of what the step's passes give each slot."""
    found: dict[Slot, Tensor] = {}
    passes, waiting, is_counted = tape.completed(), set(slots), [False]

    def add(slot: Slot, given: Tensor | None) -> None:
        if is_counted[0] and given is not None:
            found[slot] = found[slot] + given.detach() if slot in found else given.detach().clone()

    with Player(tape) as player, torch.enable_grad():
        for op in needed(tape.ops, (), passes):
            is_counted[0] = op in passes
            for slot in [each for each in waiting if each in player.values] if is_counted[0] else ():
                if player[slot].requires_grad:
                    waiting.remove(slot)
                    player[slot].register_hook(partial(add, slot))
            player.play(op)
    return found
