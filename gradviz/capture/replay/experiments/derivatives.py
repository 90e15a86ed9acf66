"""Tests the gradient of a loss that uses a derivative which was taken without `create_graph`."""

from collections.abc import Hashable, Iterator

import torch
from torch import Tensor

from gradviz.capture.replay.flow import Flow
from gradviz.capture.replay.player import Player
from gradviz.capture.replay.tape import Op, Slot, Tape, Trial
from gradviz.model.experiments import DerivativeTested
from gradviz.source.syntax import location

MAX_LINES = 4
STEP = 1e-6


def test(tape: Tape, call: Op) -> Iterator[DerivativeTested]:
    flow, lines = Flow(tape.ops, call.roots[0]), dict[Hashable, list[Op]]()
    for op in flow.ops:
        if op.roots and not op.backward and not op.kwargs.get("create_graph") and _is_a_term(flow, op):
            lines.setdefault(location(op.site), []).append(op)
    trained = flow.trained()
    for ops in list(lines.values())[:MAX_LINES] if trained else ():
        claimed, mended = (_gradient(tape, flow, call.roots[0], trained, each) for each in ([], ops))
        missing = [a - b for a, b in zip(mended, claimed, strict=True)]
        if not (distance := _dot(missing, missing) ** 0.5):
            continue
        direction = [each / distance for each in missing]
        ahead, behind = (
            _loss(
                tape,
                flow,
                call.roots[0],
                {s: sign * STEP * d for s, d in zip(trained, direction, strict=True)},
            )
            for sign in (1, -1)
        )
        seed = max(zip(trained, missing, strict=True), key=lambda pair: float(pair[1].norm()))[0]
        tape.trials.append(Trial("wrong-gradient", ops[0], flow.ops, seed, call.roots[:1]))
        yield DerivativeTested(
            call=ops[0].describe(tape.step),
            backward=call.site,
            leaves=tuple(s.leaf for s, each in zip(trained, missing, strict=True) if s.leaf and each.any()),
            measured=(ahead - behind) / (2 * STEP),
            claimed=_dot(claimed, direction),
            mended=_dot(mended, direction),
            error=distance / max(_dot(mended, mended), _dot(claimed, claimed)) ** 0.5,
        )


def _is_a_term(flow: Flow, op: Op) -> bool:
    """Not so the gradient of parameters, nor one that goes into the model again, as an attack's does."""
    with_respect_to = op.reads[len(op.roots) : len(op.roots) + 1]
    is_of_weights = not flow.weights.isdisjoint(with_respect_to)
    return not is_of_weights and not any(flow.uses_weights(later) for later, _ in flow.after(op))


def _gradient(tape: Tape, flow: Flow, loss: Slot, trained: list[Slot], mended: list[Op]) -> list[Tensor]:
    with Player(tape, is_precise=True) as player:
        for op in flow.ops:
            is_derivative = op.roots and not op.backward
            options = {"retain_graph": True} | ({"create_graph": True} if op in mended else {})
            player.play(op, **(options if is_derivative else {}))
        leaves = [player[slot] for slot in trained]
        return list(torch.autograd.grad(player[loss].sum(), leaves, materialize_grads=True))


def _loss(tape: Tape, flow: Flow, loss: Slot, moves: dict[Slot, Tensor]) -> float:
    with Player(tape, is_precise=True) as player:
        player.values |= {
            slot: (player[slot].detach() + move).requires_grad_() for slot, move in moves.items()
        }
        player.run(flow.ops)
        return float(player[loss].detach())


def _dot(one: list[Tensor], other: list[Tensor]) -> float:
    return sum(float((a * b).sum()) for a, b in zip(one, other, strict=True))
