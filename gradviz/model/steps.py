"""How closely a step is looked at, and the summary that every step yields however that is."""

from collections.abc import Set
from enum import IntEnum
from typing import final

from msgspec import Struct

from gradviz.model.records import Leaf, OptimizerRecord, Site


class Detail(IntEnum):
    """Each level includes those before it. Errors and non-finite values are looked for at all of them."""

    SUMMARY = 0
    """The `StepSummary` alone."""
    GRADIENTS = 1
    """A `BackwardPass` with each leaf's gradient norm, and the `Update` that follows it."""
    GRAPH = 2
    """The pass's nodes, the operands of losses, and the program's own reads of `.grad`."""
    NODES = 3
    """Each node's saved tensors, and the norms of its gradients."""


@final
class Descent(Struct, frozen=True):
    """A backward pass that added to `.grad`.

    `loss` is None unless it began at one number. `gradient_norm` is that of the `.grad` of all `leaves`
    afterwards, so it includes what earlier passes left there. Both are without a GradScaler's factor.
    A light trace at rest does not wait for a device's norm.
    """

    site: Site
    loss: float | None
    gradient_norm: float | None
    leaves: Set[Leaf]


@final
class Clearing(Struct, frozen=True):
    """Gradients were zeroed or set to None. Those of `unused` had not been applied by any update."""

    site: Site
    leaves: Set[Leaf]
    unused: Set[Leaf]


@final
class Stepping(Struct, frozen=True):
    """An update applied the gradients of `leaves`. With no `optimizer`, it was written by hand.

    There is a learning rate for each parameter group, which is None if it is not a plain number.
    """

    site: Site
    optimizer: OptimizerRecord | None
    leaves: Set[Leaf]
    learning_rates: tuple[float | None, ...] = ()

    @property
    def highest_rate(self) -> float | None:
        return max((rate for rate in self.learning_rates if rate is not None), default=None)


@final
class StepSummary(Struct, frozen=True):
    """What one step did with gradients, in order. Of a very long step, the first events are `omitted`.

    A step ends with an optimizer's update, or that of the last of several that take turns. With no optimizer,
    it ends when the next backward begins.

    In a step that `is_light`, a gradient counts as cleared if it had changed when the next backward began,
    and neither the line nor what was lost is known.
    """

    step: int
    events: tuple[Descent | Clearing | Stepping, ...]
    omitted: int = 0
    is_light: bool = False


@final
class Glance(Struct, frozen=True):
    """A backward pass while a light trace rests: its loss, and the norm of each parameter's gradient.

    It is reported as often as a `BackwardPass` would be.
    """

    site: Site
    step: int
    loss: float | None
    loss_scale: float
    gradients: dict[Leaf, float]
