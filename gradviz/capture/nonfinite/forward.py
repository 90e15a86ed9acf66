"""Follows NaN and Inf through the forward pass, from the call that makes them to the one that heals them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from torch import Tensor

from gradviz.capture.clock import Clock
from gradviz.capture.compat import api
from gradviz.capture.measure import elements, numbers
from gradviz.capture.measure.layout import INEXACT
from gradviz.capture.measure.readings import Readings
from gradviz.capture.nonfinite import composites
from gradviz.capture.nonfinite.late import LateCheck
from gradviz.capture.nonfinite.operands import OperandCheck
from gradviz.capture.nonfinite.taints import (
    MAX_SAMPLES,
    MAX_TRAIL,
    Taints,
    inherited_taint,
    is_mask,
    new_taint,
    phase_of,
    unchecked_origin,
    worst,
)
from gradviz.capture.record import Call, Values, tensor_of
from gradviz.capture.schedule import Schedule
from gradviz.model.operators import Operator, Trait
from gradviz.model.records import BadElements, Sample, Site, Taint, Value

_SINGLY = nullcontext()


@dataclass(eq=False)
class ForwardCheck:
    _clock: Clock
    _schedule: Schedule
    _values: Values
    _readings: Readings
    _taints: Taints
    _operands: OperandCheck
    _late: LateCheck

    def __post_init__(self) -> None:
        self._inner: dict[Site, str | None] = {}
        self._values.on_renewal(self.pass_on)

    def together(
        self, op: Operator, results: Sequence[Tensor], operands: Iterable[Sequence[Value]]
    ) -> AbstractContextManager[None]:
        """For the checks of all of one call's results, each with its operands."""
        return self._late.together(results, [*operands]) if op.has(Trait.ON_LISTS) else _SINGLY

    def after_call(self, value: Value, tensor: Tensor, call: Call, is_partial: bool = False) -> None:
        """Checks a result that may not be finite. A write that `is_partial` left most of it alone."""
        op, is_tainted = value.op, False
        for source in value.inputs:
            if source.taint is not None:
                is_tainted = True
        if is_tainted and op.has(Trait.COLLECTIVE):
            self._inherit(value, (each.taint for each in value.inputs))
        elif value.dtype in INEXACT and (
            op.creates_nonfinite or is_tainted or (op.fills and call.spells_nonfinite())
        ):
            (self._check_part if is_partial else self._check)(value, tensor, call)
        if is_tainted:
            self._taints.note_use(value)
            if value.taint is not None and op.has(Trait.KEEPS_STATISTICS):
                self._operands.mark_statistics(value)

    def after_failure(self, call: Value) -> None:
        self._taints.note_use(call)

    def before_write(self, target: Value, tensor: Tensor) -> None:
        """What came unchecked is looked at before a call that could be blamed for it erases it."""
        if not numbers.reads_at_once(tensor):
            self._late.before_write(target, tensor)
        elif target.total is None and target.taint is None and target.leaf is None:
            self._operands.taint_of(target, target)

    def after_write(self, value: Value, tensor: Tensor) -> None:
        if self._readings.waiting:
            self._taints.expect_written(storage := api.storage_id(tensor), value)
            self._readings.after(self._taints.note_written, storage, value)
        elif value.taint is not None:
            self._taints.note_written(api.storage_id(tensor), value)

    def pass_on(self, heir: Value, *sources: Value) -> None:
        """The heir now stands for the elements of its sources, whose taints may not have shown yet."""
        if self._readings.waiting:
            self._readings.after(self._inherit, heir, map(inherited_taint, sources))
        else:
            self._inherit(heir, (each.taint for each in sources))

    def _inherit(self, heir: Value, taints: Iterator[Taint | None]) -> None:
        self._taints.mark(heir, next(filter(None, taints), None))

    def first_spoiled(self, tensors: list[Tensor]) -> Tensor | None:
        """If any is on a device and may not be finite, it waits, and so reads all that was left there."""
        doubtful = [each for each in tensors if not numbers.reads_at_once(each) and self._may_be_bad(each)]
        if not doubtful:
            return None
        self._schedule.note_asserting_call()
        peaks = self._readings.settle(*map(numbers.lazy_peak, doubtful))
        return next((each for each, peak in zip(doubtful, peaks, strict=True) if numbers.is_bad(peak)), None)

    def _may_be_bad(self, tensor: Tensor) -> bool:
        value = self._values.known(tensor)
        return tensor.dtype in INEXACT and (value is None or not _is_constant(unchecked_origin(value)))

    def before_failed_assert(self, call: Value) -> None:
        if (taint := self._operands.taint_of(call.inputs[0], call)) is not None:
            self._taints.note_asserted(call, taint)

    def _check(self, value: Value, tensor: Tensor, call: Call) -> None:
        is_at_once = numbers.reads_at_once(tensor)
        if (
            is_at_once
            and self._values.saw_device
            and (source := _still_being_copied(value, call)) is not None
        ):
            self._late.after_call(value, source, call)
        elif not is_at_once and value.site not in self._taints.suspects.open:
            self._late.after_call(value, tensor, call)
        else:
            value.total = numbers.total(tensor)
            if numbers.is_bad(value.total):
                self._readings.settle()
                self._taints.suspects.close(value.site)
                self.explain(value, tensor, call)
            elif self._readings.waiting:
                self._readings.after(self._late.note_use, value)

    def _check_part(self, value: Value, tensor: Tensor, call: Call) -> None:
        """Reads what was written into a large table, and the table only if that is not finite."""
        table, *given = value.inputs
        written = [part for each in given if each.dtype in INEXACT and (part := tensor_of(each)) is not None]
        may_heal = table.taint is not None and not table.taint.written_out
        if may_heal or call.spells_nonfinite() or any(each.taint for each in given):
            self._check(value, tensor, call)
        elif written and not numbers.reads_at_once(tensor) and table.taint is None:
            self._late.after_call(value, written[0], call)
        elif numbers.reads_at_once(tensor) and any(map(numbers.is_bad, numbers.totals(written))):
            self._check(value, tensor, call)
        elif table.taint is not None:
            self._taints.mark_result(value, table.taint)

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
            has_statistics = value.op.has(Trait.KEEPS_STATISTICS) and not value.evaluated
            sources = [s for i, s in enumerate(value.inputs) if not (i and has_statistics) or s.requires_grad]
            looked_at = [self._operands.taint_of(source, value, tensor) for source in sources]
            parent = worst([*looked_at, *(source.taint for source in value.inputs)])
        if spelled and not has_nan:
            parent = None if parent is None or is_mask(parent) else parent
        taint = new_taint(value, parent, has_nan, spelled, phase_of(value, self._clock))
        taint.bad = bad
        turned = parent is not None and has_nan and not parent.has_nan
        if bad is not None and (turned or (parent is None and not spelled)):
            taint.samples = tuple(_samples(value, tensor, call, bad))
            if value.site not in self._inner and not value.op.in_place:
                self._inner[value.site] = composites.first_bad_step(call, nan=has_nan)
            taint.inner = self._inner.get(value.site)
        self._taints.mark_result(value, taint)


def _is_constant(value: Value) -> bool:
    is_filled = value.op.has(Trait.CONSTANT, Trait.FILL) and not value.inputs
    return is_filled and not value.op.creates_nonfinite and value.taint is None


def _still_being_copied(value: Value, call: Call) -> Tensor | None:
    """The source of a copy from a device that was not waited for. Till then the copy holds anything."""
    is_by_position = value.op.has(Trait.CAST, Trait.OVERWRITES) and any(each is True for each in call.args)
    if not (is_by_position or call.kwargs.get("non_blocking")):
        return None
    sources = (tensor_of(each) for each in value.inputs if each.device)
    return next((each for each in sources if each is not None and not numbers.reads_at_once(each)), None)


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
