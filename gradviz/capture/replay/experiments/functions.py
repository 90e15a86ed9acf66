"""Sets what a custom Function's `backward` gave against finite differences of its `forward`."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gradviz.capture.compat.hooks import is_users_own
from gradviz.capture.replay import doubles, invocations
from gradviz.capture.replay.doubles import Doubles
from gradviz.capture.replay.flow import is_float
from gradviz.capture.replay.player import Observed, Player
from gradviz.capture.replay.tape import Applied, Backward, Op, Slot, Tape, Trial, Unplayable, needed, nested
from gradviz.model.experiments import FunctionTested
from gradviz.model.operators import Trait

STEP = 1e-6
COARSE_STEP = 1e-3
"""For a `forward` that computes out of sight, and may round to float32 or solve only so far."""
DIRECTIONS = 3


@dataclass(frozen=True)
class _Case:
    """One operand of one call, with the real values of all its operands and of its gradients."""

    tape: Tape
    applied: Applied
    operands: dict[Slot, Tensor]
    slot: Slot
    given: list[Tensor | None]
    is_precise: bool = True

    def objective(self, value: Tensor, with_graph: bool = False) -> tuple[Tensor, list[Tensor]]:
        """The number whose gradient `backward` is to give, and the results."""
        pairs = zip(self.outputs(value, with_graph), self.given, strict=False)
        results = [(a, b) for a, b in pairs if a is not None and b is not None and a.is_floating_point()]
        products = ((result.double() * each.to(result.device)).sum() for result, each in results)
        return sum(products, value.new_zeros(())), [result for result, _ in results]

    def outputs(self, value: Tensor, with_graph: bool = False) -> list[Tensor | None]:
        with Player(self.tape, self.is_precise, graph=False, forces_graph=with_graph) as player:
            player.values |= {slot: player.widened(each).clone() for slot, each in self.operands.items()}
            player.values[self.slot] = value.to(player[self.slot].dtype, copy=True)
            if self.applied.invocation is None:
                player.run(self.applied.forward)
                return [None if slot is None else player[slot] for slot in self.applied.outputs]
            with doubles.rehearsal():
                kind, args, _ = invocations.prepare(self.applied.invocation, Doubles(), player.__getitem__)
                found = kind.apply(*args)
        items = found if isinstance(found, tuple) else (found,)
        return [each.detach() if isinstance(each, Tensor) else None for each in items]


def test(tape: Tape) -> Iterator[FunctionTested | str]:
    """The first call that backward reached on each line, with the gradients that it really got and gave."""
    applied = {op: op.applied.backwards for op in tape.ops if op.applied and op.applied.backwards}
    runs = {op: run for op, each in applied.items() for run in each[::-1] if run.observed}
    skipped = {op.operator.name for op in applied} - {op.operator.name for op in runs}
    for name in sorted(tape.unseen_functions | skipped):
        yield f"The gradient of `{name}` was not tested: its call was not recorded in full."
    yield from _test_calls(tape, runs, {run: run.observed for run in runs.values() if run.observed})


def test_again(tape: Tape, call: Op, runs: dict[Op, Backward]) -> Iterator[FunctionTested | str]:
    """Other calls, with the gradients of a replay of this pass."""
    observed: dict[Backward, Observed] = {}
    with Player(tape) as player:
        player.observed = observed
        player.run(needed(tape.ops, (), [call]) if runs else ())
    yield from _test_calls(tape, runs, observed)


def _test_calls(
    tape: Tape, runs: dict[Op, Backward], observed: dict[Backward, Observed]
) -> Iterator[FunctionTested | str]:
    with Player(tape) as player:
        for op in needed(tape.ops, (), runs):
            operands = {slot: player[slot].detach().clone() for slot in op.reads if op in runs}
            player.play(op)
            try:
                if op in runs:
                    real = [None if slot is None else player[slot].detach() for slot in op.results]
                    yield from _test_call(tape, op, runs[op], observed[runs[op]], operands, real)
            except Unplayable as problem:
                yield f"The gradient of `{op.operator.name}` was not tested: {problem}."


def _test_call(
    tape: Tape,
    op: Op,
    run: Backward,
    observed: Observed,
    operands: dict[Slot, Tensor],
    real: list[Tensor | None],
) -> Iterator[FunctionTested | str]:
    assert op.applied is not None
    given, returned = observed
    tensors = [each for each in (*operands.values(), *given) if each is not None]
    if any(each.is_complex() or each.layout is not torch.strided for each in tensors):
        raise Unplayable("it computes on complex or sparse tensors")
    for position, (slot, claim) in enumerate(zip(op.args, returned, strict=False)):
        if slot and slot.requires_grad and op.args.count(slot) == 1 and operands[slot].numel():
            case = _Case(tape, op.applied, operands, slot, given)
            if all(bool(each.isfinite().all()) for each in (*given, claim) if each is not None):
                case = _repeatable(case, real) if op.applied.opaque else case
                yield _test_operand(op, run, case, position, claim) or (
                    f"The gradient of `{op.operator.name}` was not tested: its forward is not smooth here."
                )


def _repeatable(case: _Case, real: list[Tensor | None]) -> _Case:
    """In float64 if the user's `forward` takes that, and only if it gives the real results again."""
    call, problem = case.applied.invocation, "its forward gave other results when it was called on copies"
    if call is None or not is_users_own(getattr(call.target(), "forward", print)):
        raise Unplayable("its forward computes outside torch, in code that is not run twice")
    for each in (case, replace(case, is_precise=False)):
        try:
            pairs = [(a, b) for a, b in zip(each.outputs(case.operands[case.slot]), real, strict=True)]
            if all(a is None or b is None or _is_near(a.double(), b.double()) for a, b in pairs):
                return each
        except Unplayable:
            raise
        except Exception as error:
            problem = f"called on copies, its forward raised {error!r:.200}"
    raise Unplayable(problem)


