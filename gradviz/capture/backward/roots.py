"""Reads the tensors from which a backward pass starts: whether they are finite, and the loss."""

from functools import partial

from torch import Tensor

from gradviz.capture.measure import numbers
from gradviz.capture.measure.numbers import Numbers
from gradviz.capture.measure.readings import Readings
from gradviz.capture.nonfinite import OperandCheck
from gradviz.capture.record import tensor_of
from gradviz.model.facts import BackwardPass
from gradviz.model.operators import Trait
from gradviz.model.records import Value


def read(fact: BackwardPass, outputs: list[Tensor], readings: Readings, operands: OperandCheck) -> None:
    scalars = [
        numbers.lazy_total(tensor)
        if root.total is None or root.shape or root.leaf or not root.inputs
        else None
        for root, tensor in zip(fact.roots, outputs, strict=True)
    ]
    is_single = len(outputs) == 1 and outputs[0].numel() == 1
    scale = tensor_of(fact.roots[0].inputs[-1]) if is_single and _is_scaled(fact.roots[0]) else None
    scalars.append(None if scale is None else numbers.lazy_total(scale))
    readings.ask(scalars, partial(_note, fact, is_single, operands))


def _note(fact: BackwardPass, is_single: bool, operands: OperandCheck, found: Numbers) -> None:
    *totals, scale = found
    for root, total in zip(fact.roots, totals, strict=True):
        root.total = root.total if total is None else total
        if root.taint is not None or numbers.is_bad(root.total):
            operands.taint_of(root, root)
    if is_single:
        root = fact.roots[0]
        fact.loss = root.total
        if _is_scaled(root):
            fact.loss = root.inputs[0].total
            known = root.total / fact.loss if fact.loss and root.total else 0.0
            fact.loss_scale = scale or known or 2.0


def _is_scaled(loss: Value) -> bool:
    return loss.op.has(Trait.PRODUCT) and loss.site.passes_through("GradScaler.scale")
