"""Makes a call of torch's into an entry of the tape: its operands before it runs, and its results after."""

from typing import Any

from torch import Tensor

from gradviz.capture.record import Call, Where, tensors_in
from gradviz.capture.replay import modes
from gradviz.capture.replay.slots import Slots
from gradviz.capture.replay.tape import Op, Slot
from gradviz.model.operators import Operator, Trait


def begin(
    operator: Operator, call: Call, where: Where, has_grad: bool, slots: Slots
) -> tuple[Op, list[Tensor]]:
    """The entry, and the tensors that the call is given. Foreign if an argument cannot be kept."""
    tensors, reads = list[Tensor](), list[Slot]()
    args = slots.keep(call.args, tensors, reads)
    kwargs = {name: slots.keep(item, tensors, reads) for name, item in call.kwargs.items()}
    op = Op(call.func, operator, args, kwargs, reads, *where, has_grad, modes.autocast(reads))
    if operator.has(Trait.MAY_DRAW):
        op.random = modes.random_state(modes.device_of(reads))
    return op, tensors


def end(op: Op, tensors: list[Tensor], result: Any, written: list[Tensor], slots: Slots) -> None:
    op.packing = [isinstance(each, Tensor) for each in result] if isinstance(result, tuple | list) else None
    op.writes = [slots.add_written(each) for each in written]
    op.results = [
        None if any(each is operand for operand in tensors) else slots.add_result(each, tensors)
        for each in tensors_in([result])
    ]
