"""Writes the calls of the running step onto a tape."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.checkpoint import CheckpointFunction

from gradviz import operators
from gradviz.capture.clock import Clock
from gradviz.capture.compat import api, repeats
from gradviz.capture.record import (
    MAX_PRELUDE,
    Call,
    Leaves,
    Sequel,
    Sites,
    is_given_graph,
    is_write,
    passes_graph_on,
    tensors_in,
)
from gradviz.capture.replay import batches, budget, calls, hooks, passes, updates
from gradviz.capture.replay.functions import COMPILED, Functions
from gradviz.capture.replay.slots import Foreign, Origin, Origins, Slots
from gradviz.capture.replay.tape import Applied, Op, Tape, Unplayable
from gradviz.model.experiments import Batch
from gradviz.model.operators import Operator, Trait

T = TypeVar("T")
LARGE = 1 << 20


@dataclass(slots=True)
class _Level:
    """Where calls go now. With no `ops` they go nowhere. `grad` overrides the mode of a checkpoint.

    Directly inside a backward pass, `during` is its call.
    """

    ops: list[Op] | None
    applied: Applied | None = None
    grad: bool = False
    during: Op | None = None


@dataclass(eq=False)
class Recorder:
    """Each `before_` method announces a call, and may open a level, which `unwind` closes."""

    _clock: Clock
    _sites: Sites
    _leaves: Leaves
    _scopes: Callable[[], list[Any]]
    _on_tape: Callable[[Tape], None]

    def __post_init__(self) -> None:
        self._origins = Origins()
        self._levels: list[_Level] = []
        self._pending: Op | None = None
        self._begin(None)

    @property
    def depth(self) -> int:
        return len(self._levels)

    def unwind(self, depth: int) -> None:
        del self._levels[depth:]

    def safely(self, action: Callable[..., T], *args: Any) -> T | None:
        """Whatever goes wrong costs only the recording of this step."""
        try:
            return action(*args)
        except Exception as fault:
            old = self.tape
            self._begin(self.slots)
            if old.has_graph or self._levels or not isinstance(fault, Unplayable):
                self.tape.problem = str(fault) if isinstance(fault, Unplayable) else f"it gave {fault!r:.200}"
                self.tape.step, self.tape.has_pass, self.tape.has_stepped = (
                    old.step,
                    old.has_pass,
                    old.has_stepped,
                )
            return None

    def before_call(self, operator: Operator, call: Call) -> Sequel | None:
        where = self._sites.current()
        self._pending = self._pending if self._levels else None
        given = call.tensors()
        has_graph, is_computed = is_given_graph(given), passes_graph_on(operator)
        if (ops := self._ops(begins_step=has_graph and is_computed)) is None:
            return None
        written = call.written(operator) if is_write(operator, call) or operator.has(Trait.FLAG_ONLY) else []
        is_new = not any(map(self.slots.known, given))
        if operator.has(Trait.TO_PYTHON):
            self._lose_sight(not is_new, [])
            self._note_escapes(given)
            return None
        if not given or operator.operands == 0:
            return lambda result: self._note_made(
                result, Origin(where[0], None, operator.has(Trait.MAY_DRAW))
            )
        if written and is_new and (not has_graph or repeats.module_of(call.func) == "torch.nn.init"):
            return None
        if operator.has(Trait.PICKS_ROWS) and self._is_store(call.args):
            return lambda result: self._note_made(result, Origin(where[0], batches.picked(call.args)))
        self.tape.has_graph |= has_graph and is_computed
        if operator.has(Trait.RECURRENT) and given[0].is_cuda and _drops_out(call):
            self.tape.has_graph = True
            raise Unplayable("cuDNN's dropout has a random state that cannot be put back")
        try:
            if not repeats.is_repeatable(call.func):
                raise Foreign
            op, tensors = calls.begin(operator, call, where, self._has_grad(), self.slots)
        except Foreign:
            self._lose_sight(True, written)
            for level in self._levels:
                if level.applied:
                    level.applied.invocation = None
            return None
        self._pending = self._pending if self._levels else op

        def close(result: Any) -> None:
            self._close(op, tensors, result, written)
            if op.made:
                ops.append(op)
            elif type(result) in (int, float):
                self._note_escapes(tensors)
            if operator.has(Trait.PICKS_ROWS) and op.made and not has_graph:
                op.made[0].batch = batches.picked(call.args)

        return close

    def before_pass(self, operator: Operator, call: Call) -> Sequel | None:
        where = self._sites.current()
        ops, slots, is_top = self._ops(begins_step=False), self.slots, not self._levels
        self.tape.has_pass |= is_top
        self._levels.append(_Level(None))
        if ops is None:
            return None
        try:
            op, tensors = calls.begin(operator, call, where, self._has_grad(), self.slots)
        except Foreign:
            raise Unplayable("its backward pass was given something other than tensors") from None
        self._level.during = op
        op.roots = [slots.read(each) for each in tensors_in(call.args[:1])]
        after = None if operator is operators.AUTOGRAD_GRAD else passes.record(op, slots)
        if is_top:
            for leaf, slot in slots.leaves():
                if table := api.gradient_hooks(leaf)[0]:
                    self._attached[id(table)] = [slot], self._attached.get(id(table), ([], None))[1]
            self._pending = op
            self.tape.witnesses |= {slots.read(each): slots.copy(each) for each in tensors_in(call.args[:1])}
            if op.backward:
                self._note_variables()

        def close(result: Any) -> None:
            self._close(op, tensors, result, [])
            ops.append(op)
            if after:
                after()

        return close

    def before_apply(self, kind: type, args: tuple[Any, ...]) -> Sequel | None:
        where = self._sites.current()
        has_graph = is_given_graph(tensors_in(args))
        if (ops := self._ops(begins_step=has_graph)) is None:
            return None
        self.tape.has_graph |= has_graph
        if kind is CheckpointFunction:  # a replay need not save memory, and so plays it as ordinary calls
            self._levels.append(_Level(ops, grad=has_graph or self._level.grad))
            return None
        if kind.__name__ == COMPILED:
            self._levels.append(_Level(None))
            return self._functions.compiled(args)
        applied, close = self._functions.forward(kind, args, where, self._has_grad(), ops)
        self._levels.append(_Level(applied.forward, applied))
        return close

    def before_backward(self, node: Any, gradients: tuple[Any, ...]) -> Sequel | None:
        if not self._functions.is_on_tape(node) or not self._levels:
            self._levels.append(_Level(None))
            return None
        ops, close = self._functions.backward(node, gradients, self._level.during)
        self._levels.append(_Level(ops))
        return close

    def attach(self, key: int, tensors: list[Any]) -> None:
        """The hooks that go by this key will be given the gradients of these tensors."""
        if self._ops(begins_step=False) is not None:
            known = [self.slots.known(each) if isinstance(each, Tensor) else None for each in tensors]
            self._attached[key] = known, self._sites.current()[0]

    def before_hook(self, key: int, hook: Any, given: Any) -> Sequel | None:
        call, attached = self._level.during, self._attached.get(key)
        if call is None or attached is None or self.tape.problem is not None:
            return None
        self._levels.append(_Level(ops := list[Op]()))
        return hooks.record(call, self.slots, hook, attached, given, ops)

    def before_batch(self, iterator: Any) -> Sequel | None:
        """A batch is copied as data, however the loader made it, so that an experiment can change it."""
        is_open = self._ops(begins_step=True) is not None
        if is_open and not self._levels and not self.tape.has_graph and len(self.tape.ops) > MAX_PRELUDE:
            self._begin(self.slots)

        def close(result: Any) -> None:
            batch = batches.loaded(iterator)
            for tensor in batches.tensors_in_batch(result):
                self.slots.forget(tensor)
                self._origins.note(tensor, Origin(batch=batch))

        return close

    def before_step(self, optimizer: Optimizer) -> Sequel:
        states, site = updates.states_of(optimizer, self.tape, self.slots), self._sites.current()[0]

        def close(_: Any) -> None:
            self.tape.has_stepped, self.tape.step = True, min(self.tape.step, self._clock.step)
            self.tape.updates += updates.after_step(optimizer, states, self.slots, len(self.tape.ops), site)

        return close

    def batch_of(self, tensor: Tensor) -> Batch | None:
        return batches.behind(self.tape, self.slots.known(tensor))

    def note_error(self, error: Exception) -> None:
        """The call that was last announced has raised."""
        if (op := self._pending) is not None and not self._levels and self.tape.problem is None:
            op.error = f"{type(error).__name__}: {error}"
            self.tape.ops.append(op)

    def finish(self) -> None:
        """A step that ended before any backward has no loss, so its latest results are its witnesses."""
        if not self.tape.has_pass and self.tape.has_graph:
            self.safely(self._note_variables)
            self.safely(self._note_latest)
        self._hand_over()

    def _note_latest(self) -> None:
        written = {slot.memory for op in self.tape.ops for slot in op.writes}
        latest = [
            pair for pair in self.slots.alive() if pair[1].copy is None and pair[1].memory not in written
        ]
        latest.sort(key=lambda pair: pair[1].memory)
        self.tape.witnesses |= {slot: self.slots.copy(tensor) for tensor, slot in latest[-8:]}

    def _begin(self, earlier: Slots | None) -> None:
        self.tape = Tape(self._clock.step)
        self.slots: Slots = Slots(self.tape, self._origins, self._leaves, earlier)
        self._functions = Functions(self.tape, self.slots, self._origins)
        self._attached: dict[int, hooks.Attached] = {}
        self._pending = None

    def _hand_over(self) -> None:
        tape = self.tape
        self._begin(self.slots)
        self._on_tape(tape)

    @property
    def _level(self) -> _Level:
        return self._levels[-1] if self._levels else _Level(self.tape.ops)

    def _ops(self, begins_step: bool) -> list[Op] | None:
        """With no optimizer a step ends at its backward, but the update by hand still belongs to it."""
        if self._clock.step > self.tape.step and not self._levels and (begins_step or self.tape.has_stepped):
            self._hand_over()
        if len(self.tape.ops) > budget.MAX_OPS:
            raise Unplayable(f"it has over {budget.MAX_OPS:,} operations")
        return self._level.ops if self.tape.problem is None else None

    def _has_grad(self) -> bool:
        return torch.is_grad_enabled() or self._level.grad

    def _close(self, op: Op, tensors: list[Tensor], result: Any, written: list[Tensor]) -> None:
        self._pending = None if op is self._pending else self._pending
        calls.end(op, tensors, result, written, self.slots)

    def _is_store(self, args: tuple[Any, ...]) -> bool:
        """Whether a part is taken of so much data, such as a whole dataset, that only the part is copied."""
        store = args[0] if args else None
        if type(store) is not Tensor or store.requires_grad or budget.size_of(store) < LARGE:
            return False
        return self.slots.known(store) is None and self._origins.of(store).batch is None

    def _note_made(self, result: Any, origin: Origin) -> None:
        for tensor in tensors_in([result]):
            self._origins.note(tensor, origin)

    def _lose_sight(self, matters: bool, written: list[Tensor]) -> None:
        """What such a call gives or writes is copied when it is next used."""
        for level in self._levels if matters else ():
            if level.applied:
                level.applied.opaque = True
        for tensor in written:
            self.slots.forget(tensor)

    def _note_escapes(self, tensors: list[Tensor]) -> None:
        for slot in filter(None, map(self.slots.known, tensors)):
            self.tape.escapes.setdefault(slot, len(self.tape.ops))

    def _note_variables(self) -> None:
        for scope in reversed(self._scopes()):
            for name, item in list(scope.items()):
                if issubclass(type(item), Tensor) and (slot := self.slots.known(item)):
                    self.tape.variables[name] = slot


def _drops_out(recurrence: Call) -> bool:
    """Its only float is the rate of dropout, which is followed by whether it trains."""
    return any(type(rate) is float and rate > 0 and trains for rate, trains in pairwise(recurrence.args))