def _is_near(one: Tensor, other: Tensor) -> bool:
    return bool((one - other).norm() <= 1e-3 * other.norm())


def _test_operand(
    op: Op, run: Backward, case: _Case, position: int, claim: Tensor | None
) -> FunctionTested | None:
    value, is_opaque = case.operands[case.slot].double(), case.applied.opaque
    gradient = torch.zeros_like(value) if claim is None else claim.to(value).sum_to_size(value.shape)
    centre, results = case.objective(value)
    step = (COARSE_STEP if is_opaque else STEP) * max(float(value.nan_to_num(0, 0, 0).abs().mean()), 1e-3)

    def slope(direction: Tensor, step: float) -> float | None:
        ahead, behind = (float(case.objective(value + by * direction)[0] - centre) for by in (step, -step))
        is_smooth = abs(ahead + behind) <= (0.1 if is_opaque else 0.01) * abs(ahead - behind)
        return (ahead - behind) / (2 * step) if is_smooth else None

    slopes = []
    for direction in _directions(value, gradient):
        if (found := slope(direction, step)) is not None:
            # Out of sight, a slope counts only if half the step gives the same.
            again = slope(direction, step / 2) if is_opaque else found
            if again is not None and abs(found - again) <= 0.01 * abs(found):
                slopes.append((again, float((gradient * direction).sum())))
    if len(slopes) < 2:
        return None
    measured, claimed = torch.tensor(slopes, dtype=torch.float64).T
    scale = max(float(measured.norm()), float(claimed.norm()), 1e-300)
    factor = float(claimed @ measured / (measured @ measured))
    worst = int((measured - claimed).abs().argmax())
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
    if not is_opaque:  # a program of its calls alone would compute something else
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
        rounding=0.1 if narrowest < 4 else 0.05 if is_opaque else 0.01,
        was_called=is_opaque,
        factor=factor if float((claimed - factor * measured).norm()) < 0.01 * scale else None,
        is_missing=claim is None or not bool(claim.any()),
        is_flat=not bool(measured.any()),
        is_identity=any(each.shape == value.shape and torch.equal(each.double(), value) for each in results),
        passes_on=any(_passes_on(each, gradient) for each in case.given if each is not None),
        jumps=any(map(_jumps, forward)) or (is_opaque and any(_has_levels(each, value) for each in results)),
        limits=any(map(clamps, backward)) and not is_opaque and not any(map(clamps, forward)),
        differs_only_where_flat=not is_opaque and _differs_only_where_flat(case, value, gradient),
    )


def _has_levels(result: Tensor, operand: Tensor) -> bool:
    """Whether a result takes few values besides 0, as a quantiser's does."""
    kept = result != 0
    return result.shape == operand.shape and 2 * len(result[kept].unique()) <= len(operand[kept].unique())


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


def clamps(op: Op) -> bool:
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
