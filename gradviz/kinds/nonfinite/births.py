"""Decides where a non-finite value was born."""

from typing import NamedTuple

from gradviz import operators
from gradviz.analysis import naming
from gradviz.kinds.nonfinite import paths
from gradviz.model.facts import BackwardPass, Damage
from gradviz.model.findings import Phase
from gradviz.model.operators import Trait
from gradviz.model.records import NO_NODE, Taint, Value

ENTRIES = (operators.OUTSIDE, operators.GRADIENT, operators.REWRAPPED)


class Birth(NamedTuple):
    """The stop to blame, the phase, and the whole trail, which may begin at a harmless mask."""

    stop: Taint
    phase: Phase
    trail: list[Taint]

    @property
    def call(self) -> Value:
        is_unseen = self.phase == "input" and self.stop.value.op in ENTRIES
        return self.stop.first_use if is_unseen and self.stop.first_use else self.stop.value


class Spoiled(NamedTuple):
    """What is kept of a `Damage`."""

    to: str
    names: tuple[str, ...]
    step: int


def of_damage(damage: Damage) -> Birth:
    trail = damage.taint.trail()
    origin = trail[0]
    turned = next((stop for stop in trail if stop.has_nan), origin)
    in_attention = turned.value.op.has(Trait.SOFTMAX, Trait.ATTENTION)
    if not origin.has_nan and (origin.written_out or (origin.phase == "input" and in_attention)):
        return Birth(turned, turned.phase, trail)
    if origin.phase == "forward":
        derivative = next((stop for stop in trail if stop.phase == "backward"), None)
        line = naming.place_of(origin.value).line
        if derivative is not None and naming.place_of(derivative.value).line == line:
            return Birth(derivative, "backward", trail)
        roots = damage.backward.roots if damage.backward else ()
        after_backward = any(root.serial < origin.value.serial for root in roots)
        if damage.to in ("parameter", "gradient") and after_backward and origin.value.first_node == NO_NODE:
            return Birth(origin, "update", trail)
    return Birth(origin, origin.phase, trail)


def selection_of(value: Value, backward: BackwardPass) -> Value | None:
    """A call soon after this one that picks some of its elements and leaves the others unused."""
    downstream = {value}
    for later in backward.recent:
        if later.serial > value.serial and len(downstream) < 8 and not downstream.isdisjoint(later.inputs):
            if later.op.has(Trait.SELECTS):
                return later
            downstream.add(later)
    return None


def healer(birth: Birth, damage: Damage) -> Value | None:
    forward = [stop for stop in birth.trail if stop.phase != "backward"]
    if len(forward) == len(birth.trail):
        return None
    own = birth.stop.value.taint
    source = forward[-1] if forward else own if own is not birth.stop else None
    return (source and paths.healer_of(source, damage)) or birth.stop.masked_by
