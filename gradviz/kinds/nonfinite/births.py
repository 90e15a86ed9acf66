"""Decides where a non-finite value was born, and describes what was seen there."""

from typing import NamedTuple

from gradviz import operators
from gradviz.analysis import naming, words
from gradviz.kinds.nonfinite import paths
from gradviz.model.facts import BackwardPass, Damage, LossCall
from gradviz.model.findings import Phase
from gradviz.model.records import NO_NODE, Sample, Taint, Value

_SELECTIONS = ("where", "masked_fill", "getitem", "masked_select", "nan_to_num")


class Birth(NamedTuple):
    """The stop to blame, the phase, and the whole trail, which may begin at a harmless mask."""

    stop: Taint
    phase: Phase
    trail: list[Taint]

    @property
    def call(self) -> Value:
        origin = self.stop.value
        unseen = origin.op in (operators.OUTSIDE, operators.GRADIENT, operators.REWRAPPED)
        return self.stop.first_use if self.phase == "input" and unseen and self.stop.first_use else origin


def of_damage(damage: Damage) -> Birth:
    trail = damage.taint.trail()
    origin = trail[0]
    turned = next((stop for stop in trail if stop.has_nan), origin)
    in_attention = turned.value.op.family in operators.SOFTMAXES | operators.ATTENTION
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
            if later.op.family in _SELECTIONS:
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


def evidence(birth: Birth) -> list[str]:
    stop, notes = birth.stop, []
    if (bad := stop.bad) is not None:
        kinds = " and ".join(
            f"{count:,} {kind}" for count, kind in ((bad.nan, "NaN"), (bad.inf, "Inf")) if count
        )
        tensor = (
            "the gradient" if stop.node else "the result" if birth.phase != "input" else _first_seen(birth)
        )
        tensor = (
            words.code(stop.value.leaf.name)
            if birth.phase == "update" and stop.value.leaf and stop.value.leaf.name
            else tensor
        )
        if bad.size > 1:
            where = f"among {bad.size:,} elements, the first at index {list(bad.index)}"
            notes.append(f"in step {stop.step}, {tensor} has {kinds} {where}")
    for exact, lead in (
        (True, "at that index" if bad and bad.size > 1 else "there"),
        (False, "its operands"),
    ):
        shown = [
            sample for sample in stop.samples if (sample.at is not None) == exact and _tells(sample, stop)
        ]
        values = [
            f"{paths.operand_name(stop, s)} is {value}" for s in shown if (value := paths.operand_value(s))
        ]
        notes += [f"{lead}: {words.listed(values, 4)}"] if values else []
    if (
        stop.inner
        and stop.inner.replace("_", "") not in stop.value.op.name.replace("_", "")
        and not stop.node
    ):
        notes.append(
            f"inside {words.code(stop.value.op.name)}, the first to give them is {words.code(stop.inner)}"
        )
    if not stop.exact:
        notes.append("in this step, nodes that can only overflow were not checked one by one")
    return notes


def _tells(sample: Sample, stop: Taint) -> bool:
    """CTC's labels, and the gradient that it is given, have no part in what it makes."""
    return stop.value.op.family != "ctc_loss" or sample.source in stop.value.inputs[:1]


def _first_seen(birth: Birth) -> str:
    """The tensor in which bad input was noticed, which may be a batch cut from the one that holds it."""
    user = birth.stop.first_use or birth.call
    used = next((source for source in user.inputs if source.taint is birth.stop), None)
    return words.code(naming.operand_text(user, used) if used else naming.text_of(birth.stop.value))


def ctc_notes(birth: Birth, damage: Damage) -> list[str]:
    for loss in damage.losses:
        given = loss.prediction.value.taint
        if loss.value is birth.call or (given is not None and birth.stop in given.trail()):
            return _ctc_evidence(birth, loss)
    return []


def _ctc_evidence(birth: Birth, loss: LossCall) -> list[str]:
    given, alignment = loss.prediction, loss.alignment
    name = words.code(naming.operand_text(loss.value, given.value))
    if alignment is None:
        return []
    if birth.call is loss.value and birth.phase == "forward":
        return [
            f"sample {i} has {alignment.frames[i]} frames, but its target needs {alignment.needed[i]}"
            for i in alignment.too_short[:4]
        ]
    taint = birth.stop if birth.call is loss.value else given.value.taint
    rows = taint.bad.rows[1] if taint and taint.bad and len(given.value.shape) == 3 else ()
    notes = []
    if rows:
        notes.append(
            f"of the {len(alignment.frames)} in the batch, `ctc_loss` is affected in {words.samples(rows)}"
        )
    if birth.call is loss.value:
        notes.append(
            f"{name} goes down to {words.number(given.low)}; a healthy model stays within a few hundred of 0"
        )
    if alignment.zero_infinity:
        notes.append("`zero_infinity=True` only drops infinite losses; it does not help here")
    return notes
