"""Finds saved tensors that changed in ways that PyTorch's version check cannot see."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from gradviz.capture.clock import Clock
from gradviz.capture.compat import api, saved
from gradviz.capture.measure import layout, numbers
from gradviz.capture.record import Node, Walk, WriteLog
from gradviz.capture.schedule import Schedule
from gradviz.model.records import Value, Window, Write

MAX_SHARED = 512


class _Shared(NamedTuple):
    """The contents of memory that NumPy can write to, at the time `clock`."""

    alias: Value
    clock: int
    window: Window
    dtype: object
    checksum: tuple[float, ...] | None


class Change(NamedTuple):
    node: Node
    slot: str
    storage: int
    write: Write | None
    alias: Value | None


@dataclass(eq=False)
class MutationWatch:
    _clock: Clock
    _schedule: Schedule
    _writes: WriteLog

    def __post_init__(self) -> None:
        self._at_use: dict[int, list[tuple[int, _Shared]]] = {}
        self._exported: dict[int, _Shared] = {}

    def note_use(self, result: Value, source: Value, tensor: Tensor) -> None:
        """Notes the contents of an operand whose memory torch does not own, in case it is saved."""
        if len(self._at_use) < MAX_SHARED and tensor.is_cpu and api.storage_id(tensor):
            foreign = not tensor.untyped_storage().resizable() and source.leaf is None
            if foreign and (shared := self._share(source, tensor, result.first_node)):
                for number in range(result.first_node, result.last_node):
                    self._at_use.setdefault(number, []).append((api.storage_id(tensor), shared))

    def note_export(self, alias: Value, tensor: Tensor) -> None:
        """Notes the contents of a tensor that was handed to NumPy."""
        shared = self._share(alias, tensor, self._clock.now()) if self._schedule.is_close else None
        if shared is not None and len(self._exported) < MAX_SHARED:
            self._exported.setdefault(api.storage_id(tensor), shared)

    def end_round(self) -> None:
        if not self._schedule.is_close:
            self._at_use.clear()
        self._exported.clear()

    def changes(self, walk: Walk) -> list[Change]:
        """Saved tensors whose contents differ from when they were saved. Call it before backward runs."""
        writes = self._writes
        last_write = writes.last_clock if self._schedule.is_close else writes.last_unversioned_clock
        found: list[Change] = []
        if self._at_use or self._exported or last_write > walk.oldest:
            for node, number in walk.times.items():
                if number < last_write or number in self._at_use or self._exported:
                    for slot, tensor in saved.saved_tensors(node):
                        if isinstance(tensor, Tensor) and not slot.startswith("running_"):
                            found += self._change(node, number, slot, tensor)
        return found

    def _change(self, node: Node, number: int, slot: str, tensor: Tensor) -> Iterator[Change]:
        storage, window = api.storage_id(tensor), layout.window(tensor)
        if not storage or window is None:
            return
        later = [write for write in self._writes.to(storage) if write.clock > number]
        for write in later:
            # A custom Function's node is numbered before its forward runs and saves anything.
            own = write.site.function_call is not None and isinstance(node, api.CustomNode)
            # Had a write that counts in this tensor's version come after the save, backward would raise.
            is_counted = not write.unversioned and (api.version(tensor) or 0) >= (write.version or 1)
            if not own and not is_counted and (write.window is None or layout.overlap(write.window, window)):
                yield Change(node, slot, storage, write, None)
                return
        candidates = [shared for key, shared in self._at_use.get(number, ()) if key == storage]
        if (exported := self._exported.get(storage)) is not None and exported.clock > number:
            candidates.append(exported)
        for shared in candidates if not later else ():
            if shared.dtype == tensor.dtype and layout.overlap(shared.window, window):
                now = tensor.detach().as_strided(
                    shared.window.shape, shared.window.strides, shared.window.offset
                )
                if numbers.checksum(now) != shared.checksum:
                    yield Change(node, slot, storage, None, shared.alias)
                    return

    def _share(self, alias: Value, tensor: Tensor, clock: int) -> _Shared | None:
        window = layout.window(tensor)
        return window and _Shared(alias, clock, window, tensor.dtype, numbers.checksum(tensor))
