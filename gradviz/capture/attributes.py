"""Watches the ways around autograd: setting a tensor's attributes, and turning it into plain data."""

from __future__ import annotations

from types import FrameType
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from gradviz import operators
from gradviz.capture import measure, private
from gradviz.capture.finite import Call
from gradviz.model.operators import Operator
from gradviz.model.records import NO_NODE, Value, Write

if TYPE_CHECKING:
    from gradviz.capture.tracer import Tracer


class Before(NamedTuple):
    value: Value
    storage: int


class AttributeWatch:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._ledger = tracer.ledger

    def exported(self, op: Operator, tensor: Tensor) -> None:
        tracer, source = self._tracer, self._ledger.known(tensor)
        if source is None and not tensor.requires_grad:
            return
        value = tracer.recorder.event(op, tensor, (self._value_of(tensor),))
        source = value.inputs[0]
        tracer.escapes.append(value)
        if source.taint is not None:
            tracer.finite.note_use(value)
            tracer.damage.read_out(source, value.site)
        if op.family in ("numpy", "array") and self._ledger.sampled:
            tracer.mutations.note_export(value, tensor)

    def gradient_read(self, tensor: Tensor, gradient: Tensor, reader: FrameType | None) -> None:
        ledger = self._ledger
        if reader is not None and ledger.sites.is_own(reader) and tensor.is_leaf:
            leaf = ledger.leaf_of(tensor)
            leaf.gradient_read = True
            value = ledger.value_of(gradient, ledger.sites.current()[0])
            if value.op is operators.OUTSIDE:
                value.op, value.names = operators.GRADIENT, (f"{leaf.name}.grad",) if leaf.name else ()

    def before(self, op: Operator, call: Call) -> Before | None:
        tensor = call.args[0]
        if torch.nn.parameter.is_lazy(tensor):
            return None
        tracer, ledger = self._tracer, self._ledger
        site = ledger.sites.current()[0]
        value = ledger.value_of(tensor, site)
        if op is operators.SET_DATA:
            tracer.writes.file()  # while the tensor still has the storage that was written
        if tracer.may_stop and op is operators.SET_DATA and value.leaf and isinstance(call.args[1], Tensor):
            tracer.foresee_damage(op, (ledger.value_of(call.args[1], site),), site)
        return Before(value, private.storage_id(tensor))

    def after(self, op: Operator, call: Call, before: Before) -> None:
        tensor = call.args[0]
        if op is operators.SET_DATA:
            self._data_set(tensor, call.args[1], before)
        elif tensor.requires_grad != before.value.requires_grad:
            ledger, old = self._ledger, before.value
            # Freezing a parameter cuts nothing: there is no graph behind it.
            inputs = () if isinstance(tensor, torch.nn.Parameter) or old.leaf else (old,)
            value = ledger.add(op, *ledger.sites.current(), inputs, tensor)
            value.taint, value.total, value.names = old.taint, old.total, old.names
            value.leaf = ledger.leaf_of(tensor) if value.requires_grad else None

    def _value_of(self, tensor: Tensor) -> Value:
        return self._ledger.value_of(tensor, *self._ledger.sites.current())

    def _data_set(self, tensor: Tensor, data: Tensor, before: Before) -> None:
        tracer, ledger, old = self._tracer, self._ledger, before.value
        value = tracer.recorder.event(operators.SET_DATA, tensor, (self._value_of(data),))
        source = value.inputs[0]
        value.taint = old.taint = source.taint
        old.shape, old.dtype = measure.shape_of(tensor), tensor.dtype
        storage = private.storage_id(tensor)
        if storage == before.storage:  # `x.data += y` has written already, and now assigns `x.data` to itself
            return
        if old.first_node == NO_NODE:
            ledger.renew(old, tensor, value)
        if source.op.family not in operators.CASTS:  # `Module.to` moves parameters this way
            clock = private.next_node_number()
            write = Write(
                operators.SET_DATA, value.site, ledger.step, clock, private.version(tensor), old, value
            )
            write.unversioned = True
            tracer.writes.add(storage, write)
            if old.leaf is not None:
                tracer.note_write_to_leaf(old.leaf, value)
