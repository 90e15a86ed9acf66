"""Finds optimizers that take steps and never have a gradient to apply."""

from dataclasses import dataclass
from enum import Enum, auto

from gradviz.analysis import lineage
from gradviz.model.facts import BackwardPass, Update
from gradviz.model.records import Leaf, OptimizerRecord, Value

MAX_OPTIMIZERS = 64


class Lack(Enum):
    NO_BACKWARD = auto()
    FROZEN = auto()
    UNUSED = auto()
    UNKNOWN = auto()


@dataclass(slots=True, eq=False)
class Idle:
    """`loss` was computed from its parameters before the `update`. No other took the pass `before`."""

    update: Update
    first_step: int
    loss: Value | None = None
    before: BackwardPass | None = None
    steps: int = 0

    @property
    def leaves(self) -> list[Leaf]:
        return [use.leaf for use in self.update.leaves]

    @property
    def lack(self) -> Lack:
        if all(use.is_frozen for use in self.update.leaves):
            return Lack.FROZEN
        if self.loss is not None:
            return Lack.NO_BACKWARD
        return Lack.UNKNOWN if any(leaf.first_use for leaf in self.leaves) else Lack.UNUSED


class IdleOptimizers:
    def __init__(self) -> None:
        self.idle: dict[OptimizerRecord, Idle] = {}
        self.any_works = False
        self._working: dict[OptimizerRecord, None] = {}
        self._unclaimed: BackwardPass | None = None

    def note_pass(self, backward: BackwardPass) -> None:
        self._unclaimed = backward

    def note_update(self, update: Update) -> None:
        optimizer = update.optimizer
        if optimizer is None or any(use.has_gradient or use.lost_at or use.changed for use in update.leaves):
            self.any_works = True
            for idle in self.idle.values():
                idle.before = None if idle.before is self._unclaimed else idle.before
            self._unclaimed = None
            if optimizer is not None:
                self.idle.pop(optimizer, None)
                self._working.pop(optimizer, None)
                self._working[optimizer] = None
                if len(self._working) > MAX_OPTIMIZERS:
                    del self._working[next(iter(self._working))]
        elif optimizer not in self._working and (optimizer in self.idle or len(self.idle) < MAX_OPTIMIZERS):
            idle = self.idle.setdefault(optimizer, Idle(update, update.step))
            idle.update, idle.before, idle.steps = update, self._unclaimed, optimizer.steps
            idle.loss = idle.loss or (_loss_before(update) if idle.steps <= 3 else None)


def _loss_before(update: Update) -> Value | None:
    """The last single number with a graph that leads to the optimizer's parameters."""
    leaves = {use.leaf for use in update.leaves}
    loss = next(filter(lineage.may_be_loss, reversed(update.latest)), None)
    behind = lineage.walk([loss] if loss else [], lambda value: value.requires_grad)
    return loss if any(value.leaf in leaves for value in behind) else None
