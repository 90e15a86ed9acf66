"""Records what each optimizer step does with its parameters and their gradients."""

from dataclasses import dataclass, field
from types import FrameType
from typing import cast

import torch
from torch import Tensor

from gradviz.capture import measure, private, sampling
from gradviz.capture.leaves import LeafWatch
from gradviz.capture.ledger import Ledger
from gradviz.capture.naming import Namer, parameters_of
from gradviz.capture.parameters import ParameterCheck
from gradviz.capture.readings import Numbers
from gradviz.capture.writes import StepWrites, WriteLog
from gradviz.model.facts import LeafUpdate, Update
from gradviz.model.records import Leaf, OptimizerRecord, Site

SAMPLE_SIZE = 1024
MIN_EPS = 1e-16
MAX_TOTAL = 1e9
_WELL_KNOWN = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)


@dataclass(slots=True)
class _Step:
    """A step in progress. `frame` is the id of the frame that calls the hooks.

    No hook runs if the step raises, so this may linger, and must not hold the parameters.
    """

    frame: int
    site: Site
    record: OptimizerRecord
    versions: dict[Leaf, int | None]
    before: dict[Leaf, tuple[Tensor | None, float | None]]
    uses: dict[Leaf, LeafUpdate] = field(default_factory=dict)
    has_used_gradients: bool = False

    def members(self) -> dict[Leaf, Tensor]:
        alive = {leaf: tensor for leaf in self.versions if (tensor := leaf.alive()) is not None}
        return cast("dict[Leaf, Tensor]", alive)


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
        self.has_stepped = False

    def note_gradients(self, are_mild: bool, reported: bool) -> None:
        self._routine = not reported and (self._routine or self._mild_gradients is None)
        self._mild_gradients = are_mild and self._mild_gradients is not False

    def begin(self, optimizer: torch.optim.Optimizer, frame: FrameType) -> bool:
        """Returns whether this is an outermost step, and not one that a wrapping optimizer makes."""
        if self._step is not None:
            if self._step.frame in map(id, _callers(frame)):
                return False
            self.abandon()
        ledger, record = self._ledger, self._namer.record_of(optimizer)
        if record.steps == 0 and record.name is None:
            self._namer.survey()
        members = ledger.leaves_of(parameters_of(optimizer))
        before = {}
        if sampling.is_sampled_update(record.steps, record.all_moved):
            self._namer.optimizer(optimizer)
            totals = zip(members.items(), measure.totals(list(members.values())), strict=True)
            before = {leaf: (_sample(tensor), total) for (leaf, tensor), total in totals}
        self._step = _Step(id(frame), ledger.sites.current(4)[0], record, private.versions(members), before)
        return True

    def use_gradients(self, optimizer: torch.optim.Optimizer, may_stop: bool) -> None:
        """Called when the gradients are final: before the step, or each time that its closure returns."""
        step = self._step
        if step is None or _is_skipped_by_scaler(optimizer):
            return
        self._ledger.updating = step.has_used_gradients = True
        if may_stop or step.before or self._mild_gradients is False:
            self._ledger.readings.settle()
        members = step.members()
        if not self._routine or step.before or not self._leaves.use_if_fresh(members, step.site):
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
            tensors = list(step.members().values())
            self._check.after_update(optimizer, tensors, measure.totals(tensors), step.site)

    def end(self, optimizer: torch.optim.Optimizer, frame: FrameType) -> bool:
        """Returns whether the outermost step has ended."""
        step = self._step
        if step is None or step.frame != id(frame):
            return False
        self.forget()
        self.has_stepped = True
        step.record.steps += 1
        if step.has_used_gradients:
            members = step.members()
            tensors = list(members.values())
            totals = self._read_parameters(step, optimizer, tensors)
            if step.before:
                _note_changes(step, members, totals)
                step.record.all_moved = all(use.changed for use in step.uses.values() if use.has_gradient)
                step.record.is_sound = _is_sound(optimizer, tensors, totals)
            self._note_writes(step, members)
            if step.uses and (step.before or not self._routine):
                self._ledger.report(Update(step.site, self._ledger.step, step.record, [*step.uses.values()]))
            self._check.after_update(optimizer, tensors, totals, step.site)
        self._mild_gradients, self._routine = None, False
        return True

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
        for group in optimizer.param_groups:
            rate, eps = group["lr"], group.get("eps", 1.0)
            if not (type(rate) is float and 0 <= rate <= 1 and type(eps) is float and eps >= MIN_EPS):
                return False
        return True

    def _note_writes(self, step: _Step, members: dict[Leaf, Tensor]) -> None:
        versions, unversioned = private.versions(members), set()
        for leaf, _ in versions.items() & step.versions.items():
            if members[leaf].grad is None:
                del versions[leaf]
            else:  # as after a fused step
                unversioned.add(leaf)
        clock = private.next_node_number()
        self._writes.add_step(
            StepWrites(step.site, self._ledger.step, clock, step.record, versions, unversioned)
        )

    def abandon(self) -> None:
        """Forgets a step that raised. No hook runs then, so recording stayed off until now."""
        if self._step is not None:
            self._ledger.cannot_see(
                "An optimizer step raised; what ran from there to the next step was not seen."
            )
        self.forget()

    def forget(self) -> None:
        self._step, self._ledger.updating = None, False

    @property
    def in_progress(self) -> bool:
        return self._step is not None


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


def _sample(tensor: Tensor) -> Tensor | None:
    plain = measure.dense(tensor)
    if plain is None or not plain.is_floating_point():
        return None
    flat = plain.reshape(-1)
    stride = len(flat) // SAMPLE_SIZE | 1  # an odd stride does not stay in one column
    return flat[::stride].to(flat.dtype if flat.dtype in measure.WIDE else torch.float32, copy=True)


def _note_changes(step: _Step, members: dict[Leaf, Tensor], totals: Numbers) -> None:
    """Says of each parameter whether it moved, and how far for its size, judging by a sample of it."""
    compared = []
    samples: list[Tensor] = []
    for (leaf, tensor), total in zip(members.items(), totals, strict=True):
        (before, old_total), after = step.before[leaf], _sample(tensor)
        if before is not None and after is not None and before.shape == after.shape:
            compared.append((step.uses[leaf], tensor, total != old_total))
            samples += after.sub_(before), before
    norms = measure.norms(samples)
    for (use, tensor, total_moved), moved, size in zip(compared, norms[::2], norms[1::2], strict=True):
        use.changed = moved != 0 or total_moved
        use.ratio = moved / size if moved is not None and size else None
        if not use.changed and tensor.numel() >= 2 * SAMPLE_SIZE and tensor.grad is not None:
            seen = _sample(tensor.grad)
            if seen is None or not measure.norms([seen])[0]:
                use.changed = None  # the sample missed the active rows
