"""The hot path: makes one small record for each result of each torch call."""

from __future__ import annotations

from math import isfinite
from typing import TYPE_CHECKING, Any
from weakref import ref

import torch
from torch import Tensor, float32
from torch.nn import Parameter
from torch.nn.parameter import is_lazy

from gradviz import operators
from gradviz.capture import measure, peek, private
from gradviz.capture.finite import Call, keeps_statistics
from gradviz.capture.ledger import MAX_CALLS, address_of, tensor_of
from gradviz.capture.peek import is_surely_finite
from gradviz.capture.private import next_node_number
from gradviz.capture.writes import Target
from gradviz.model.operators import Operator
from gradviz.model.records import FINITE, NO_NODE, ModuleRecord, Site, Value
from gradviz.operators import LOSSES

if TYPE_CHECKING:
    from gradviz.capture.tracer import Tracer

MAX_NESTED_ITEMS = 10_000
_NUMBERS = (int, float, bool)
_HARMLESS = frozenset({int, float, bool, str, type(None), slice, type(...), torch.dtype, torch.Size})


class Recorder:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._ledger = tracer.ledger
        self._finite = tracer.finite
        self.saw_float16 = False

    def record_usual(
        self, op: Operator, func: Any, args: Any, kwargs: dict[str, Any], result: Tensor, first_node: int
    ) -> bool:
        """Records the usual call: finite operands of this round, and one new tensor with a graph.

        It returns False, having done nothing, for any other. This is `record` with the rare cases
        taken out and the rest inlined, since each function call here costs a model of small
        operations some percent of its time.
        """
        ledger, last_node = self._ledger, next_node_number()
        if last_node == first_node or not result.requires_grad or result.is_nested:
            return False
        values, boundary, sampled = ledger.values, ledger.boundary, ledger.sampled
        inputs = []
        for item in (*args, *kwargs.values()) if kwargs else args:
            kind = type(item)
            if kind is Tensor or kind is Parameter:
                source = values.get(id(item))
                if (
                    source is None
                    or source.requires_grad is not item.requires_grad
                    or source.ref() is not item
                    or source.taint is not None
                    or source.first_node < boundary
                    or (source.leaf is not None and source.leaf.first_use is None)
                    or item is result
                ):
                    return False
                inputs.append(source)
            elif kind not in _HARMLESS and (kind is not tuple or not _HARMLESS.issuperset(map(type, item))):
                return False
        site, module = ledger.sites.current(2)
        ledger.serial = serial = ledger.serial + 1
        shape, dtype = result.shape, result.dtype
        value = values[id(result)] = Value(
            op, site, module, ledger.step, serial, tuple(inputs), shape, dtype, True, ref(result),
            first_node, last_node,
        )  # fmt: skip
        ledger.recent.append(value)
        if ledger.retired:
            ledger.retired.pop()
        if module is not None and not module.training:
            value.evaluated = True
        if sampled:
            value.address = address_of(result)
            self._look_at_operands(value)
        if dtype is not float32 or not measure.reads_at_once(result):
            value.device = str(result.device)
            self.saw_float16 |= dtype is torch.float16
        elif op.creates_nonfinite:
            if shape and not sampled:
                value.total = FINITE if is_surely_finite(result) else None
            elif (elements := peek.elements(result)) and isfinite(total := sum(elements)):
                value.total = total
        if op.creates_nonfinite:
            if value.total is None:
                self._finite.check(value, result, Call(func, args, kwargs))
            if op.family in LOSSES:
                self._tracer.note_loss(value, Call(func, args, kwargs))
        if len(ledger.recent) > MAX_CALLS:
            self._tracer.overflow()
        return True

    def operands(
        self, op: Operator, call: Call, site: Site, module: ModuleRecord | None
    ) -> tuple[Value, ...]:
        """The records of the tensors among a call's arguments."""
        ledger = self._ledger
        known = ledger.values.get
        given = call.args
        if op.operands is not None:
            given = given[: op.operands]
        elif call.kwargs:
            given = (*given, *(item for name, item in call.kwargs.items() if name != "out"))
        found = []
        for position, item in enumerate(given):
            if type(item) in _HARMLESS:
                continue
            for tensor in (item,) if isinstance(item, Tensor) else _tensors_in(item):
                value = known(id(tensor))
                if value is None or value.ref() is not tensor or value.requires_grad != tensor.requires_grad:
                    if is_lazy(tensor):
                        continue
                    value = ledger.value_of(tensor, site, module, position)
                if value.leaf is not None and value.leaf.first_use is None:
                    value.leaf.first_use = op, position
                found.append(value)
        return tuple(found)

    def record(self, op: Operator, call: Call, result: Any, first_node: int) -> None:
        """Records a call that wrote to none of its arguments."""
        if isinstance(result, Tensor):
            if call.args and result is call.args[0]:  # such as `.to()` with nothing to do
                return
            results: Any = (result,)
        elif not (results := _tensors_in(result)):
            return
        site, module = self._ledger.sites.current()
        inputs = self.operands(op, call, site, module)
        for index, tensor in enumerate(results):
            if (index or tensor is not result) and any(source.ref() is tensor for source in inputs):
                continue
            value = self._add(op, call, site, module, inputs, tensor, first_node)
            value.index = index
            if op.family in LOSSES:
                self._tracer.note_loss(value, call)

    def record_write(
        self,
        op: Operator,
        call: Call,
        targets: list[Target],
        inputs: tuple[Value, ...],
        result: Any,
        clock: int,
    ) -> None:
        """Records a call that wrote in place. `inputs` are the operands as they were before."""
        tracer, ledger = self._tracer, self._ledger
        site, module = ledger.sites.current()
        for index, target in enumerate(targets):
            tensor, before = target.tensor, target.value
            own = inputs
            if len(targets) > 1 and len(inputs) % len(targets) == 0:  # foreach pairs its lists up
                own = inputs[index :: len(targets)]
            elif len(targets) > 1:
                own = (before, *inputs[len(targets) :])
            value = self._add(op, call, site, module, own, tensor, clock, before)
            tracer.writes.record(op, site, clock, target, value)
            if op.family in ("zero", "_foreach_zero"):
                tracer.leaves.gradient_zeroed(tensor)
            elif value.first_node == NO_NODE and (leaf := tracer.leaves.owner_of(tensor)) is not None:
                tracer.note_write_to_leaf(leaf, value)
            if value.taint is not None:
                self._finite.written[private.storage_id(tensor)] = value.taint
            if target.base is not None and (base := private.base(tensor)) is not None:
                self._rewrite_base(target.base, base, value)
        if isinstance(result, Tensor) and not any(result is target.tensor for target in targets):
            self._add(op, call, site, module, inputs, result, clock)

    def _rewrite_base(self, old: Value, base: Tensor, write: Value) -> None:
        """A write through a view gives the whole tensor a new state."""
        if old.leaf is not None or (old.requires_grad and write.first_node == NO_NODE):
            old.taint = write.taint or old.taint
            return
        value = self._ledger.add(write.op, write.site, write.module, (old, write), base)
        value.first_node, value.last_node = write.first_node, write.last_node
        value.taint, value.names, value.unversioned = write.taint or old.taint, old.names, old.unversioned

    def _add(
        self,
        op: Operator,
        call: Call,
        site: Site,
        module: ModuleRecord | None,
        inputs: tuple[Value, ...],
        tensor: Tensor,
        first_node: int,
        overwritten: Value | None = None,
    ) -> Value:
        ledger = self._ledger
        last_node = next_node_number()
        tracked, dtype = tensor.requires_grad, tensor.dtype
        ledger.serial = serial = ledger.serial + 1
        shape = measure.shape_of(tensor)
        value = Value(op, site, module, ledger.step, serial, inputs, shape, dtype, tracked, ref(tensor))
        ledger.recent.append(value)
        if ledger.retired:
            ledger.retired.pop()
        if not tensor.is_cpu:
            value.device = str(tensor.device)
        if ledger.sampled or not tracked:
            value.address = address_of(tensor)
        tainted = crosses = False
        boundary = ledger.boundary
        for source in inputs:
            if source.taint is not None:
                tainted = True
            if source.first_node < boundary:
                crosses = True
        keeps_identity = False
        if tracked and last_node > first_node and (overwritten is None or overwritten.leaf is None):
            value.first_node, value.last_node = first_node, last_node
            value.evaluated = module is not None and not module.training
            if crosses or ledger.sampled:
                self._look_at_operands(value)
        else:
            value.no_grad = not torch.is_grad_enabled()
            value.unversioned = op.family == "data" or (op.view and bool(inputs) and inputs[0].unversioned)
            if overwritten is not None:
                value.unversioned = overwritten.unversioned
                keeps_identity = tracked  # written under no_grad, it keeps its place in the graph
            elif tracked and not op.view:
                value.leaf = ledger.leaf_of(tensor)
        if not keeps_identity:
            ledger.values[id(tensor)] = value
        if dtype in measure.INEXACT:
            if dtype is torch.float16:
                self.saw_float16 = True
            if op.creates_nonfinite or tainted or (op.fills and call.spells_nonfinite()):
                self._finite.check(value, tensor, call)
        if tainted:
            self._note_tainted(value)
        if overwritten is not None:
            value.names = overwritten.names
            if keeps_identity:
                overwritten.taint = value.taint
                if overwritten.inputs and overwritten.inputs[0].op.family in operators.UNINITIALISED:
                    overwritten.cut_loose()  # it is initialised now
        if len(ledger.recent) > MAX_CALLS:
            self._tracer.overflow()
        return value

    def _look_at_operands(self, value: Value) -> None:
        ledger, tracer = self._ledger, self._tracer
        for source in value.inputs:
            old = source.first_node < ledger.boundary and not source.holdings
            foreign = ledger.sampled and not source.requires_grad
            if (old or foreign) and (tensor := tensor_of(source)) is not None:
                if old:
                    tracer.namer.name_carrier(source, tensor, value.site)
                else:
                    tracer.mutations.note_use(value, source, tensor)

    def _note_tainted(self, value: Value) -> None:
        self._finite.note_use(value)
        if value.taint is not None and keeps_statistics(value):
            self._tracer.damage.written_to_statistics(value)

    def event(self, op: Operator, tensor: Tensor, inputs: tuple[Value, ...]) -> Value:
        """A record of something done to a tensor that gives no new one. It is not the tensor's own record."""
        ledger = self._ledger
        site, module = ledger.sites.current()
        value = ledger.describe(op, site, module, inputs, tensor, requires_grad=False)
        value.no_grad = not torch.is_grad_enabled()
        ledger.recent.append(value)
        if len(ledger.recent) > MAX_CALLS:
            self._tracer.overflow()
        return value


def _tensors_in(item: object) -> list[Tensor]:
    """The tensors in nested lists and tuples. Long runs of plain numbers are not searched."""
    if not isinstance(item, list | tuple) or (len(item) > 8 and type(item[0]) in _NUMBERS):
        return []
    found = []
    for each in item[:MAX_NESTED_ITEMS]:
        if isinstance(each, Tensor):
            found.append(each)
        elif isinstance(each, list | tuple):
            found += _tensors_in(each)
    return found
