"""Writes the calls of the running step onto a tape."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar
from weakref import ref

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.checkpoint import CheckpointFunction

from gradviz import operators
from gradviz.capture.clock import Clock
from gradviz.capture.compat import api, deep
from gradviz.capture.compat.chains import root_of
from gradviz.capture.record import Call, Leaves, Sites, Where, asks_to_write, tensors_in
from gradviz.capture.replay import batches, budget, hooks, invocations, modes, updates
from gradviz.capture.replay.slots import Foreign, Origin, Origins, Slots
from gradviz.capture.replay.tape import Applied, Backward, Compiled, Op, Pass, Slot, Tape, Unplayable
from gradviz.model.experiments import Batch
from gradviz.model.operators import Operator, Trait
from gradviz.source.syntax import location

T = TypeVar("T")
Sequel = Callable[[Any], None]
"""Is given the result of the call that was announced."""
MAX_PRELUDE = 2_000
MAX_OBSERVED = 16
LARGE = 1 << 20
_COMPILED = "CompiledFunction"
_NODE_KEY = "gradviz applied"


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
        given = tensors_in((*call.args, *call.kwargs.values()))
        has_graph = torch.is_grad_enabled() and any(each.requires_grad for each in given)
        is_computed = not operator.has(Trait.DETACHES, Trait.TO_PYTHON, Trait.SETS_REQUIRES_GRAD)
        if (ops := self._ops(begins_step=has_graph and is_computed)) is None:
            return None
        written = call.written(operator) if _writes(operator, call) else []
        is_new = not any(map(self.slots.known, given))
        if operator.has(Trait.TO_PYTHON):
            self._lose_sight(not is_new, [])
            self._note_escapes(given)
            return None
        if not given or operator.operands == 0:
            return lambda result: self._note_made(
                result, Origin(where[0], None, operator.has(Trait.MAY_DRAW))
            )
        if written and is_new and (not has_graph or _module_of(call.func) == "torch.nn.init"):
            return None
        if operator.has(Trait.PICKS_ROWS) and self._is_store(call.args):
            return lambda result: self._note_made(result, Origin(where[0], batches.picked(call.args)))
        self.tape.has_graph |= has_graph and is_computed
        try:
            if not _is_repeatable(call.func):
                raise Foreign
            op, tensors = self._open(operator, call, where)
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
            op, tensors = self._open(operator, call, where)
        except Foreign:
            raise Unplayable("its backward pass was given something other than tensors") from None
        self._level.during = op
        op.roots = [slots.read(each) for each in tensors_in(call.args[:1])]
        leaves = [] if operator is operators.AUTOGRAD_GRAD else slots.leaves()
        if operator is not operators.AUTOGRAD_GRAD:
            before = [None if leaf.grad is None else slots.read(leaf.grad) for leaf, _ in leaves]
            op.backward = Pass([slot for _, slot in leaves], before)
            op.reads += filter(None, before)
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
            if op.backward:
                found = [leaf.grad for leaf, _ in leaves]
                op.backward.after = [None if each is None else slots.add(each) for each in found]
                pairs = zip(op.backward.leaves, found, strict=True)
                dense = {slot: each for slot, each in pairs if each is not None and not each.is_sparse}
                op.backward.norms = {
                    slot: torch.linalg.vector_norm(each.detach()) for slot, each in dense.items()
                }

        return close

    def before_apply(self, kind: type, args: tuple[Any, ...]) -> Sequel | None:
        where = self._sites.current()
        has_graph = torch.is_grad_enabled() and any(each.requires_grad for each in tensors_in(args))
        ops, slots = self._ops(begins_step=has_graph), self.slots
        if ops is None:
            return None
        self.tape.has_graph |= has_graph
        if kind is CheckpointFunction:  # a replay need not save memory, and so plays it as ordinary calls
            self._levels.append(_Level(ops, grad=has_graph or self._level.grad))
            return None
        if kind.__name__ == _COMPILED:
            self._levels.append(_Level(None))
            return self._before_compiled(args)
        kept = tuple(slots.read(each) if isinstance(each, Tensor) else None for each in args)
        operator = operators.custom_function(kind.__name__)
        applied = Applied(invocations.record(kind, args, {}, slots))
        op = Op(None, operator, kept, {}, [*filter(None, kept)], *where, self._has_grad(), applied=applied)
        self._levels.append(_Level(applied.forward, applied))

        def close(result: Any) -> None:
            for each in result if isinstance(result, tuple) else (result,):
                source = self._output(each, args, applied) if isinstance(each, Tensor) else None
                applied.outputs.append(source)
                op.results.append(source and slots.add(each, source))
                if source and isinstance(node := root_of(each), api.CustomNode):
                    node.metadata[_NODE_KEY] = ref(applied), op.site, ref(self.tape)
            applied.invocation = applied.invocation if applied.opaque else None
            ops.append(op)

        return close

    def before_backward(self, node: Any, gradients: tuple[Any, ...]) -> Sequel | None:
        held, site, tape = node.metadata.get(_NODE_KEY, (lambda: None,) * 3)
        applied, slots = held(), self.slots
        if applied is None or tape() is not self.tape or not self._levels:
            name = type(node).__name__.removesuffix("Backward")
            if applied is None and name not in (CheckpointFunction.__name__, _COMPILED):
                self.tape.unseen_functions.add(name)
            self._levels.append(_Level(None))
            return None
        run = Backward(
            id(self._level.during),
            [slots.add(each) if isinstance(each, Tensor) else None for each in gradients],
        )
        self._levels.append(_Level(run.ops))
        key = type(node), location(site)
        is_observed = key not in self._observed and len(self._observed) < MAX_OBSERVED
        given = self._copies(gradients) if is_observed else None
        self._observed.update([key] * is_observed)

        def close(result: Any) -> None:
            returned = result if isinstance(result, tuple | list) else (result,)
            run.returned = [slots.read(each) if isinstance(each, Tensor) else None for each in returned]
            run.observed = None if given is None else (given, self._copies(returned))
            applied.backwards.append(run)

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
        self._observed: set[object] = set()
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

    def _open(self, operator: Operator, call: Call, where: Where) -> tuple[Op, list[Tensor]]:
        tensors, reads, keep = list[Tensor](), list[Slot](), self.slots.keep
        args = keep(call.args, tensors, reads)
        kwargs = {name: keep(item, tensors, reads) for name, item in call.kwargs.items()}
        op = Op(call.func, operator, args, kwargs, reads, *where, self._has_grad(), modes.autocast(reads))
        if operator.has(Trait.MAY_DRAW):
            op.random = modes.random_state(modes.device_of(reads))
        return op, tensors

    def _close(self, op: Op, tensors: list[Tensor], result: Any, written: list[Tensor]) -> None:
        self._pending = None if op is self._pending else self._pending
        op.packing = (
            [isinstance(each, Tensor) for each in result] if isinstance(result, tuple | list) else None
        )
        op.writes = [self.slots.add_written(each) for each in written]
        op.results = [
            None if any(each is operand for operand in tensors) else self.slots.add_result(each, tensors)
            for each in tensors_in([result])
        ]

    def _output(self, tensor: Tensor, args: tuple[Any, ...], applied: Applied) -> Slot:
        """`apply` makes a view of an operand that is returned as it is."""
        if slot := self.slots.known(tensor):
            return slot
        for each in tensors_in(args):
            if each.is_set_to(tensor):
                return self.slots.read(each)
        applied.opaque = applied.opaque or self._origins.of(tensor).site is None
        return self.slots.read(tensor)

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

    def _copies(self, items: Any) -> list[Tensor | None]:
        return [self.slots.copy(each) if isinstance(each, Tensor) else None for each in items]

    def _before_compiled(self, inputs: tuple[Any, ...]) -> Sequel | None:
        """A call with graph breaks comes here once for each graph."""
        if (found := deep.compiled_call()) is None:
            return None
        slots, calls = self.slots, self.tape.compiled
        new = invocations.record(*found, slots)
        if not calls or (calls[-1].invocation.target, calls[-1].invocation.reads) != (new.target, new.reads):
            calls.append(Compiled(new))
        call = calls[-1]
        call.inputs |= {slots.read(each): ref(each) for each in tensors_in(inputs)}
        return lambda result: call.results.extend(
            slots.read(each) for each in tensors_in([result]) if each.requires_grad
        )


def _writes(operator: Operator, call: Call) -> bool:
    is_assigned = operator is operators.SET_DATA or operator.has(Trait.FLAG_ONLY)
    return operator.in_place or is_assigned or bool(call.kwargs and asks_to_write(operator, call.kwargs))


def _module_of(func: Any) -> str:
    """Torch's own methods and attributes, which are written in C, name no module."""
    return getattr(func, "__module__", None) or "torch"


def _is_repeatable(func: Any) -> bool:
    module = _module_of(func)
    is_torchs = module.partition(".")[0] == "torch" and not module.startswith(deep.NEVER_REPEATED)
    return is_torchs or module in deep.PURE_OPERATORS
