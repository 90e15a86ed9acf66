"""Cuts a program's data down to the samples and elements that its fault needs."""

from dataclasses import replace

import torch
from torch import Tensor

from gradviz.capture.replay.export.program import Program

MAX_TRIES = 64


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
    data = {slot: _narrowed(each, like, axis, index) for slot, each in plan.data.items()}
    extra = {name: _narrowed(each, like, axis, index) for name, each in plan.extra.items()}
    cut = replace(program, plan=replace(plan, data=data, extra=extra))
    is_reproduced, checked = cut.run()
    is_same = is_reproduced and checked.shape == expected.shape
    return cut if is_same and torch.allclose(checked.detach(), expected, 1e-3, 1e-6, equal_nan=True) else None


def _narrowed(tensor: Tensor, like: tuple[int, ...], axis: int, index: int) -> Tensor:
    """One index of an axis that is as long as this one of `like`, if the tensor has one."""
    axes = [axis] if tensor.ndim == len(like) > 1 else range(tensor.ndim)
    found = [at for at in axes if tensor.shape[at] == like[axis] and tensor.layout is torch.strided]
    return tensor.narrow(found[0], index, 1) if found else tensor
