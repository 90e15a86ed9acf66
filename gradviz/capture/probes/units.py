"""Counts the units of an activation that have no slope on any sample."""

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from gradviz.capture.clock import Clock
from gradviz.capture.measure import layout, numbers
from gradviz.capture.measure.numbers import Numbers
from gradviz.capture.measure.readings import Readings
from gradviz.capture.outlet import Outlet
from gradviz.capture.schedule import Schedule
from gradviz.model.operators import Trait
from gradviz.model.records import Value
from gradviz.model.training import Activity

MAX_LAYERS = 32
MAX_REPEATS = 12
"""Of one line in one round. More are the steps of a recurrence, and not layers."""
MIN_UNITS = 8
MIN_SAMPLES = 8
LOOKS = 2
MAX_ELEMENTS = 2**22
SATURATED = 0.98


@dataclass(eq=False)
class Units:
    """It keeps one flag for each unit, on the device."""

    _clock: Clock
    _schedule: Schedule
    _outlet: Outlet
    _readings: Readings

    def __post_init__(self) -> None:
        self._flags: dict[Hashable, list[Tensor]] = {}
        self._round, self._calls = -1, Counter[Hashable]()

    @numbers.if_readable
    def note(self, value: Value, result: Tensor) -> None:
        if self._round != self._schedule.rounds:
            self._round, self._calls = self._schedule.rounds, Counter()
        line = value.site, value.module
        key = line, (position := self._calls[line])
        self._calls[line] += 1
        if position >= MAX_REPEATS or (key not in self._flags and len(self._flags) >= MAX_LAYERS):
            return
        if (flags := _flat_units(value, result)) is None:
            return
        earlier = [
            each
            for each in self._flags.get(key, ())
            if (each.shape, each.device) == (flags.shape, flags.device)
        ]
        kept = self._flags[key] = [*earlier, flags][-LOOKS:]
        fact = Activity(value, self._clock.step, len(flags), 0, len(kept), position)
        self._readings.ask([torch.stack(kept).all(0).sum(dtype=torch.float32)], partial(self._report, fact))

    def _report(self, fact: Activity, found: Numbers) -> None:
        fact.flat = int(found[0] or 0)
        self._outlet.report(fact)


def _flat_units(value: Value, result: Tensor) -> Tensor | None:
    plain = layout.dense(result)
    if plain is None or not 2 <= plain.dim() <= 5:
        return None
    source = value.inputs[0].op if value.inputs else value.op
    axis = 1 if plain.dim() > 3 or source.has(Trait.CHANNELS_FIRST) else plain.dim() - 1
    if plain.shape[axis] < MIN_UNITS or plain.numel() < MIN_SAMPLES * plain.shape[axis]:
        return None
    others = [each for each in range(plain.dim()) if each != axis]
    plain = plain[: max(MAX_ELEMENTS // math.prod(plain.shape[1:]), 1)]
    if value.op.has(Trait.RECTIFIER):
        return plain.amax(others) <= 0
    low, high = plain.amin(others), plain.amax(others)
    floor = (1 - SATURATED) / 2 if value.op.has(Trait.SIGMOID) else -SATURATED
    return (low > (1 - floor if value.op.has(Trait.SIGMOID) else SATURATED)) | (high < floor)
