"""How training went."""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from gradviz.model.places import Place

Trend = Literal["falling", "flat", "rising", "unknown"]


class Loss(Struct, frozen=True, kw_only=True):
    """What one optimizer descends. `first` and `last` are null if they are not finite."""

    place: Place
    name: str | None = None
    trend: Trend
    first: float | None
    last: float | None
    steps: int = 0


class Remark(Struct, frozen=True):
    """A line of the summary. Backticks enclose the user's code."""

    topic: str
    text: str


class Replica(Struct, frozen=True, kw_only=True):
    """A checksum of the parameters that all ranks should share, after some of the steps at `place`."""

    place: Place
    names: tuple[str, ...]
    steps: tuple[int, ...]
    checksums: tuple[float, ...]


class LossTerm(Struct, frozen=True, kw_only=True):
    """A part of a loss in one step, and the norm of the gradient that it gives each layer that gets any."""

    name: str
    place: Place
    step: int
    value: float
    layers: dict[str, float]


class Health(Struct, frozen=True, kw_only=True):
    """`summary` tells how training went. `advice` is for a loss that does not fall, with no cause found.

    Training `is_unlinked` if many losses went backward, and no update could be linked to any.
    """

    losses: tuple[Loss, ...] = ()
    summary: tuple[Remark, ...] = ()
    advice: tuple[Remark, ...] = ()
    replica: Replica | None = None
    terms: tuple[LossTerm, ...] = ()
    is_unlinked: bool | UnsetType = UNSET
