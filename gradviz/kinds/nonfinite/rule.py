import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from msgspec import UNSET

from gradviz.analysis import naming, settings
from gradviz.analysis.drawing import Drawing, Item
from gradviz.kinds.base import Rule
from gradviz.kinds.nonfinite import arrivals, births, causes, experiments, origins, paths, sightings, wording
from gradviz.kinds.nonfinite.births import Birth, Spoiled
from gradviz.kinds.nonfinite.fixes import for_divergence, for_origin
from gradviz.kinds.nonfinite.growth import Growth, Growths
from gradviz.kinds.nonfinite.origins import Origin, Reason
from gradviz.kinds.nonfinite.stable_forms import Scene
from gradviz.model.experiments import BadSamples, BornEagerly
from gradviz.model.facts import BackwardNode, BackwardPass, Damage, Fact, NonfiniteState, UnseenForward
from gradviz.model.findings import Finding
from gradviz.model.steps import Glance, StepSummary
from gradviz.report import Report, Symptom, raised
from gradviz.source import guards
from gradviz.source.syntax import location


@dataclass(slots=True)
class _Seen:
    """`finding` is without what was `spoiled`, which can grow after the first report."""

    has_operands: bool
    last_step: int = -1
    is_harmless: bool = True
    harm: set[str] = field(default_factory=set)
    finding: Finding | None = None
    spoiled: list[Spoiled] = field(default_factory=list)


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

    A loop that skips a bad loss, or skips or replaces bad gradients, gets a note. It is an error if training
    ends there, or if that goes on for 24 batches in a row and leaves a parameter with nothing to learn from.

    When training diverges, whether in a few steps or in hundreds, one operation after another overflows.
    That is one finding, at the first of them, with the growth that led up to it.

    In a step that a light trace spent at rest, the finding has a line only if the graph shows which.
    """

    kind = "nonfinite"
    order = 60
    facts = (
        StepSummary,
        BackwardPass,
        Glance,
        Damage,
        NonfiniteState,
        UnseenForward,
        BadSamples,
        BornEagerly,
    )
    error_texts = ("Function 'MulBackward0' returned nan values in its 0th output",)

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self._growths = Growths()
        self._diverging: Hashable | None = None
        self._seen: dict[Hashable, _Seen] = {}
        self._unplaced: dict[sightings.Unplaced, tuple[Hashable, int]] = {}

    def observe(self, fact: Fact) -> None:
        if type(fact) is StepSummary:
            self._growths.note_step(fact)
        elif type(fact) is Glance:
            self._growths.note_pass(fact)
        elif isinstance(fact, Damage):
            self._note_damage(fact)
        elif isinstance(fact, UnseenForward) and (guard := guards.before(fact.backward, fact.has_exited)):
            self.add(UnseenForward, partial(sightings.describe_guard, self, guard, fact.step))
        elif isinstance(fact, BadSamples | BornEagerly):
            self._note_experiment(fact)
        elif isinstance(fact, NonfiniteState) and (fact.parameters or fact.gradients):
            self.retract(NonfiniteState)
            self.add(NonfiniteState, partial(self._aftermath, fact))
        elif isinstance(fact, BackwardPass) and not fact.observed:
            if fact.error and "returned nan values" in fact.error:  # anomaly mode
                build = partial(self._aftermath, NonfiniteState(fact.site, (), ()))
                self.add(NonfiniteState, build, explains=raised(fact.site, fact.error))
        elif isinstance(fact, BackwardPass) and fact.accumulates and not fact.nested:
            self._growths.note_pass(fact)

    def _note_experiment(self, fact: BadSamples | BornEagerly) -> None:
        step = fact.first_step if isinstance(fact, BadSamples) else fact.step
        for cause, seen in self._seen.items():
            if seen.finding and seen.finding.step == step and seen.finding.severity != "note":
                seen.finding = experiments.amended(seen.finding, fact)
                self.amend(cause, partial(_same, wording.with_spoiled(seen.finding, seen.spoiled)))
                return

    def _note_damage(self, damage: Damage) -> None:
        arrivals.mend_trail(damage)
        birth = births.of_damage(damage)
        # A birth between backward and the step looks like one in forward once the next pass has run.
        cause: Hashable = location(birth.call.site), "forward" if birth.phase == "update" else birth.phase
        verdict = sightings.judge(birth, damage)
        cause = self._cause_beside_sightings(cause, verdict, birth)
        if birth.call.op.is_loss and self.is_explained(Symptom.WRONG_LOSS.of([birth.call.site])):
            return
        own_cause = cause
        if cause not in self._seen and self._diverging is not None:
            cause = self._diverging  # as values go on growing, one operation after another overflows
        elif cause not in self._seen and self._growth(birth, causes.of_birth(birth, damage)):
            self._diverging = cause
        has_operands = birth.stop.bad is not None and (verdict is None or verdict.is_explained)
        seen = self._seen.setdefault(cause, _Seen(has_operands))
        if seen.harm and seen.is_harmless and not damage.is_harmless:
            self.retract(cause)
        is_new = not self.has(cause)
        if is_new or seen.last_step != damage.step:
            earlier = [step for known, step in self._unplaced.values() if known == cause]
            first = min([*earlier, damage.step] if damage.times > 1 else earlier, default=None)
            self.add(cause, partial(self._describe, seen, damage, birth, first))
        if damage.error is not None:
            self.explain(cause, raised(damage.site, damage.error))
        if not seen.has_operands and has_operands and cause == own_cause:
            # On an accelerator, the operands are read only at the next occurrence.
            self.amend(cause, lambda first: self._describe(seen, damage, birth, first.step))
            seen.has_operands = True
        elif not is_new and damage.to in ("parameter", "buffer") and damage.to not in seen.harm:
            seen.spoiled.append(Spoiled(damage.to, damage.names, damage.step))
            self.amend(cause, lambda first: wording.with_spoiled(seen.finding or first, seen.spoiled))
        seen.last_step = damage.step
        seen.harm.add(damage.to)
        seen.is_harmless &= damage.is_harmless

    def _cause_beside_sightings(
        self, cause: Hashable, verdict: sightings.Verdict | None, birth: Birth
    ) -> Hashable:
        """What a light trace could not place gives way to a birth at a suspect, or to a like one at once."""
        step = birth.stop.step
        if verdict is None or (verdict.call is not None and verdict.phase != "input"):
            cause = cause if verdict is None else verdict.cause
            for unplaced, (known, first) in self._unplaced.items():
                is_repeat = first == step or (step == first + 1 and unplaced.is_like(birth))
                if known == unplaced and (is_repeat or unplaced.covers(cause)):
                    self.retract(unplaced)
                    self._unplaced[unplaced] = cause, first
            return cause
        unplaced = verdict.unplaced
        alike = (each for each in self._seen if each not in self._unplaced and unplaced.covers(each))
        return self._unplaced.setdefault(unplaced, (next(alike, unplaced), step))[0]

    def _describe(self, seen: _Seen, damage: Damage, birth: Birth, step: int | None = None) -> Finding:
        stop, call, backward = birth.stop, birth.call, damage.backward
        seen.spoiled = [Spoiled(damage.to, damage.names, damage.step)]
        if (verdict := sightings.judge(birth, damage)) is not None and not verdict.is_explained:
            growth = self._growths.sudden(stop.step) or self._growths.slow(stop.step)
            seen.finding = sightings.describe(self, verdict, damage, growth)
            return wording.with_spoiled(seen.finding, seen.spoiled)
        if birth.phase == "backward" and backward is not None:
            stop.masked_by = births.selection_of(stop.value, backward)
        reason, healer = causes.of_birth(birth, damage), births.healer(birth, damage)
        # Modest values already overflow float16.
        growth = None if reason.origin is Origin.HALF_OVERFLOW else self._growth(birth, reason)
        values = [each.value for each in birth.trail]
        drawing = Drawing(None if damage.to in ("reading", "withheld") else backward, [call, *values])
        title, label = wording.headline(birth, reason, damage)
        ends: list[Item] = [*backward.roots, *islice(_spoiled_leaves(backward), 1)] if backward else []
        scene = Scene(stop, birth.trail, damage, healer is not None)
        # A guard at the line that overflows would only hide a divergence.
        fixes = (
            partial(for_divergence, damage, growth) if growth else partial(for_origin, reason.origin, scene)
        )
        operands = [naming.name_of(source) for source in call.inputs[:2] if source.leaf is None]
        operands += settings.passed_in(call)
        seen.finding = self.finding(
            "note" if damage.is_harmless else "error",
            title,
            call,
            label=label,
            phase=birth.phase,
            step=stop.step if step is None else step,
            names=[naming.name_of(stop.value) if birth.phase != "update" else None, *operands],
            related=wording.related(birth, damage, healer),
            notes=[*wording.notes(birth, damage, healer, growth), verdict and sightings.how_known(verdict)],
            help=[origins.RESCALE if growth else origins.advice(reason, call)],
            may_be_received=arrivals.may_be_received(birth, reason) or UNSET,
            fixes=fixes,
            path=paths.of_trail(birth.trail, birth.phase, damage, drawing),
            **drawing.showing([call], [*call.inputs[:2], call, *values[:3], *values[-1:], *ends]),
        )
        return wording.with_spoiled(seen.finding, seen.spoiled)

    def _aftermath(self, state: NonfiniteState) -> Finding:
        spoiled = state.parameters or state.gradients
        what = naming.parameters(spoiled) if spoiled else "the backward pass"
        whose = "the gradients of " if spoiled and not state.parameters else ""
        return self.finding(
            "error",
            f"NaN or Inf is in {whose}{what}",
            state.site,
            label="the run stopped here, which may be a symptom" if state.site.frames else "",
            names=naming.one_per_layer(spoiled),
            notes=["where they were born cannot be told afterwards"],
            help=["make the model and the optimizer again, then run the training under `%%gradtrace`"],
        )

    def _growth(self, birth: Birth, reason: Reason) -> Growth | None:
        """A high loss is no reason for a log of 0, so slow growth accounts only for an overflow."""
        step, is_overflow = birth.stop.step, reason.origin in origins.OVERFLOWS
        return self._growths.sudden(step) or (self._growths.slow(step) if is_overflow else None)


def _same(finding: Finding, _: Finding) -> Finding:
    return finding


def _spoiled_leaves(backward: BackwardPass) -> Iterator[BackwardNode]:
    return (n for n in backward.nodes if n.leaf and not math.isfinite(backward.gradients.get(n.leaf, 0)))
