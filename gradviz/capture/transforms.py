"""Watches the calls inside `torch.func` transforms, for NaN and Inf alone.

Their tensors are wrappers that the rest of the trace never meets, so their records are kept apart.
"""

from collections import deque
from typing import Any

from torch import Tensor

from gradviz import operators
from gradviz.capture import measure, private
from gradviz.capture.finite import Call, ForwardCheck
from gradviz.capture.ledger import MAX_CALLS, Ledger
from gradviz.model.operators import Operator
from gradviz.model.records import Taint, Value

BLIND_SPOT = "Inside `torch.func` transforms, only NaN and Inf were looked for."


class TransformWatch:
    def __init__(self, ledger: Ledger, finite: ForwardCheck) -> None:
        self._ledger = ledger
        self._finite = finite
        self._calls: deque[Value] = deque(maxlen=MAX_CALLS)

    def note(self, op: Operator, call: Call, result: Any, first_node: int) -> None:
        ledger = self._ledger
        ledger.cannot_see(BLIND_SPOT)
        last_node = private.next_node_number()
        wrapped = [item for item in call.args if isinstance(item, Tensor)]
        with private.without_transforms():
            operands = list(map(private.unwrapped, wrapped))
            for item in result if isinstance(result, tuple) else (result,):
                if isinstance(item, Tensor) and item.dtype in measure.INEXACT:
                    tensor = private.unwrapped(item)
                    inputs = [
                        ledger.known(each) or self._record(operators.OUTSIDE, each) for each in operands
                    ]
                    value = self._record(op, tensor, *inputs)
                    if last_node > first_node:
                        value.first_node, value.last_node = first_node, last_node
                        self._calls.append(value)
                    self._check(value, tensor, call)
                    pairs = zip(wrapped, operands, strict=True)
                    if value.taint and any(a.dim() != b.dim() and b.shape != tensor.shape for a, b in pairs):
                        value.taint.samples = ()  # the batch axes of `vmap` do not line up

    def end_round(self) -> None:
        self._calls.clear()

    def call_behind(self, node_number: int) -> Value | None:
        return next((call for call in self._calls if call.first_node <= node_number < call.last_node), None)

    def _record(self, op: Operator, tensor: Tensor, *inputs: Value) -> Value:
        site, module = self._ledger.sites.current()
        return self._ledger.describe(op, site, module, inputs, tensor, requires_grad=True)

    def _check(self, value: Value, tensor: Tensor, call: Call) -> None:
        op, finite = value.op, self._finite
        is_gradient = op is operators.AUTOGRAD_GRAD
        can_spoil = is_gradient or op.creates_nonfinite or (op.fills and call.spells_nonfinite())
        if not can_spoil or not measure.reads_at_once(tensor):
            return
        value.total = measure.total(tensor)
        if not measure.is_bad(value.total):
            return
        if not is_gradient:
            # A wrapper cannot be copied out of its transform, so the call is not run again.
            finite.explain(value, tensor, Call(None, call.args, call.kwargs))
            finite.unseen = value.taint or finite.unseen
        elif (bad := measure.bad_elements(tensor)) and not (finite.unseen and finite.unseen.has_nan):
            finite.unseen = Taint(
                value, "backward", value.step, None, bad, bad.nan > 0, exact=False, node=op.name
            )
