"""Records what each optimizer step does with its parameters and their gradients."""

import weakref
from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from gradviz.capture import measure, movement, private, sampling
from gradviz.capture.leaves import LeafWatch
from gradviz.capture.ledger import Ledger, tensors_of
from gradviz.capture.naming import Namer, parameters_of
from gradviz.capture.parameters import ParameterCheck
from gradviz.capture.readings import Numbers
from gradviz.capture.writes import StepWrites, WriteLog
from gradviz.model.facts import LeafUpdate, Update
from gradviz.model.records import Leaf, OptimizerRecord, Site

MIN_EPS = 1e-16
MAX_TOTAL = 1e9
_WELL_KNOWN = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)


class _Step(Struct):
    """A step in progress. `frame` is the id of the frame that calls the hooks.

    No hook runs if the step raises, so this may linger, and must not hold the parameters.
    A routine step has no `versions`, and lists the leaves that have gradients in `routine`.
    """

    frame: int
    site: Site
    record: OptimizerRecord
    routine: set[Leaf] | None = None
    versions: dict[Leaf, int | None] = {}
    before: movement.Positions = {}
    uses: dict[Leaf, LeafUpdate] = {}
    has_used_gradients: bool = False


class _Habit(Struct):
    """The last step, if it had no way to make NaN or Inf. Its versions rose unless it `is_fused`."""

    optimizer: weakref.ref[torch.optim.Optimizer]
    record: OptimizerRecord
    members: set[Leaf]
    is_fused: bool


class StepWatch:
    def __init__(
        self, ledger: Ledger, namer: Namer, writes: WriteLog, leaves: LeafWatch, check: ParameterCheck
    ) -> None:
        self._ledger = ledger
        self._namer = namer
        self._writes = writes
        self._leaves = leaves
        self._check = check
        self._step: _Step | None = None
        self._mild_gradients: bool | None = None
        self._routine = False
        self._habit: _Habit | None = None
        self.has_stepped = False

    def note_gradients(self, are_mild: bool, is_news: bool) -> None:
        self._routine = not is_news and (self._routine or self._mild_gradients is None)
        self._mild_gradients = are_mild and self._mild_gradients is not False

    def trains_exactly(self, leaves: dict[Leaf, Tensor]) -> bool:
        """Whether a routine step would update these leaves and no others, so that it is no news."""
        return self._habit is not None and self._habit.members == leaves.keys()

    def begin_routine(self, optimizer: torch.optim.Optimizer, frame: FrameType) -> bool:
        """Lets a step by that is like the last, after routine passes. No rule hears of it."""
        habit, ledger = self._habit, self._ledger
        if habit is None or not self._routine or not self._mild_gradients or self._step is not None:
            return False
        record = habit.record
        if habit.optimizer() is not optimizer or sampling.is_sampled_update(record.steps, record.all_moved):
            return False
        if (
            ledger.readings.waiting
            or self._check.is_wary
            or _ordinary_members(optimizer) != len(habit.members)
        ):
            return False
        site, leaves = ledger.sites.current(3)[0], self._leaves
        used = leaves.use_again(record, site) or leaves.use_if_fresh(
            ledger.leaves_of(parameters_of(optimizer)), record, site
        )
        if used:
            self._step, ledger.updating = _Step(id(frame), site, record, used), True
        return bool(used)

    def begin(self, optimizer: torch.optim.Optimizer, frame: FrameType) -> bool:
        """Returns whether this is an outermost step, and not one that a wrapping optimizer makes."""
        if self._step is not None and not self.abandon_if_left(frame):
            return False
        ledger, record = self._ledger, self._namer.record_of(optimizer)
        if record.steps == 0 and record.name is None:
            self._namer.survey()
        members = ledger.leaves_of(parameters_of(optimizer))
        before = {}
        if sampling.is_sampled_update(record.steps, record.all_moved):
            self._namer.optimizer(optimizer)
            before = movement.positions(members, with_totals=not record.all_moved)
        site = ledger.sites.current(4)[0]
        self._step = _Step(id(frame), site, record, versions=_versions(members), before=before)
        return True

    def use_gradients(self, optimizer: torch.optim.Optimizer, may_stop: bool) -> None:
        """Called when the gradients are final: before the step, or each time that its closure returns."""
        step = self._step
        if step is None or _is_skipped_by_scaler(optimizer):
            return
        self._ledger.updating = step.has_used_gradients = True
        if may_stop or step.before or self._mild_gradients is False:
            self._ledger.readings.settle()
        members = tensors_of(step.versions)
        if not self._routine or step.before or not self._leaves.use_if_fresh(members, step.record, step.site):
            self._use_each(step, members)
        if self._check.before_update(members.values(), step.site, step.record):
            self._mild_gradients = False

    def _use_each(self, step: _Step, members: dict[Leaf, Tensor]) -> None:
        for leaf, tensor in members.items():
            use = self._leaves.use(leaf, tensor, step.site)
            leaf.optimizer = step.record
            if leaf not in step.uses or use.reused_from is not None:
                step.uses[leaf] = use
            if use.by_hand:
                self._mild_gradients = False
            if use.by_hand or use.lost_at or use.reused_from is not None:
                self._routine = False

    def before_closure(self, optimizer: torch.optim.Optimizer) -> None:
        """An optimizer such as LBFGS moves the parameters between the calls of its closure."""
        self._ledger.updating = False
        if (step := self._step) is not None and step.has_used_gradients:
            self._ledger.readings.settle()
            tensors = list(tensors_of(step.versions).values())
            self._check.after_update(optimizer, tensors, measure.totals(tensors), step.site)

    def end(self, optimizer: torch.optim.Optimizer, frame: FrameType) -> bool:
        """Returns whether the outermost step has ended."""
        step = self._step
        if step is None or step.frame != id(frame):
            return False
        self.forget()
        self.has_stepped = True
        step.record.steps += 1
        if step.routine and self._habit:
            self._end_routine(step, step.routine, self._habit)
        elif step.has_used_gradients:
            self._end_watched(step, optimizer)
        self._mild_gradients, self._routine = None, False
        return True

    def _end_routine(self, step: _Step, leaves: set[Leaf], habit: _Habit) -> None:
        record, number = step.record, self._ledger.step
        record.unread_step = step.site, number
        unversioned = leaves if habit.is_fused else ()
        clock = private.next_node_number()
        self._writes.add_step(StepWrites(step.site, number, clock, record, _versions(leaves), unversioned))
        self._leaves.spent_by = habit.optimizer

    def _end_watched(self, step: _Step, optimizer: torch.optim.Optimizer) -> None:
        members, record = tensors_of(step.versions), step.record
        tensors = list(members.values())
        totals = self._read_parameters(step, optimizer, tensors)
        if step.before:
            movement.note(step.before, members, totals, step.uses)
            record.all_moved = all(use.changed for use in step.uses.values() if use.has_gradient)
            record.is_sound = _is_sound(optimizer, tensors, totals)
        is_fused = self._note_writes(step, members)
        if step.uses and (step.before or not self._routine):
            self._ledger.report(Update(step.site, self._ledger.step, record, [*step.uses.values()]))
        self._check.after_update(optimizer, tensors, totals, step.site)
        reference = weakref.ref(optimizer)
        self._habit = _Habit(reference, record, set(members), is_fused) if record.unread_step else None
        if not any(use.by_hand for use in step.uses.values()):
            self._leaves.spent_by = reference

    def _read_parameters(
        self, step: _Step, optimizer: torch.optim.Optimizer, tensors: list[Tensor]
    ) -> Numbers:
        """Their totals, unless there is no need for them, or they are left on a device for later."""
        if not tensors or (not self._ledger.readings.waiting and self._cannot_spoil(step, optimizer)):
            step.record.unread_step = step.site, self._ledger.step
            return []
        step.record.unread_step = None
        if step.before or measure.reads_at_once(tensors[0]):
            return self._ledger.readings.settle(*measure.lazy_totals(tensors))
        self._check.after_unread_update(tensors, step.site, step.record)
        return []

    def _cannot_spoil(self, step: _Step, optimizer: torch.optim.Optimizer) -> bool:
        """Whether this step had no way to make NaN or Inf, so that the parameters need not be read."""
        if step.before or not self._mild_gradients or not step.record.is_sound:
            return False
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return False  # a collective call can change the gradients after they were checked
        return _ordinary_members(optimizer) is not None

    def _note_writes(self, step: _Step, members: dict[Leaf, Tensor]) -> bool:
        """Returns whether any parameter was written without a new version."""
        versions, unversioned = _versions(members), set()
        for leaf, _ in versions.items() & step.versions.items():
            if members[leaf].grad is None:
                del versions[leaf]
            else:  # as after a fused step
                unversioned.add(leaf)
        clock = private.next_node_number()
        self._writes.add_step(
            StepWrites(step.site, self._ledger.step, clock, step.record, versions, unversioned)
        )
        return bool(unversioned)

    def abandon_if_left(self, frame: FrameType) -> bool:
        """Returns whether a step is still open though this frame lies outside it, so that it has raised."""
        has_raised = self._step is not None and self._step.frame not in map(id, _callers(frame))
        if has_raised:
            self.abandon()
        return has_raised

    def abandon(self) -> None:
        """Forgets a step that raised. No hook runs then, so recording stayed off until now."""
        if self._step is not None:
            self._ledger.cannot_see(
                "An optimizer step raised; what ran from there to the next step or `zero_grad` was not seen."
            )
        self.forget()

    def forget(self) -> None:
        self._step, self._ledger.updating = None, False

    @property
    def in_progress(self) -> bool:
        return self._step is not None


