"""Follows NaN and Inf through the forward pass, from the call that makes them to the one that heals them."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from msgspec import Struct
from torch import Tensor

from gradviz import operators
from gradviz.capture.clock import Clock
from gradviz.capture.compat import api, shards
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
from gradviz.model.operators import Operator, Trait
from gradviz.model.records import FINITE, NO_NODE, BadElements, Sample, Site, Taint, Value

MAX_SEARCHED = 2**24
MAX_UNREAD = 256


class _Unread(Struct):
    """A call whose numbers were left on a device, with those of the `entries` among its operands.

    It is its own callback. Hundreds wait at a time, and each object more sets off Python's collector sooner.
    """

    check: "ForwardCheck"
    value: Value
    entries: tuple[Value, ...]
    spelled: bool
    phase: Phase
    turn: int

    def __call__(self, read: Numbers) -> None:
        self.check.link(self, read)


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
        self._unread: deque[int] = deque(maxlen=MAX_UNREAD)
        self._peaks: dict[int, Tensor] = {}
        self._values.on_renewal(self.pass_on)

    def prepare(self, op: Operator, results: Sequence[Tensor], operands: Sequence[Sequence[Value]]) -> None:
        """A call on lists is one kernel on a device, and so are the checks that are about to be asked for."""
        self._peaks.clear()
        first = tensor_of(operands[0][0]) if len(operands) > 1 and operands[0] else None
        if first is not None and op.has(Trait.ON_LISTS) and not numbers.reads_at_once(first):
            entries = (tensor_of(each) for row in operands for each in row if self._has_just_entered(each))
            tensors = {id(each): each for each in (*results, *entries) if each is not None}
            self._peaks = dict(zip(tensors, numbers.lazy_peaks([*tensors.values()]), strict=False))

    def _ends_of(self, tensor: Tensor) -> Sequence[Tensor | None]:
        peak = self._peaks.pop(id(tensor), None)
        return numbers.lazy_ends(tensor) if peak is None else (peak, peak)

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
                self._mark_statistics(value)

    def after_failure(self, call: Value) -> None:
        self._taints.note_use(call)

    def before_write_on_device(self, target: Value, tensor: Tensor) -> None:
        if self._has_just_entered(target):
            self._readings.ask(self._ends_of(tensor), partial(self._link_entry, target))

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
        if (taint := self.taint_of(call.inputs[0], call)) is not None:
            self._taints.note_asserted(call, taint)

    def _check(self, value: Value, tensor: Tensor, call: Call) -> None:
        is_at_once = numbers.reads_at_once(tensor)
        if (
            is_at_once
            and self._values.saw_device
            and (source := _still_being_copied(value, call)) is not None
        ):
            self._check_later(value, source, call)
        elif not is_at_once and value.site not in self._taints.suspects.open:
            self._check_later(value, tensor, call)
        else:
            value.total = numbers.total(tensor)
            if numbers.is_bad(value.total):
                self._readings.settle()
                self._taints.suspects.close(value.site)
                self.explain(value, tensor, call)
            elif self._readings.waiting:
                self._readings.after(self._note_use, value)

    def _check_later(self, value: Value, tensor: Tensor, call: Call) -> None:
        """Operands that have just come from out of sight are read too, since they may be gone by then."""
        is_single = tensor.numel() == 1 and not tensor.is_complex() and id(tensor) not in self._peaks
        total = numbers.lazy_total(tensor) if is_single or self._schedule.is_close else None
        scalars = [total, *((None, None) if is_single else self._ends_of(tensor))]
        entries: tuple[Value, ...] = ()
        for source in value.inputs:
            if source.leaf is not None or (entry := tensor_of(source)) is None or entry is tensor:
                continue
            if self._has_just_entered(source) or _is_received(entry):
                entries += (source,)
                scalars += self._ends_of(entry)
        spelled = call.spells_nonfinite()
        self._readings.ask(
            scalars, _Unread(self, value, entries, spelled, self._phase(value), self._clock.turn)
        )

    def _has_just_entered(self, source: Value) -> bool:
        if source.leaf is not None or source.dtype not in INEXACT or source.step != self._clock.step:
            return False
        origin = unchecked_origin(source)
        is_unread = origin.total is None and origin.taint is None and origin.leaf is None
        is_opaque = origin.op is operators.OUTSIDE or (not origin.inputs and origin.op.has(Trait.CUSTOM))
        return is_unread and (is_opaque or origin.op.has(Trait.UNINITIALISED))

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
            has_statistics = value.op.has(Trait.KEEPS_STATISTICS) and not value.evaluated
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
            self._trace_back(source, user, bad.first if not bad.nan else math.nan, bad)
        return source.taint

    def _trace_back(self, source: Value, user: Value, extreme: float, bad: BadElements | None) -> None:
        """Gives a taint to an operand that was found not to be finite."""
        origin, tensor = unchecked_origin(source), tensor_of(source)
        if origin.taint is None and not may_be_bad(origin):  # the copy was spoiled, and not its source
            origin = source
        has_nan = extreme != extreme
        taint = (
            origin.taint
            or (tensor is not None and self._taints.written_to(api.storage_id(tensor)))
            or self._unseen_cause(origin, tensor, has_nan, bad)
            or self._arrival(origin, source, user, extreme, bad)
        )
        self._taints.mark(source, taint)

    def _arrival(
        self, origin: Value, batch: Value, user: Value, extreme: float, bad: BadElements | None
    ) -> Taint:
        step = self._clock.step if bad else user.step
        taint = Taint(origin, "input", step, None, bad, extreme != extreme, first_use=user)
        taint.is_negative = extreme < 0
        data = None if origin is batch or origin.serial == self._searched else tensor_of(origin)
        # A search takes memory in proportion to the data set, and only the first arrival is shown.
        if data is not None and numbers.reads_at_once(data) and math.prod(origin.shape) <= MAX_SEARCHED:
            self._searched = origin.serial
            taint.first_in_data = (found := elements.bad_elements(data)) and found.index
        return taint

    def _unseen_cause(
        self, origin: Value, tensor: Tensor | None, has_nan: bool, bad: BadElements | None
    ) -> Taint | None:
        """What may have spoiled a tensor that no recorded call did: a transform, compiled code or a step."""
        unseen = self._taints.unseen
        is_later = unseen and origin.op is operators.OUTSIDE and origin.serial > unseen.value.serial
        if unseen and is_later and unseen.has_nan >= has_nan:
            return unseen
        if tensor is not None and self._clock.start <= origin.first_node < NO_NODE and not origin.inputs:
            # Compiled and scripted code hides its operands, but its graph still leads to the parameters.
            leaves = Walk(self._clock.time_of, [grad_fn(tensor)]).leaves.values()
            return worst(value.taint for value in map(self._values.known, leaves) if value)
        leaf = origin.leaf
        unread = leaf and leaf.optimizer and leaf.optimizer.unread_step
        if leaf and unread and leaf.written_in <= unread[1]:
            site, step = unread
            return Taint(self._values.describe_step(origin, site, step), "update", step, None, bad, has_nan)
        return None

    def link(self, unread: _Unread, read: Numbers) -> None:
        """Links up what was left on a device: a sum, and the ends of the result and of each entry."""
        value, spelled, taints = unread.value, unread.spelled, self._taints
        own, *extremes = map(numbers.extreme, read[1::2], read[2::2])
        value.total = total = _total_from(read[0], own)
        if total is None:
            self._unread.append(value.serial)
            if (passed := worst(map(inherited_taint, value.inputs))) is not None and passed.has_nan:
                taints.mark_result(value, passed)
        elif numbers.is_bad(total):
            for source, extreme in zip(unread.entries, extremes, strict=True):
                if extreme is not None and numbers.is_bad(extreme) and not self._look_back(source, unread):
                    self._trace_back(source, value, extreme, None)
            parent, has_nan = worst(map(inherited_taint, value.inputs)), total != total
            if parent and (parent.reported or parent.depth >= MAX_TRAIL) and parent.has_nan >= has_nan:
                taints.mark_result(value, parent)
                return
            if parent is None and not spelled:
                # A copy or view may be gone by now, while the data that it came from is still there.
                sources = (s if tensor_of(s) is not None else unchecked_origin(s) for s in value.inputs)
                parent = worst([self._look_back(source, unread) for source in sources])
                if parent is not None and parent.reported:
                    taints.mark_result(value, parent)
                    return
            taints.mark_result(value, taint := _new_taint(value, parent, has_nan, spelled, unread.phase))
            if parent is None and not spelled:
                taints.suspects.add(value.site)
                taint.exact = not any(unchecked_origin(each).serial in self._unread for each in value.inputs)
        self._note_use(value)

    def _link_entry(self, entry: Value, ends: Numbers) -> None:
        if (extreme := numbers.extreme(*ends)) is not None and numbers.is_bad(extreme):
            self._trace_back(entry, entry, extreme, None)

    def _look_back(self, source: Value, unread: _Unread) -> Taint | None:
        """Looks at an operand after the fact, unless the call's own result may have spoiled it since."""
        tensor, is_weight = tensor_of(source), unchecked_origin(source).leaf is not None
        if tensor is None or (is_weight and self._clock.turn != unread.turn):
            return source.taint
        if api.is_hollow(tensor):  # FSDP gathers such a weight from shards that have other records
            return source.taint or self._taints.in_weights
        if self._taints.is_written_since(api.storage_id(tensor), unread.value):
            return source.taint
        return self.taint_of(source, unread.value, tensor_of(unread.value))

    def _note_use(self, value: Value) -> None:
        if self._taints.seen_any and (value.taint is not None or any(map(inherited_taint, value.inputs))):
            self._taints.note_use(value)

    def _phase(self, value: Value) -> Phase:
        if value.requires_grad:
            return "forward"
        return "backward" if self._clock.backward_depth else "update" if self._clock.updating else "forward"


