"""What depends on what, among the calls that lead to a result."""

from collections.abc import Callable, Iterator, Sequence
from math import prod

from gradviz import operators
from gradviz.capture.replay.tape import Op, Slot, needed, reads_of
from gradviz.model.records import Leaf, Site, Value


class Flow:
    """A slot is `learned` if a parameter went into it, and one of the `weights` if no data did."""

    def __init__(self, ops: Sequence[Op], result: Slot) -> None:
        self.ops = needed(ops, [result])
        self.makers = {slot: op for op in self.ops for slot in op.made}
        self.learned = {slot for op in self.ops for slot in reads_of(op) if slot.is_parameter}
        self.weights = set(self.learned)
        memories: set[int] = set()
        for op in self.ops:
            reads = reads_of(op) if op.applied is None else op.reads
            self.learned.update(slot for slot in reads if slot.memory in memories or slot.unseen)
            if not self.learned.isdisjoint(reads):
                self.learned.update(op.made)
                memories.update(slot.memory for slot in op.writes)
                if self.weights.issuperset(slot for slot in reads if size(slot) > 1):
                    self.weights.update(op.made)

    def uses_weights(self, op: Op) -> bool:
        """A lone number, such as a temperature, does not make a layer."""
        return any(slot in self.weights and size(slot) > 1 for slot in op.reads)

    def after(self, op: Op, passes: Callable[[Op], bool] = lambda _: True) -> Iterator[tuple[Op, list[Slot]]]:
        """The calls that use a call's results, with the operands through which they do."""
        reached, memories = set(op.made), {slot.memory for slot in op.writes}
        for later in self.ops[self.ops.index(op) + 1 :]:
            if through := [slot for slot in later.reads if slot in reached or slot.memory in memories]:
                yield later, through
                if passes(later):
                    reached.update(later.made)
                    memories.update(slot.memory for slot in later.writes)

    def between(self, seed: Slot, result: Slot) -> list[Op]:
        reached, found = {seed}, []
        for op in needed(self.ops, [result]):
            if not reached.isdisjoint(op.reads):
                reached.update(op.made)
                found.append(op)
        return found

    def entries(self) -> list[list[Slot]]:
        """For each tensor of data that a layer is given first: it, and those that it was made from."""
        found: dict[Slot, list[Slot]] = {}
        for op in self.ops:
            first = next((slot for slot in op.reads if slot not in self.weights), None)
            if first and first not in self.learned and size(first) > 1 and self.uses_weights(op):
                found.setdefault(first, list(self._origins(first)))
        return list(found.values())

    def _origins(self, slot: Slot) -> Iterator[Slot]:
        yield slot
        while slot.batch is None and (maker := self.makers.get(slot)) and maker.reads:
            yield (slot := max(maker.reads, key=size))

    def trained(self) -> list[Slot]:
        reads = dict.fromkeys(slot for op in self.ops for slot in op.reads)
        return [slot for slot in reads if slot.is_parameter and slot.requires_grad and slot.leaf]

    def leaves(self) -> tuple[Leaf, ...]:
        return tuple(dict.fromkeys(slot.leaf for slot in self.trained() if slot.leaf))

    def describe(self, slot: Slot, step: int) -> Value:
        """A record by which a finding can name a tensor: the call that made it, or its first use."""
        if maker := self.makers.get(slot):
            return maker.describe(step)
        user = next((op for op in self.ops if slot in op.reads), None)
        site = slot.made_at or (user.site if user else Site())
        op = operators.MADE if slot.made_at else operators.OUTSIDE
        value = Value(
            op, site, None, step, 0, (), slot.shape, slot.dtype, False, lambda: None, leaf=slot.leaf
        )
        value.index = user.reads.index(slot) if user and not slot.made_at else 0
        return value


def size(slot: Slot) -> int:
    return prod(slot.shape)


def is_float(slot: Slot) -> bool:
    return slot.dtype.is_floating_point or slot.dtype.is_complex
