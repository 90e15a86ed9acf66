"""Makes the record of each state of each tensor, and finds a tensor's latest."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import ref

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn import Parameter
from torch.nn.parameter import is_lazy

from gradviz import operators
from gradviz.capture.clock import Clock
from gradviz.capture.compat import api
from gradviz.capture.compat.chains import grad_fn
from gradviz.capture.measure.layout import address_of, shape_of
from gradviz.capture.outlet import Outlet
from gradviz.capture.record.calls import Call, tensors_in
from gradviz.capture.record.code import COMPILED
from gradviz.capture.record.leaves import Leaves
from gradviz.capture.record.log import CallLog
from gradviz.capture.record.sites import Sites
from gradviz.capture.record.threads import OtherThreads
from gradviz.capture.schedule import Schedule
from gradviz.model.operators import Operator, Trait
from gradviz.model.records import NO_NODE, ModuleRecord, Site, Taint, Value

MIN_SWEEP_INTERVAL = 256
MAX_SHAPES = 1_024
OUT_OF_SIGHT = "Some operations ran out of sight, in TorchScript, an extension or another thread."
_HARMLESS = frozenset({int, float, bool, str, type(None), slice, type(...), torch.dtype, torch.Size})

Where = tuple[Site, ModuleRecord | None]


@dataclass(eq=False)
class Values:
    """`made` counts the records so far."""

    _clock: Clock
    _schedule: Schedule
    _outlet: Outlet
    _sites: Sites
    _log: CallLog

    def __post_init__(self) -> None:
        self._by_id: dict[int, Value] = {}
        self._shapes: dict[torch.Size, torch.Size] = {}  # shared, to give Python's collector fewer objects
        self._sweep_at = MIN_SWEEP_INTERVAL
        self.leaves = Leaves(lambda: self.made)
        self.threads = OtherThreads(self._clock)
        self.made = 0
        self.saw_float16 = False
        self.saw_device = False
        self._on_renewal: Callable[[Value, Value], None] = lambda new, old: None

    def on_renewal(self, action: Callable[[Value, Value], None]) -> None:
        """Has `action` given each record that replaces another though no call has changed the elements."""
        self._on_renewal = action

    def known(self, tensor: Tensor) -> Value | None:
        value = self._by_id.get(id(tensor))
        return value if value is not None and value.ref() is tensor else None

    def alive(self) -> list[Value]:
        return [value for value in list(self._by_id.values()) if value.ref() is not None]

    def with_graphs(self) -> list[Value]:
        """The records of the live tensors that have a backward node."""
        return [v for v in list(self._by_id.values()) if v.first_node != NO_NODE and v.ref() is not None]

    def value_of(
        self, tensor: Tensor, site: Site, module: ModuleRecord | None = None, position: int = 0
    ) -> Value:
        """The tensor's record, made now if the tensor is new or has changed without a call."""
        old = self.known(tensor)
        if old is not None and old.requires_grad == tensor.requires_grad:
            return old
        clock, node, time = self._clock, grad_fn(tensor), NO_NODE
        if node is not None:
            time = clock.time_of(node) if old else self.threads.time_of_unknown(node, site)
        op, inputs = operators.OUTSIDE, tuple[Value, ...]()
        if isinstance(node, api.CustomNode):
            op = operators.custom_function(type(node).__name__.removesuffix("Backward"))
            if api.is_compiled(node):
                self._outlet.cannot_see(COMPILED)
            if old is not None and old.site.function_call is not None:
                site, module, inputs = old.site.function_call, old.module, _function_inputs(old)
            elif old is not None and old.op.view and old.no_grad:  # `apply` views an input that is returned
                site, module, inputs = old.site, old.module, old.inputs
        elif old is not None:
            site, inputs, position = old.site, (old,) if node else (), old.index
        elif node is None and (wrapped := self._wrapped_by(tensor)):
            op, inputs = operators.REWRAPPED, (wrapped,)
            site = site if wrapped.requires_grad else wrapped.site
        elif node is not None and time >= clock.watched_since:
            self._outlet.cannot_see(OUT_OF_SIGHT)
        value = self.add(op, (site, module), inputs, tensor, old and old.taint, is_call=bool(inputs))
        if old is not None:
            self._on_renewal(value, old)
        value.index = position if op is operators.OUTSIDE else 0
        if node is not None:
            value.first_node, value.last_node = time, time + 1
        elif value.requires_grad:
            value.leaf = self.leaves.leaf_of(tensor, module)
            value.leaf.site = value.leaf.site or site
        return value

    def operands(self, op: Operator, call: Call, where: Where) -> tuple[Value, ...]:
        """The records of the tensors among a call's arguments."""
        given = call.args
        if op.operands is not None:
            given = given[: op.operands]
        elif call.kwargs:
            given = (*given, *(item for name, item in call.kwargs.items() if name != "out"))
        found, known = [], self._by_id.get
        for position, item in enumerate(given):
            if type(item) in _HARMLESS:
                continue
            for tensor in (item,) if isinstance(item, Tensor) else tensors_in(item):
                value = known(id(tensor))
                if value is None or value.ref() is not tensor or value.requires_grad != tensor.requires_grad:
                    if is_lazy(tensor):
                        continue
                    value = self.value_of(tensor, *where, position)
                if value.leaf is not None and value.leaf.first_use is None:
                    value.leaf.first_use = op, position
                found.append(value)
        return tuple(found)

    def operands_of_each(self, op: Operator, call: Call, where: Where, count: int) -> list[tuple[Value, ...]]:
        """For each of a call's results, the operands from which it is made."""
        if count == 1 or not op.has(Trait.ON_LISTS):
            return [self.operands(op, call, where)] * count
        given = (
            self.operands(op, Call(None, (item,), {}), where) for item in (*call.args, *call.kwargs.values())
        )
        columns = [each if len(each) == count else each[:1] * count for each in given if each]
        return [*zip(*columns, strict=True)] or [()] * count

    def add_result(
        self,
        op: Operator,
        where: Where,
        inputs: tuple[Value, ...],
        tensor: Tensor,
        began: int,
        overwritten: Value | None = None,
    ) -> Value:
        """Records what a call returned or wrote. Written under `no_grad`, a tensor keeps its old record."""
        ended, requires_grad, module = self._clock.now(), tensor.requires_grad, where[1]
        value = self.describe(op, where, inputs, tensor, requires_grad)
        self._log.add(value)
        self._note_kind(value, tensor)
        if self._schedule.is_close or not requires_grad:
            value.address = address_of(tensor)
        if overwritten is not None:
            value.names = overwritten.names
        if requires_grad and ended > began and (overwritten is None or overwritten.leaf is None):
            value.first_node, value.last_node = began, ended
            value.evaluated = module is not None and not module.training
        elif overwritten is not None:
            value.no_grad, value.unversioned = not torch.is_grad_enabled(), overwritten.unversioned
            if requires_grad:
                if overwritten.inputs and overwritten.inputs[0].op.has(Trait.UNINITIALISED):
                    overwritten.cut_loose()  # it is initialised now
                return value
        else:
            value.no_grad = not torch.is_grad_enabled()
            value.evaluated = module is not None and not module.training
            value.unversioned = op.view and (
                op.has(Trait.UNVERSIONED) or bool(inputs and inputs[0].unversioned)
            )
            if requires_grad and not op.view:
                value.leaf = self.leaves.leaf_of(tensor)
        self._by_id[id(tensor)] = value
        return value

    def add_usual(self, op: Operator, given: Any, result: Tensor, began: int) -> Value | None:
        """Records the usual call: finite operands of this round, and one new tensor with a graph.

        It returns None, having done nothing, for any other. This is `operands` and `add_result` without
        their rare cases, since each function call here costs a model of small operations some percent.
        """
        clock = self._clock
        ended = clock.now()
        if ended == began or not result.requires_grad or result.is_nested:
            return None
        by_id, last_pass, inputs = self._by_id, clock.last_pass, []
        for item in given:
            kind = type(item)
            if kind is Tensor or kind is Parameter:
                source = by_id.get(id(item))
                if (
                    source is None
                    or source.requires_grad is not item.requires_grad
                    or source.ref() is not item
                    or source.taint is not None
                    or source.first_node < last_pass
                    or (source.leaf is not None and source.leaf.first_use is None)
                    or item is result
                ):
                    return None
                inputs.append(source)
            elif kind not in _HARMLESS and (kind is not tuple or not _HARMLESS.issuperset(map(type, item))):
                return None
        site, module = self._sites.current(3)
        self.made = serial = self.made + 1
        dtype, log = result.dtype, self._log
        shape = self._shapes.setdefault(size := result.shape, size)
        value = by_id[id(result)] = Value(
            op, site, module, clock.step, serial, tuple(inputs), shape, dtype, True, ref(result),
            began, ended,
        )  # fmt: skip
        log.recent.append(value)
        if log.retired:
            log.retired.pop()
        if module is not None and not module.training:
            value.evaluated = True
        if dtype is torch.float16 or not result.is_cpu:
            self._note_kind(value, result)
        if self._schedule.is_close:
            value.address = address_of(result)
        return value

    def add(
        self,
        op: Operator,
        where: Where,
        inputs: tuple[Value, ...],
        tensor: Tensor,
        taint: Taint | None = None,
        is_call: bool = True,
    ) -> Value:
        """Gives a tensor a new record, for a change that made no node."""
        value = self._by_id[id(tensor)] = self.describe(
            op, where, inputs, tensor, tensor.requires_grad, taint
        )
        value.address = address_of(tensor)
        self._note_kind(value, tensor)
        if is_call:
            self._log.add(value)
        return value

    def add_event(self, op: Operator, where: Where, inputs: tuple[Value, ...], tensor: Tensor) -> Value:
        """Records something done to a tensor that gives no new one. It is not the tensor's own record."""
        value = self.describe(op, where, inputs, tensor, requires_grad=False)
        value.no_grad = not torch.is_grad_enabled()
        self._log.add(value)
        return value

    def renew(self, old: Value, tensor: Tensor, source: Value) -> None:
        """Gives a tensor a new origin. `source` may come from the old record, which so must stay as it is."""
        self.made += 1
        value = self._by_id[id(tensor)] = replace(old, serial=self.made, inputs=(source,))
        self._log.add(value)

    def describe(
        self,
        op: Operator,
        where: Where,
        inputs: tuple[Value, ...],
        tensor: Tensor,
        requires_grad: bool,
        taint: Taint | None = None,
    ) -> Value:
        """A new record, not filed anywhere."""
        self.made = serial = self.made + 1
        step, shape, dtype = self._clock.step, shape_of(tensor), tensor.dtype
        return Value(op, *where, step, serial, inputs, shape, dtype, requires_grad, ref(tensor), taint=taint)

    def describe_step(self, before: Value, site: Site, step: int) -> Value:
        """A record of an optimizer step as the call that wrote one parameter."""
        self.made = serial = self.made + 1
        op, shape, dtype = operators.OPTIMIZER_STEP, before.shape, before.dtype
        return Value(op, site, None, step, serial, (), shape, dtype, False, before.ref, leaf=before.leaf)

    def describe_unseen(self, site: Site) -> Value:
        self.made += 1
        return Value(operators.OUTSIDE, site, None, 0, self.made, (), (), None, True, lambda: None)

    def end_round(self) -> None:
        if len(self._shapes) > MAX_SHAPES:
            self._shapes.clear()
        if self.made >= self._sweep_at:
            self._by_id = {key: value for key, value in self._by_id.items() if value.ref() is not None}
            self.leaves.forget_the_dead()
            self._sweep_at = self.made + len(self._by_id) + MIN_SWEEP_INTERVAL

    def _note_kind(self, value: Value, tensor: Tensor) -> None:
        if not tensor.is_cpu:
            value.device, self.saw_device = str(tensor.device), True
        if value.dtype is torch.float16:
            self.saw_float16 = True

    def _wrapped_by(self, tensor: Tensor) -> Value | None:
        """A function mode does not see `nn.Parameter(x)` or `Variable(x)`, but they share `x`'s memory."""
        is_parameter = type(tensor) is Parameter
        address = address_of(tensor) if is_parameter or self._schedule.is_close else 0
        for value in self._log.recent[:-65:-1] if address else ():
            if value.address == address:
                # Data from NumPy can land at the address of a tensor that has just been freed.
                is_alive = value.requires_grad and value.ref() is not None
                shares = tensor.requires_grad or is_parameter or is_alive
                return value if shares and value.shape == shape_of(tensor) and value.leaf is None else None
        return None


def tensor_of(value: Value) -> Tensor | None:
    tensor = value.ref()
    return tensor if isinstance(tensor, Tensor) and api.claim(tensor) else None


def _function_inputs(output: Value) -> tuple[Value, ...]:
    """The values from outside that went into the forward of a custom Function."""
    found: list[Value] = []
    seen, pending = {output}, [output]
    while pending:
        for value in pending.pop().inputs:
            if value not in seen:
                seen.add(value)
                inside = value.site.function_call is output.site.function_call and not value.requires_grad
                (pending if inside and value.inputs else found).append(value)
    return tuple(found)
