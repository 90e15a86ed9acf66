"""Calls that write in place, and the assignment of `.data` and `.requires_grad`."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.parameter import Parameter, is_lazy

from gradviz import operators
from gradviz.capture.clock import Clock
from gradviz.capture.compat import api
from gradviz.capture.intercept.calls import Calls
from gradviz.capture.intercept.guard import Guard
from gradviz.capture.measure import layout, numbers
from gradviz.capture.nonfinite import DamageWatch, ForwardCheck
from gradviz.capture.record import Call, Sites, Values, Where, WriteLog
from gradviz.capture.steps import ByHand
from gradviz.model.operators import Operator, Trait
from gradviz.model.records import NO_NODE, Leaf, Value, Write

MIN_TABLE = 2**14
"""A smaller tensor is read whole after any write, as is one of which an eighth is written."""


class _Target(NamedTuple):
    """A tensor that is about to be written, with what the write will erase, and the operands before it."""

    tensor: Tensor
    value: Value
    base: Value | None
    version: int | None
    checksum: float | None
    inputs: tuple[Value, ...]


class _Plan(NamedTuple):
    where: Where
    targets: list[_Target]
    is_partial: bool


@dataclass(eq=False)
class Writes:
    _guard: Guard
    _clock: Clock
    _sites: Sites
    _values: Values
    _log: WriteLog
    _forward: ForwardCheck
    _damage: DamageWatch
    _by_hand: ByHand
    _calls: Calls

    def write(self, op: Operator, call: Call) -> Any:
        plan = self._guard.run(self._plan, op, call)
        began = self._clock.now()
        result = self._attempt(op, call, plan.targets if plan else [])
        self._guard.run(self._record, op, call, plan, result, began)
        return result

    def assign(self, op: Operator, call: Call) -> Any:
        before = self._guard.run(self._before_assigning, op, call)
        result = self._attempt(op, call, [])
        if before is not None:
            after = self._data_set if op is operators.SET_DATA else self._requires_grad_set
            self._guard.run(after, op, call, *before)
        return result

    def _attempt(self, op: Operator, call: Call, targets: list[_Target]) -> Any:
        try:
            return call.func(*call.args, **call.kwargs)
        except Exception as error:
            self._guard.run(self._calls.note_failure, op, call, error, [each[:2] for each in targets])
            raise

    def _plan(self, op: Operator, call: Call) -> _Plan:
        values, where = self._values, self._sites.current()
        written = [(tensor, values.value_of(tensor, *where), api.base(tensor)) for tensor in call.written(op)]
        bases = [None if base is None else values.value_of(base, *where) for *_, base in written]
        operands = values.operands_of_each(op, call, where, len(written))
        is_partial = len(written) == 1 and _is_partial(op, written[0][1], operands[0])
        targets = []
        if op.creates_nonfinite and not is_partial and not op.has(Trait.OVERWRITES):
            with self._forward.together(op, (), ([value] for _, value, _ in written)):
                for tensor, value, _ in written:
                    self._forward.before_write(value, tensor)
        for (tensor, value, _), base, inputs in zip(written, bases, operands, strict=True):
            is_summed = value.unversioned and not is_partial and numbers.reads_at_once(tensor)
            checksum = numbers.total(tensor) if is_summed else None
            targets.append(_Target(tensor, value, base, api.version(tensor), checksum, inputs))
        if self._guard.may_stop and (updates := [e for e in targets if self._by_hand.owner_of(e.tensor)]):
            self._damage.foresee(op, tuple(source for each in updates for source in each.inputs), where[0])
        return _Plan(where, targets, is_partial)

    def _record(self, op: Operator, call: Call, plan: _Plan, result: Any, began: int) -> None:
        values, targets = self._values, plan.targets
        with self._forward.together(op, [each.tensor for each in targets], (each.inputs for each in targets)):
            for target in targets:
                self._record_target(op, call, plan, target, began)
        if isinstance(result, Tensor) and not any(result is target.tensor for target in targets):
            inputs = targets[0].inputs if targets else values.operands(op, call, plan.where)
            self._calls.look_at(values.add_result(op, plan.where, inputs, result, began), result, call)

    def _record_target(self, op: Operator, call: Call, plan: _Plan, target: _Target, began: int) -> None:
        tensor, before = target.tensor, target.value
        value = self._values.add_result(op, plan.where, target.inputs, tensor, began, before)
        self._calls.look_at(value, tensor, call, plan.is_partial)
        if value.requires_grad and value.first_node == NO_NODE:  # it has kept its old record
            self._forward.pass_on(before, value)
        self._note_write(target, value, began)
        if op.has(Trait.ZEROES):
            self._by_hand.zeroed(tensor, value.site)
        elif value.first_node == NO_NODE and (leaf := self._by_hand.owner_of(tensor)) is not None:
            self._leaf_written(leaf, value)
        if value.first_node == NO_NODE and op.has(Trait.PRODUCT, Trait.SUBTRACTION, Trait.ADDITION):
            self._by_hand.note_arithmetic(value)
        self._forward.after_write(value, tensor)
        if target.base is not None and (base := api.base(tensor)) is not None:
            self._rewrite_base(target.base, base, value)
        elif before.op.has(Trait.DETACHES) and before.inputs and not before.inputs[0].requires_grad:
            self._forward.pass_on(before.inputs[0], value)  # as through a gradient's `.data`

    def _note_write(self, target: _Target, result: Value, began: int) -> None:
        tensor, version = target.tensor, api.version(target.tensor)
        # Other calls that leave the version alone have written nothing, as dropout in evaluation.
        is_uncounted = version == target.version and version is not None and result.op.has(Trait.ON_LISTS)
        if (version != target.version or is_uncounted) and (
            target.checksum is None or target.checksum != numbers.total(tensor)
        ):
            write = Write(result.op, result.site, self._clock.step, began, version, target.value, result)
            write.unversioned, write.window = target.value.unversioned or is_uncounted, layout.window(tensor)
            self._log.add(api.storage_id(tensor), write)

    def _rewrite_base(self, old: Value, base: Tensor, write: Value) -> None:
        """A write through a view gives the whole tensor a new state."""
        if old.leaf is not None or (old.requires_grad and write.first_node == NO_NODE):
            self._forward.pass_on(old, write, old)
            return
        value = self._values.add(write.op, (write.site, write.module), (old, write), base)
        self._forward.pass_on(value, write, old)
        value.first_node, value.last_node = write.first_node, write.last_node
        value.names, value.unversioned = old.names, old.unversioned

    def _leaf_written(self, leaf: Leaf, result: Value) -> None:
        self._by_hand.written(leaf, result)
        self._damage.written_to_leaf(leaf, result)

    def _before_assigning(self, op: Operator, call: Call) -> tuple[Value, int] | None:
        tensor, site = call.args[0], self._sites.current()[0]
        if is_lazy(tensor):
            return None
        value = self._values.value_of(tensor, site)
        if op is operators.SET_DATA:
            self._log.file()  # while the tensor still has the storage that was written
            if self._guard.may_stop and value.leaf and isinstance(call.args[1], Tensor):
                self._damage.foresee(op, (self._values.value_of(call.args[1], site),), site)
        return value, api.storage_id(tensor)

    def _requires_grad_set(self, op: Operator, call: Call, old: Value, old_storage: int) -> None:
        if (tensor := call.args[0]).requires_grad != old.requires_grad:
            if old.leaf is not None:
                old.leaf.frozen_at = self._sites.current()[0]
            # Freezing a parameter cuts nothing: there is no graph behind it.
            inputs = () if isinstance(tensor, Parameter) or old.leaf else (old,)
            value = self._values.add(op, self._sites.current(), inputs, tensor, old.taint)
            value.total, value.names = old.total, old.names
            value.leaf = self._values.leaves.leaf_of(tensor) if value.requires_grad else None
            self._calls.keep_in_bounds()

    def _data_set(self, op: Operator, call: Call, old: Value, old_storage: int) -> None:
        (tensor, data), clock, where = call.args, self._clock, self._sites.current()
        source = self._values.value_of(data, *where)
        value = self._values.add_event(op, where, (source,), tensor)
        for each in (value, old):
            self._forward.pass_on(each, source)
        self._forward.after_write(value, tensor)
        old.shape, old.dtype = layout.shape_of(tensor), tensor.dtype
        self._calls.keep_in_bounds()
        storage = api.storage_id(tensor)
        if storage == old_storage:  # `x.data += y` has written already, and now assigns `x.data` to itself
            return
        if old.first_node == NO_NODE:
            self._values.renew(old, tensor, value)
        if not source.op.has(Trait.CAST):  # `Module.to` moves parameters this way
            version = api.version(tensor)
            self._log.add(
                storage, Write(op, where[0], clock.step, clock.now(), version, old, value, unversioned=True)
            )
            if old.leaf is not None:
                self._leaf_written(old.leaf, value)


def _is_partial(op: Operator, table: Value, inputs: tuple[Value, ...]) -> bool:
    """Whether a write by index touches only a small part of a large tensor."""
    if not op.has(Trait.WRITES_BY_INDEX) or inputs[:1] != (table,):
        return False
    return math.prod(table.shape) >= max(MIN_TABLE, 8 * sum(math.prod(each.shape) for each in inputs[1:]))
