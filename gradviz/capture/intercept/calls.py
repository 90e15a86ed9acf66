"""The hot path: has each result of each call recorded, and then looked at by the parts that care."""

from dataclasses import dataclass
from math import isfinite
from typing import Any

import torch
from torch import Tensor, float32

from gradviz.capture.clock import Clock
from gradviz.capture.measure import numbers, peek
from gradviz.capture.measure.peek import is_surely_finite
from gradviz.capture.names import Namer
from gradviz.capture.nonfinite import DamageWatch, ForwardCheck
from gradviz.capture.probes import (
    Failures,
    LossWatch,
    MemoryWatch,
    MutationWatch,
    Steering,
    Units,
    is_out_of_memory,
)
from gradviz.capture.record import Call, CallLog, Sites, Values, tensor_of, tensors_in
from gradviz.capture.schedule import Schedule
from gradviz.capture.steps import Rounds
from gradviz.model.census import Stage
from gradviz.model.operators import Operator, Trait
from gradviz.model.records import FINITE, NO_NODE, Value


@dataclass(eq=False)
class Calls:
    _clock: Clock
    _schedule: Schedule
    _sites: Sites
    _values: Values
    _log: CallLog
    _namer: Namer
    _forward: ForwardCheck
    _damage: DamageWatch
    _losses: LossWatch
    _mutations: MutationWatch
    _failures: Failures
    _rounds: Rounds
    _steering: Steering
    _units: Units
    _memory: MemoryWatch

    def record_usual(
        self, op: Operator, func: Any, args: Any, kwargs: dict[str, Any], result: Tensor, began: int
    ) -> bool:
        """The short path to `record`. It returns False, having done nothing, for an unusual call."""
        schedule = self._schedule
        if op.operands is not None or op.fills or not schedule.takes.usual_call:
            return False
        value = self._values.add_usual(op, (*args, *kwargs.values()) if kwargs else args, result, began)
        if value is None:
            return False
        if schedule.is_close:
            self._look_at_operands(value)
            self._units.note(value, result)
        if op.creates_nonfinite:
            if value.dtype is float32 and schedule.takes.peek and numbers.reads_at_once(result):
                if value.shape and not schedule.is_close:
                    value.total = FINITE if is_surely_finite(result) else None
                elif (listed := peek.elements(result)) and isfinite(total := sum(listed)):
                    value.total = total
            if value.total is None:
                self._forward.after_call(value, result, Call(func, args, kwargs))
            if op.is_loss:
                self._losses.note(value, Call(func, args, kwargs))
        if not value.serial & 255 and self._log.is_full:
            self._rounds.overflow()
        return True

    def record(self, op: Operator, call: Call, result: Any, began: int) -> None:
        """Records a call that wrote to none of its arguments."""
        if isinstance(result, Tensor):
            if call.args and result is call.args[0]:  # such as `.to()` with nothing to do
                if self._schedule.is_close and op.has(Trait.DROPOUT):
                    self._steering.note_idle_dropout(call)
                return
            results: Any = (result,)
        elif not (results := tensors_in(result)):
            return
        values, where = self._values, self._sites.current()
        operands = values.operands_of_each(op, call, where, len(results))
        with self._forward.together(op, results, operands):
            for index, (tensor, inputs) in enumerate(zip(results, operands, strict=True)):
                if (not index and tensor is result) or not any(source.ref() is tensor for source in inputs):
                    value = values.add_result(op, where, inputs, tensor, began)
                    value.index = index
                    self._look_at_result(value, tensor, call)

    def _look_at_result(self, value: Value, tensor: Tensor, call: Call) -> None:
        op = value.op
        self.look_at(value, tensor, call)
        if op.is_loss:
            self._losses.note(value, call)
        elif value.dtype is torch.bool and value.inputs and tensor.numel() == 1:
            self._damage.read_out(value, is_test=True)
        if value.no_grad and (op.is_loss or op.has(Trait.DROPOUT if value.evaluated else Trait.COMPARES)):
            self._steering.note_inference(value)

    def look_at(self, value: Value, tensor: Tensor, call: Call, is_partial: bool = False) -> None:
        if value.first_node != NO_NODE:
            self._look_at_operands(value)
            if self._schedule.is_close:
                self._units.note(value, tensor)
        self._forward.after_call(value, tensor, call, is_partial)
        self.keep_in_bounds()

    def keep_in_bounds(self) -> None:
        if self._log.is_full:
            self._rounds.overflow()

    def before_assert(self, op: Operator, call: Call) -> None:
        given = call.tensors()[op.in_place : 2]  # what an in-place call writes to does not matter
        if (spoiled := self._forward.first_spoiled(given)) is not None:
            where = self._sites.current()
            operand = self._values.value_of(spoiled, *where)
            self._forward.before_failed_assert(self._values.add_event(op, where, (operand,), spoiled))

    def note_failure(
        self, op: Operator, call: Call, error: Exception, targets: list[tuple[Tensor, Value]]
    ) -> None:
        if is_out_of_memory(error):
            stage: Stage = "update" if self._clock.updating else "forward"
            self._memory.note_failure(error, stage, call.tensors(), self._sites.current()[1])
        elif isinstance(error, RuntimeError) and call.args and isinstance(call.args[0], Tensor):
            where = self._sites.current()
            value = self._values.add_event(op, where, self._values.operands(op, call, where), call.args[0])
            self._forward.after_failure(value)
            self._failures.note_failed_call(value, error, targets)
            self.keep_in_bounds()

    def _look_at_operands(self, value: Value) -> None:
        last_pass, is_close = self._clock.last_pass, self._schedule.is_close
        for source in value.inputs:
            is_old = source.first_node < last_pass and not source.holdings
            if (is_old or (is_close and not source.requires_grad)) and (
                tensor := tensor_of(source)
            ) is not None:
                if is_old:
                    self._namer.name_carrier(source, tensor, value.site)
                else:
                    self._mutations.note_use(value, source, tensor)
