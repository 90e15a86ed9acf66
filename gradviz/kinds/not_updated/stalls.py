"""Finds training that once worked and has stopped: gradients are thrown away, and nothing is updated."""

import math
from collections import Counter
from dataclasses import dataclass, field

from gradviz.model.facts import BackwardPass, GradientDropped, Update
from gradviz.model.records import Leaf, OptimizerRecord, Site

MIN_LOST = 24
MARGIN = 3
"""A stall must be this many times as long as any pause from which training went on."""
LOOKS = 2
MAX_OPTIMIZERS = 16


@dataclass(slots=True)
class Stall:
    """The gradients lost since the last update. `idle_step` is the last step that found them gone."""

    backward: BackwardPass
    cleared_at: Site
    first_step: int
    lost: Counter[Leaf] = field(default_factory=Counter)
    idle_step: Update | None = None
    idle_steps: int = 0
    looks: int = 0

    @property
    def length(self) -> int:
        return max(self.lost.values())


@dataclass(slots=True)
class _Worker:
    """An optimizer's last reported step with gradients, and how many of its steps are accounted for."""

    update: Update
    steps: int


class Stalls:
    """Counts dropped gradients, which unlike passes and steps are all reported.

    Only passes from a call stack whose gradients were once applied count. That leaves out what follows
    training, such as attacks and saliency maps.
    """

    def __init__(self) -> None:
        self._workers: dict[OptimizerRecord, _Worker] = {}
        self._waiting: set[Site] = set()
        self._applied: set[Site] = set()
        self._backward: BackwardPass | None = None
        self._stall: Stall | None = None
        self._longest_pause = 0
        self._step = 0

    def wants_sample(self) -> bool:
        """Only in sampled rounds is it seen whether the program reads the gradients."""
        stall = self._stall
        return stall is not None and stall.looks < LOOKS and stall.length >= MIN_LOST - 2 * LOOKS

    def note_pass(self, backward: BackwardPass) -> None:
        if self._stall is not None and self.wants_sample():
            self._stall.looks += 1
        if not backward.gradients or backward.nested:
            return
        self._catch_up()
        self._backward, self._step = backward, backward.step
        self._waiting.add(backward.site)
        if not math.isfinite(sum(backward.gradients.values())):  # these are rightly skipped
            self._backward = None

    def note_dropped(self, dropped: GradientDropped) -> None:
        self._waiting.clear()
        backward, leaf = self._backward, dropped.leaf
        if backward is None or backward.site not in self._applied or leaf.optimizer not in self._workers:
            return
        if leaf.module is not None and not leaf.module.training:
            return
        self._catch_up()
        stall = self._stall = self._stall or Stall(backward, dropped.site, self._step)
        stall.backward, stall.cleared_at = backward, dropped.site
        stall.lost[leaf] += 1

    def note_update(self, update: Update) -> None:
        optimizer = update.optimizer
        if any(use.has_gradient and use.lost_at is None for use in update.leaves):
            self._resume()
            self._step = update.step + 1
            self._applied |= self._waiting
            self._waiting.clear()
            if optimizer is not None:
                self._workers.pop(optimizer, None)
                self._workers[optimizer] = _Worker(update, optimizer.steps)
                if len(self._workers) > MAX_OPTIMIZERS:
                    del self._workers[next(iter(self._workers))]
        elif optimizer in self._workers:
            self._workers[optimizer].steps += 1
            if (stall := self._stall) is not None and any(use.lost_at for use in update.leaves):
                if not stall.idle_steps:
                    stall.first_step = update.step
                stall.idle_step, stall.idle_steps = update, stall.idle_steps + 1

    def lasting(self) -> Stall | None:
        """The stall that has lasted until now, unless the gradients may have been put to another use."""
        self._catch_up()
        stall = self._stall
        if stall is None or stall.length < max(MIN_LOST, MARGIN * self._longest_pause):
            return None
        leaves = [*stall.lost, *stall.backward.gradients]
        if any(leaf.rewritten for leaf in leaves):
            return None
        if stall.idle_steps:
            return stall if stall.idle_steps >= MIN_LOST else None
        return None if any(leaf.gradient_read for leaf in leaves) else stall

    def last_update(self, stall: Stall) -> Update:
        """The last reported step that applied gradients like those now lost."""
        owners = {leaf.optimizer for leaf in stall.lost}
        updates = [worker.update for worker in reversed(self._workers.values())]
        return next((update for update in updates if update.optimizer in owners), updates[0])

    def _catch_up(self) -> None:
        """A step that went unreported was an ordinary one."""
        for optimizer, worker in self._workers.items():
            if worker.steps != optimizer.steps:
                self._step += optimizer.steps - worker.steps
                worker.steps = optimizer.steps
                self._resume()

    def _resume(self) -> None:
        if self._stall is not None:
            self._longest_pause = max(self._longest_pause, self._stall.length)
            self._stall = None
