"""Describes what a hook, or a write that autograd does not see, does to the gradient."""

from itertools import takewhile

import torch
from torch import Tensor

from gradviz import operators
from gradviz.capture.replay.experiments.functions import clamps
from gradviz.capture.replay.flow import Flow, is_float, size
from gradviz.capture.replay.tape import Hook, Op, Slot, Tape, Trial, needed
from gradviz.model.experiments import HookTested, Slopes, WriteTested
from gradviz.model.operators import Trait


def of_hook(
    tape: Tape, flow: Flow, hook: Hook, given: Tensor, returned: Tensor, slopes: Slopes | None
) -> HookTested:
    given, returned = given.to_dense(), returned.to_dense()
    ops = needed(hook.run.ops, filter(None, hook.run.returned))
    own = {*hook.run.given, *(slot for op in ops for slot in op.made)}
    others = [
        slot
        for slot in (*hook.run.returned, *(s for op in ops for s in op.reads))
        if slot and slot not in own
    ]
    blamed = ops[-1] if ops else Op(None, operators.GRADIENT, (), {}, [hook.slot], hook.site, None, False)
    blamed = next((op for op in ops if op.writes), blamed)
    product, lengths = float((given * returned).sum()), (float(given.norm()), float(returned.norm()))
    extra = {"upstream": given.to(hook.slot.dtype)}
    tape.trials.append(Trial("wrong-gradient", blamed, [], hook.slot, [hook.slot], extra=extra, hook=hook))
    return HookTested(
        call=blamed.describe(tape.step),
        name=hook.name,
        tensor=flow.describe(_as_given(flow, hook.slot), tape.step),
        slopes=slopes,
        cosine=product / (lengths[0] * lengths[1]) if all(lengths) else None,
        keeps_signs=bool(((given * returned > 0) | (returned == 0)).all()),
        projects=abs(product - lengths[1] ** 2) < 1e-3 * lengths[1] ** 2,
        draws=any(op.random for op in ops) or any(slot.is_noise for slot in others),
        is_simple=not any(size(slot) > 1 for slot in others)
        and not any(op.operator.has(Trait.MIXING, Trait.SPECTRAL) for op in ops),
        returns_nothing=hook.returns_nothing,
    )


def _as_given(flow: Flow, slot: Slot) -> Slot:
    """For a module's hooks, torch passes its tensors through a Function that returns them as they are."""
    maker = flow.makers.get(slot)
    if maker and maker.applied and not maker.applied.forward and slot in maker.results:
        return maker.applied.outputs[maker.results.index(slot)] or slot
    return slot


def of_write(
    tape: Tape,
    flow: Flow,
    op: Op,
    before: Slot,
    after: Slot,
    gradient: Tensor,
    old: Tensor,
    new: Tensor,
    slopes: Slopes | None,
) -> WriteTested:
    """`old` and `new` are how the tensor moves with the parameters, before the write and after it."""
    ops = [*takewhile(lambda each: each is not op, flow.between(before, op.writes[0])), op]
    chain = [each for each in needed(flow.ops, op.reads) if not any(s.requires_grad for s in each.made)] + [
        op
    ]
    upstream = {"upstream": gradient.to(after.dtype)}
    tape.trials.append(Trial("wrong-gradient", op, ops, before, [after], extra=upstream))
    is_same = torch.isclose(new, old, 1e-3, 1e-6 * float(old.abs().max()))
    return WriteTested(
        call=op.describe(tape.step),
        tensor=flow.describe(before, tape.step),
        slopes=slopes,
        error=float((new - old).norm() / max(new.norm(), old.norm())),
        jumps=any(_decides(each) for each in chain if each in ops or not flow.learned.isdisjoint(each.reads)),
        differs_only_where_flat=bool((is_same | (new == 0)).all()),
        is_replaced=not any(before.memory == slot.memory for each in ops for slot in _sources(each)),
    )


def _decides(op: Op) -> bool:
    """Whether a call rounds, clamps, or makes indices or truth values."""
    return op.operator.has(Trait.STEP) or clamps(op) or not all(map(is_float, op.made))


def _sources(op: Op) -> list[Slot]:
    """The operands whose values go into the result."""
    if op.operator.view or op.operator.has(Trait.DETACHES):
        return []
    return op.reads[op.operator is operators.SET_DATA or op.operator.has(Trait.OVERWRITES) :]
