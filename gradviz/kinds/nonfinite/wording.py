"""Words for a birth, for what was seen there, and for the damage that followed."""

from collections.abc import Iterator

from msgspec.structs import replace

from gradviz import operators
from gradviz.analysis import naming, rates, settings, words
from gradviz.kinds.base import distinct_names
from gradviz.kinds.nonfinite import causes, paths
from gradviz.kinds.nonfinite.births import Birth, Spoiled
from gradviz.kinds.nonfinite.growth import Growth
from gradviz.kinds.nonfinite.origins import Origin, Reason
from gradviz.model.facts import Alignment, Damage, LossCall
from gradviz.model.findings import Finding
from gradviz.model.operators import Trait
from gradviz.model.places import Place, Related
from gradviz.model.records import BadElements, Taint, Value
from gradviz.source import packages, places

_LARGEST = {"float16": "65,504", "bfloat16": "3.4e38", "float32": "3.4e38", "float64": "1.8e308"}
_HARM = {
    "loss": "the loss",
    "reading": "a loss that is only read out",
    "gradient": "the gradients",
    "unapplied": "the gradients",
    "discarded": "the gradients",
    "parameter": "the parameters",
    "buffer": "a buffer",
    "error": "a check that raised",
}


def headline(birth: Birth, reason: Reason, damage: Damage) -> tuple[str, str]:
    """The title and the label."""
    stop, value, why = birth.stop, birth.stop.value, _why(birth.stop, reason, damage)
    is_negative = stop.bad.first < 0 if stop.bad else stop.is_negative
    what = "NaN" if stop.has_nan else "-Inf" if is_negative else "Inf"
    name, is_untraced = words.code(naming.text_of(value)), reason.origin is Origin.UNTRACED
    if birth.phase == "input":
        made = "made here, and written later" if reason.origin is Origin.WRITTEN_UNSEEN else "brought in here"
        is_use = birth.call is not value or is_untraced
        return f"{name} holds {what}: {why}", "first used here" if is_use else made
    if is_untraced:
        node = words.code(stop.node or "a derivative")
        return f"{node} made {what}, in the code that gave {name}, which was not traced", "first used here"
    is_in_layer = naming.in_library_module(value) and packages.opened(value.site).passes_through(
        "Module._call_impl"
    )
    call = naming.operation(value) if is_in_layer else naming.quoted(value)
    because = f": {why}" if why else " from finite operands"
    if not stop.exact and stop.node is None:
        return f"{what} was first seen in the result of {call}", "the nearest operation that was checked"
    if birth.phase != "backward" or stop.node is None:
        return f"{call} made {what}{because}", f"{what} is born here"
    if not stop.exact:
        return f"the gradient became {what} at or after {call}", "the nearest operation that was checked"
    derivative = "second derivative" if stop.is_second else "derivative"
    return f"the {derivative} of {call} made {what}{because}", f"its {derivative} is not finite"


def _why(stop: Taint, reason: Reason, damage: Damage) -> str:
    op, dtype, first = stop.value.op, causes.dtype_of(stop), stop.samples[0].at if stop.samples else None
    unknown = "a large value" if reason.origin is Origin.EXP else "a value"
    label = causes.ignored_label(stop, damage)
    why = reason.origin.why.format(
        ignored="every target is ignored or has weight 0"
        if label is None
        else f"every label in this batch is {label}",
        function=words.function(op),
        root="a fractional or negative power" if op.has(Trait.POWER) else words.function(op),
        operand=unknown if first is None else words.number(first),
        dtype=dtype,
        limit=f", whose largest number is {_LARGEST[dtype]}" if dtype in _LARGEST else "",
        eps=damage.optimizer and damage.optimizer.settings.get("eps"),
    )
    if reason.unused_by is None:
        return why
    return f"{why}, in the unused branch of {words.code(reason.unused_by.op.name)}, and 0 times that is NaN"


def notes(birth: Birth, damage: Damage, healer: Value | None, growth: Growth | None) -> Iterator[str]:
    yield from _evidence(birth)
    if passed := settings.passed_in(birth.call):
        yield f"the library computed its operands from {words.listed_code(passed)}"
    for loss in damage.losses:
        given = loss.prediction.value.taint
        if loss.value is birth.call or (given is not None and birth.stop in given.trail()):
            yield from _ctc_evidence(birth, loss, loss.alignment) if loss.alignment else ()
            break
    yield from of_growth(growth, damage) if growth else ()
    if healer:
        call = naming.quoted_call(healer.site, healer.op.name)
        yield f"{call} keeps the loss finite, but does not help: backward still goes through the bad elements"
    yield from of_end(damage)


def of_end(damage: Damage) -> Iterator[str]:
    if damage.to == "withheld":
        losses = "this loss" if damage.times == 1 else f"{damage.times:,} such losses in a row"
        yield f"the program called no backward on {losses}, so training stopped in step {damage.step}"
    elif damage.to == "discarded":
        yield "no update was seen to apply these gradients, as when a program skips or replaces them"
    elif damage.to == "unapplied" and damage.times > 1:
        yield f"the gradients were not finite in {damage.times:,} backward passes in a row"
    if damage.error is not None:
        yield f"this is what made the run stop with {damage.error.splitlines()[0][:160]}"


