"""Looks for NaN and Inf on both sides of an optimizer step: in the gradients, and in the parameters."""

import math
from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from gradviz.capture import measure, private
from gradviz.capture.damage import DamageWatch, names_of
from gradviz.capture.finite import ForwardCheck, inherited_taint
from gradviz.capture.ledger import Ledger, tensor_of
from gradviz.capture.naming import Namer
from gradviz.capture.readings import Numbers
from gradviz.model.records import Leaf, OptimizerRecord, Site, Taint, Value


class ParameterCheck:
    def __init__(self, ledger: Ledger, finite: ForwardCheck, namer: Namer, damage: DamageWatch) -> None:
        self._ledger = ledger
        self._finite = finite
        self._namer = namer
        self._damage = damage

    @property
    def is_wary(self) -> bool:
        """Whether NaN or Inf has been seen, so that gradients and buffers may hold some."""
        return self._finite.seen_any

    def before_update(self, tensors: Iterable[Tensor], site: Site, optimizer: OptimizerRecord) -> bool:
        """Reports non-finite gradients, and returns whether there are any."""
        if not self._finite.seen_any:
            return False
        bad = [(tensor, taint) for tensor in tensors if (taint := self._gradient_taint(tensor))]
        if bad:
            leaves = [self._ledger.leaf_of(tensor) for tensor, _ in bad]
            self._damage.report(bad[0][1], "gradient", site, names_of(leaves), optimizer=optimizer)
        return bool(bad)

    def after_update(
        self, optimizer: torch.optim.Optimizer, tensors: list[Tensor], totals: list[float | None], site: Site
    ) -> None:
        self._damage.note_update()
        if not math.isfinite(sum(filter(None, totals))):
            self._report_parameters(optimizer, tensors, site)
        self._damage.audit_buffers(site)

    def after_unread_update(self, tensors: list[Tensor], site: Site, optimizer: OptimizerRecord) -> None:
        """Like `after_update`, but the parameters' norms are read along with the next step's numbers."""
        ledger = self._ledger
        values = [
            (ledger.value_of(t, site), None if t.grad is None else ledger.known(t.grad)) for t in tensors
        ]
        late = partial(self._report_late, values, site, optimizer, ledger.step)
        ledger.readings.ask(measure.lazy_norms(tensors), late)

    def _report_late(
        self,
        values: list[tuple[Value, Value | None]],
        site: Site,
        optimizer: OptimizerRecord,
        step: int,
        norms: Numbers,
    ) -> None:
        bad = [
            (value, gradient and inherited_taint(gradient))
            for (value, gradient), norm in zip(values, norms, strict=True)
            if measure.is_bad(norm) and value.taint is None and _is_spoiled(value)
        ]
        if bad:
            known = next((taint for _, taint in bad if taint), None)
            taint = known or Taint(
                self._ledger.step_record(bad[0][0], site, step), "update", step, has_nan=True
            )
            for value, _ in bad:
                value.taint = taint
            self._finite.seen_any = True
            names = names_of(value.leaf for value, _ in bad if value.leaf)
            self._damage.report(taint, "parameter", site, names, step, optimizer=optimizer)

    def _report_parameters(self, optimizer: torch.optim.Optimizer, tensors: list[Tensor], site: Site) -> None:
        ledger = self._ledger
        spoiled: dict[Taint, list[Leaf]] = {}
        # One bad gradient can spoil every parameter, as in LBFGS.
        shared = next(filter(None, map(self._gradient_taint, tensors)), None)
        for tensor, norm in zip(tensors, measure.norms(tensors), strict=True):
            if measure.is_bad(norm) and (value := ledger.value_of(tensor, site)).taint is None:
                value.taint = self._gradient_taint(tensor) or shared
                if value.taint is None:
                    value.taint = shared = self._born_in_update(tensor, value, site, optimizer)
                spoiled.setdefault(value.taint, []).append(ledger.leaf_of(tensor))
        for taint, leaves in spoiled.items():
            self._finite.seen_any = True
            self._damage.report(
                taint, "parameter", site, names_of(leaves), optimizer=self._namer.optimizer(optimizer)
            )

    def _gradient_taint(self, tensor: Tensor) -> Taint | None:
        if (gradient := tensor.grad) is None:
            return None
        value = self._ledger.known(gradient)
        taint = None if value is None else value.taint
        if taint is None and self._finite.written:  # through another tensor, such as its `.data`
            written = self._finite.written.get(private.storage_id(gradient))
            taint = written if written and written.step == self._ledger.step else None
        return taint if taint and measure.is_bad(measure.norms([gradient])[0]) else None

    def _born_in_update(
        self, tensor: Tensor, before: Value, site: Site, optimizer: torch.optim.Optimizer
    ) -> Taint:
        step = self._ledger.step
        bad = measure.bad_elements(tensor)
        taint = Taint(
            self._ledger.step_record(before, site, step),
            "update",
            step,
            None,
            bad,
            has_nan=bool(bad and bad.nan),
        )
        if bad is not None and tensor.grad is not None:
            state = optimizer.state.get(tensor, {}).items()
            operands = {"gradient": tensor.grad}
            operands |= {str(k): v for k, v in state if isinstance(v, Tensor) and v.shape == tensor.shape}
            taint.samples = tuple(
                measure.sample(name, None, each, bad.index) for name, each in operands.items()
            )
        return taint


def _is_spoiled(value: Value) -> bool:
    """A norm can overflow though every element is finite."""
    tensor = tensor_of(value)
    return tensor is not None and measure.is_bad(measure.norms([tensor])[0])
