"""Records in-place writes, by storage, so that a broken saved tensor can be traced to its writer."""

from collections import deque
from collections.abc import Collection, Iterator
from itertools import islice

from msgspec import Struct
from torch import Tensor

from gradviz.capture.clock import Clock
from gradviz.capture.compat import api
from gradviz.capture.record.log import KEPT_ROUNDS
from gradviz.capture.record.values import Values
from gradviz.model.records import Leaf, OptimizerRecord, Site, Value, Write
from gradviz.operators import OPTIMIZER_STEP

MAX_WRITES = 4_000
MAX_AGE = 20_000
"""In backward nodes, before the last few steps. A write keeps the records of its whole graph alive."""


class StepWrites(Struct):
    """All that an optimizer step wrote. It is taken apart only if a write has to be looked up."""

    site: Site
    step: int
    clock: int
    optimizer: OptimizerRecord
    versions: dict[Leaf, int | None]
    unversioned: Collection[Leaf]


class WriteLog:
    def __init__(self, clock: Clock, values: Values) -> None:
        self._clock = clock
        self._values = values
        self._by_storage: dict[int, deque[Write]] = {}
        self._order: deque[tuple[int, Write]] = deque()
        self._unfiled: deque[tuple[int, Write | StepWrites]] = deque(maxlen=MAX_WRITES)
        self.last_clock = -1
        self.last_unversioned_clock = -1

    def add(self, storage: int, write: Write) -> None:
        if self._clock.updating:  # the step as a whole is noted as the writer
            return
        self.last_clock = write.clock
        if write.unversioned:
            self.last_unversioned_clock = write.clock
        self._unfiled.append((storage, write))

    def add_step(
        self,
        site: Site,
        optimizer: OptimizerRecord,
        versions: dict[Leaf, int | None],
        unversioned: Collection[Leaf],
    ) -> None:
        self.last_clock = now = self._clock.now()
        if unversioned:
            self.last_unversioned_clock = now
        self._unfiled.append((0, StepWrites(site, self._clock.step, now, optimizer, versions, unversioned)))

    def end_round(self) -> None:
        oldest = self._clock.start_of_step(KEPT_ROUNDS) - MAX_AGE
        while self._order and self._order[0][1].clock < oldest:
            self._forget_oldest()
        while self._unfiled and self._unfiled[0][1].clock < oldest:
            self._unfiled.popleft()

    def file(self) -> None:
        """Sorts the latest writes by storage. Healthy steps never ask."""
        while self._unfiled:
            written, entry = self._unfiled.popleft()
            for storage, write in [(written, entry)] if isinstance(entry, Write) else self._apart(entry):
                self._by_storage.setdefault(storage, deque()).append(write)
                self._order.append((storage, write))
                if len(self._order) > MAX_WRITES:
                    self._forget_oldest()

    def _apart(self, step: StepWrites) -> Iterator[tuple[int, Write]]:
        for leaf, version in step.versions.items():
            if isinstance(tensor := leaf.alive(), Tensor):
                target = self._values.value_of(tensor, step.site)
                write = Write(OPTIMIZER_STEP, step.site, step.step, step.clock, version, target)
                write.optimizer, write.unversioned = step.optimizer, leaf in step.unversioned
                yield api.storage_id(tensor), write

    def _forget_oldest(self) -> None:
        storage, _ = self._order.popleft()
        self._by_storage[storage].popleft()
        if not self._by_storage[storage]:
            del self._by_storage[storage]

    def to(self, storage: int, most: int = MAX_WRITES) -> tuple[Write, ...]:
        """The remembered writes, oldest first. Early ones may be to a dead storage at the same address."""
        self.file()
        writes = self._by_storage.get(storage)
        return tuple(islice(reversed(writes), most))[::-1] if writes and storage else ()

    def storage_of(self, value: Value) -> int:
        """The storage of a tensor that is gone, if it was ever written or written to."""
        self.file()
        return next((storage for storage, write in self._order if value in (write.target, write.result)), 0)
