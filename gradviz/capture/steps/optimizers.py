"""Records what each optimizer step does with its parameters and their gradients."""

from collections.abc import Set
from dataclasses import dataclass
from itertools import compress
from typing import Any

from msgspec import Struct
from torch import Tensor
from torch.optim import Optimizer

from gradviz.capture.clock import Clock
from gradviz.capture.compat.api import versions
from gradviz.capture.measure import movement
from gradviz.capture.names import Namer
from gradviz.capture.nonfinite import ParameterCheck
from gradviz.capture.outlet import Outlet
from gradviz.capture.probes import MemoryWatch, Setups, is_out_of_memory
from gradviz.capture.record import (
    CallLog,
    Leaves,
    Optimizers,
    WriteLog,
    groups_of,
    has_moments,
    parameters_in,
)
from gradviz.capture.schedule import Schedule
from gradviz.capture.steps.gradients import Gradients
from gradviz.capture.steps.rounds import Rounds
from gradviz.capture.steps.summaries import Summaries
from gradviz.model.facts import LeafUpdate, Update
from gradviz.model.records import Leaf, OptimizerRecord, Site
from gradviz.model.steps import Stepping

LATEST_CALLS = 256
MAX_FROZEN_STEPS = 8


class _Step(Struct):
    """A step in progress. `versions` and `before` are those of its `members` when it began."""

    site: Site
    record: OptimizerRecord
    groups: list[dict[str, Any]]
    members: dict[Leaf, Tensor]
    versions: list[int | None]
    before: movement.Positions | None
    uses: dict[Leaf, LeafUpdate] | None = None


class _Last(Struct):
    """The last step, in which the `idle` had no gradient.

    `parameters` are ids, and are given only if a repeat of it cannot spoil them.
    """

    optimizer: int
    record: OptimizerRecord
    applied: Set[Leaf]
    idle: Set[Leaf]
    had_gradients: list[bool]
    unversioned: set[Leaf]
    parameters: list[int] | None


