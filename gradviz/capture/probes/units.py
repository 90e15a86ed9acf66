"""Measures what layers put out, and counts the units of an activation that have no slope on any sample."""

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
from gradviz.model.records import Leaf, Value
from gradviz.model.training import Activity, LayerOutput

MAX_LAYERS = 2048
MAX_JUDGED = 32
"""The rules hear of the first activations only: those after them are seldom the cause."""
MAX_REPEATS = 12
"""Of one line in one round. More are the steps of a recurrence, and not layers."""
MAX_DISTANCE = 128
"""In calls. A line that goes on repeating this long after the last new layer is a recurrence too."""
MIN_UNITS = 8
MIN_SAMPLES = 8
LOOKS = 2
MAX_ELEMENTS = 2**22
SCALE_ELEMENTS = 2**16
MAX_HOPS = 4
"""From a layer to its activation, as through a residual sum, pooling or dropout."""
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
        self._judged: set[Hashable] = set()
        self._round, self._calls = -1, Counter[Hashable]()
        self._repeats: dict[Hashable, int] = {}
        self._latest_output = 0
        self._outputs: dict[int, LayerOutput] = {}

    @numbers.if_readable
    def note(self, value: Value, result: Tensor) -> None:
        """It is shown each result that has a graph, in the rounds that are looked at closely."""
        if self._round != self._schedule.rounds:
            self._round, self._calls, self._outputs = self._schedule.rounds, Counter(), {}
            self._repeats.clear()
        line = value.site, value.module
        repeats = self._repeats[line] = self._repeats.get(line, 0) + 1
        if repeats > MAX_REPEATS and value.serial > self._latest_output + MAX_DISTANCE:
            return
        if value.op.has_flat_parts or value.op.has(Trait.LIKE_RELU):
            self._count_units(value, result)
        elif (leaf := _applied_parameter(value)) and len(self._outputs) < 2 * MAX_LAYERS:
            self._calls[value.module, leaf] += 1
            if self._calls[value.module, leaf] == 1:
                self._measure_scale(value, leaf, result)

    def _measure_scale(self, value: Value, leaf: Leaf, result: Tensor) -> None:
        plain = layout.dense(result)
        if plain is None or not plain.dim() or not plain.numel():
            return
        sample = _first_rows(plain, SCALE_ELEMENTS)
        output = self._outputs[value.serial] = LayerOutput(value.site, value.module, leaf, self._clock.step)
        self._latest_output, norm = value.serial, numbers.lazy_norm(sample)
        is_known = numbers.reads_at_once(sample) and numbers.read(norm) not in (0, math.inf)
        scalars = [norm, None if is_known else numbers.lazy_peak(sample)]
        self._readings.ask(scalars, partial(self._report_scale, output, sample.numel()))

    def _report_scale(self, output: LayerOutput, count: int, found: Numbers) -> None:
        norm, peak = found
        if norm is not None:  # squares underflow and overflow long before the elements do
            output.scale = peak if norm in (0, math.inf) else norm / math.sqrt(count)
            self._outlet.report(output)

    def _count_units(self, value: Value, result: Tensor) -> None:
        line = value.site, value.module
        key = line, (position := self._calls[line])
        self._calls[line] += 1
        output = self._layer_before(value)
        has_room = position < MAX_REPEATS and (key in self._judged or len(self._judged) < MAX_JUDGED)
        is_judged = has_room and value.op.has_flat_parts
        if not (is_judged or (output and (key in self._flags or len(self._flags) < MAX_LAYERS))):
            return
        if (flags := _flat_units(value, result, value.op.has(Trait.LIKE_RELU))) is None:
            return
        earlier = [
            each
            for each in self._flags.get(key, ())
            if (each.shape, each.device) == (flags.shape, flags.device)
        ]
        kept = self._flags[key] = [*earlier, flags][-LOOKS:]
        fact = Activity(value, self._clock.step, len(flags), 0, len(kept), position)
        counts = [torch.stack(kept).all(0).sum(dtype=torch.float32)]
        if is_judged:
            self._judged.add(key)
            self._readings.ask(counts, partial(self._report, fact))
        if output is not None:
            name, saturates = value.op.family, value.op.has(Trait.SATURATES)
            if saturates and _is_in_gelu(value) and (off := _flat_units(value, result, True)) is not None:
                name, saturates, counts = "gelu", False, [off.sum(dtype=torch.float32)]
            output.activation, output.saturates = name, saturates
            self._readings.ask(counts, partial(_add_units, output, len(flags)))

    def _report(self, fact: Activity, found: Numbers) -> None:
        fact.flat = int(found[0] or 0)
        self._outlet.report(fact)

    def _layer_before(self, activation: Value) -> LayerOutput | None:
        near = [activation]
        for _ in range(MAX_HOPS):
            near = [source for each in near for source in each.inputs[:2] if source.requires_grad]
            if found := next(filter(None, (self._outputs.get(each.serial) for each in near)), None):
                return found
            near = [e for e in near if not e.op.has(Trait.MIXING, Trait.HAS_FLAT_PARTS, Trait.LIKE_RELU)]
        return None


def _add_units(output: LayerOutput, units: int, found: Numbers) -> None:
    """A layer can feed several activations, as the gates of a recurrent cell."""
    if found[0] is not None:
        output.units, output.flat = output.units + units, output.flat + int(found[0])


def _is_in_gelu(value: Value) -> bool:
    """Libraries write a GELU out with a `tanh`, whose upper limit is where the GELU is most alive."""
    return value.module is not None and "GELU" in value.module.kind


def _applied_parameter(value: Value) -> Leaf | None:
    """The first parameter among a call's operands, if there is data among them too."""
    if value.index or not value.shape or value.op.is_loss or len(value.inputs) < 2:
        return None
    operands = [(_leaf_behind(each), each.shape) for each in value.inputs]
    leaves = [leaf for leaf, _ in operands if leaf is not None]
    # Where there are no modules, plain tensors are trained. Beside a parameter, one is data.
    trained = [leaf for leaf in leaves if leaf.is_parameter] or [leaf for leaf in leaves if leaf.name]
    has_data = trained and any(shape and leaf not in trained for leaf, shape in operands)
    return trained[0] if has_data else None


def _leaf_behind(value: Value) -> Leaf | None:
    is_alias = value.inputs and (value.op.view or value.op.has(Trait.CAST))
    return value.leaf or (value.inputs[0].leaf if is_alias else None)


def _first_rows(plain: Tensor, elements: int) -> Tensor:
    return plain[: max(elements // math.prod(plain.shape[1:]), 1)]


def _flat_units(value: Value, result: Tensor, is_one_sided: bool) -> Tensor | None:
    plain = layout.dense(result)
    if plain is None or not 2 <= plain.dim() <= 5:
        return None
    source = value.inputs[0].op if value.inputs else value.op
    axis = 1 if plain.dim() > 3 or source.has(Trait.CHANNELS_FIRST) else plain.dim() - 1
    if plain.shape[axis] < MIN_UNITS or plain.numel() < MIN_SAMPLES * plain.shape[axis]:
        return None
    others = [each for each in range(plain.dim()) if each != axis]
    plain = _first_rows(plain, MAX_ELEMENTS)
    if is_one_sided:
        return plain.amax(others) <= 0
    low, high = plain.amin(others), plain.amax(others)
    floor = (1 - SATURATED) / 2 if value.op.has(Trait.SIGMOID) else -SATURATED
    return (low > (1 - floor if value.op.has(Trait.SIGMOID) else SATURATED)) | (high < floor)
