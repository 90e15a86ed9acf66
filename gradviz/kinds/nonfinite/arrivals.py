"""Non-finite values that were written where the tracer cannot see: by a collective call, or through NumPy."""

import math

from gradviz import operators
from gradviz.analysis import naming
from gradviz.kinds.nonfinite import causes
from gradviz.kinds.nonfinite.births import Birth
from gradviz.kinds.nonfinite.origins import Origin, Reason
from gradviz.model.facts import Damage
from gradviz.model.records import Taint, Value

_UNSEEN = (Origin.WRITTEN_UNSEEN, Origin.UNINITIALISED)


def mend_trail(damage: Damage) -> None:
    """Takes the trail back through a collective call, to this process's own values if it sent them."""
    _blame_unread_operand(damage.taint.trail()[0])
    arrival = damage.taint.trail()[0]
    if arrival.phase != "input" or causes.of_arrival(arrival) not in _UNSEEN:
        return
    if damage.backward is not None and (sent := _last_sent(arrival, damage.backward.recent)):
        arrival.parent, arrival.phase = sent, "forward"


def _blame_unread_operand(origin: Taint) -> None:
    """A functional collective's result cannot be read, so its first user seems to make the values."""
    for source in origin.value.inputs if origin.phase == "forward" else ():
        if source.total is None and causes.is_exchanged(source):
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


def may_be_received(birth: Birth, reason: Reason) -> bool:
    """Whether another rank could have sent the values. The tracer itself sees no collective call."""
    first = birth.trail[0]
    # FSDP copies other ranks' shards out of a buffer that a collective call has filled.
    files = [frame.file for frame in naming.place_of(first.value).library if frame.file != "torch/_ops.py"]
    if files and files[-1].startswith("torch/distributed/"):
        return True
    if "update" in (birth.phase, first.phase):  # after an all-reduce by hand, the optimizer meets them first
        arrived = causes.gradient_of(first)
        return bool(arrived and not math.isfinite((arrived.low or 0) if arrived.at is None else arrived.at))
    if first.phase == "backward":  # DDP reduces during backward, where no node is seen to make them
        is_unwatched = not first.exact or (first.sighting is not None and first.bad is None)
        return is_unwatched or operators.exchanges(first.value.op)
    return birth.phase == "input" and reason.origin in _UNSEEN
