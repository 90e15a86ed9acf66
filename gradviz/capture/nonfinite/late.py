"""Checks results on a device: leaves their numbers there, and links them up once they are read."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from msgspec import Struct
from torch import Tensor

from gradviz import operators
from gradviz.capture.clock import Clock
from gradviz.capture.compat import api, shards
from gradviz.capture.measure import numbers
from gradviz.capture.measure.layout import INEXACT
from gradviz.capture.measure.numbers import Numbers
from gradviz.capture.measure.readings import Readings
from gradviz.capture.nonfinite.operands import OperandCheck
from gradviz.capture.nonfinite.taints import (
    MAX_TRAIL,
    Taints,
    inherited_taint,
    new_taint,
    phase_of,
    unchecked_origin,
    worst,
)
from gradviz.capture.record import Call, tensor_of
from gradviz.capture.schedule import Schedule
from gradviz.model.findings import Phase
from gradviz.model.operators import Trait
from gradviz.model.records import FINITE, Taint, Value

MAX_UNREAD = 256


class _Unread(Struct):
    """A call whose numbers were left on a device, with those of the `entries` among its operands.

    It is its own callback. Hundreds wait at a time, and each object more sets off Python's collector sooner.
    """

    check: "LateCheck"
    value: Value
    entries: tuple[Value, ...]
    spelled: bool
    phase: Phase
    turn: int

    def __call__(self, read: Numbers) -> None:
        self.check.link(self, read)


@dataclass(eq=False)
class LateCheck:
    _clock: Clock
    _schedule: Schedule
    _readings: Readings
    _taints: Taints
    _operands: OperandCheck

    def __post_init__(self) -> None:
        self._unread: deque[int] = deque(maxlen=MAX_UNREAD)
        self._peaks: dict[int, Tensor] = {}

    @contextmanager
    def together(self, results: Sequence[Tensor], operands: Sequence[Sequence[Value]]) -> Iterator[None]:
        """A call on lists is one kernel on a device, and so are the checks asked for in this block."""
        first = tensor_of(operands[0][0]) if operands and operands[0] else None
        try:
            if first is not None and not numbers.reads_at_once(first):
                entries = (
                    tensor_of(each) for row in operands for each in row if self._has_just_entered(each)
                )
                tensors = {id(each): each for each in (*results, *entries) if each is not None}
                self._peaks = dict(zip(tensors, numbers.lazy_peaks([*tensors.values()]), strict=False))
            yield
        finally:
            self._peaks.clear()

    def before_write(self, target: Value, tensor: Tensor) -> None:
        if self._has_just_entered(target):
            self._readings.ask(self._ends_of(tensor), partial(self._link_entry, target))

    def after_call(self, value: Value, tensor: Tensor, call: Call) -> None:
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
            scalars, _Unread(self, value, entries, spelled, phase_of(value, self._clock), self._clock.turn)
        )

    def _ends_of(self, tensor: Tensor) -> Sequence[Tensor | None]:
        peak = self._peaks.pop(id(tensor), None)
        return numbers.lazy_ends(tensor) if peak is None else (peak, peak)

    def _has_just_entered(self, source: Value) -> bool:
        if source.leaf is not None or source.dtype not in INEXACT or source.step != self._clock.step:
            return False
        origin = unchecked_origin(source)
        is_unread = origin.total is None and origin.taint is None and origin.leaf is None
        is_opaque = origin.op is operators.OUTSIDE or origin.op.has(Trait.CUSTOM)
        return is_unread and (is_opaque or origin.op.has(Trait.UNINITIALISED))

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
                    self._operands.trace_back(source, value, extreme, None)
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
            taints.mark_result(value, taint := new_taint(value, parent, has_nan, spelled, unread.phase))
            if parent is None and not spelled:
                taints.suspects.add(value.site)
                taint.exact = not any(unchecked_origin(each).serial in self._unread for each in value.inputs)
            if value.op.has(Trait.KEEPS_STATISTICS):
                self._operands.mark_statistics(value)
        self.note_use(value)

    def _link_entry(self, entry: Value, ends: Numbers) -> None:
        if (extreme := numbers.extreme(*ends)) is not None and numbers.is_bad(extreme):
            self._operands.trace_back(entry, entry, extreme, None)

    def _look_back(self, source: Value, unread: _Unread) -> Taint | None:
        """Looks at an operand after the fact, unless the call's own result may have spoiled it since."""
        tensor, is_weight = tensor_of(source), unchecked_origin(source).leaf is not None
        if tensor is None or (is_weight and self._clock.turn != unread.turn):
            return source.taint
        if api.is_hollow(tensor):  # FSDP gathers such a weight from shards that have other records
            return source.taint or self._taints.in_weights
        if self._taints.is_written_since(api.storage_id(tensor), unread.value):
            return source.taint
        return self._operands.taint_of(source, unread.value, tensor_of(unread.value))

    def note_use(self, value: Value) -> None:
        if self._taints.seen_any and (value.taint is not None or any(map(inherited_taint, value.inputs))):
            self._taints.note_use(value)


def _is_received(tensor: Tensor) -> bool:
    """The result of a collective call can be read only once something has used it."""
    return type(tensor) is not Tensor and shards.is_awaited(tensor)


def _total_from(total: float | None, peak: float | None) -> float | None:
    """The peak has the last word, since a sum can overflow, and turns Inf of both signs into NaN."""
    if peak is None:
        return total
    if numbers.is_bad(peak):
        return peak
    return FINITE if total is None or numbers.is_bad(total) else total
