"""Records in-place writes, by storage, so that a broken saved tensor can be traced to its writer."""

from collections import deque
from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any, NamedTuple

from msgspec import Struct
from torch import Tensor

from gradviz.capture import measure, private
from gradviz.capture.finite import Call, ForwardCheck
from gradviz.capture.ledger import KEPT_ROUNDS, Ledger
from gradviz.model.operators import Operator
from gradviz.model.records import Leaf, ModuleRecord, OptimizerRecord, Site, Value, Write
from gradviz.operators import OPTIMIZER_STEP

MAX_WRITES = 4_000
MAX_AGE = 20_000
"""In backward nodes, before the last few steps. A write keeps the records of its whole graph alive."""


class Target(NamedTuple):
    """A tensor that is about to be written, with what the write will erase."""

    tensor: Tensor
    value: Value
    base: Value | None
    version: int | None
    checksum: float | None


class StepWrites(Struct):
    """All that an optimizer step wrote. It is taken apart only if a write has to be looked up."""

    site: Site
    step: int
    clock: int
    optimizer: OptimizerRecord
    versions: dict[Leaf, int | None]
    unversioned: Collection[Leaf]


class WriteLog:
    def __init__(self, ledger: Ledger, finite: ForwardCheck) -> None:
        self._ledger = ledger
        self._finite = finite
        self._by_storage: dict[int, deque[Write]] = {}
        self._order: deque[tuple[int, Write]] = deque()
        self._unfiled: deque[tuple[int, Write | StepWrites]] = deque(maxlen=MAX_WRITES)
        self.last_clock = -1
        self.last_unversioned_clock = -1

    def prepare(self, op: Operator, call: Call, site: Site, module: ModuleRecord | None) -> list[Target]:
        ledger = self._ledger
        targets = []
        for tensor in _written_by(op, call):
            value = ledger.value_of(tensor, site, module)
            base = private.base(tensor)
            unchecked = value.total is None and value.taint is None and value.leaf is None
            if op.creates_nonfinite and unchecked and op.family != "copy" and measure.reads_at_once(tensor):
                self._finite.taint_of(value, value)
            checksum = measure.total(tensor) if value.unversioned and measure.reads_at_once(tensor) else None
            base_value = None if base is None else ledger.value_of(base, site, module)
            targets.append(Target(tensor, value, base_value, private.version(tensor), checksum))
        return targets

    def record(self, op: Operator, site: Site, clock: int, target: Target, result: Value) -> None:
        tensor = target.tensor
        version = private.version(tensor)
        if version == target.version or (
            target.checksum is not None and target.checksum == measure.total(tensor)
        ):
            return
        write = Write(op, site, self._ledger.step, clock, version, target.value, result)
        write.unversioned, write.window = target.value.unversioned, measure.window(tensor)
        self.add(private.storage_id(tensor), write)

    def add(self, storage: int, write: Write) -> None:
        if self._ledger.updating:  # the step as a whole is noted as the writer
            return
        self.last_clock = write.clock
        if write.unversioned:
            self.last_unversioned_clock = write.clock
        self._unfiled.append((storage, write))

    def add_step(self, writes: StepWrites) -> None:
        self.last_clock = writes.clock
        if writes.unversioned:
            self.last_unversioned_clock = writes.clock
        self._unfiled.append((0, writes))

    def end_round(self) -> None:
        clocks = self._ledger.step_clocks
        oldest = clocks[-min(KEPT_ROUNDS, len(clocks))] - MAX_AGE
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
                target = self._ledger.value_of(tensor, step.site)
                write = Write(OPTIMIZER_STEP, step.site, step.step, step.clock, version, target)
                write.optimizer, write.unversioned = step.optimizer, leaf in step.unversioned
                yield private.storage_id(tensor), write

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


def may_write(op: Operator, kwargs: dict[str, Any]) -> bool:
    if op.in_place or kwargs.get("out") is not None:
        return True
    return kwargs.get("inplace") is True or (kwargs.get("max_norm") is not None and "embedding" in op.family)


def _written_by(op: Operator, call: Call) -> list[Tensor]:
    args, kwargs = call.args, call.kwargs
    if kwargs.get("out") is not None:
        written = kwargs["out"]
    elif "embedding" in op.family and not op.in_place:
        written = args[1]
    else:
        written = args[0] if args else next(iter(kwargs.values()), None)
    return [
        item
        for item in (written if isinstance(written, list | tuple) else [written])
        if isinstance(item, Tensor)
    ]
