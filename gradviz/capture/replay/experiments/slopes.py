"""Sets the gradient of a whole loss against a finite difference, and finds where they part.

Moving the parameters a little moves every tensor. At a call that is differentiated right, the gradient times
that movement is the same for its results as for its operands. What is missing at each call adds up to the
difference at the loss. Torch's own calls are trusted, which leaves hooks, writes that autograd does not
see, and custom Functions. A value that joins the graph without a history is held still, so that a
stop-gradient makes no difference.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from gradviz import operators
from gradviz.capture.replay import budget
from gradviz.capture.replay.experiments import alterations, functions
from gradviz.capture.replay.flow import Flow, is_float
from gradviz.capture.replay.player import Observed, Player
from gradviz.capture.replay.tape import Backward, Op, Slot, Tape, reads_of
from gradviz.model.experiments import FunctionTested, HookTested, Slopes, WriteTested
from gradviz.source.syntax import location

STEP = 1e-6
NOTICEABLE = 1e-3
MAX_NARROWED = 8

_Moment = tuple[Op | None, Slot]
"""A tensor just before a call or, with none, as it was made."""


class _Gap(NamedTuple):
    """How much of the slope a call leaves out, and the same against the size of its parts."""

    missing: float
    share: float


@dataclass
class _Survey:
    tape: Tape
    flow: Flow
    call: Op
    writes: dict[Op, Slot]
    applied: dict[Op, Backward]
    held: dict[_Moment, Tensor] = field(default_factory=dict)
    observed: dict[Backward, Observed] = field(default_factory=dict)
    after_writes: dict[Op, Tensor] = field(default_factory=dict)

    def claimed(self, direction: dict[Slot, Tensor]) -> float:
        with Player(self.tape, is_precise=True) as player, torch.enable_grad():
            player.observed = self.observed
            for op in self.flow.ops:
                self.held |= {(op, slot): player[slot].detach().clone() for slot in self._constants(op)}
                player.play(op, **({"retain_graph": True} if op.roots else {}))
                if slot := self.writes.get(op):  # later uses get a view, whose gradient is theirs alone
                    slot = _after(op, slot)
                    player.values[slot] = player[slot].view_as(player[slot])
                    player[slot].register_hook(partial(self._note_gradient, op))
            leaves, player.during = [player[slot] for slot in direction], self.call
            found = torch.autograd.grad(player[self.call.roots[0]].sum(), leaves, materialize_grads=True)
        return sum(float((a.to_dense() * b).sum()) for a, b in zip(found, direction.values(), strict=True))

    def moved(self, direction: dict[Slot, Tensor], step: float) -> dict[_Moment, Tensor]:
        """The loss and the suspects' tensors, with the parameters moved."""
        made = {self.call.roots[0], *(hook.slot for hook in self.call.hooks)}
        made |= {slot for op in self.applied for slot in op.made}
        with Player(self.tape, is_precise=True, graph=any(op.roots for op in self.flow.ops)) as player:
            for slot, way in direction.items():
                player.values[slot] = (player[slot].detach() + step * way).requires_grad_(player.graph)
            seen: dict[_Moment, Tensor] = {
                (None, slot): player[slot].detach() for slot in made & {*direction}
            }
            for op in self.flow.ops:
                for slot in self._constants(op):
                    if not torch.equal(player[slot], self.held[op, slot]):
                        player.values[slot] = self.held[op, slot].clone()
                for slot in op.reads if op in self.applied else filter(None, [self.writes.get(op)]):
                    seen[op, slot] = player[slot].detach().clone()
                player.play(op, **({"retain_graph": True} if op.roots else {}))
                seen |= {(None, slot): player[slot].detach().clone() for slot in made.intersection(op.made)}
                if op in self.writes:  # under the written slot, which no other moment has
                    seen[op, op.writes[0]] = player[_after(op, self.writes[op])].detach().clone()
        return seen

    def _constants(self, op: Op) -> Iterator[Slot]:
        if op.grad and op not in self.writes and any(slot.requires_grad for slot in op.made):
            fixed = (slot for slot in op.reads if not slot.requires_grad and slot in self.flow.learned)
            yield from filter(is_float, fixed)

    def _note_gradient(self, op: Op, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.after_writes[op] = gradient.detach().clone()


def test(tape: Tape, call: Op) -> Iterator[FunctionTested | HookTested | WriteTested | str]:
    flow = Flow(tape.ops, call.roots[0])
    runs = ((op, run) for op in flow.ops if op.applied for run in op.applied.backwards)
    untested = {op: run for op, run in runs if run.during == id(call) and not run.observed}
    applied = {op: run for op, run in untested.items() if op.applied and (op.applied.forward or run.ops)}
    survey = _Survey(tape, flow, call, dict(_hidden_writes(flow)), applied)
    has_suspects = call.hooks or survey.writes or applied
    if not has_suspects or not any(slot.dtype.is_floating_point for slot in flow.trained()):
        return
    if tape.work + tape.size * 3 > budget.limit():  # in float64, with a direction and gradients beside them
        yield f"The whole loss's gradient was not tested: step {tape.step} is too large to play in float64."
        return
    direction = _direction(flow)
    claimed, ahead = survey.claimed(direction), survey.moved(direction, STEP)
    moves = {
        at: (ahead[at] - each) / (2 * STEP)
        for at, each in survey.moved(direction, -STEP).items()
        if each.is_floating_point()
    }
    measured, is_whole = float(moves[None, call.roots[0]]), not any(map(_hides_its_slope, flow.ops))

    def slopes(gap: _Gap) -> Slopes | None:
        return Slopes(measured, claimed, gap.missing) if is_whole else None

    for hook in call.hooks:
        (given,), (returned,) = survey.observed.get(hook.run, ([None], [None]))
        move = moves.get((None, hook.slot))
        if given is not None and returned is not None and (gap := _gap([(given, move)], [(returned, move)])):
            yield alterations.of_hook(tape, flow, hook, given, returned, slopes(gap))
    for op, gradient in survey.after_writes.items():
        old, new = moves[op, slot := survey.writes[op]], moves[op, op.writes[0]]
        if old.shape == new.shape and (gap := _gap([(gradient, new)], [(gradient, old)])):
            yield alterations.of_write(
                tape, flow, op, slot, _after(op, slot), gradient, old, new, slopes(gap)
            )
    worst: dict[Hashable, tuple[float, Op]] = {}
    for op, run in applied.items():
        arrived, sent = survey.observed.get(run, ([], []))
        results = [
            (each, moves.get((None, slot))) for each, slot in zip(arrived, op.results, strict=False) if slot
        ]
        operands = [(each, moves.get((op, slot))) for each, slot in zip(sent, op.args, strict=False) if slot]
        line = op.operator.name, location(op.site)
        if (gap := _gap(results, operands)) and gap.share > worst.get(line, (0.0,))[0]:
            worst[line] = gap.share, op
    yield from functions.test_again(
        tape, call, {op: applied[op] for _, op in [*worst.values()][:MAX_NARROWED]}
    )


def _direction(flow: Flow) -> dict[Slot, Tensor]:
    generator, found = torch.Generator().manual_seed(0), {}
    for slot in flow.trained():
        if slot.dtype.is_floating_point:
            found[slot] = torch.randn(slot.shape, generator=generator, dtype=torch.float64).to(slot.device)
    return found


def _hides_its_slope(op: Op) -> bool:
    return bool(op.applied and op.applied.opaque) or any(slot.unseen for slot in op.reads)


def _hidden_writes(flow: Flow) -> Iterator[tuple[Op, Slot]]:
    """Each write without a graph, and the computed tensor that it changes and that is used afterwards."""
    last_use = {slot: at for at, op in enumerate(flow.ops) for slot in reads_of(op) if op.grad}
    computed: dict[int, list[Slot]] = {}
    for at, op in enumerate(flow.ops):
        for target in op.writes[:1]:
            sharing = computed.get(target.memory, [])
            if not target.requires_grad:  # through an alias, such as `.data`
                yield from islice(((op, slot) for slot in sharing if last_use.get(slot, 0) > at), 1)
            elif target.before in sharing and (not op.grad or op.operator is operators.SET_DATA):
                yield op, target.before
        for slot in op.made:
            is_new = (
                op.grad
                and slot in op.results
                and not any(s.is_parameter and s.memory == slot.memory for s in op.reads)
            )
            has_history = is_new or slot.before in computed.get(slot.memory, ())
            if has_history and slot.requires_grad and slot.dtype.is_floating_point:
                computed.setdefault(slot.memory, []).append(slot)


def _after(op: Op, slot: Slot) -> Slot:
    return op.writes[0] if op.writes[0].before is slot else slot


_Products = list[tuple[Tensor | None, Tensor | None]]


def _gap(results: _Products, operands: _Products) -> _Gap | None:
    """Each pair is a gradient and a movement. None if the two sides agree."""
    due, paid = (
        [gradient.to_dense() * move for gradient, move in side if gradient is not None and move is not None]
        for side in (results, operands)
    )
    missing = sum(float(each.sum()) for each in due) - sum(float(each.sum()) for each in paid)
    scale = sum(float(each.square().sum()) for each in (*due, *paid)) ** 0.5
    return _Gap(missing, abs(missing) / scale) if abs(missing) > NOTICEABLE * scale > 1e-12 else None
