"""A diagnosis, with the evidence that the views show for it."""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from gradviz.model.graph import Graph
from gradviz.model.places import Fix, Place, Related

Severity = Literal["error", "warning", "note"]
Phase = Literal["input", "forward", "backward", "update"]
WORST_FIRST: tuple[Severity, ...] = ("error", "warning", "note")
MAX_NAMES = 8
MAX_RELATED = 16


class VersionEvent(Struct, frozen=True, kw_only=True):
    """One moment in a tensor's life.

    `version` is the version after the event; for "needed" it is the one that backward expected.
    `through` names the view that was used, where that is not the timeline's own tensor.
    """

    action: Literal["created", "saved", "written", "needed"]
    version: int | None
    step: int | None
    place: Place
    through: str | None = None
    conflict: bool = False
    node: int | None = None


class Timeline(Struct, frozen=True, kw_only=True):
    """What happened to one storage and all its views, oldest event first."""

    name: str
    shape: tuple[int, ...] | None
    events: tuple[VersionEvent, ...]


class Operand(Struct, frozen=True, kw_only=True):
    """A value at the first bad element, as text because JSON has no NaN."""

    name: str
    value: str


class PathStop(Struct, frozen=True, kw_only=True):
    """One stop on a non-finite value's way from its birth to the damage that it did.

    Bad data can be noticed in a `batch` that was taken from the tensor called `name`. The counts and `index`
    are then the batch's, and `first_in_data` is the index of the first bad element in that tensor.
    """

    state: Literal["born", "passed-on", "healed", "unchecked", "damaged"]
    phase: Phase
    op: str
    name: str | None
    place: Place
    step: int | None
    nan: int | None = None
    inf: int | None = None
    size: int | None = None
    index: tuple[int, ...] | None = None
    batch: str | None = None
    first_in_data: tuple[int, ...] | None = None
    operands: tuple[Operand, ...] = ()
    node: int | None = None


class Finding(Struct, frozen=True, kw_only=True):
    """One root cause.

    `id` is stable while the trace runs. In `title`, `label`, `notes`, `help` and related labels,
    backticks enclose the user's code. `label` goes under the culprit's span. `culprit_node`,
    `focus` (the few nodes that explain the finding) and each `node` are ids in `graph`.
    In a job of several processes, the evidence is that of `rank`. After a merge, `ranks` all had
    the fault, and `received_by` only got its non-finite values from them.
    For the merge, non-finite values that another rank could have sent `may_be_received`, and
    `unexplained_error` is an exception whose cause no rule found.
    """

    id: str
    kind: str
    severity: Severity
    title: str
    phase: Phase | None = None
    step: int = 0
    count: int = 1
    names: tuple[str, ...] = ()
    culprit: Place
    label: str = ""
    related: tuple[Related, ...] = ()
    notes: tuple[str, ...] = ()
    help: tuple[str, ...] = ()
    fixes: tuple[Fix, ...] = ()
    graph: Graph | None = None
    culprit_node: int | None = None
    focus: tuple[int, ...] = ()
    timelines: tuple[Timeline, ...] = ()
    path: tuple[PathStop, ...] = ()
    rank: int | None = None
    ranks: tuple[int, ...] = ()
    received_by: tuple[int, ...] = ()
    may_be_received: bool | UnsetType = UNSET
    unexplained_error: str | UnsetType = UNSET
