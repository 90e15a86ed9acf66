"""The way of a non-finite value from its birth to the damage, as the views show it."""

from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from gradviz.analysis import naming, words
from gradviz.analysis.drawing import Drawing
from gradviz.model.facts import Damage
from gradviz.model.findings import Operand, PathStop, Phase
from gradviz.model.records import Sample, Taint, Value
from gradviz.source import places

MAX_STOPS = 24


def operand_name(stop: Taint, sample: Sample) -> str:
    if sample.label in ("gradient", "constant"):
        return f"the {sample.label}"
    source = sample.source
    if source is None and sample.label.startswith("result"):
        source = stop.value
    if source is None and sample.label in ("self", "other"):
        alike = [each for each in stop.value.inputs if tuple(each.shape) == sample.shape]
        source = alike[0] if len(alike) == 1 else None
    if source is None:
        return words.code(sample.label)
    is_result = source is stop.value
    return words.code(naming.text_of(source) if is_result else naming.operand_text(stop.value, source))


def operand_value(sample: Sample) -> str | None:
    if sample.at is not None:
        return words.number(sample.at)
    if 0 in sample.shape:
        return f"empty, of shape {words.shape(sample.shape)}"
    if sample.low is not None and sample.high is not None:
        return words.between(sample.low, sample.high)
    return None


def batch_name(stop: Taint) -> str | None:
    """Bad input may have been noticed in a batch that was cut from the tensor that holds it."""
    user = stop.first_use
    used = user and next((source for source in user.inputs if source.taint is stop), None)
    return naming.operand_text(user, used) if user and used else None


def of_trail(trail: list[Taint], phase: Phase, damage: Damage, drawing: Drawing) -> tuple[PathStop, ...]:
    stops = []
    for index, stop in enumerate(trail):
        state = "born" if index == 0 else "passed-on" if stop.bad or stop.phase != "backward" else "unchecked"
        stops.append(_stop(stop, state, "update" if phase == "update" else stop.phase, drawing))
        following = trail[index + 1] if index + 1 < len(trail) else None
        if following is not None and following.phase == "backward" != stop.phase:
            healer = healer_of(stop, damage)
            stops += [_at(healer, "healed", "forward", drawing)] if healer else []
    if len(stops) > MAX_STOPS:
        gap, more = stops[MAX_STOPS // 2], f"{len(stops) - MAX_STOPS} more"
        skipped = PathStop(
            state="unchecked", phase=gap.phase, op=more, name=None, place=gap.place, step=gap.step
        )
        stops[MAX_STOPS // 2 : -MAX_STOPS // 2] = [skipped]
    return (*stops, _end(damage, drawing))


def of_suspects(
    calls: Iterable[Value], step: int, phase: Phase, damage: Damage, drawing: Drawing
) -> tuple[PathStop, ...]:
    """For a step whose calls were not recorded."""
    stops = (replace(_at(call, "unchecked", phase, drawing), step=step) for call in calls)
    return (*stops, _end(damage, drawing))


def _end(damage: Damage, drawing: Drawing) -> PathStop:
    name = damage.names[0] if damage.names else damage.value and naming.name_of(damage.value)
    return PathStop(
        state="damaged",
        phase="forward" if damage.to in ("loss", "reading", "withheld", "error", "buffer") else "update",
        op={"unapplied": "gradient", "discarded": "gradient", "reading": "loss", "withheld": "loss"}.get(
            damage.to, damage.to
        ),
        name=name,
        place=places.of_site(damage.site),
        step=damage.step,
        node=drawing.id_of(damage.value),
    )


def healer_of(stop: Taint, damage: Damage) -> Value | None:
    """The call after which the forward pass was finite again."""
    if stop.healed_by is not None or damage.backward is None:
        return stop.healed_by
    later = (value.taint for value in damage.backward.recent if value.taint and value.taint.healed_by)
    return next((taint.healed_by for taint in later if stop in taint.trail()), None)


def _at(value: Value, state: Any, phase: Phase, drawing: Drawing, **detail: Any) -> PathStop:
    detail |= {"name": naming.name_of(value), "place": naming.place_of(value), "node": drawing.id_of(value)}
    return PathStop(state=state, phase=phase, op=value.op.name, step=value.step, **detail)


def _stop(stop: Taint, state: str, phase: Phase, drawing: Drawing) -> PathStop:
    values = [(operand_name(stop, sample).strip("`"), operand_value(sample)) for sample in stop.samples]
    operands = tuple(Operand(name=name, value=value) for name, value in values if value is not None)
    bad = stop.bad
    counts = {"nan": bad.nan, "inf": bad.inf, "size": bad.size, "index": bad.index} if bad else {}
    shown = _at(stop.value, state, phase, drawing, operands=operands, **counts)
    batch = batch_name(stop) if phase == "input" and stop.value.leaf is None else None
    batch = None if batch == shown.name else batch
    # Not the value's step: a data set's record is as old as its first batch.
    return replace(shown, step=stop.step, batch=batch, first_in_data=stop.first_in_data)