def _is_constant(value: Value) -> bool:
    is_filled = value.op.has(Trait.CONSTANT, Trait.FILL) and not value.inputs
    return is_filled and not value.op.creates_nonfinite and value.taint is None


def _is_received(tensor: Tensor) -> bool:
    """The result of a collective call can be read only once something has used it."""
    return type(tensor) is not Tensor and shards.is_awaited(tensor)


def _still_being_copied(value: Value, call: Call) -> Tensor | None:
    """The source of a copy from a device that was not waited for. Till then the copy holds anything."""
    is_by_position = value.op.has(Trait.CAST, Trait.OVERWRITES) and any(each is True for each in call.args)
    if not (is_by_position or call.kwargs.get("non_blocking")):
        return None
    sources = (tensor_of(each) for each in value.inputs if each.device)
    return next((each for each in sources if each is not None and not numbers.reads_at_once(each)), None)


def _total_from(total: float | None, peak: float | None) -> float | None:
    """The peak has the last word, since a sum can overflow, and turns Inf of both signs into NaN."""
    if peak is None:
        return total
    if numbers.is_bad(peak):
        return peak
    return FINITE if total is None or numbers.is_bad(total) else total


def _new_taint(value: Value, parent: Taint | None, has_nan: bool, spelled: bool, phase: Phase) -> Taint:
    taint = Taint(value, phase, value.step, parent, has_nan=has_nan, is_negative=value.total == -math.inf)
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
