"""Sets what a custom Function's `backward` gave against finite differences of its `forward`, in float64."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from gradviz.capture.replay.flow import is_float
from gradviz.capture.replay.player import Player
from gradviz.capture.replay.tape import Applied, Backward, Op, Slot, Tape, Trial, needed, nested
from gradviz.model.experiments import FunctionTested
from gradviz.model.operators import Trait

STEP = 1e-6
DIRECTIONS = 3


class _Case(NamedTuple):
    """One operand of one call, with the real values of all its operands and of its gradients."""

    tape: Tape
    applied: Applied
    operands: dict[Slot, Tensor]
    slot: Slot
    given: list[Tensor | None]

    def objective(self, value: Tensor, with_graph: bool = False) -> tuple[Tensor, list[Tensor]]:
        """The number whose gradient `backward` is to give, and the results."""
        with Player(self.tape, is_precise=True, graph=False, forces_graph=with_graph) as player:
            player.values |= {slot: player.widened(each).clone() for slot, each in self.operands.items()}
            player.values[self.slot] = value.clone()
            player.run(self.applied.forward)
            pairs = zip(self.applied.outputs, self.given, strict=False)
            results = [
                (player[slot], each) for slot, each in pairs if slot and each is not None and is_float(slot)
            ]
            total = sum(((result * each.to(result)).sum() for result, each in results), value.new_zeros(()))
            return total, [result for result, _ in results]


def test(tape: Tape) -> Iterator[FunctionTested | str]:
    applied = {op: op.applied.backwards for op in tape.ops if op.applied and op.applied.backwards}
    calls = [op for op, runs in applied.items() if any(run.observed for run in runs)]
    skipped = {op.operator.name for op in applied} - {op.operator.name for op in calls}
    for name in sorted(tape.unseen_functions | skipped):
        yield f"The gradient of `{name}` was not tested: its call was not recorded in full."
    with Player(tape) as player:
        for op in needed(tape.ops, (), calls):
            if op in calls and op.applied:
                operands = {slot: player[slot].detach() for slot in op.reads}
                run = next(run for run in op.applied.backwards if run.observed)
                yield from _test_call(tape, op, op.applied, run, operands)
            player.play(op)


def _test_call(
    tape: Tape, op: Op, applied: Applied, run: Backward, operands: dict[Slot, Tensor]
) -> Iterator[FunctionTested | str]:
    assert run.observed is not None
    given, returned = run.observed
    untested = f"The gradient of `{op.operator.name}` was not tested"
    tensors = [each for each in (*operands.values(), *given) if each is not None]
    if applied.opaque or any(each.is_complex() or each.layout is not torch.strided for each in tensors):
        yield f"{untested}: its forward computes outside torch, or on complex or sparse tensors."
        return
    for position, (slot, claim) in enumerate(zip(op.args, returned, strict=False)):
        if slot and slot.requires_grad and op.args.count(slot) == 1 and operands[slot].numel():
            case = _Case(tape, applied, operands, slot, given)
            if all(bool(each.isfinite().all()) for each in (*given, claim) if each is not None):
                yield (
                    _test_operand(op, run, case, position, claim)
                    or f"{untested}: its forward has a kink here."
                )


def _test_operand(
    op: Op, run: Backward, case: _Case, position: int, claim: Tensor | None
) -> FunctionTested | None:
    value = case.operands[case.slot].double()
    gradient = torch.zeros_like(value) if claim is None else claim.to(value).sum_to_size(value.shape)
    centre, results = case.objective(value)
    step = STEP * max(float(value.nan_to_num(0, 0, 0).abs().mean()), 1e-3)
    slopes = []
    for direction in _directions(value, gradient):
        ahead, behind = (
            float(case.objective(value + sign * step * direction)[0] - centre) for sign in (1, -1)
        )
        if abs(ahead + behind) <= 0.01 * abs(ahead - behind) or not ahead + behind:
            slopes.append(((ahead - behind) / (2 * step), float((gradient * direction).sum())))
    if len(slopes) < 2:
        return None
    measured, claimed = torch.tensor(slopes, dtype=torch.float64).T
    scale = max(float(measured.norm()), float(claimed.norm()), 1e-300)
    factor, worst = (
        float(claimed @ measured / (measured @ measured)),
        int((measured - claimed).abs().argmax()),
    )
    # Rounding leaves a gradient that should cancel, as after a normalisation, with noise of this size.
    floor = sum(float(each.double().norm()) for each in case.given if each is not None) * 1e-6
    forward, backward = list(nested(case.applied.forward)), list(nested(run.ops))
    narrowest = min(
        each.dtype.itemsize for call in (op, *forward) for each in (*call.reads, *call.made) if is_float(each)
    )
    maker = next((each for each in backward if run.returned[position] in each.made), None)
    given = {
        slot: each for slot, each in zip(op.results, case.given, strict=False) if slot and each is not None
    }
    extra = {f"upstream{at or ''}": each for at, each in enumerate(given.values())}
    case.tape.trials.append(Trial("wrong-gradient", op, [op], case.slot, [*given], extra=extra))
    return FunctionTested(
        call=op.describe(case.tape.step),
        returned_by=maker.describe(case.tape.step) if maker else None,
        position=position,
        leaf=case.slot.leaf,
        measured=float(measured[worst]),
        claimed=float(claimed[worst]),
        error=float((measured - claimed).norm()) / scale if scale > floor else 0.0,
        rounding=0.01 if narrowest >= 4 else 0.1,
        factor=factor if float((claimed - factor * measured).norm()) < 0.01 * scale else None,
        is_missing=claim is None or not bool(claim.any()),
        is_flat=not bool(measured.any()),
        is_identity=any(each.shape == value.shape and torch.equal(each, value) for each in results),
        passes_on=any(_passes_on(each, gradient) for each in case.given if each is not None),
        jumps=any(map(_jumps, forward)),
        limits=any(map(_clamps, backward)) and not any(map(_clamps, forward)),
        differs_only_where_flat=_differs_only_where_flat(case, value, gradient),
    )


def _directions(value: Tensor, gradient: Tensor) -> Iterator[Tensor]:
    """They keep zeros, at which many functions have a kink, and keep a symmetric matrix symmetric."""
    generator = torch.Generator().manual_seed(0)
    is_square = value.ndim > 1 and value.shape[-1] == value.shape[-2]
    is_symmetric = is_square and torch.allclose(value, value.mT, 1e-4, 1e-7)
    found = [torch.randn(value.shape, generator=generator).to(value) for _ in range(DIRECTIONS)]
    for each in [*found, gradient / gradient.abs().max()] if gradient.any() else found:
        each = each + each.mT if is_symmetric else each
        yield each * (value != 0) if value.any() else each


def _passes_on(given: Tensor, gradient: Tensor) -> bool:
    return given.shape == gradient.shape and bool(((given.to(gradient) == gradient) | (gradient == 0)).all())


def _clamps(op: Op) -> bool:
    return op.operator.has(Trait.CLAMP, Trait.RECTIFIER)


def _jumps(op: Op) -> bool:
    """Whether a call rounds, or makes numbers out of a decision."""
    has_numbers = any(map(is_float, op.made))
    is_decided = bool(op.reads) and not any(map(is_float, op.reads)) and op.reads[0].copy is None
    return op.operator.has(Trait.STEP) or (has_numbers and is_decided)


def _differs_only_where_flat(case: _Case, value: Tensor, gradient: Tensor) -> bool:
    with suppress(RuntimeError), torch.enable_grad():  # a forward need not be fit for autograd
        value = value.clone().requires_grad_()
        (true,) = torch.autograd.grad(case.objective(value, with_graph=True)[0], value)
        return bool((true == 0).any() and ((gradient - true) * (true != 0)).norm() < 0.01 * true.norm())
    return False
