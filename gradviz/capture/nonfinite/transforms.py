"""Watches the calls inside `torch.func` transforms, for NaN and Inf alone.

Their tensors are wrappers that the rest of the trace never meets, so their records are kept apart.
"""

import math
from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from gradviz import operators
from gradviz.capture.clock import Clock
from gradviz.capture.compat import api
from gradviz.capture.measure import elements, layout, numbers
from gradviz.capture.measure.numbers import Numbers
from gradviz.capture.measure.readings import Readings
from gradviz.capture.nonfinite.forward import ForwardCheck
from gradviz.capture.nonfinite.taints import Taints, inherited_taint, worst
from gradviz.capture.outlet import Outlet
from gradviz.capture.record import MAX_CALLS, Call, Sites, Values
from gradviz.model.operators import Operator
from gradviz.model.records import Taint, Value

BLIND_SPOT = "Inside `torch.func` transforms, only NaN and Inf were looked for."


@dataclass(eq=False)
class TransformWatch:
    _clock: Clock
    _outlet: Outlet
    _sites: Sites
    _values: Values
    _readings: Readings
    _taints: Taints
    _forward: ForwardCheck

    def __post_init__(self) -> None:
        self._calls: deque[Value] = deque(maxlen=MAX_CALLS)

    def note(self, op: Operator, call: Call, result: Any, first_node: int) -> None:
        self._outlet.cannot_see(BLIND_SPOT)
        last_node = self._clock.now()
        wrapped = [item for item in call.args if isinstance(item, Tensor)]
        with api.without_transforms():
            operands = list(map(api.unwrapped, wrapped))
            for item in result if isinstance(result, tuple) else (result,):
                if isinstance(item, Tensor) and item.dtype in layout.INEXACT:
                    tensor = api.unwrapped(item)
                    inputs = [
                        self._values.known(each) or self._record(operators.OUTSIDE, each) for each in operands
                    ]
                    value = self._record(op, tensor, *inputs)
                    if last_node > first_node:
                        value.first_node, value.last_node = first_node, last_node
                        self._calls.append(value)
                    self._check(value, tensor, call)
                    pairs = zip(wrapped, operands, strict=True)
                    if value.taint and any(a.dim() != b.dim() and b.shape != tensor.shape for a, b in pairs):
                        value.taint.samples = ()  # the batch axes of `vmap` do not line up

    def end_round(self) -> None:
        self._calls.clear()

    def call_behind(self, node_number: int) -> Value | None:
        return next((call for call in self._calls if call.first_node <= node_number < call.last_node), None)

    def _record(self, op: Operator, tensor: Tensor, *inputs: Value) -> Value:
        return self._values.describe(op, self._sites.current(), inputs, tensor, requires_grad=True)

    def _check(self, value: Value, tensor: Tensor, call: Call) -> None:
        op, taints = value.op, self._taints
        is_gradient = op is operators.AUTOGRAD_GRAD
        can_spoil = is_gradient or op.creates_nonfinite or (op.fills and call.spells_nonfinite())
        if not can_spoil:
            return
        if not numbers.reads_at_once(tensor):
            self._readings.ask(numbers.lazy_ends(tensor), partial(self._link, value, call.spells_nonfinite()))
            return
        value.total = numbers.total(tensor)
        if not numbers.is_bad(value.total):
            return
        if not is_gradient:
            # A wrapper cannot be copied out of its transform, so the call is not run again.
            self._forward.explain(value, tensor, Call(None, call.args, call.kwargs))
            if value.taint is not None:
                taints.note_unseen(value.taint)
        elif (bad := elements.bad_elements(tensor)) and not (taints.unseen and taints.unseen.has_nan):
            taint = Taint(value, "backward", value.step, None, bad, bad.nan > 0, exact=False, node=op.name)
            taints.note_unseen(taint)

    def _link(self, value: Value, spelled: bool, ends: Numbers) -> None:
        """On a device the operands are gone by now, so a taint is taken to come from the last before it."""
        extreme, taints = numbers.extreme(*ends), self._taints
        if extreme is None or math.isfinite(extreme):
            return
        has_nan, last = extreme != extreme, worst(map(inherited_taint, value.inputs)) or taints.unseen
        if last is not None and last.has_nan >= has_nan:
            taints.note_unseen(last)
            return
        taint = Taint(value, "forward", value.step, last, has_nan=has_nan, is_negative=extreme < 0)
        taint.written_out = spelled and last is None
        if value.op is operators.AUTOGRAD_GRAD:
            taint.phase, taint.parent, taint.exact, taint.node = "backward", None, False, value.op.name
        taints.mark_result(value, taint)
        taints.note_unseen(taint)
