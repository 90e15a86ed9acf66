"""Reports non-finite values once they reach a loss, an applied gradient, a parameter or a buffer."""

import math
import re
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradviz.capture import measure
from gradviz.capture.finite import ForwardCheck, inherited_taint, is_mask
from gradviz.capture.ledger import Ledger, tensor_of
from gradviz.capture.naming import Namer
from gradviz.capture.readings import Numbers
from gradviz.model import operators
from gradviz.model.facts import BackwardPass, Damage, LossCall
from gradviz.model.records import Leaf, OptimizerRecord, Site, Taint, Value

CALLS_BEFORE_ERROR = 12
_ABOUT_VALUES = re.compile(
    r"\b(nans?|infs?|infinity|invalid values|converge|between 0 and 1|constraint)\b|finite\b",
    re.IGNORECASE,
)
HOPELESS_SKIPS = 24
"""After so many skipped steps in a row a GradScaler's scale is below 1/256, so scaling is not the cause."""


class DamageWatch:
    def __init__(self, ledger: Ledger, finite: ForwardCheck, namer: Namer) -> None:
        self._ledger = ledger
        self._finite = finite
        self._namer = namer
        self._backward: BackwardPass | None = None
        self._losses: tuple[LossCall, ...] = ()
        self._unapplied: tuple[Taint, list[Leaf]] | None = None
        self._bad_passes = 0
        self._updates = 0

    def after_backward(
        self, backward: BackwardPass, losses: list[LossCall], spoiled: dict[Leaf, Taint]
    ) -> None:
        self._backward, self._losses = backward, tuple(losses)
        for root in backward.roots:
            if root.taint is not None and _trains(backward):
                scaled_too_far = root.taint.trail()[0].value.site.passes_through("GradScaler.scale")
                if not scaled_too_far:
                    self.report(root.taint, "loss", backward.site, value=root)
        if not backward.accumulates or backward.nested:
            return
        self._bad_passes = self._bad_passes + 1 if spoiled else 0
        self._unapplied = (next(iter(spoiled.values())), list(spoiled)) if spoiled else None
        if self._unapplied and self._bad_passes == HOPELESS_SKIPS:
            self._report_unapplied()

    def before_update(self, tensors: Iterable[Tensor], site: Site, optimizer: OptimizerRecord) -> bool:
        """Reports non-finite gradients, and returns whether there are any."""
        if not self._finite.seen_any:
            return False
        bad = [(tensor, taint) for tensor in tensors if (taint := self._gradient_taint(tensor))]
        if bad:
            leaves = [self._ledger.leaf_of(tensor) for tensor, _ in bad]
            self.report(bad[0][1], "gradient", site, self._names(leaves), optimizer=optimizer)
        return bool(bad)

    def after_update(
        self, optimizer: torch.optim.Optimizer, tensors: list[Tensor], totals: list[float | None], site: Site
    ) -> None:
        self._updates += 1
        self._bad_passes = 0
        if not math.isfinite(sum(filter(None, totals))):
            self._report_parameters(optimizer, tensors, site)
        if self._finite.seen_any:
            self.audit_buffers(site)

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
            taint = known or Taint(self._step_of(bad[0][0], site, step), "update", step, has_nan=True)
            for value, _ in bad:
                value.taint = taint
            self._finite.seen_any = True
            names = self._names(value.leaf for value, _ in bad if value.leaf)
            self.report(taint, "parameter", site, names, step, optimizer=optimizer)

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
            self.report(
                taint, "parameter", site, self._names(leaves), optimizer=self._namer.optimizer(optimizer)
            )

    def written_to_leaf(self, leaf: Leaf, result: Value) -> None:
        self._updates += 1
        self._ledger.readings.ask((), lambda _: self._check_write(leaf, result))

    def _check_write(self, leaf: Leaf, result: Value) -> None:
        tensor, taint = leaf.alive(), inherited_taint(result)
        if taint is not None and isinstance(tensor, Tensor) and not is_mask(taint):
            self._ledger.value_of(tensor, result.site).taint = taint
            self.report(taint, "parameter", result.site, self._names([leaf]), result.step, value=result)

    def written_to_statistics(self, result: Value) -> None:
        """Batch norm updates its running statistics in a way that no version shows."""
        for source in result.inputs[1:]:
            tensor = tensor_of(source)
            if (
                source.taint is None
                and not source.tracked
                and tensor is not None
                and measure.bad_elements(tensor)
            ):
                source.taint = result.taint

    def audit_buffers(self, site: Site) -> None:
        if not self._finite.seen_any:
            return
        spoiled: dict[Taint, list[str]] = {}
        for module, record in self._ledger.sites.live_modules():
            for name, buffer in module.named_buffers(recurse=False):
                taint = (value := self._ledger.known(buffer)) and value.taint
                if (
                    taint
                    and taint.has_nan
                    and not taint.written_out
                    and taint.trail()[0].value is not value
                    and measure.is_bad(measure.total(buffer))
                ):
                    spoiled.setdefault(taint, []).append(f"{record.name or record.kind}.{name}")
        for taint, names in spoiled.items():
            self.report(taint, "buffer", site, tuple(names))

    def read_out(self, value: Value, site: Site) -> None:
        if (
            value.taint is not None
            and not value.taint.reported
            and not is_mask(value.taint)
            and any(stop.value.op.family in operators.LOSSES for stop in value.taint.trail())
        ):
            self._ledger.report(Damage(taint=value.taint, to="reading", site=site, step=self._ledger.step))

    def failed(self, error: BaseException | None, site: Site, taint: Taint | None = None) -> None:
        """Blames an exception on the non-finite values that the last calls were looking at."""
        last = self._finite.last_use
        if taint is None and last is not None and self._ledger.serial - last[0] <= CALLS_BEFORE_ERROR:
            taint = last[1] if _is_about_values(error) else None
        if taint is not None:
            self.report(taint, "error", site, error=f"{type(error).__name__}: {error}")

    def finish(self, site: Site) -> None:
        self.audit_buffers(site)
        if self._unapplied and self._backward and not self._updates:
            birth = self._unapplied[0].trail()[0].bad
            overflowed = birth is None or birth.dtype == "float16" or not birth.nan
            if self._backward.loss_scale == 1 or not overflowed:
                self._report_unapplied()

    def report(
        self,
        taint: Taint,
        to: Any,
        site: Site,
        names: tuple[str, ...] = (),
        step: int | None = None,
        **detail: Any,
    ) -> None:
        if not taint.reported:
            self._namer.survey()
        step = self._ledger.step if step is None else step
        backward, losses = self._backward, self._losses
        damage = Damage(
            taint=taint, to=to, site=site, step=step, names=names, backward=backward, losses=losses, **detail
        )
        taint.reported = True
        self._ledger.report(damage)

    def _report_unapplied(self) -> None:
        if self._unapplied and self._backward:
            taint, leaves = self._unapplied
            self.report(taint, "unapplied", self._backward.site, self._names(leaves))

    def _names(self, leaves: Iterable[Leaf]) -> tuple[str, ...]:
        return tuple(leaf.name for leaf in leaves if leaf.name)

    def _gradient_taint(self, tensor: Tensor) -> Taint | None:
        gradient = tensor.grad
        value = None if gradient is None else self._ledger.known(gradient)
        if gradient is None or value is None or value.taint is None:
            return None
        return value.taint if measure.is_bad(measure.norms([gradient])[0]) else None

    def _born_in_update(
        self, tensor: Tensor, before: Value, site: Site, optimizer: torch.optim.Optimizer
    ) -> Taint:
        step = self._ledger.step
        bad = measure.bad_elements(tensor)
        taint = Taint(
            self._step_of(before, site, step), "update", step, None, bad, has_nan=bool(bad and bad.nan)
        )
        if bad is not None and tensor.grad is not None:
            state = optimizer.state.get(tensor, {}).items()
            operands = {"gradient": tensor.grad}
            operands |= {str(k): v for k, v in state if isinstance(v, Tensor) and v.shape == tensor.shape}
            taint.samples = tuple(
                measure.sample(name, None, each, bad.index) for name, each in operands.items()
            )
        return taint

    def _step_of(self, before: Value, site: Site, step: int) -> Value:
        """A record of an optimizer step as the call that wrote one parameter."""
        self._ledger.serial = serial = self._ledger.serial + 1
        op, shape, dtype = operators.OPTIMIZER_STEP, before.shape, before.dtype
        return Value(op, site, None, step, serial, (), shape, dtype, False, before.ref, leaf=before.leaf)


def _is_spoiled(value: Value) -> bool:
    """A norm can overflow though every element is finite."""
    tensor = tensor_of(value)
    return tensor is not None and measure.is_bad(measure.norms([tensor])[0])


def _trains(backward: BackwardPass) -> bool:
    """Whether the pass starts from a loss. `autograd.grad` does if it asks for parameters' gradients."""
    of_parameters = any(target.leaf and target.leaf.is_parameter for target in backward.targets)
    return not backward.nested and (backward.accumulates or (of_parameters and backward.loss is not None))


def _is_about_values(error: BaseException | None) -> bool:
    """Shape errors and typos can happen next to a harmless NaN; these errors mean that it was checked."""
    return isinstance(error, AssertionError | ArithmeticError) or bool(_ABOUT_VALUES.search(str(error)))
