"""A recorded step: its calls in order, and copies of the tensors that came from outside it.

Nothing here points back at what holds it, so a tape's copies are freed as soon as it is dropped.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradviz.model.experiments import Batch
from gradviz.model.operators import Operator
from gradviz.model.records import Leaf, ModuleRecord, Site, Value


class Unplayable(Exception):
    """A step cannot be recorded or played again. The text says why, to follow a colon."""


@dataclass(slots=True, eq=False)
class Slot:
    """One state of one tensor. Slots with the same `memory` share a storage.

    A tensor from outside the step has a `copy`, and `original` is a weak reference to it. It is `unseen`
    if it came with a graph, and was `made_at` a site if a call made it from nothing, as `is_noise` is.
    One that a call wrote to has the state `before`. One that is copied anew, in this step or the next,
    `was` the slot with that id.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    memory: int
    copy: Tensor | None = None
    original: Callable[[], Tensor | None] | None = None
    leaf: Leaf | None = None
    is_parameter: bool = False
    unseen: bool = False
    made_at: Site | None = None
    is_noise: bool = False
    batch: Batch | None = None
    before: "Slot | None" = None
    was: int | None = None


@dataclass(slots=True, eq=False)
class Drawn:
    """The state of a generator, which stands for it among a call's arguments."""

    device: torch.device
    state: Tensor


@dataclass(slots=True, eq=False)
class Backward:
    """One run of a hook or of a custom Function's `backward`, `during` the pass with that id.

    `observed` has copies of what it really got and gave, if any.
    """

    during: int
    given: list[Slot | None]
    ops: list["Op"] = field(default_factory=list)
    returned: list[Slot | None] = field(default_factory=list)
    observed: tuple[list[Tensor | None], list[Tensor | None]] | None = None


@dataclass(slots=True, eq=False)
class Hook:
    """It changed the gradient of `slot`."""

    slot: Slot
    run: Backward
    name: str
    site: Site
    returns_nothing: bool


@dataclass(slots=True, eq=False)
class Invocation:
    """A call of the user's code, with slots for its tensors and weak references for other objects."""

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    reads: list[Slot]
    random: Drawn
    autocast: tuple[str, torch.dtype] | None


@dataclass(slots=True, eq=False, weakref_slot=True)
class Applied:
    """A custom Function, as the calls that it made. It is `opaque` if it also computed outside torch.

    Then it keeps its `invocation`, unless it made a call that must not be repeated.
    """

    invocation: Invocation | None = None
    forward: list["Op"] = field(default_factory=list)
    outputs: list[Slot | None] = field(default_factory=list)
    backwards: list[Backward] = field(default_factory=list)
    opaque: bool = False


@dataclass(slots=True, eq=False)
class Pass:
    """A call of `backward`: each leaf's `.grad` before and after it, and the real norms of the latter."""

    leaves: list[Slot]
    before: list[Slot | None]
    after: list[Slot | None] = field(default_factory=list)
    norms: dict[Slot, Tensor] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class Op:
    """A call, with slots in place of its tensors. `results` are None where it returned an operand.

    `roots` are what a call of `backward` or `autograd.grad` differentiates, and `hooks` ran in it.
    `error` is what it raised. If it gave a tuple or a list, `packing` says which items were tensors.
    """

    func: Any
    operator: Operator
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    reads: list[Slot]
    site: Site
    module: ModuleRecord | None
    grad: bool
    autocast: tuple[str, torch.dtype] | None = None
    random: Drawn | None = None
    results: list[Slot | None] = field(default_factory=list)
    writes: list[Slot] = field(default_factory=list)
    roots: list[Slot] = field(default_factory=list)
    applied: Applied | None = None
    backward: Pass | None = None
    hooks: list[Hook] = field(default_factory=list)
    packing: list[bool] | None = None
    error: str | None = None

    @property
    def made(self) -> list[Slot]:
        gradients = self.backward.after if self.backward else ()
        return [slot for slot in (*self.results, *self.writes, *gradients) if slot is not None]

    def describe(self, step: int) -> Value:
        """A record by which a finding can name this call."""
        slot = next(iter([*self.made, *self.reads]), None)
        shape, dtype = (slot.shape, slot.dtype) if slot else ((), None)
        return Value(self.operator, self.site, self.module, step, 0, (), shape, dtype, False, lambda: None)


