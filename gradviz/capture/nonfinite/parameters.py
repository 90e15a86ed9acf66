"""Looks for NaN and Inf on both sides of an optimizer step: in the gradients, and in the parameters."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from gradviz.capture.clock import Clock
from gradviz.capture.compat import api
from gradviz.capture.measure import elements, layout, numbers
from gradviz.capture.measure.numbers import Numbers
from gradviz.capture.measure.readings import Readings
from gradviz.capture.nonfinite.damage import DamageWatch, names_of
from gradviz.capture.nonfinite.taints import Taints, inherited_taint
from gradviz.capture.record import Optimizers, Values, tensor_of, tensors_of
from gradviz.model.records import Leaf, OptimizerRecord, Site, Taint, Value

MIN_EPS = 1e-16
MAX_TOTAL = 1e9
_IS_DISTRIBUTED = torch.distributed.is_available()
_WELL_KNOWN = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)


@dataclass(eq=False)
class ParameterCheck:
    _clock: Clock
    _values: Values
    _optimizers: Optimizers
    _readings: Readings
    _taints: Taints
    _damage: DamageWatch

    def before_update(self, tensors: Iterable[Tensor], site: Site, optimizer: OptimizerRecord) -> bool:
        """Reports non-finite gradients, and returns whether there are any."""
        if not self._taints.seen_any:
            return False
        bad = [(tensor, taint) for tensor in tensors if (taint := self._gradient_taint(tensor))]
        if bad:
            leaves = [self._values.leaves.leaf_of(tensor) for tensor, _ in bad]
            self._damage.report(bad[0][1], "gradient", site, names_of(leaves), optimizer=optimizer)
        return bool(bad)

    @property
    def is_wary(self) -> bool:
        """Whether gradients and buffers may hold NaN or Inf, as some was seen or may yet be read."""
        return self._taints.seen_any or bool(self._readings.waiting)

    def harmless_rates(self, optimizer: torch.optim.Optimizer) -> tuple[float, ...] | None:
        """Its learning rates, if its settings leave a sound optimizer no way to make NaN or Inf."""
        if _IS_DISTRIBUTED and torch.distributed.is_initialized():
            return None  # a collective call can change the gradients after they were checked
        rates: tuple[float, ...] = ()
        for group in optimizer.param_groups:
            rate, eps = group["lr"], group.get("eps", 1.0)
            if not (type(rate) is float and 0 <= rate <= 1 and type(eps) is float and eps >= MIN_EPS):
                return None
            rates += (rate,)
        return rates

    def settle(self) -> None:
        self._readings.settle()

    def between_updates(self, optimizer: torch.optim.Optimizer, tensors: list[Tensor], site: Site) -> None:
        self.after_update(optimizer, tensors, self._totals(tensors), site)

    def read(
        self,
        optimizer: torch.optim.Optimizer,
        record: OptimizerRecord,
        tensors: list[Tensor],
        site: Site,
        had_ordinary_gradients: bool,
        is_measured: bool,
    ) -> Numbers:
        """The parameters' totals after a step, unless it cannot have spoiled them or they are read later."""
        is_safe = (
            had_ordinary_gradients and record.is_sound and not is_measured and not self._readings.waiting
        )
        if not tensors or (is_safe and self.harmless_rates(optimizer) is not None):
            record.unread_step = site, self._clock.step
            return []
        record.unread_step = None
        if not is_measured and not numbers.reads_at_once(tensors[0]):
            self._read_later(tensors, site, record)
            return []
        totals = self._totals(tensors)
        if is_measured:
            is_small = all(total is not None and abs(total) < MAX_TOTAL for total in totals)
            is_wide = all(tensor.dtype in layout.WIDE for tensor in tensors)
            record.is_sound = type(optimizer) in _WELL_KNOWN and is_wide and is_small
        return totals

    def _totals(self, tensors: list[Tensor]) -> Numbers:
        return self._readings.settle(*numbers.lazy_totals([*map(layout.updated_part, tensors)]))

    def after_update(
        self, optimizer: torch.optim.Optimizer, tensors: list[Tensor], totals: Numbers, site: Site
    ) -> None:
        self._damage.note_update()
        if totals and not math.isfinite(sum(filter(None, totals))):
            self._report_parameters(optimizer, tensors, site)
        self._damage.audit_buffers(site)

    def finish(self) -> None:
        """No forward pass follows the last step to show what it has done."""
        unread = (leaf for leaf in self._values.leaves.all() if leaf.optimizer and leaf.optimizer.unread_step)
        tensors = tensors_of(unread)
        for (leaf, tensor), norm in zip(tensors.items(), numbers.norms([*tensors.values()]), strict=True):
            last = leaf.optimizer and leaf.optimizer.unread_step
            if numbers.is_bad(norm) and leaf.optimizer and last and leaf.written_in <= last[1]:
                value = self._values.value_of(tensor, last[0])
                self._report_late([(value, None)], last[0], leaf.optimizer, last[1], [norm])
                return

    def _read_later(self, tensors: list[Tensor], site: Site, optimizer: OptimizerRecord) -> None:
        """Like `after_update`, but the parameters' norms are read along with the next step's numbers."""
        values = [
            (self._values.value_of(t, site), None if t.grad is None else self._values.known(t.grad))
            for t in tensors
        ]
        late = partial(self._report_late, values, site, optimizer, self._clock.step)
        self._readings.ask(numbers.lazy_norms([*map(layout.updated_part, tensors)]), late)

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
            if numbers.is_bad(norm) and value.taint is None and _is_spoiled(value)
        ]
        if bad:
            known = next((taint for _, taint in bad if taint), None)
            taint = known or self._born_unwatched(bad[0][0], site, step, numbers.has_nan(norms))
            for value, _ in bad:
                self._taints.mark_weight(value, taint)
            names = names_of(value.leaf for value, _ in bad if value.leaf)
            self._damage.report(taint, "parameter", site, names, step, optimizer=optimizer)

    def _born_unwatched(self, before: Value, site: Site, step: int, has_nan: bool) -> Taint:
        """The parameter is as that step left it, but its gradient and the optimizer's state may not be."""
        bad = None if (tensor := tensor_of(before)) is None else elements.bad_elements(tensor)
        has_nan = has_nan if bad is None else bad.nan > 0
        return Taint(self._values.describe_step(before, site, step), "update", step, None, bad, has_nan)

    def _report_parameters(self, optimizer: torch.optim.Optimizer, tensors: list[Tensor], site: Site) -> None:
        spoiled: dict[Taint, list[Leaf]] = {}
        # One bad gradient can spoil every parameter, as in LBFGS.
        shared = next(filter(None, map(self._gradient_taint, tensors)), None)
        for tensor, norm in zip(tensors, numbers.norms(tensors), strict=True):
            if numbers.is_bad(norm) and (value := self._values.value_of(tensor, site)).taint is None:
                taint = self._gradient_taint(tensor) or shared
                if taint is None:
                    taint = shared = self._born_in_update(tensor, value, site, optimizer)
                self._taints.mark_weight(value, taint)
                spoiled.setdefault(taint, []).append(self._values.leaves.leaf_of(tensor))
        for taint, leaves in spoiled.items():
            self._damage.report(
                taint,
                "parameter",
                site,
                names_of(leaves),
                optimizer=self._optimizers.with_settings(optimizer),
            )

    def _gradient_taint(self, tensor: Tensor) -> Taint | None:
        if (gradient := tensor.grad) is None:
            return None
        value = self._values.known(gradient)
        taint = None if value is None else value.taint
        if taint is None:
            written = self._taints.written_to(api.storage_id(gradient))
            taint = written if written and written.step == self._clock.step else None
        return taint if taint and numbers.is_bad(numbers.norms([gradient])[0]) else None

    def _born_in_update(
        self, tensor: Tensor, before: Value, site: Site, optimizer: torch.optim.Optimizer
    ) -> Taint:
        step = self._clock.step
        bad = elements.bad_elements(tensor)
        taint = Taint(
            self._values.describe_step(before, site, step),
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
                elements.sample(name, None, each, bad.index) for name, each in operands.items()
            )
        return taint


def _is_spoiled(value: Value) -> bool:
    """A norm can overflow though every element is finite."""
    tensor = tensor_of(value)
    return tensor is not None and numbers.is_bad(numbers.norms([tensor])[0])
