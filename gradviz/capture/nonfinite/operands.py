"""Finds where an operand's NaN or Inf came from, when no checked call made it."""

import math
from dataclasses import dataclass

from torch import Tensor

from gradviz import operators
from gradviz.capture.clock import Clock
from gradviz.capture.compat import api
from gradviz.capture.compat.chains import grad_fn
from gradviz.capture.measure import elements, numbers
from gradviz.capture.measure.layout import INEXACT
from gradviz.capture.nonfinite.taints import (
    Taints,
    may_be_bad,
    unchecked_origin,
    worst,
)
from gradviz.capture.record import Values, Walk, tensor_of
from gradviz.model.operators import Trait
from gradviz.model.records import NO_NODE, BadElements, Taint, Value

MAX_SEARCHED = 2**24


@dataclass(eq=False)
class OperandCheck:
    _clock: Clock
    _values: Values
    _taints: Taints

    def __post_init__(self) -> None:
        self._searched = -1

    def taint_of(self, source: Value, user: Value, result: Tensor | None = None) -> Taint | None:
        """Looks at an operand itself, since data from outside, and views and copies of it, go unchecked."""
        tensor = tensor_of(source)
        if tensor is None or tensor is result or tensor.dtype not in INEXACT:
            return source.taint
        if not numbers.is_bad(numbers.total(tensor)):
            self._taints.mark(source, None)
        elif source.taint is None and (bad := elements.bad_elements(tensor)) is not None:
            self.trace_back(source, user, bad.first if not bad.nan else math.nan, bad)
        return source.taint

    def mark_statistics(self, result: Value) -> None:
        """Batch norm updates its running statistics in a way that no version shows."""
        for source in result.inputs[1:]:
            tensor = None if source.taint or source.requires_grad else tensor_of(source)
            if tensor is not None and elements.bad_elements(tensor):
                self._taints.mark(source, result.taint)

    def trace_back(self, source: Value, user: Value, extreme: float, bad: BadElements | None) -> None:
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
        is_custom = origin.op.has(Trait.CUSTOM)
        if self._clock.start <= origin.first_node < NO_NODE and (is_custom or not origin.inputs):
            # Compiled code and a Function's kernel hide their operands, but the graph shows the parameters.
            if tensor is None:
                return self._taints.in_weights if is_custom else None
            leaves = Walk(self._clock.time_of, [grad_fn(tensor)]).leaves.values()
            return worst(value.taint for value in map(self._values.known, leaves) if value)
        leaf = origin.leaf
        unread = leaf and leaf.optimizer and leaf.optimizer.unread_step
        if leaf and unread and leaf.written_in <= unread[1]:
            site, step = unread
            return Taint(self._values.describe_step(origin, site, step), "update", step, None, bad, has_nan)
        return None
