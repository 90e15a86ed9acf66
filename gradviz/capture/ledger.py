"""The records of the tensors that a trace has seen, and how long they are kept."""

import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from gradviz import operators
from gradviz.capture import measure, private
from gradviz.capture.chains import grad_fn
from gradviz.capture.readings import Readings
from gradviz.capture.sites import COMPILED, Sites
from gradviz.model.facts import Fact
from gradviz.model.operators import Operator
from gradviz.model.records import NO_NODE, Leaf, ModuleRecord, Site, Value

KEPT_ROUNDS = 3
KEPT_CALLS = 2_000
MAX_CALLS = 100_000
MIN_SWEEP_INTERVAL = 256


class Ledger:
    """State that all the watchers share. A round is the stretch from one backward or step to the next.

    `updating` is set while an optimizer's own code runs.
    """

    def __init__(self, report: Callable[[Fact], None]) -> None:
        self.report = report
        self.sites = Sites(self.cannot_see)
        self.readings = Readings()
        self.values: dict[int, Value] = {}
        self.leaves: dict[int, Leaf] = {}
        self.recent: list[Value] = []
        self.rounds: deque[list[Value]] = deque()
        self.blind_spots: dict[str, None] = {}
        self.step = 0
        self.serial = 0
        self.sampled = True
        self.backward_depth = 0
        self.updating = False
        self.start_clock = self.boundary = private.next_node_number()
        self.step_clocks: deque[int] = deque([self.start_clock], maxlen=1024)
        self.retired: list[Value] = []
        self._kept = 0
        self._sweep_at = MIN_SWEEP_INTERVAL

    def cannot_see(self, sentence: str) -> None:
        self.blind_spots[sentence] = None

    def known(self, tensor: Tensor) -> Value | None:
        value = self.values.get(id(tensor))
        return value if value is not None and value.ref() is tensor else None

    def value_of(
        self, tensor: Tensor, site: Site, module: ModuleRecord | None = None, position: int = 0
    ) -> Value:
        """The tensor's record, made now if the tensor is new or has changed without a call."""
        old = self.values.get(id(tensor))
        if old is None or old.ref() is not tensor:
            old = None
        elif old.requires_grad == tensor.requires_grad:
            return old
        node = grad_fn(tensor)
        op, inputs = operators.OUTSIDE, tuple[Value, ...]()
        if isinstance(node, private.CustomNode):
            op = operators.custom_function(type(node).__name__.removesuffix("Backward"))
            if op.name == "CompiledFunction":
                self.cannot_see(COMPILED)
            if old is not None and old.site.function_call is not None:
                site, module, inputs = old.site.function_call, old.module, _function_inputs(old)
        elif old is not None:
            site, inputs, position = old.site, (old,) if node else (), old.index
        elif node is None and (wrapped := self._wrapped_by(tensor)):
            op, inputs = operators.REWRAPPED, (wrapped,)
            site = site if wrapped.requires_grad else wrapped.site
        elif node is not None and private.node_number(node) >= self.start_clock:
            self.cannot_see(
                "Some operations ran out of sight, in TorchScript, an extension or another thread."
            )
        value = self.add(op, site, module, inputs, tensor, is_new=False)
        value.index = position if op is operators.OUTSIDE else 0
        if old is not None:
            value.taint = old.taint
        if node is not None:
            value.first_node = private.node_number(node)
            value.last_node = value.first_node + 1
        elif value.requires_grad:
            value.leaf = self.leaf_of(tensor, module)
            value.leaf.site = value.leaf.site or site
        return value

    def add(
        self,
        op: Operator,
        site: Site,
        module: ModuleRecord | None,
        inputs: tuple[Value, ...],
        tensor: Tensor,
        is_new: bool = True,
    ) -> Value:
        value = self.describe(op, site, module, inputs, tensor, tensor.requires_grad)
        value.address = address_of(tensor)
        if not tensor.is_cpu:
            value.device = str(tensor.device)
        self.values[id(tensor)] = value
        if is_new or inputs:
            self.recent.append(value)
        return value

    def describe(
        self,
        op: Operator,
        site: Site,
        module: ModuleRecord | None,
        inputs: tuple[Value, ...],
        tensor: Tensor,
        requires_grad: bool,
    ) -> Value:
        """A new record, not yet filed anywhere."""
        self.serial += 1
        shape, ref = measure.shape_of(tensor), weakref.ref(tensor)
        return Value(
            op, site, module, self.step, self.serial, inputs, shape, tensor.dtype, requires_grad, ref
        )

    def renew(self, old: Value, tensor: Tensor, source: Value) -> None:
        """Gives a tensor a new origin. `source` may come from the old record, which so must stay as it is."""
        self.serial += 1
        value = self.values[id(tensor)] = replace(old, serial=self.serial, inputs=(source,))
        self.recent.append(value)

    def step_record(self, before: Value, site: Site, step: int) -> Value:
        """A record of an optimizer step as the call that wrote one parameter."""
        self.serial = serial = self.serial + 1
        op, shape, dtype = operators.OPTIMIZER_STEP, before.shape, before.dtype
        return Value(op, site, None, step, serial, (), shape, dtype, False, before.ref, leaf=before.leaf)

    def leaf_of(self, tensor: Tensor, module: ModuleRecord | None = None) -> Leaf:
        leaf = self.leaves.get(id(tensor))
        if leaf is None or leaf.alive() is not tensor:
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            leaf = Leaf(is_parameter, tensor.numel(), self.serial, alive=weakref.ref(tensor))
            self.leaves[id(tensor)] = leaf
        if module is not None and leaf.module is None:
            leaf.module = module
        return leaf

    def leaves_of(self, tensors: Iterable[Tensor]) -> dict[Leaf, Tensor]:
        found, known = {}, self.leaves.get
        for tensor in tensors:
            leaf = known(id(tensor))
            found[self.leaf_of(tensor) if leaf is None or leaf.alive() is not tensor else leaf] = tensor
        return found

    def kept_values(self) -> Iterable[Value]:
        for values in (*self.rounds, self.recent):
            yield from values

    def end_step(self) -> None:
        self.step += 1
        self.step_clocks.append(private.next_node_number())

    def reopen_step(self) -> None:
        self.step -= 1
        self.step_clocks.pop()

    def end_round(self) -> None:
        """Starts a new round, and cuts old records loose so that they can be freed.

        Links along which a gradient can flow stay: they live as long as the user's own graph.
        The recorder drops one `retired` record for each that it makes. With as many objects freed as
        made, Python's garbage collector is not set off, which would cost as much as the recording.
        """
        self.rounds.append(self.recent)
        self._kept += len(self.recent)
        self.recent, self.retired = [], []
        while self.rounds and (
            self._kept > MAX_CALLS
            or (len(self.rounds) > KEPT_ROUNDS and (self._kept > KEPT_CALLS or len(self.rounds) > KEPT_CALLS))
        ):
            retired = self.rounds.popleft()
            too_many = self._kept > MAX_CALLS
            self._kept -= len(retired)
            if not too_many:
                self.retired += retired
            for value in retired:
                if value.first_node == NO_NODE or too_many:
                    value.cut_loose()
        if self.serial >= self._sweep_at:
            self.values = {key: value for key, value in self.values.items() if value.ref() is not None}
            self.leaves = {key: leaf for key, leaf in self.leaves.items() if leaf.alive() is not None}
            self._sweep_at = self.serial + len(self.values) + MIN_SWEEP_INTERVAL

    def _wrapped_by(self, tensor: Tensor) -> Value | None:
        """A function mode does not see `nn.Parameter(x)` or `Variable(x)`, but they share `x`'s memory."""
        is_parameter = type(tensor) is torch.nn.Parameter
        address = address_of(tensor) if is_parameter or self.sampled else 0
        for value in self.recent[:-65:-1] if address else ():
            if value.address == address:
                # Data from NumPy can land at the address of a tensor that has just been freed.
                shares = (
                    tensor.requires_grad or is_parameter or (value.requires_grad and value.ref() is not None)
                )
                return (
                    value
                    if shares and value.shape == measure.shape_of(tensor) and value.leaf is None
                    else None
                )
        return None


def address_of(tensor: Tensor) -> int:
    try:
        return 0 if measure.has_own_dispatch(tensor) else private.data_address(tensor)
    except RuntimeError:
        return 0


def tensor_of(value: Value) -> Tensor | None:
    tensor = value.ref()
    return tensor if isinstance(tensor, Tensor) else None


def tensors_of(leaves: Iterable[Leaf]) -> dict[Leaf, Tensor]:
    """Those of the leaves that are alive."""
    alive: dict[Leaf, Any] = {leaf: tensor for leaf in leaves if (tensor := leaf.alive()) is not None}
    return alive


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
