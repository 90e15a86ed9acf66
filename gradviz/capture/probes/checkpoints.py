"""Compares a checkpointed function's second run with the records of its first."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from gradviz.capture.clock import Clock
from gradviz.capture.measure import layout, numbers
from gradviz.capture.outlet import Outlet
from gradviz.capture.record import Call, CallLog, Sites, Values, tensors_in
from gradviz.capture.record.code import COMPILED
from gradviz.capture.schedule import Schedule
from gradviz.model.operators import Operator, Trait
from gradviz.model.records import FINITE, Leaf, Site, Value
from gradviz.model.training import Recomputed

MAX_FOLLOWED = 64
"""In each round that is looked at closely."""
MAX_CALLS = 4096
LOOK_AHEAD = 8


class _Repeated(NamedTuple):
    """A call of the second run. It has no `shape` if torch ended the run inside it."""

    op: Operator
    site: Site
    weights: tuple[Leaf, ...]
    shape: tuple[int, ...] | None
    total: float | None
    tolerance: float


@dataclass(slots=True)
class Repetition:
    """The first run's records are those of `log` from `start` on."""

    site: Site
    log: list[Value]
    start: int
    calls: list[_Repeated] = field(default_factory=list)
    has_run: bool = False


@dataclass(eq=False)
class Checkpoints:
    _clock: Clock
    _schedule: Schedule
    _outlet: Outlet
    _sites: Sites
    _values: Values
    _log: CallLog

    def __post_init__(self) -> None:
        self._round, self._followed = -1, 0

    def begin(self) -> Repetition | None:
        if not self._schedule.is_close or self._clock.backward_depth:
            return None
        if self._round != self._schedule.rounds:
            self._round, self._followed = self._schedule.rounds, 0
        self._followed += 1
        recent = self._log.recent
        return (
            Repetition(self._sites.current()[0], recent, len(recent))
            if self._followed <= MAX_FOLLOWED
            else None
        )

    def may_follow(self, repetition: Repetition) -> bool:
        """Another mode would make `torch.compile` compile again, and workers' calls have no fixed order."""
        is_first, repetition.has_run = not repetition.has_run, True
        if self._values.threads.are_recorded:
            self._outlet.cannot_see("With several threads at work, no checkpoint's runs were compared.")
            return False
        return is_first and COMPILED not in self._outlet.blind_spots

    def note(self, repetition: Repetition, op: Operator, call: Call, result: object) -> None:
        if result is None and op.has(Trait.PRODUCT) and not op.in_place:  # the run often ends at a mask
            with torch.no_grad(), suppress(RuntimeError):
                result = call.func(*call.args, **call.kwargs)
        tensor = result if isinstance(result, Tensor) else next(iter(tensors_in(result)), None)
        if len(repetition.calls) >= MAX_CALLS or (tensor is None and result is not None):
            return
        known = map(self._values.leaves.behind, tensors_in((*call.args, *call.kwargs.values())))
        weights = tuple(leaf for leaf in known if leaf is not None and leaf.is_parameter)
        total, tolerance = None, 0.0
        if tensor is not None and tensor.is_cpu and tensor.is_floating_point() and op.creates_nonfinite:
            total, (norm,) = numbers.total(tensor), numbers.norms([tensor])
            share = 0.02 if tensor.dtype in layout.WIDE else 0.3
            tolerance = share * ((norm or 0.0) + abs(total or 0.0) / 10)
        shape = None if tensor is None else tuple(layout.shape_of(tensor))
        repetition.calls.append(_Repeated(op, self._sites.current()[0], weights, shape, total, tolerance))

    def conclude(self, repetition: Repetition) -> None:
        calls, repetition.calls = repetition.calls, []
        records = repetition.log[repetition.start : repetition.start + 4 * len(calls) + LOOK_AHEAD]
        first_run = [each for each in records if not each.index and not each.op.has(Trait.TO_PYTHON)]
        position, parted = 0, None
        for call in calls:
            ahead = first_run[position : position + LOOK_AHEAD]
            skipped = next((at for at, value in enumerate(ahead) if _is_same_call(value, call, at)), None)
            if skipped is None:
                parted = parted or call.site
                continue
            value, position = ahead[skipped], position + skipped + 1
            if _differs(value, call):
                weights = call.weights if _weights_of(value) != call.weights else ()
                self._report(repetition, value, parted, weights, call.shape)
                return
        if parted is not None:
            self._report(repetition, None, parted, (), None)

    def _report(
        self,
        repetition: Repetition,
        value: Value | None,
        parted: Site | None,
        weights: tuple[Leaf, ...],
        shape: tuple[int, ...] | None,
    ) -> None:
        self._outlet.report(Recomputed(repetition.site, self._clock.step, value, parted, weights, shape))


def _is_same_call(value: Value, call: _Repeated, skipped: int) -> bool:
    """Past calls that only the first run made, such as those that fill a cache, the line must agree too."""
    is_there = value.site.frames[:1] == call.site.frames[:1]
    is_unplaced = value.site.passes_through("checkpoint") or value.site.function_call is not None
    return value.op is call.op and (is_there or (not skipped and is_unplaced))


def _weights_of(value: Value) -> tuple[Leaf, ...]:
    return tuple(each.leaf for each in value.inputs if each.leaf is not None and each.leaf.is_parameter)


def _differs(value: Value, call: _Repeated) -> bool:
    weights = _weights_of(value)
    if weights and len(weights) == len(call.weights) and weights != call.weights:
        return True
    if call.shape is not None and tuple(value.shape) != call.shape:
        return True
    if call.total is None or value.total is None or value.total == FINITE:
        return False
    return abs(value.total - call.total) > call.tolerance > 0