@dataclass(eq=False)
class StepWatch:
    _clock: Clock
    _schedule: Schedule
    _outlet: Outlet
    _leaves: Leaves
    _log: CallLog
    _optimizers: Optimizers
    _writes: WriteLog
    _namer: Namer
    _check: ParameterCheck
    _gradients: Gradients
    _summaries: Summaries
    _rounds: Rounds
    _setups: Setups
    _memory: MemoryWatch

    def __post_init__(self) -> None:
        self._step: _Step | None = None
        self._are_ordinary: bool | None = None
        self._is_repeat = False
        self._frozen_steps = 0
        self._last: _Last | None = None
        self._repeating: tuple[Stepping, list[Tensor]] | None = None

    def note_gradients(
        self, leaves: Set[Leaf], are_ordinary: bool, is_repeat: bool, is_reported: bool
    ) -> None:
        """Ordinary ones are finite and not large. A step is no news if its passes were all repeats."""
        last = self._last
        if is_repeat and last and last.idle:
            is_repeat = not is_reported and last.idle.isdisjoint(leaves)
        elif is_repeat and is_reported:  # unless the rules need its update to tell who is left out
            is_repeat = bool(last and last.parameters and leaves == last.applied)
        self._is_repeat = is_repeat and (self._is_repeat or self._are_ordinary is None)
        self._are_ordinary = are_ordinary and self._are_ordinary is not False

    def begin_repeat(self, optimizer: Optimizer, site: Site) -> bool:
        """The short path for a step like the last, after passes like the last. It reads no tensor."""
        last, schedule = self._last, self._schedule
        if last is None or last.optimizer != id(optimizer) or not (self._is_repeat and self._are_ordinary):
            return False
        self._rounds.before_update(last.record, site)
        if not schedule.takes.repeated_step or schedule.measures_update(last.record):
            return False
        tensors: list[Tensor] = []
        for group in optimizer.param_groups:
            tensors += group["params"]
        rates = self._check.harmless_rates(optimizer) if [*map(id, tensors)] == last.parameters else None
        tensors = [*compress(tensors, last.had_gradients)]
        if rates is None or self._check.is_wary or not self._gradients.use_fresh(last.applied, tensors, site):
            return False
        self._repeating = Stepping(site, last.record, last.applied, rates), tensors
        return True

    def begin(self, optimizer: Optimizer, site: Site) -> None:
        record, groups, before = self._optimizers.record_of(optimizer), groups_of(optimizer), None
        self._rounds.before_update(record, site)
        if record.steps == 0 and record.name is None:
            self._namer.survey_if_affordable()
        members = self._leaves.leaves_of(parameters_in(groups))
        if not record.steps:
            record.began_afresh = not has_moments(optimizer)
            self._setups.note_optimizer(optimizer, record, site)
        if self._schedule.measures_update(record) or self._has_frozen_gradients(members):
            self._optimizers.with_settings(optimizer)
            before = movement.positions(members, with_totals=not record.all_moved)
        self._step = _Step(site, record, groups, members, versions([*members.values()]), before)

    def _has_frozen_gradients(self, members: dict[Leaf, Tensor]) -> bool:
        """An optimizer goes by `.grad` alone, so the first few such steps are worth measuring."""
        if self._frozen_steps < MAX_FROZEN_STEPS:
            found = any(not each.requires_grad and each.grad is not None for each in members.values())
            self._frozen_steps += found
            return found
        return False

    def use_gradients(self, optimizer: Optimizer, may_stop: bool) -> None:
        """Called when the gradients are final: before the step, or each time that its closure returns."""
        step = self._step
        if step is None or is_skipped_by_scaler(optimizer):
            return
        self._clock.set_updating(True)
        if may_stop or step.before or self._are_ordinary is False:
            self._check.settle()
        uses = step.uses = step.uses or {}
        use, site, record = self._gradients.use, step.site, step.record
        for leaf, tensor in step.members.items():
            found = use(leaf, tensor, site)
            leaf.optimizer = record
            if found.by_hand or found.lost_at or found.reused_from is not None:
                self._is_repeat = False
                self._are_ordinary = False if found.by_hand else self._are_ordinary
            if leaf not in uses or found.reused_from is not None:
                uses[leaf] = found
        if self._check.before_update(step.members.values(), site, record):
            self._are_ordinary = False

    def before_closure(self, optimizer: Optimizer) -> None:
        """An optimizer such as LBFGS moves the parameters between the calls of its closure."""
        self._clock.set_updating(False)
        if (step := self._step) is not None and step.uses is not None:
            self._check.between_updates(optimizer, list(step.members.values()), step.site)

    def end(self, optimizer: Optimizer) -> bool:
        """Returns whether the step was a repeat."""
        step, repeating, last = self._step, self._repeating, self._last
        self.forget()
        if repeating is not None and last is not None:
            stepping, tensors = repeating
            last.record.steps += 1
            last.record.unread_step = stepping.site, self._clock.step
            written = dict(zip(last.applied, versions(tensors), strict=True))
            self._writes.add_step(stepping.site, last.record, written, last.unversioned)
            self._summaries.add(stepping)
        elif step is not None:
            step.record.steps += 1
            if step.record.steps == 1:
                self._memory.after_first_update(optimizer)
            if step.uses is not None:
                self._after_update(optimizer, step, step.uses)
            self._schedule.note_stepped(step.record)
        self._are_ordinary, self._is_repeat = None, False
        site = repeating[0].site if repeating else step.site if step else None
        self._rounds.after_update(site, optimizer, is_repeat=repeating is not None)
        return repeating is not None

    def note_failure(self, error: BaseException | None) -> None:
        if error is not None and is_out_of_memory(error):
            step = self._step or self._last
            self._memory.note_failure(error, "update", [], optimizer=step.record if step else None)

    def may_clear_unseen(self, optimizer: Optimizer) -> bool:
        """Whether it has just used its gradients, so that nothing can be lost by clearing them."""
        is_spent = self._gradients.are_spent and self._last and self._last.optimizer == id(optimizer)
        return bool(is_spent) and self._schedule.takes.unseen_clearing

    def may_clip_unseen(self, gradients: object) -> bool:
        """Whether they are as backward left them, finite and not large, in a round that is not close."""
        schedule = self._schedule
        if schedule.is_close or not schedule.takes.unseen_clipping or self._clock.backward_depth:
            return False
        if schedule.model is None or schedule.model.loss_scale != 1:  # clipping scaled ones is a fault
            return False
        if not self._are_ordinary or self._gradients.was_assigned or type(gradients) is not list:
            return False
        used = {id(source.ref()) for call in self._log.recent for source in call.inputs}
        return {*map(type, gradients)} == {Tensor} and used.isdisjoint(map(id, gradients))

    def after_unseen_clearing(self, site: Site) -> None:
        if self._last is not None:
            self._gradients.after_unseen_clearing(site, self._last.applied)

    def forget(self) -> None:
        """Lets go of a step, however it has ended. It cannot fail."""
        self._step = self._repeating = None
        self._clock.set_updating(False)

    def forget_last(self) -> None:
        """Steps have passed unwatched."""
        self._last, self._are_ordinary, self._is_repeat = None, False, False

    def _after_update(self, optimizer: Optimizer, step: _Step, uses: dict[Leaf, LeafUpdate]) -> None:
        site, record, tensors = step.site, step.record, list(step.members.values())
        is_measured = bool(step.before)
        totals = self._check.read(optimizer, record, tensors, site, bool(self._are_ordinary), is_measured)
        rates = rates_of(step.groups)
        if step.before:
            for group, rate in zip(step.groups, rates, strict=True):
                for leaf in self._leaves.leaves_of(parameters_in([group])).keys() & uses.keys():
                    uses[leaf].rate = rate
            movement.note(step.before, step.members, totals, uses)
            record.all_moved = all(use.changed for use in uses.values() if use.has_gradient)
        if record.steps == 1:
            record.began_afresh = record.began_afresh and has_moments(optimizer)
        unversioned = self._note_writes(step)
        applied = {leaf: None for leaf, use in uses.items() if use.has_gradient}.keys()
        self._summaries.add(Stepping(site, record, applied, rates))
        if uses and (is_measured or not self._is_repeat):
            latest = [] if applied else self._log.recent[-LATEST_CALLS:]
            checksum = movement.checksum(step.members) if is_measured else None
            self._outlet.report(Update(site, self._clock.step, record, [*uses.values()], latest, checksum))
        self._check.after_update(optimizer, tensors, totals, site)
        parameters = [*map(id, tensors)] if record.unread_step else None
        idle, had_gradients = step.members.keys() - applied, [leaf in applied for leaf in step.members]
        self._last = _Last(id(optimizer), record, applied, idle, had_gradients, unversioned, parameters)
        self._gradients.note_used(are_spent=not any(use.by_hand for use in uses.values()))

    def _note_writes(self, step: _Step) -> set[Leaf]:
        """Returns the leaves that were written without a new version."""
        written, unversioned = {}, set()
        after = versions([*step.members.values()])
        for (leaf, tensor), old, new in zip(step.members.items(), step.versions, after, strict=True):
            if new != old or tensor.grad is not None:
                written[leaf] = new
                if new == old:  # as after a fused step
                    unversioned.add(leaf)
        self._writes.add_step(step.site, step.record, written, unversioned)
        return unversioned


def rates_of(groups: list[dict[str, Any]]) -> tuple[float | None, ...]:
    return tuple([_number(group.get("lr")) for group in groups])


def _number(rate: object) -> float | None:
    """A rate that is kept on a device is not worth a wait."""
    if isinstance(rate, Tensor):
        return rate.item() if rate.is_cpu and rate.numel() == 1 else None
    return float(rate) if isinstance(rate, int | float) else None


def is_skipped_by_scaler(optimizer: Optimizer) -> bool:
    """A GradScaler leaves the skipping to fused optimizers, and tells them through this attribute."""
    found_inf = vars(optimizer).get("found_inf")
    return found_inf is not None and isinstance(found_inf, Tensor) and bool(found_inf)
