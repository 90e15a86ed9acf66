"""Which records hold non-finite values, and what the searches for their origins share."""

import math
from collections.abc import Iterable

from gradviz.capture.clock import Clock
from gradviz.capture.compat import api, shards
from gradviz.capture.measure import numbers
from gradviz.capture.measure.layout import INEXACT
from gradviz.capture.record import tensor_of
from gradviz.model.findings import Phase
from gradviz.model.operators import Trait
from gradviz.model.records import NO_NODE, Site, Taint, Value

MAX_TRAIL = 200
MAX_MOVES = 10_000
MAX_SAMPLES = 4
MAX_WRITTEN = 4096


class Suspects:
    """Lines and kinds of node that made a NaN on an accelerator, where its operands were gone when it showed.

    Each is waited for as it runs, until it has done so once more.
    """

    def __init__(self) -> None:
        self.open: set[Site | str] = set()
        self._closed: set[Site | str] = set()

    def add(self, suspect: Site | str) -> None:
        if suspect not in self._closed:
            self.open.add(suspect)

    def close(self, suspect: Site | str) -> None:
        if suspect in self.open:
            self.open.remove(suspect)
            self._closed.add(suspect)


class Taints:
    """`exposed` are the times of this round's nodes whose calls met non-finite values.

    `unseen` is the latest taint inside a `torch.func` transform, from which tensors come unrecorded.
    `in_weights` is the latest that was found in a parameter.
    `last_use` is the latest call that was given a taint other than a mask.
    `asserted` is the first call that was given one on which its kernel asserts.
    """

    def __init__(self) -> None:
        self.suspects = Suspects()
        self.seen_any = False
        self.exposed: set[int] = set()
        self.unseen: Taint | None = None
        self.in_weights: Taint | None = None
        self.last_use: tuple[int, Taint] | None = None
        self.asserted: tuple[Value, Taint] | None = None
        self._written: dict[int, Taint] = {}
        self._last_writes: dict[int, int] = {}

    def mark(self, value: Value, taint: Taint | None) -> None:
        value.taint = taint
        if taint is not None:
            self.seen_any = True

    def mark_result(self, value: Value, taint: Taint) -> None:
        self.mark(value, taint)
        self._expose(value)

    def mark_weight(self, value: Value, taint: Taint) -> None:
        """Other tensors may share its memory, as the flat ones from which FSDP gathers it."""
        self.mark(value, taint)
        if (tensor := tensor_of(value)) is not None and (
            storage := api.storage_id(shards.local_part(tensor))
        ):
            self._written[storage] = taint

    def note_seen(self) -> None:
        self.seen_any = True

    def note_unseen(self, taint: Taint) -> None:
        self.unseen = taint

    def note_in_weights(self, taint: Taint) -> None:
        self.in_weights = taint

    def note_use(self, value: Value) -> None:
        """Notes that a call was given non-finite values: its derivative may bring them back."""
        for source in value.inputs:
            if (taint := source.taint) is not None:
                if value.taint is None and value.total is not None:
                    taint.healed_by = value
                if not is_mask(taint):
                    self.last_use = value.serial, taint
        self._expose(value)

    def note_asserted(self, call: Value, taint: Taint) -> None:
        self.asserted = self.asserted or (call, taint)

    def note_written(self, storage: int, write: Value) -> None:
        if write.taint is not None:
            self._written[storage] = write.taint

    def expect_written(self, storage: int, write: Value) -> None:
        self._last_writes[storage] = write.serial

    def is_written_since(self, storage: int, call: Value) -> bool:
        """Of the writes whose results were left on a device, by this call or a later one."""
        return self._last_writes.get(storage, -1) >= call.serial

    def written_to(self, storage: int) -> Taint | None:
        """What was last written there through any tensor, such as a `.data`."""
        return self._written.get(storage)

    def end_round(self) -> None:
        self.exposed.clear()
        self.unseen = None
        if len(self._last_writes) > MAX_WRITTEN:
            self._last_writes.clear()
        if len(self._written) > MAX_WRITTEN:
            self._written.clear()

    def _expose(self, value: Value) -> None:
        if value.first_node != NO_NODE:
            self.exposed.update(range(value.first_node, value.last_node))


def new_taint(value: Value, parent: Taint | None, has_nan: bool, spelled: bool, phase: Phase) -> Taint:
    taint = Taint(value, phase, value.step, parent, has_nan=has_nan, is_negative=value.total == -math.inf)
    if parent is not None:
        taint.depth = parent.depth + 1
        taint.written_out = parent.written_out and parent.has_nan == has_nan
    elif spelled:
        taint.written_out = True
    elif value.op.has(Trait.FROM_PYTHON):
        taint.phase = "input"
    return taint


def phase_of(value: Value, clock: Clock) -> Phase:
    if value.requires_grad:
        return "forward"
    return "backward" if clock.backward_depth else "update" if clock.updating else "forward"


def is_mask(taint: Taint) -> bool:
    """Whether these are infinities that the user put there, and that have done nothing yet."""
    return taint.written_out and not taint.has_nan


def inherited_taint(value: Value) -> Taint | None:
    """On an accelerator, calls that only move values may have run before their operands' taints showed."""
    return value.taint or unchecked_origin(value).taint


def worst(taints: Iterable[Taint | None]) -> Taint | None:
    """The taint that most likely does the damage: NaN before Inf, and accidents before masks."""
    return min(
        filter(None, taints), key=lambda t: (not t.has_nan, t.written_out, t.value.serial), default=None
    )


def unchecked_origin(value: Value) -> Value:
    """Goes back through calls that only move values, to where the non-finite ones came in."""
    for _ in range(MAX_MOVES):
        if value.total is not None or value.taint is not None or value.op.creates_nonfinite:
            break
        sources = [source for source in value.inputs if source.dtype in INEXACT]
        unchecked = [source for source in sources if source.taint or source.total is None]
        if not unchecked:
            break
        value = max(unchecked, key=lambda source: (source.taint is not None, may_be_bad(source)))
    return value


def may_be_bad(value: Value) -> bool:
    tensor = tensor_of(value)
    return tensor is None or not numbers.reads_at_once(tensor) or numbers.is_bad(numbers.total(tensor))
