"""Follows an optimizer's step while a light trace rests. It has the methods of a `StepWatch`."""

from collections.abc import Set
from dataclasses import dataclass
from functools import partial

from msgspec import Struct
from torch import Tensor
from torch.optim import Optimizer

from gradviz.capture.clock import Clock
from gradviz.capture.light.gradients import GradientMarks
from gradviz.capture.light.repeats import LightRepeats
from gradviz.capture.light.spoilage import Spoilage
from gradviz.capture.measure import numbers
from gradviz.capture.measure.numbers import Numbers
from gradviz.capture.measure.readings import Readings
from gradviz.capture.nonfinite import DamageWatch, ParameterCheck
from gradviz.capture.record import Leaves, Optimizers, groups_of, parameters_in
from gradviz.capture.rests import Alarm, Rests
from gradviz.capture.steps import Gradients, Rounds, Summaries
from gradviz.capture.steps.optimizers import is_skipped_by_scaler, rates_of
from gradviz.model.records import Leaf, OptimizerRecord, Site
from gradviz.model.steps import Stepping


class _Step(Struct):
    site: Site
    record: OptimizerRecord
    members: dict[Leaf, Tensor]
    applied: dict[Leaf, None] | None = None


@dataclass(eq=False)
class LightSteps:
    _clock: Clock
    _rests: Rests
    _leaves: Leaves
    _optimizers: Optimizers
    _readings: Readings
    _check: ParameterCheck
    _damage: DamageWatch
    _gradients: Gradients
    _summaries: Summaries
    _rounds: Rounds
    _marks: GradientMarks
    _spoilage: Spoilage
    _repeats: LightRepeats

    def __post_init__(self) -> None:
        self._step: _Step | None = None

    def takes(self, optimizer: Optimizer) -> bool:
        """An optimizer's first step is described in full."""
        if not self._optimizers.record_of(optimizer).steps:
            self._rests.sound(Alarm.NEW_TRAINING)
            self._gradients.forget()
            return False
        return True

    def begin_repeat(self, optimizer: Optimizer, site: Site, may_stop: bool) -> bool:
        return self._repeats.admit_step(optimizer, site, may_stop)

    def begin(self, optimizer: Optimizer, site: Site) -> None:
        record = self._optimizers.record_of(optimizer)
        self._rounds.before_update(record, site)
        self._summaries.note_light()
        members = self._leaves.leaves_of(parameters_in(groups_of(optimizer)))
        if any(leaf.optimizer is None for leaf in members):
            self._marks.watch(members)
            for leaf in members:
                leaf.optimizer = record
            self._rests.sound(Alarm.CHANGE)
        self._step = _Step(site, record, members)

    def use_gradients(self, optimizer: Optimizer, may_stop: bool) -> None:
        """Gradients are read again if they were changed after backward, as by clipping.

        A change through `.data` does not show, so a trace that may stop reads them in any case.
        """
        if (step := self._step) is None or is_skipped_by_scaler(optimizer):
            return
        self._clock.set_updating(True)
        present = {
            leaf: gradient for leaf, each in step.members.items() if (gradient := each.grad) is not None
        }
        step.applied, changed = dict.fromkeys(present), self._marks.compare()[0]
        unread = present if may_stop else {leaf: each for leaf, each in changed.items() if leaf in present}
        gradients = [*unread.values()]
        if may_stop or all(map(numbers.reads_at_once, gradients)):
            if gradients and numbers.plain_norms(gradients) is None:
                norms = numbers.norms(gradients)
                self._marks.note_norm(sum(filter(None, norms)))
                if spoiled := dict(numbers.bad_among(unread.items(), norms)):
                    self._spoilage.mark_gradients(spoiled, step.site, None, "update")
        else:
            self._readings.ask(
                numbers.lazy_norms(gradients), partial(self._answer, [*unread], step.site, self._clock.step)
            )
        self._check.before_update(step.members.values(), step.site, step.record)

    def before_closure(self, optimizer: Optimizer) -> None:
        self._clock.set_updating(False)
        if (step := self._step) is not None and step.applied is not None:
            self._check.between_updates(optimizer, [*step.members.values()], step.site)

    def end(self, optimizer: Optimizer) -> bool:
        """Returns whether the step was a repeat."""
        if (repeated := self._repeats.stepping) is not None:
            self._repeats.end_step(repeated)
            return True
        step, self._step = self._step, None
        self._clock.set_updating(False)
        if not self._rests.is_resting:  # it was woken inside this step's closure
            self._gradients.forget()
        if step is not None:
            step.record.steps += 1
            step.record.unread_step = None
        if step is not None and step.applied is not None:
            stepping = Stepping(step.site, step.record, step.applied.keys(), rates_of(groups_of(optimizer)))
            is_plain = self._after_update(optimizer, step, stepping.leaves)
            self._summaries.add(stepping)
            self._repeats.note_step(optimizer, stepping, is_plain and not self._optimizers.besides(optimizer))
        else:
            self._repeats.forget()
        self._rounds.after_update(step.site if step else None, optimizer)
        return False

    def forget(self) -> None:
        self._step = None
        self._repeats.forget()
        self._clock.set_updating(False)

    def _after_update(self, optimizer: Optimizer, step: _Step, applied: Set[Leaf]) -> bool:
        """Returns whether nothing was amiss, and the parameters did not have to be read."""
        is_safe = self._rests.is_resting and self._marks.are_ordinary and step.record.is_sound
        if is_odd := self._marks.note_update(applied) or not applied:
            self._rests.sound(Alarm.CHANGE)
        if is_safe and self._check.harmless_rates(optimizer):
            self._damage.note_update()
            return not is_odd
        tensors = [*step.members.values()]
        totals = self._check.read(optimizer, step.record, tensors, step.site, False, False)
        self._check.after_update(optimizer, tensors, totals, step.site)
        return False

    def _answer(self, leaves: list[Leaf], site: Site, step: int, norms: Numbers) -> None:
        if not sum(filter(None, norms)) <= numbers.LARGE:
            self._spoilage.after_update(leaves, norms, site, step, "update")
