import math
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

from msgspec.structs import replace

from gradviz import operators
from gradviz.analysis import naming, words
from gradviz.analysis.drawing import Drawing
from gradviz.analysis.words import Reason
from gradviz.kinds.base import Rule, distinct_names
from gradviz.kinds.nonfinite import arrivals, births, causes, paths
from gradviz.kinds.nonfinite.births import Birth
from gradviz.kinds.nonfinite.fixes import for_divergence, for_reason
from gradviz.kinds.nonfinite.stable_forms import Scene
from gradviz.model.facts import BackwardPass, Damage, Fact, NonfiniteState
from gradviz.model.findings import Finding
from gradviz.model.places import Place, Related
from gradviz.report import Report, Symptom, raised
from gradviz.source import places
from gradviz.source.syntax import location

GROWTH_STEPS = 6
_START_AGAIN = "make the model again before you go on"
_HARM = {
    "loss": "the loss",
    "reading": "a loss that is only read out",
    "gradient": "the gradients",
    "unapplied": "the gradients",
    "parameter": "the parameters",
    "buffer": "a buffer",
    "error": "a check that raised",
}


@dataclass(slots=True)
class _Seen:
    has_operands: bool
    last_step: int = -1
    harm: set[str] = field(default_factory=set)


class Nonfinite(Rule):
    """NaN or Inf reached a loss, an applied gradient, a parameter or a buffer.

    Non-finite values are often harmless: `-inf` masks, uninitialised memory that is overwritten, the
    steps that a `GradScaler` skips. gradviz reports only those that do damage, and follows them back
    to where they were born, in one of four phases:

    - `input`: they were in the data or the weights, or came from another rank. The culprit brought them
      in or first used them.
    - `forward`: an operation made them from finite operands.
    - `backward`: the forward pass was finite, but a derivative was not. The culprit is the forward line.
    - `update`: the gradients were finite, but the update was not.

    Selecting the good elements afterwards, with `torch.where` or `nan_to_num`, repairs the loss and
    not the gradient: backward multiplies the bad elements by 0, which gives NaN.
    """

    kind = "nonfinite"
    order = 60
    facts = (BackwardPass, Damage, NonfiniteState)
    error_texts = ("Function 'MulBackward0' returned nan values in its 0th output",)

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self._recent: deque[tuple[int, float | None, float]] = deque(maxlen=GROWTH_STEPS)
        self._diverging: Hashable | None = None
        self._seen: dict[Hashable, _Seen] = {}

    def observe(self, fact: Fact) -> None:
        if isinstance(fact, Damage):
            self._note_damage(fact)
        elif isinstance(fact, NonfiniteState) and (fact.parameters or fact.gradients):
            self.retract(NonfiniteState)
            self.add(NonfiniteState, partial(self._aftermath, fact))
        elif isinstance(fact, BackwardPass) and not fact.observed:
            if fact.error and "returned nan values" in fact.error:  # anomaly mode
                build = partial(self._aftermath, NonfiniteState(fact.site, (), ()))
                self.add(NonfiniteState, build, explains=raised(fact.site, fact.error))
        elif isinstance(fact, BackwardPass) and fact.accumulates and not fact.nested:
            largest = max(fact.gradients.values(), default=0.0) / fact.loss_scale
            self._recent.append((fact.step, fact.loss, largest))

    def _note_damage(self, damage: Damage) -> None:
        arrivals.mend_trail(damage)
        birth = births.of_damage(damage)
        # A birth between backward and the step looks like one in forward once the next pass has run.
        cause: Hashable = location(birth.call.site), "forward" if birth.phase == "update" else birth.phase
        if birth.call.op.is_loss and self.is_explained(Symptom.WRONG_LOSS.of([birth.call.site])):
            return
        own_cause = cause
        if cause not in self._seen and self._diverging is not None:
            cause = self._diverging  # as values go on growing, one operation after another overflows
        elif cause not in self._seen and self._divergence(birth.stop.step):
            self._diverging = cause
        seen = self._seen.setdefault(cause, _Seen(has_operands=birth.stop.bad is not None))
        if seen.harm == {"reading"} and damage.to != "reading":
            self.retract(cause)
        is_new = not self.has(cause)
        if is_new or seen.last_step != damage.step:
            self.add(cause, partial(self._finding, damage, birth))
        if damage.error is not None:
            self.explain(cause, raised(damage.site, damage.error))
        if not seen.has_operands and birth.stop.bad is not None and cause == own_cause:
            # On an accelerator, the operands are read only at the next occurrence.
            self.amend(cause, lambda first: replace(self._finding(damage, birth), step=first.step))
            seen.has_operands = True
        elif not is_new and damage.to in ("parameter", "buffer") and damage.to not in seen.harm:
            self.amend(cause, partial(_with_damage, damage))
        seen.last_step = damage.step
        seen.harm.add(damage.to)

    def _finding(self, damage: Damage, birth: Birth) -> Finding:
        stop, call = birth.stop, birth.call
        if birth.phase == "backward" and damage.backward is not None:
            stop.masked_by = births.selection_of(stop.value, damage.backward)
        reason, growth = _reason(birth, damage), self._divergence(stop.step)
        growth = None if reason.tag == "half" else growth  # modest values already overflow float16
        scene = Scene(stop, birth.trail, damage, births.healer(birth, damage) is not None)
        values = [each.value for each in birth.trail]
        drawing = Drawing(damage.backward if damage.to != "reading" else None, [call, *values])
        title, label = _headline(birth, reason)
        backward = damage.backward
        roots = backward.roots if backward else ()
        gradients = backward.gradients if backward else {}
        spoiled = (
            [n for n in backward.nodes if n.leaf and not math.isfinite(gradients.get(n.leaf, 0))]
            if backward
            else []
        )
        # A guard at the line that overflows would only hide a divergence.
        cure = causes.RESCALE if growth else reason.cure
        fixes = (
            partial(for_divergence, damage, growth[1]) if growth else partial(for_reason, reason.tag, scene)
        )
        operands = [naming.name_of(source) for source in call.inputs[:2] if source.leaf is None]
        finding = self.finding(
            "note" if damage.to == "reading" else "error",
            title,
            naming.place_of(call),
            label=label,
            phase=birth.phase,
            step=stop.step,
            names=[naming.name_of(stop.value) if birth.phase != "update" else None, *operands],
            related=_related(birth, damage),
            notes=[
                *births.evidence(birth),
                *births.ctc_notes(birth, damage),
                growth and _growth_note(*growth),
                *_consequences(birth, damage),
            ],
            help=[cure],
            fixes=fixes,
            graph=drawing.graph,
            culprit_node=drawing.id_of(call),
            focus=drawing.ids_of([*call.inputs[:2], call, *values[:3], *values[-1:], *roots, *spoiled[:1]]),
            path=paths.of_trail(birth.trail, birth.phase, damage, drawing),
        )
        return _with_damage(damage, finding)

    def _aftermath(self, wreckage: NonfiniteState) -> Finding:
        spoiled = wreckage.parameters or wreckage.gradients
        what = (
            naming.parameters(spoiled)
            if wreckage.parameters
            else f"the gradients of {naming.parameters(spoiled)}"
            if spoiled
            else "the backward pass"
        )
        return self.finding(
            "error",
            f"NaN or Inf is in {what}",
            places.of_site(wreckage.site),
            label="the run stopped here, which may be a symptom" if wreckage.site.frames else "",
            names=naming.one_per_layer(spoiled),
            notes=["where they were born cannot be told afterwards"],
            help=["make the model and the optimizer again, then run the training under `%%gradtrace`"],
        )

    def _divergence(self, step: int) -> tuple[str, list[float]] | None:
        """What grew in the steps before, and its values: overflow is often only the end of that."""
        before = [each for each in self._recent if each[0] < step]
        for column, what in ((2, "the largest gradient norm"), (1, "the loss")):
            series = [abs(each[column] or 0.0) for each in before]
            while series and not all(a < b < math.inf for a, b in pairwise(series)):
                series.pop(0)
            if len(series) >= 3 and series[-1] > 1000 * series[0] > 0:
                return what, series
        return None


