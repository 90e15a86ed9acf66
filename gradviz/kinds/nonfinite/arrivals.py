"""Non-finite values that turn up in a tensor although no traced call made them.

They came with the data, or lay in uninitialised memory, or were written where the tracer cannot see: by a
collective call, or by NumPy through shared memory.
"""

import math

from gradviz import operators
from gradviz.analysis.words import Reason
from gradviz.model.facts import Damage
from gradviz.model.records import NO_NODE, Taint, Value

_ENTRIES = (operators.OUTSIDE, operators.GRADIENT, operators.REWRAPPED)
_COLLECTIVES = ("distributed_c10d.py", "_functional_collectives.py")
UNINITIALISED = Reason(
    "uninitialised", "its memory was never initialised", "fill all of it first, or make it with `torch.zeros`"
)
WRITTEN_UNSEEN = Reason(
    "unseen",
    "it was written out of sight, as by a collective call or through NumPy",
    "check what is sent or copied into it; after a collective call, look at the other ranks",
)
UNTRACED = Reason(
    "untraced",
    "it was made by code that was not traced, such as compiled or scripted code",
    "run that code once as plain Python inside the trace, to see the line",
)


def reason(arrival: Taint) -> Reason:
    value = arrival.value
    if _is_exchanged(value):
        return WRITTEN_UNSEEN
    if _is_uninitialised(value):
        return UNINITIALISED
    if value.leaf is not None and value.leaf.is_parameter:
        since = "no traced operation put it there" if arrival.step else "it did when the trace began"
        cure = (
            "make the model and the optimizer again, or load a checkpoint, "
            "and trace from the start to see the birth"
        )
        return Reason("weights", since, cure)
    is_opaque = value.op is operators.OUTSIDE or (value.op.family == "custom function" and not value.inputs)
    if is_opaque and value.first_node != NO_NODE:
        return UNTRACED
    if _is_data(value):
        cure = "drop or fill in those entries before any computation uses them"
        return Reason("data", "it came in with the data", cure)
    return WRITTEN_UNSEEN


def mend_trail(damage: Damage) -> None:
    """Takes the trail back through a collective call, to this process's own values if it sent them."""
    _blame_unread_operand(damage.taint.trail()[0])
    arrival = damage.taint.trail()[0]
    if arrival.phase != "input" or reason(arrival) not in (WRITTEN_UNSEEN, UNINITIALISED):
        return
    if damage.backward is not None and (sent := _last_sent(arrival, damage.backward.recent)):
        arrival.parent, arrival.phase = sent, "forward"


def _blame_unread_operand(origin: Taint) -> None:
    """A functional collective's result cannot be read, so its first user seems to make the values."""
    for source in origin.value.inputs if origin.phase == "forward" else ():
        if source.total is None and _is_exchanged(source):
            origin.parent = Taint(
                source, "input", origin.step, has_nan=origin.has_nan, first_use=origin.value
            )
            return


def _last_sent(arrival: Taint, calls: list[Value]) -> Taint | None:
    """The latest non-finite values before an arrival, unless they are a mask or a call healed them."""
    used = arrival.first_use or arrival.value
    earlier = (value.taint for value in reversed(calls) if value.taint and value.serial < used.serial)
    sent = next((taint for taint in earlier if arrival not in taint.trail()), None)
    if sent is None or sent.healed_by or sent.written_out or (sent.has_nan and not arrival.has_nan):
        return None
    return sent


def _is_exchanged(value: Value) -> bool:
    return any(frame.code.co_filename.endswith(_COLLECTIVES) for frame in value.site.library)


def _is_uninitialised(value: Value) -> bool:
    return any(
        source.op.family in operators.UNINITIALISED and math.prod(source.shape)
        for source in (value, *value.inputs)
    )


def _is_data(value: Value) -> bool:
    """`torch.load` and a data loader's workers give an empty tensor a storage that is already filled."""
    unpickled = value.op.family in operators.UNINITIALISED or value.op.family == "set"
    return unpickled or value.op in _ENTRIES or value.op.family in operators.FROM_PYTHON