@dataclass(slots=True, eq=False)
class Stepped:
    """What one of torch's optimizers had of one parameter when it stepped, `at` this many calls."""

    at: int
    site: Site
    kind: type
    settings: dict[str, Any]
    parameter: Slot
    gradient: Slot
    state: dict[str, Any]


@dataclass(slots=True, eq=False)
class Compiled:
    """A call of compiled code. `inputs` are the tensors that its graphs were given, and `results` theirs."""

    invocation: Invocation
    inputs: dict[Slot, Callable[[], Tensor | None]] = field(default_factory=dict)
    results: list[Slot] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Trial:
    """An experiment in small, for export: the calls from a `seed` to some `results`, around the `blamed` one.

    It changes the seed at this `index` of an `axis` or, given a `result_axis`, from there on. With no axis it
    takes a finite difference, of the results times the `extra` tensors. The seed may have a `hook`.
    """

    kind: str
    blamed: Op
    ops: list[Op]
    seed: Slot
    results: list[Slot]
    axis: int | None = None
    index: int = 0
    result_axis: int | None = None
    extra: dict[str, Tensor] = field(default_factory=dict)
    hook: Hook | None = None


@dataclass(eq=False)
class Tape:
    """`witnesses` are copies of real results, against which a replay is checked.

    `size` counts the bytes of the copies, and `work` those of the tensors that a replay makes.
    `escapes` has the tensors that became Python's numbers, with how many calls had been made by then.
    `eager` is the compiled call that made NaN, with a tape of it run eagerly.
    A tape with a `problem` holds nothing else.
    """

    step: int
    ops: list[Op] = field(default_factory=list)
    witnesses: dict[Slot, Tensor] = field(default_factory=dict)
    updates: list[Stepped] = field(default_factory=list)
    compiled: list[Compiled] = field(default_factory=list)
    eager: "tuple[Compiled, Tape] | None" = None
    trials: list[Trial] = field(default_factory=list)
    unseen_functions: set[str] = field(default_factory=set)
    escapes: dict[Slot, int] = field(default_factory=dict)
    variables: dict[str, Slot] = field(default_factory=dict)
    size: int = 0
    work: int = 0
    has_graph: bool = False
    has_pass: bool = False
    has_stepped: bool = False
    problem: str | None = None

    def passes(self) -> list[Op]:
        """The calls of `backward` or, in a step without any, those of `autograd.grad`."""
        calls = [op for op in self.ops if op.roots]
        return [op for op in calls if op.backward] or calls

    def completed(self) -> list[Op]:
        return [op for op in self.passes() if op.error is None]


def needed(ops: Sequence[Op], slots: Iterable[Slot] = (), calls: Iterable[Op] = ()) -> list[Op]:
    """The calls that these slots and calls depend on, through operands or through writes to their memory."""
    wanted, chosen, kept = set(slots), set(calls), []
    memories = {slot.memory for slot in wanted}
    for op in reversed(ops):
        inner = [each for each in nested([op]) if each is op or not each.backward]
        writes = (slot.memory for each in inner for slot in each.writes)
        made = (slot for each in inner for slot in each.made)
        if op in chosen or not wanted.isdisjoint(made) or not memories.isdisjoint(writes):
            kept.append(op)
            reads = reads_of(op)
            wanted.update(reads)
            memories.update(slot.memory for slot in reads)
    return kept[::-1]


def reads_of(op: Op) -> list[Slot]:
    if op.applied is None and not op.hooks:
        return op.reads
    returned = op.applied.outputs if op.applied else [slot for hook in op.hooks for slot in hook.run.returned]
    return [*(slot for each in nested([op]) for slot in each.reads), *filter(None, returned)]


def runs_of(op: Op) -> list[Backward]:
    return op.applied.backwards if op.applied else [hook.run for hook in op.hooks]


def nested(ops: Iterable[Op]) -> Iterator[Op]:
    """These calls, and those inside their custom Functions and hooks."""
    for op in ops:
        yield op
        if op.applied or op.hooks:
            yield from nested(op.applied.forward if op.applied else ())
            for run in runs_of(op):
                yield from nested(run.ops)


def fill(item: Any, replace: Callable[[Any], Any]) -> Any:
    """Arguments with each slot and generator replaced."""
    kind = type(item)
    if kind is Slot or kind is Drawn:
        return replace(item)
    if kind is tuple or kind is list:
        return kind([fill(each, replace) for each in item])
    if kind is dict:
        return {name: fill(each, replace) for name, each in item.items()}
    return slice(*fill((item.start, item.stop, item.step), replace)) if kind is slice else item