def _growth_note(what: str, series: list[float]) -> str:
    shown = " → ".join(map(words.number, series))
    return f"{what} grew for {len(series)} steps before this: {shown}; training was diverging"


def _reason(birth: Birth, damage: Damage) -> Reason:
    if birth.phase == "input":
        return arrivals.reason(birth.stop)
    if birth.stop.value.op is operators.OUTSIDE:
        return arrivals.UNTRACED
    if birth.stop.written_out:
        return Reason(
            "masked",
            "it writes them as a constant, and nothing masks them later",
            "use a finite value, or keep those entries out of the loss",
        )
    if birth.phase == "update":
        return causes.of_update(birth.stop, damage.optimizer.settings if damage.optimizer else {})
    return causes.of_backward(birth.stop) if birth.phase == "backward" else causes.of_forward(birth.stop)


def _headline(birth: Birth, reason: Reason) -> tuple[str, str]:
    stop = birth.stop
    what = "NaN" if stop.has_nan else words.number(stop.bad.first) if stop.bad else "Inf"
    if birth.phase == "input":
        made = "made here, and written later" if reason is arrivals.WRITTEN_UNSEEN else "brought in here"
        label = "first used here" if birth.call is not stop.value or reason is arrivals.UNTRACED else made
        return f"{words.code(naming.text_of(stop.value))} holds {what}: {reason.cause}", label
    if reason is arrivals.UNTRACED:
        node, result = words.code(stop.node or "a derivative"), words.code(naming.text_of(stop.value))
        return f"{node} made {what}, in the code that gave {result}, which was not traced", "first used here"
    written = words.code(naming.call_text(stop.value.site, stop.value.op.name))
    if naming.in_library_module(stop.value):
        written = naming.operation(stop.value)
    if birth.phase == "backward" and stop.node is not None:
        if not stop.exact:
            return (
                f"the gradient became {what} at or after {written}",
                "the nearest operation that was checked",
            )
        return f"the derivative of {written} made {what}: {reason.cause}", "its derivative is not finite"
    return f"{written} made {what}: {reason.cause}", f"{what} is born here"