def _versions(leaves: Iterable[Leaf]) -> dict[Leaf, int | None]:
    """Those of the leaves that are alive."""
    found: dict[Leaf, int | None] = {}
    for leaf in leaves:
        tensor: Any = leaf.alive()
        if tensor is not None:
            found[leaf] = private.version(tensor)
    return found


def _ordinary_members(optimizer: torch.optim.Optimizer) -> int | None:
    """How many parameters it has, or None unless the settings of all are ordinary."""
    count = 0
    for group in optimizer.param_groups:
        rate, eps = group["lr"], group.get("eps", 1.0)
        if not (type(rate) is float and 0 <= rate <= 1 and type(eps) is float and eps >= MIN_EPS):
            return None
        count += len(group["params"])
    return count


def _callers(frame: FrameType) -> list[FrameType]:
    found = []
    while frame.f_back is not None:
        frame = frame.f_back
        found.append(frame)
    return found


def _is_sound(optimizer: torch.optim.Optimizer, tensors: list[Tensor], totals: Numbers) -> bool:
    wide = all(tensor.dtype in measure.WIDE for tensor in tensors)
    small = all(total is not None and abs(total) < MAX_TOTAL for total in totals)
    return type(optimizer) in _WELL_KNOWN and wide and small


def _is_skipped_by_scaler(optimizer: torch.optim.Optimizer) -> bool:
    """A GradScaler leaves the skipping to fused optimizers, and tells them through this attribute."""
    found_inf = vars(optimizer).get("found_inf")
    return isinstance(found_inf, Tensor) and bool(found_inf)
