"""Follows NaN and Inf through the forward pass, from the call that makes them to the one that heals them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from gradviz import operators
from gradviz.capture.clock import Clock
from gradviz.capture.compat import api
from gradviz.capture.compat.chains import grad_fn
from gradviz.capture.measure import elements, numbers
from gradviz.capture.measure.layout import INEXACT
from gradviz.capture.measure.numbers import Numbers
from gradviz.capture.measure.readings import Readings
from gradviz.capture.nonfinite import composites
from gradviz.capture.nonfinite.taints import (
    MAX_SAMPLES,
    MAX_TRAIL,
    Taints,
    inherited_taint,
    is_mask,
    may_be_bad,
    unchecked_origin,
    worst,
)
from gradviz.capture.record import Call, Values, Walk, tensor_of
from gradviz.capture.schedule import Schedule
from gradviz.model.findings import Phase
from gradviz.model.operators import Trait
from gradviz.model.records import FINITE, NO_NODE, BadElements, Sample, Site, Taint, Value

MAX_SEARCHED = 2**24


@dataclass(eq=False)
class ForwardCheck:
    _clock: Clock
    _schedule: Schedule
    _values: Values
    _readings: Readings
    _taints: Taints

    def __post_init__(self) -> None:
        self._inner: dict[Site, str | None] = {}
        self._searched = -1

    def after_call(self, value: Value, tensor: Tensor, call: Call, is_partial: bool = False) -> None:
        """Checks a result that may not be finite. A write that `is_partial` left most of it alone."""
        op, is_tainted = value.op, False
        for source in value.inputs:
            if source.taint is not None:
                is_tainted = True
        if value.dtype in INEXACT and (
            op.creates_nonfinite or is_tainted or (op.fills and call.spells_nonfinite())
        ):
            (self._check_part if is_partial else self._check)(value, tensor, call)
        if is_tainted:
            self._taints.note_use(value)
            if value.taint is not None and op.has(Trait.KEEPS_STATISTICS):
                self._mark_statistics(value)

    def after_failure(self, call: Value) -> None:
        self._taints.note_use(call)

    def first_spoiled(self, tensors: list[Tensor]) -> Tensor | None:
        """It waits for the device, and so also reads all that was left there."""
        peaks = self._readings.settle(*map(numbers.lazy_peak, tensors))
        return next((each for each, peak in zip(tensors, peaks, strict=True) if numbers.is_bad(peak)), None)

    def before_failed_assert(self, call: Value) -> None:
        if (taint := self.taint_of(call.inputs[0], call)) is not None:
            self._taints.note_asserted(call, taint)

    def _check(self, value: Value, tensor: Tensor, call: Call) -> None:
        if not numbers.reads_at_once(tensor) and value.site not in self._taints.suspects.open:
            self._check_later(value, tensor, call)
            return
        self._readings.settle()
        value.total = numbers.total(tensor)
        if numbers.is_bad(value.total):
            self._taints.suspects.close(value.site)
            self.explain(value, tensor, call)

    def _check_later(self, value: Value, tensor: Tensor, call: Call) -> None:
        link = partial(self._link, value, call.spells_nonfinite(), self._phase(value))
        is_single = tensor.numel() == 1
        total = numbers.lazy_total(tensor) if is_single or self._schedule.is_close else None
        self._readings.ask([total, None if is_single else numbers.lazy_peak(tensor)], link)

    def _check_part(self, value: Value, tensor: Tensor, call: Call) -> None:
        """Reads what was written into a large table, and the table only if that is not finite."""
        table, *given = value.inputs
        written = [part for each in given if each.dtype in INEXACT and (part := tensor_of(each)) is not None]
        may_heal = table.taint is not None and not table.taint.written_out
        if may_heal or call.spells_nonfinite() or any(each.taint for each in given):
            self._check(value, tensor, call)
        elif written and not numbers.reads_at_once(tensor) and table.taint is None:
            self._check_later(value, written[0], call)
        elif numbers.reads_at_once(tensor) and any(map(numbers.is_bad, numbers.totals(written))):
            self._check(value, tensor, call)
        elif table.taint is not None:
            self._taints.mark_result(value, table.taint)

    def _mark_statistics(self, result: Value) -> None:
        """Batch norm updates its running statistics in a way that no version shows."""
        for source in result.inputs[1:]:
            tensor = None if source.taint or source.requires_grad else tensor_of(source)
            if tensor is not None and elements.bad_elements(tensor):
                self._taints.mark(source, result.taint)

    def explain(self, value: Value, tensor: Tensor, call: Call) -> None:
        """Finds out whether the non-finite elements of a result were passed on or born."""
        parent = worst(source.taint for source in value.inputs)
        has_nan = value.total != value.total
        if parent and (parent.reported or parent.depth >= MAX_TRAIL) and parent.has_nan >= has_nan:
            self._taints.mark_result(value, parent)
            return
        spelled = call.spells_nonfinite()
        masking = value.total == -math.inf and (spelled or (parent is not None and is_mask(parent)))
        bad = None
        if self._schedule.is_close or not masking:
            bad = elements.bad_elements(tensor)
            # There may be no memory to find the elements, but a norm needs none.
            if bad is None and not numbers.is_bad(numbers.norms([tensor])[0]):
                value.total = None  # only the sum overflowed
                return
            has_nan = has_nan if bad is None else bad.nan > 0
            # Running statistics have just been updated from the input, so they prove nothing.
            has_statistics = value.op.has(Trait.KEEPS_STATISTICS)
            sources = [s for i, s in enumerate(value.inputs) if not (i and has_statistics) or s.requires_grad]
            looked_at = [self.taint_of(source, value, tensor) for source in sources]
            parent = worst([*looked_at, *(source.taint for source in value.inputs)])
        if spelled and not has_nan:
            parent = None if parent is None or is_mask(parent) else parent
        taint = _new_taint(value, parent, has_nan, spelled, self._phase(value))
        taint.bad = bad
        turned = parent is not None and has_nan and not parent.has_nan
        if bad is not None and (turned or (parent is None and not spelled)):
            taint.samples = tuple(_samples(value, tensor, call, bad))
            if value.site not in self._inner and not value.op.in_place:
                self._inner[value.site] = composites.first_bad_step(call, nan=has_nan)
            taint.inner = self._inner.get(value.site)
        self._taints.mark_result(value, taint)

    def taint_of(self, source: Value, user: Value, result: Tensor | None = None) -> Taint | None:
        """Looks at an operand itself, since data from outside, and views and copies of it, go unchecked."""
        tensor = tensor_of(source)
        if tensor is None or tensor is result or tensor.dtype not in INEXACT:
            return source.taint
        if not numbers.is_bad(numbers.total(tensor)):
            self._taints.mark(source, None)
        elif source.taint is None and (bad := elements.bad_elements(tensor)) is not None:
            origin = unchecked_origin(source)
            if origin.taint is None and not may_be_bad(origin):  # the copy was spoiled, and not its source
                origin = source
            taint = (
                origin.taint
                or self._taints.written_to(api.storage_id(tensor))
                or self._unseen_cause(origin, tensor, bad)
                or self._arrival(origin, source, user, bad)
            )
            self._taints.mark(source, taint)
        return source.taint

    def _arrival(self, origin: Value, batch: Value, user: Value, bad: BadElements) -> Taint:
        taint = Taint(origin, "input", self._clock.step, None, bad, bad.nan > 0, first_use=user)
        data = None if origin is batch or origin.serial == self._searched else tensor_of(origin)
        # A search takes memory in proportion to the data set, and only the first arrival is shown.
        if data is not None and numbers.reads_at_once(data) and math.prod(origin.shape) <= MAX_SEARCHED:
            self._searched = origin.serial
            taint.first_in_data = (found := elements.bad_elements(data)) and found.index
        return taint

    def _unseen_cause(self, origin: Value, tensor: Tensor, bad: BadElements) -> Taint | None:
        """What may have spoiled a tensor that no recorded call did: a transform, compiled code or a step."""
        unseen, has_nan = self._taints.unseen, bad.nan > 0
        is_later = unseen and origin.op is operators.OUTSIDE and origin.serial > unseen.value.serial
        if unseen and is_later and unseen.has_nan >= has_nan:
            return unseen
        if self._clock.start <= origin.first_node < NO_NODE and not origin.inputs:
            # Compiled and scripted code hides its operands, but its graph still leads to the parameters.
            leaves = Walk(self._clock.time_of, [grad_fn(tensor)]).leaves.values()
            return worst(value.taint for value in map(self._values.known, leaves) if value)
        leaf = origin.leaf
        unread = leaf and leaf.optimizer and leaf.optimizer.unread_step
        if leaf and unread and leaf.written_in <= unread[1]:
            site, step = unread
            return Taint(self._values.describe_step(origin, site, step), "update", step, None, bad, has_nan)
        return None

    def _link(self, value: Value, spelled: bool, phase: Phase, read: Numbers) -> None:
        """Links up what a sum and a peak show that were left on a device."""
        value.total = total = _total_from(*read)
        taints, parent = self._taints, worst(map(inherited_taint, value.inputs))
        if numbers.is_bad(total):
            if parent is not None and (parent.reported or parent.depth >= MAX_TRAIL):
                taints.mark_result(value, parent)
                return
            if parent is None and not spelled:
                # A copy or view may be gone by now, while the data that it came from is still there.
                sources = (s if tensor_of(s) is not None else unchecked_origin(s) for s in value.inputs)
                parent = worst([self.taint_of(source, value, tensor_of(value)) for source in sources])
            taints.mark_result(value, _new_taint(value, parent, total != total, spelled, phase))
            if parent is None and not spelled:
                taints.suspects.add(value.site)
        if parent is not None or value.taint is not None:
            taints.note_use(value)

    def _phase(self, value: Value) -> Phase:
        if value.requires_grad:
            return "forward"
        return "backward" if self._clock.backward_depth else "update" if self._clock.updating else "forward"


def _total_from(total: float | None, peak: float | None) -> float | None:
    """The peak has the last word, since a sum can overflow, and turns Inf of both signs into NaN."""
    if peak is None:
        return total
    if numbers.is_bad(peak):
        return peak
    return FINITE if total is None or numbers.is_bad(total) else total


def _new_taint(value: Value, parent: Taint | None, has_nan: bool, spelled: bool, phase: Phase) -> Taint:
    taint = Taint(value, phase, value.step, parent, has_nan=has_nan)
    if parent is not None:
        taint.depth = parent.depth + 1
        taint.written_out = parent.written_out and parent.has_nan == has_nan
    elif spelled:
        taint.written_out = True
    elif value.op.has(Trait.FROM_PYTHON):
        taint.phase = "input"
    return taint


def _samples(value: Value, result: Tensor, call: Call, bad: BadElements) -> Iterator[Sample]:
    index = None if value.op.has(Trait.MIXING) else bad.index
    for source in value.inputs[:MAX_SAMPLES]:
        tensor = tensor_of(source)
        if tensor is None or tensor is result:
            yield Sample("", source, None, None, None, source.shape)
        else:
            yield elements.sample("", source, tensor, index)
    if len(value.inputs) == 1 and value.op.has(Trait.ARITHMETIC):
        for constant in call.constants()[:1]:
            yield Sample("constant", None, float(constant), None, None, ())
