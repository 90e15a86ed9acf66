"""Hears of each call, backward pass and update, and writes their fingerprints on the step's sheet."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec.structs import replace
from torch import Tensor
from torch.nn import Parameter
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from gradviz import operators
from gradviz.capture.clock import Clock
from gradviz.capture.compat import api
from gradviz.capture.compat.chains import grad_fn
from gradviz.capture.fingerprints import prints
from gradviz.capture.fingerprints.sheet import Lasting, Sheet
from gradviz.capture.measure.layout import dtype_name, shape_of
from gradviz.capture.outlet import Outlet
from gradviz.capture.record import (
    MAX_PRELUDE,
    Call,
    Sequel,
    Sites,
    Values,
    Where,
    describe_group,
    groups_of,
    is_given_graph,
    is_write,
    parameters_in,
    passes_graph_on,
    spelled,
    tensors_in,
)
from gradviz.model.fingerprints import DETAILED_STEPS, UNKNOWN, Entry, Role
from gradviz.model.operators import Operator, Trait
from gradviz.model.records import Value
from gradviz.source import packages

MAX_DETAILED_ENTRIES = 220_000
"""In all steps together. Their prints fill the room that a saved trace has for them."""
LARGE = 2**16
_NO_EFFECT = ("inplace", "foreach", "fused", "capturable", "differentiable", "initial_lr", "requires_grad")


@dataclass(eq=False)
class Printer:
    """Each `before_` method may return a sequel for the call's result. Calls are ignored while it `is_muted`.

    `shield` runs an action of gradviz's own from inside backward.
    """

    _clock: Clock
    _outlet: Outlet
    _sites: Sites
    _values: Values
    _shield: Callable[..., Any]

    def __post_init__(self) -> None:
        self.is_muted = False
        self._is_broken = self._has_begun = False
        self._loss = UNKNOWN
        self._lasting, self._hooks, self._spent = Lasting(), list[Any](), 0
        self._begin(None)

    def safely(self, action: Callable[..., Any], *args: Any) -> Any:
        try:
            return None if self._is_broken else action(*args)
        except Exception as fault:
            self._is_broken = True
            self._outlet.cannot_see(
                f"From step {self._sheet.step} on, no fingerprints were kept: {fault!r:.200}."
            )
            return None

    def before_call(self, op: Operator, call: Call) -> Sequel | None:
        if self.is_muted or op.has(Trait.TO_PYTHON):
            return None
        where = self._sites.current()
        given = [each for each in call.tensors() if not is_lazy(each)]
        written = call.written(op) if is_write(op, call) else []
        if op.has(Trait.UNINITIALISED):
            return self._note_unset
        if not self._takes_part(op, where, given, written):
            return partial(self._note_written, op, written)
        given = given[: op.operands]
        is_learned = any(map(self._sheet.holds_learned, given))
        if not is_learned and not self._sheet.is_detailed:
            return partial(self._note_written, op, written)
        operands = self._sheet, self._read_all(op, where, given)
        return partial(self._after_call, op, call, where, given, operands, written)

    def before_apply(self, kind: type, args: tuple[Any, ...]) -> Sequel | None:
        return self.before_call(operators.custom_function(kind.__name__), Call(None, args, {}))

    def before_pass(self, op: Operator, call: Call) -> Sequel | None:
        if self.is_muted:
            return None
        self.is_muted = True
        where, sheet, losses = self._sites.current(), self._sheet, list[int]()
        for root in tensors_in(call.args[:1]):
            value, known = self._describe(where, root, 0), sheet.known(root)
            index = self._read(op, where, root, 0)
            given = (at for at, entry in enumerate(sheet.entries) if entry.role <= Role.INPUT)
            losses.append(
                sheet.add_tensor(root, Role.LOSS, value, (index, *(given if index == UNKNOWN else ())))
            )
            sheet.file(root, known.entry if known else index)
        self._loss = losses[0] if losses and op is not operators.AUTOGRAD_GRAD else UNKNOWN
        return partial(self._after_pass, op, where, tuple(losses))

    def before_batch(self, _: object) -> None:
        """How a loader makes its batch is not compared, since workers would do that out of sight."""
        if not self.is_muted:
            self._turn(runs_model=False, is_learned=False)
            self.is_muted = True

    def after_step(self, optimizer: Optimizer) -> None:
        sheet, where = self._sheet, (self._sites.current()[0], None)
        sheet.step, self._has_updated = min(sheet.step, self._clock.step), True
        for group in groups_of(optimizer):
            arguments = _joined({"type": type(optimizer).__name__} | describe_group(group))
            for parameter in parameters_in([group]):
                if parameter.grad is not None:
                    before = sheet.known(parameter)
                    value = self._of_leaf(operators.OPTIMIZER_STEP, where, parameter)
                    gradient = sheet.read(parameter.grad, lambda _: value)  # noqa: B023 (called at once)
                    operands = before.entry if before else UNKNOWN, gradient
                    index = sheet.add_tensor(parameter, Role.UPDATE, value, operands, arguments)
                    sheet.keep_print(parameter, index)
                    self._promote(id(parameter))

    def finish(self) -> None:
        self.safely(self._hand_over)

    def unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _begin(self, previous: Sheet | None) -> None:
        is_detailed = self._clock.step < DETAILED_STEPS and self._spent < MAX_DETAILED_ENTRIES
        self._sheet = Sheet(self._clock.step, is_detailed, self._lasting, previous)
        self._has_updated = False

    def _hand_over(self) -> None:
        sheet = self._sheet
        self.unhook()
        self._spent += len(sheet.entries)
        self._begin(sheet)
        kept = self._lasting.prints
        self._lasting.prints = {key: each for key, each in kept.items() if each[0]() is not None}
        if any(entry.is_learned for entry in sheet.entries):
            self._outlet.report(sheet.fact())

    def _turn(self, runs_model: bool, is_learned: bool) -> None:
        """Writes to parameters still belong to the step that has just ended, as an update by hand does."""
        is_over = runs_model or (self._has_updated and not is_learned)
        if is_over and self._clock.step > self._sheet.step:
            self._hand_over()

    def _takes_part(self, op: Operator, where: Where, given: list[Tensor], written: list[Tensor]) -> bool:
        """Until a model first runs, only the making of data does: parameters count as they are by then."""
        has_graph = passes_graph_on(op) and is_given_graph(given)
        is_learned = any(map(self._sheet.holds_learned, given))
        self._turn(has_graph or bool(where[1]), is_learned)
        if not self._has_begun:
            is_building = where[0].is_in_constructor
            self._has_begun = is_learned and (bool(where[1]) or has_graph) and not is_building and not written
            if not self._has_begun:
                if len(self._sheet.entries) > MAX_PRELUDE:
                    self._begin(None)
                return not is_learned and not is_building and all(map(self._sheet.known, written))
        return True

    def _read_all(self, op: Operator, where: Where, given: list[Tensor]) -> list[int]:
        return [self._read(op, where, each, position) for position, each in enumerate(given)]

    def _read(self, op: Operator, where: Where, tensor: Tensor, position: int) -> int:
        sheet = self._sheet
        is_store = not position and op.has(Trait.PICKS_ROWS) and not sheet.holds_learned(tensor)
        if is_store and tensor.numel() > LARGE and not sheet.known(tensor):
            # A whole dataset is not read for each batch.
            entry = Entry(Role.INPUT, (), shape_of(tensor), dtype_name(tensor.dtype))
            return sheet.add(entry, self._describe(where, tensor, 0), None)
        index = first = sheet.read(tensor, partial(self._describe, where, position=position))
        if where[1] and not sheet.is_learned(index):
            while sheet.values[first].op.has(Trait.CAST) and sheet.entries[first].operands:
                first = sheet.entries[first].operands[0]
            # A model has better names for its batch than the library that fetched it.
            met = sheet.values[first]
            if met.op is operators.OUTSIDE and met.module is None and packages.is_beneath(met.site):
                sheet.values[first] = replace(_record(operators.OUTSIDE, where), index=position)
        return index

    def _describe(self, where: Where, tensor: Tensor, position: int) -> Value:
        """An operand at this use, unless an earlier step's call made it. No record is filed."""
        known = self._values.known(tensor)
        if isinstance(tensor, Parameter) or (tensor.requires_grad and tensor.is_leaf):
            return replace(self._of_leaf(operators.OUTSIDE, where, tensor), index=position)
        if known is not None and known.op is not operators.OUTSIDE and not _is_loaded(known):
            return known
        return replace(_record(operators.OUTSIDE, where), index=position, names=known.names if known else ())

    def _of_leaf(self, op: Operator, where: Where, tensor: Tensor) -> Value:
        return replace(_record(op, where), leaf=self._values.leaves.leaf_of(tensor))

    def _after_call(
        self, op: Operator, call: Call, where: Where, given: list[Tensor], read: tuple[Sheet, list[int]],
        written: list[Tensor], result: Any,
    ) -> None:  # fmt: skip
        sheet, arguments = self._sheet, _arguments(op, call)
        # A call inside a custom Function can begin the next step's sheet.
        operands = read[1] if read[0] is sheet else self._read_all(op, where, given)
        self._note_written(op, written, result)
        fresh = [each for each in tensors_in([result]) if not any(each is operand for operand in given)]
        results = written or fresh
        # A foreach call makes each result from its own operands.
        count = len(results) if call.args and len(tensors_in(call.args[0])) == len(results) else 1
        for position, tensor in enumerate(results):
            own = operands[position % count :: count] if len(operands) % count == 0 else operands
            if op.has(Trait.CUSTOM) and (inner := sheet.known(tensor)):
                own = [*own, inner.entry]
            role, owner = sheet.owners.get(api.storage_id(tensor), _NO_OWNER) if written else _NO_OWNER
            if role is Role.RESULT and not sheet.is_detailed:
                sheet.file(tensor, UNKNOWN)
                continue
            value = replace(_record(op, where), index=position)
            value.leaf = sheet.values[sheet.leaves[owner][1]].leaf if owner else None
            index = sheet.add_tensor(tensor, role, value, tuple(own), arguments)
            if written:
                sheet.note_write(tensor, index)
            if role is Role.UPDATE and not op.has(Trait.SETS_REQUIRES_GRAD):
                self._has_updated = True
                self._promote(owner)
            elif index != UNKNOWN and tensor.requires_grad and not (written and api.base(tensor) is not None):
                self._hook(tensor, index)

    def _promote(self, leaf: int) -> None:
        if leaf in self._sheet.leaves:
            entry = self._sheet.entries[self._sheet.leaves[leaf][1]]
            entry.role, entry.operands = Role.PARAMETER, ()

    def _note_unset(self, result: Any) -> None:
        if type(result) is Tensor and api.storage_id(result):
            self._lasting.unset.add(result.untyped_storage())

    def _note_written(self, op: Operator, written: list[Tensor], _: object) -> None:
        """A write through `.data` leaves a parameter's version as it was."""
        lasting = self._lasting
        for tensor in written:
            if lasting.is_unset(tensor) and not op.has(Trait.WRITES_BY_INDEX) and _fills_storage(tensor):
                lasting.unset.discard(tensor.untyped_storage())
            owner = self._sheet.owners.get(api.storage_id(tensor), _NO_OWNER)[1]
            lasting.prints.pop(owner, None)
            lasting.prints.pop(id(tensor), None)

    def _hook(self, tensor: Tensor, index: int) -> None:
        if (node := grad_fn(tensor)) is not None:
            found, entry, output = self._sheet.prints, self._sheet.entries[index], tensor.output_nr

            def note(gradients: tuple[Tensor | None, ...]) -> None:
                if entry.backward == UNKNOWN != self._loss and (gradient := gradients[output]) is not None:
                    entry.backward = self._loss
                    found[2 * index + 1] = self._shield(self.safely, prints.take, gradient)

            self._hooks.append(node.register_prehook(note))

    def _after_pass(self, op: Operator, where: Where, losses: tuple[int, ...], result: Any) -> None:
        sheet = self._sheet
        for position, gradient in enumerate(tensors_in([result])):
            sheet.add_tensor(gradient, Role.GRADIENT, replace(_record(op, where), index=position), losses)
        for key, (held, index) in sheet.leaves.items() if op is not operators.AUTOGRAD_GRAD else ():
            if (leaf := held()) is None or not leaf.is_leaf:
                continue
            value, first = replace(sheet.values[index], op=operators.GRADIENT), sheet.entries[index]
            if leaf.grad is None:
                sheet.add(
                    Entry(Role.GRADIENT, losses, first.shape, first.dtype, "", True), value, prints.ZEROS
                )
            else:
                sheet.add_tensor(leaf.grad, Role.GRADIENT, value, losses)
                sheet.note_owner(leaf.grad, Role.GRADIENT, key)


_NO_OWNER = Role.RESULT, 0


def _record(op: Operator, where: Where) -> Value:
    return Value(op, *where, 0, 0, (), (), None, False, _nothing)


def _is_loaded(value: Value) -> bool:
    return any(name.endswith(".__next__") for name in value.site.wrappers)


def _fills_storage(tensor: Tensor) -> bool:
    return tensor.numel() * tensor.element_size() >= tensor.untyped_storage().nbytes()


def _nothing() -> None:
    return None


def _arguments(op: Operator, call: Call) -> str:
    if op.has(Trait.CAST, Trait.FROM_PYTHON):
        return ""
    named = {name: spelled(item) for name, item in call.kwargs.items() if item is not None}
    texts = [*(spelled(item) for item in call.args if item is not None), _joined(named)]
    return ", ".join(filter(None, texts))


def _joined(settings: dict[str, str] | dict[str, str | None]) -> str:
    return ", ".join(f"{name}={text}" for name, text in settings.items() if text and name not in _NO_EFFECT)