def _related(birth: Birth, damage: Damage) -> list[Related | None]:
    origin, found = birth.trail[0], list[Related | None]()
    if (
        origin is not birth.stop
        and origin.value.op is not operators.OUTSIDE
        and origin.value is not birth.call
    ):
        found.append(naming.mention(origin.value, "created", "the infinite values come from here"))
    elif (
        birth.call is not origin.value
        and origin.value.leaf is None
        and (made := naming.origin_of(origin.value))
    ):
        found.append(naming.mention_span(made, "created", "the data comes from here"))
    if healer := births.healer(birth, damage):
        found.append(naming.mention(healer, "healed", "hides them from the loss, but not from the gradient"))
    reached = places.of_site(damage.site)
    if reached != Place() and reached.line != naming.place_of(birth.call).line:
        role = "backward" if damage.to in ("loss", "unapplied") else "damaged"
        found.append(places.related(reached, role, f"reaches {_HARM[damage.to]} in step {damage.step}"))
    return found


def _consequences(birth: Birth, damage: Damage) -> list[str]:
    notes = []
    if healer := births.healer(birth, damage):
        notes.append(
            f"{words.code(naming.call_text(healer.site, healer.op.name))} keeps the loss finite, "
            "but does not help: backward still goes through the bad elements"
        )
    if damage.error is not None:
        notes.append(f"this is what made the run stop with {damage.error.splitlines()[0][:160]}")
    return notes


def _with_damage(damage: Damage, finding: Finding) -> Finding:
    """Adds the parameters or buffers that were spoiled, which may happen after the first report."""
    if not damage.names:
        return finding
    names = naming.one_per_layer(damage.names)
    spoiled = words.listed_code(names, 2)
    if damage.to in ("gradient", "unapplied"):
        note = f"the gradient of {spoiled} is not finite"
    elif any(each.endswith(_START_AGAIN) for each in finding.notes):
        note = f"the damage also reached {spoiled}, in step {damage.step}"
    else:
        verb = words.agreeing(names, "is", "are")
        note = f"since step {damage.step}, {spoiled} {verb} not finite; {_START_AGAIN}"
    notes = tuple(
        each for each in finding.notes if damage.to != "parameter" or not each.startswith("the gradient of")
    )
    kept = finding.names[:5] if damage.to == "parameter" else finding.names[:3]
    return replace(finding, names=distinct_names([*kept, *names, *finding.names]), notes=(*notes, note))
