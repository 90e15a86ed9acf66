"""Cuts a program's data down to the samples and elements that its fault needs."""

from dataclasses import replace

import torch
from torch import Tensor

from gradviz.capture.replay.export.program import Program
from gradviz.capture.replay.flow import is_float
from gradviz.capture.replay.tape import Op, nested
from gradviz.model.operators import Trait

MAX_TRIES = 64
_CHECKED = (
    Trait.VIEW,
    Trait.COPY,
    Trait.CAST,
    Trait.ARITHMETIC,
    Trait.COMPARES,
    Trait.CLASS_LOSS,
    Trait.ROUTES,
)


def smallest(program: Program) -> Program | None:
    """None if it does not reproduce the fault.

    A cut must leave the checked numbers as they were, or it could make a fault of its own: the spread of
    a single sample is NaN too.
    """
    is_reproduced, checked = program.run()
    if not is_reproduced or not isinstance(checked, Tensor) or checked.layout is not torch.strided:
        return program if is_reproduced else None
    checked = checked.detach()
    bad = (checked.isnan() if checked.isnan().any() else checked.isinf()).nonzero()[0].tolist()
    for axis, index in enumerate(bad):
        expected = checked.narrow(axis, index, 1)
        if checked.shape[axis] > 1 and (cut := _cut(program, tuple(checked.shape), axis, index, expected)):
            program, checked = cut, expected
    last = program.plan.ops[-1:]
    if not bad and last and last[0].operator.is_loss:  # a mean over samples, of which one may do
        lengths = [length for each in program.plan.data.values() for length in set(each.shape)]
        shared = [length for length in dict.fromkeys(lengths) if length > 1 and lengths.count(length) > 1]
        tries = (_cut(program, (n,), 0, at, checked) for n in shared[:2] for at in range(min(n, MAX_TRIES)))
        program = next(filter(None, tries), program)
    return program


def _cut(program: Program, like: tuple[int, ...], axis: int, index: int, expected: Tensor) -> Program | None:
    plan = program.plan
    if any(each.layout is not torch.strided for each in plan.data.values()):
        return None
    if not program.is_on_host or not all(_checks_its_operands(op, like[axis]) for op in nested(plan.ops)):
        return None
    data = {slot: _narrowed(each, like, axis, index) for slot, each in plan.data.items()}
    extra = {name: _narrowed(each, like, axis, index) for name, each in plan.extra.items()}
    cut = replace(program, plan=replace(plan, data=data, extra=extra))
    is_reproduced, checked = cut.run()
    is_same = is_reproduced and checked.shape == expected.shape
    return cut if is_same and torch.allclose(checked.detach(), expected, 1e-3, 1e-6, equal_nan=True) else None


def _checks_its_operands(op: Op, length: int) -> bool:
    """A cut can make operands that do not fit together. Some kernels trust theirs, and would crash."""
    operator = op.operator
    if operator.has(Trait.ALIGNING_LOSS):  # only its batch may be cut
        lengths = [each for slot in op.reads[:2] for each in slot.shape]
        return len(op.reads[0].shape) == 3 and op.reads[0].shape[1] == length and lengths.count(length) == 2
    if operator.has(Trait.LAYER):
        return operator.has(Trait.LINEAR, Trait.CHANNELS_FIRST)
    has_indices = any(not is_float(slot) and slot.dtype is not torch.bool for slot in op.reads)
    return not has_indices or operator.has(*_CHECKED)


def _narrowed(tensor: Tensor, like: tuple[int, ...], axis: int, index: int) -> Tensor:
    """One index of an axis that is as long as this one of `like`, if the tensor has one."""
    axes = [axis] if tensor.ndim == len(like) > 1 else range(tensor.ndim)
    found = [at for at in axes if tensor.shape[at] == like[axis]]
    return tensor.narrow(found[0], index, 1) if found else tensor