def counted(bad: BadElements) -> str:
    kinds = " and ".join(f"{n:,} {kind}" for n, kind in ((bad.nan, "NaN"), (bad.inf, "Inf")) if n)
    return f"{kinds} among {bad.size:,} elements, the first at index {list(bad.index)}"


def of_growth(growth: Growth, damage: Damage) -> Iterator[str]:
    what = "the loss" if growth.of_loss else "the largest gradient norm"
    shown = " → ".join(map(words.number, growth.series))
    when = f"for {len(growth.series)} steps before this"
    when = when if growth.since is None else f"from step {growth.since} on"
    yield f"{what} grew {when}: {shown}; training was diverging"
    yield from filter(None, [rates.in_use(damage.backward.gradients if damage.backward else ())])


def _evidence(birth: Birth) -> Iterator[str]:
    stop, op, bad = birth.stop, birth.stop.value.op, birth.stop.bad
    if bad and bad.size > 1:
        yield f"in step {stop.step}, {_tensor(birth)} has {counted(bad)}"
    # CTC's labels, and the gradient that it is given, have no part in what it makes.
    only = stop.value.inputs[:1] if op.has(Trait.ALIGNING_LOSS) else None
    shown = [(s, paths.operand_value(s)) for s in stop.samples if only is None or s.source in only]
    there = "at that index" if bad and bad.size > 1 else "there"
    for exact, lead in ((True, there), (False, "its operands")):
        alike = ((sample, value) for sample, value in shown if value and (sample.at is not None) == exact)
        if values := [f"{paths.operand_name(stop, sample)} is {value}" for sample, value in alike]:
            yield f"{lead}: {words.listed(values, 4)}"
    if stop.inner and not stop.node and stop.inner.replace("_", "") not in op.name.replace("_", ""):
        yield f"inside {words.code(op.name)}, the first to give them is {words.code(stop.inner)}"
    if not stop.exact:
        unchecked = "nodes that can only overflow were not checked one by one"
        yield f"in this step, {unchecked if stop.node else 'an operand could not be checked'}"


def _tensor(birth: Birth) -> str:
    stop, leaf = birth.stop, birth.stop.value.leaf
    if birth.phase == "update" and leaf and leaf.name:
        return words.code(leaf.name)
    if stop.node or birth.phase != "input":
        return "the gradient" if stop.node else "the result"
    return words.code(paths.batch_name(stop) or naming.text_of(stop.value))


def _ctc_evidence(birth: Birth, loss: LossCall, batch: Alignment) -> Iterator[str]:
    given, is_own = loss.prediction, birth.call is loss.value
    if is_own and birth.phase == "forward":
        for i in batch.too_short[:4]:
            yield f"sample {i} has {batch.frames[i]} frames, but its target needs {batch.needed[i]}"
        return
    taint = birth.stop if is_own else given.value.taint
    if rows := taint.bad.rows[1] if taint and taint.bad and len(given.value.shape) == 3 else ():
        yield f"of the {len(batch.frames)} in the batch, `ctc_loss` is affected in {words.samples(rows)}"
    if is_own:
        name, low = words.code(naming.operand_text(loss.value, given.value)), words.number(given.low)
        yield f"{name} goes down to {low}; a healthy model stays within a few hundred of 0"
    if batch.zero_infinity:
        yield "`zero_infinity=True` only drops infinite losses; it does not help here"


def related(birth: Birth, damage: Damage, healer: Value | None) -> Iterator[Related | None]:
    first = birth.trail[0].value
    if birth.trail[0] is not birth.stop and first.op is not operators.OUTSIDE and first is not birth.call:
        yield naming.mention(first, "created", "the infinite values come from here")
    elif birth.call is not first and first.leaf is None and (made := naming.origin_of(first)):
        yield naming.mention(made, "created", "the data comes from here")
    if healer:
        yield naming.mention(healer, "healed", "hides them from the loss, but not from the gradient")
    yield harm(damage, naming.place_of(birth.call))


def harm(damage: Damage, culprit: Place) -> Related | None:
    reached = places.of_site(damage.site)
    if reached == Place() or reached.line == culprit.line:
        return None
    if damage.to == "withheld":
        return naming.mention(reached, "damaged", f"keeps the loss of step {damage.step} from backward")
    role = "backward" if damage.to in ("loss", "unapplied", "discarded") else "damaged"
    return naming.mention(reached, role, f"reaches {_HARM[damage.to]} in step {damage.step}")


def with_spoiled(finding: Finding, spoiled: list[Spoiled]) -> Finding:
    """Adds what was spoiled. Once parameters are, gradients go unmentioned."""
    named, notes, is_first = finding.names, list(finding.notes), True
    spoiled = [each for each in spoiled if each.names]
    for each in spoiled:
        shown = naming.one_per_layer(each.names)
        named = distinct_names([*named[: 5 if each.to == "parameter" else 3], *shown, *named])
        listed = words.listed_code(shown, 2)
        if each.to not in ("gradient", "unapplied"):
            since = f"since step {each.step}, {listed} {words.agreeing(shown, 'is', 'are')} not finite"
            also = f"the damage also reached {listed}, in step {each.step}"
            notes.append(f"{since}; make the model again before you go on" if is_first else also)
            is_first = False
        elif not any(other.to == "parameter" for other in spoiled):
            notes.append(f"the gradient of {listed} is not finite")
    return replace(finding, names=named, notes=tuple(notes))
