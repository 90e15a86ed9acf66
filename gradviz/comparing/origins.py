"""Finds, in one step of two deep traces, where a difference begins and is not merely passed on."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from gradviz.comparing.alignment import aligned
from gradviz.comparing.steps import Step, distance, pooled, tolerance
from gradviz.model.fingerprints import UNKNOWN, Role

JUMP = 100
"""A result that differs this many times as much as its operands did not get that from them."""
FAR = 0.1
"""After a forward pass that agrees to rounding, gradients this far apart are no rounding. A ReLU that
tips the other way moves them by much more than the forward pass."""


class Cause(Enum):
    OUTSIDE = auto()
    """It came into the step like that."""
    ARGUMENTS = auto()
    OPERATIONS = auto()
    """One run has an operation that the other lacks, or each has its own."""
    WIRING = auto()
    """The same operation is given other tensors."""
    RESULT = auto()
    """The same call, on equal operands."""
    BACKWARD = auto()
    STATE = auto()


@dataclass(frozen=True)
class Origin:
    """`a` and `b` are entries, of which one may be missing. `upstream` is how far the operands differ."""

    cause: Cause
    a: int | None
    b: int | None
    size: float
    upstream: float | None
    is_real: bool


class Pairing:
    def __init__(self, a: Step, b: Step) -> None:
        self.a, self.b = a, b
        self.pairs = aligned(a.plan, b.plan)
        if a.is_detailed != b.is_detailed:  # inputs are then not the same things
            outer = (Role.INPUT, Role.RESULT)
            self.pairs = {i: j for i, j in self.pairs.items() if a.plan.entries[i].role not in outer}
        self._judged: set[tuple[int, ...]] = set()
        self.back = {j: i for i, j in self.pairs.items()}
        self.sizes = {i: size for i, j in self.pairs.items() if (size := distance(a.value(i), b.value(j)))}

    @cached_property
    def outcome(self) -> dict[Role, float]:
        """How far apart the losses are, the gradients, and the parameters after the step."""
        found = {}
        for role, ours in self.a.plan.outcomes.items():
            theirs = self.b.plan.outcomes[role]
            found[role] = pooled(
                (self.a.value(i), self.b.value(j))
                for key, i in ours.items()
                if (j := theirs.get(key, self.pairs.get(i))) is not None
            )
        return found

    @cached_property
    def rounding(self) -> float:
        """That of the narrowest type that the step computes in."""
        return tolerance(*self.a.plan.entries, *self.b.plan.entries)

    @cached_property
    def has_extra(self) -> bool:
        return bool(self.unpaired(self.a) or self.unpaired(self.b))

    def unpaired(self, step: Step) -> list[int]:
        """The operations of training that only this run has."""
        paired, plan = self.pairs if step is self.a else self.back, step.plan
        return [
            index
            for index, entry in enumerate(plan.entries)
            if index not in paired and plan.stages[index] and entry.role not in (Role.INPUT, Role.LOSS)
            if entry.role is not Role.RESULT or (self.a.is_detailed and self.b.is_detailed)
        ]

    def times(self, step: Step, index: int) -> tuple[int, int]:
        """How often each run makes this call."""
        key = step.plan.keys[index][0]
        ours, theirs = (sum(keys[0] == key for keys in each.plan.keys) for each in (self.a, self.b))
        return ours, theirs

    def origins(self, is_aside: bool = False) -> Iterator[Origin]:
        """In the order in which they ran, but parameters first. Data counts only if it changes a result."""
        entries, stages = self.a.plan.entries, self.a.plan.stages
        live = {i for i in self.sizes if entries[i].is_learned and (stages[i] is None) == is_aside}
        for index in sorted(self.sizes, reverse=True):
            if index in live:
                live.update(each for each in self._behind(index)[0] if each in self.sizes)
        ordered = sorted(live, key=lambda i: (entries[i].role is not Role.PARAMETER, i))
        first_update = next((i for i in ordered if entries[i].role is Role.UPDATE), None)
        for index in ordered:
            if index == first_update:
                yield from self._lone_writes()
            if origin := self._origin(index):
                yield origin
        if first_update is None and not is_aside:
            yield from self._lone_writes()

    def _behind(self, i: int) -> tuple[set[int], list[int], list[int]]:
        """The paired entries that differing operands come from, and those of each run that lie between."""
        ours, theirs = self.a.plan.operands(i), self.b.plan.operands(self.pairs[i])
        if len(ours) == len(theirs):
            given = zip(ours, theirs, strict=True)
            differing = [(p, q) for p, q in given if distance(self.a.value(p), self.b.value(q))]
            ours, theirs = [p for p, _ in differing], [q for _, q in differing]
        sources, only_a = _until_paired(self.a, ours, self.pairs)
        others, only_b = _until_paired(self.b, theirs, self.back)
        return sources | {self.back[each] for each in others}, only_a, only_b

    def _origin(self, i: int) -> Origin | None:
        a, b, j, size = self.a, self.b, self.pairs[i], self.sizes[i]
        ours, theirs = a.plan.entries[i], b.plan.entries[j]
        is_large = size > tolerance(ours, theirs)
        if ours.role in (Role.PARAMETER, Role.INPUT) and not (ours.operands and theirs.operands):
            return Origin(Cause.OUTSIDE, i, j, size, None, is_large)
        if a.call(i).is_gradient and b.call(j).is_gradient:
            return self._of_gradient(i, j)
        sources, only_a, only_b = self._behind(i)
        upstream = max((self.sizes.get(each, 0.0) for each in sources), default=0.0)
        if (direct := self._between_operands(i)) is not None and size > JUMP * direct:
            sources, only_a, only_b, upstream = set(), [], [], direct  # however each run came by them
        is_sure = _are_known(a, i) and _are_known(b, j) and a.is_detailed == b.is_detailed
        jumps = size > JUMP * upstream
        if ours.arguments != theirs.arguments and (jumps or ours.role is Role.UPDATE):
            return Origin(Cause.ARGUMENTS, i, j, size, upstream if is_sure or upstream else None, True)
        if not jumps:
            return None
        if not is_sure and not (a.is_detailed and b.is_detailed and (only_a or only_b)):
            return None if upstream else Origin(Cause.RESULT, i, j, size, None, size > self.rounding)
        if extra := self._of_extra(only_a, only_b, size, upstream):
            return extra
        if [self.pairs.get(each) for each in ours.operands] != list(theirs.operands) and sources:
            return Origin(Cause.WIRING, i, j, size, upstream, is_large)
        if upstream and not a.call(i).draws:  # a comparison or a cancellation can blow rounding up
            return None
        given = (step.plan.entries[each] for step, at in ((a, i), (b, j)) for each in step.plan.operands(at))
        return Origin(Cause.RESULT, i, j, size, upstream, size > tolerance(ours, theirs, *given))

    def _between_operands(self, i: int) -> float | None:
        ours, theirs = self.a.plan.operands(i), self.b.plan.operands(self.pairs[i])
        sizes = (distance(self.a.value(p), self.b.value(q)) or 0.0 for p, q in zip(ours, theirs, strict=True))
        return max(sizes, default=0.0) if len(ours) == len(theirs) else None

    def _of_extra(self, only_a: list[int], only_b: list[int], size: float, upstream: float) -> Origin | None:
        """None if neither run has an operation of its own that changes anything."""
        p, q = _first_that_matters(self.a, only_a), _first_that_matters(self.b, only_b)
        is_real = size > self.rounding
        roles = [step.plan.entries[at].role for step, at in ((self.a, p), (self.b, q)) if at is not None]
        if Role.INPUT in roles and len(roles) == 2:
            return Origin(Cause.OUTSIDE, only_a[-1], only_b[-1], size, None, is_real)
        return Origin(Cause.OPERATIONS, p, q, size, upstream, is_real) if roles else None

    def _lone_writes(self) -> Iterator[Origin]:
        """A write to a gradient or a parameter that the other run does not make, such as a clip."""
        for step in (self.b, self.a):
            for index in self.unpaired(step):
                entry = step.plan.entries[index]
                is_write = entry.role >= Role.GRADIENT and not step.call(index).is_gradient
                if is_write and (size := _change(step, index)):
                    i, j = (index, None) if step is self.a else (None, index)
                    yield Origin(Cause.OPERATIONS, i, j, size, None, size > tolerance(entry))

    def _of_gradient(self, i: int, j: int) -> Origin | None:
        """All the gradients of one pass are judged together, by what had been computed before it."""
        entries, stages = self.a.plan.entries, self.a.plan.stages
        if (losses := entries[i].operands) in self._judged:
            return None
        self._judged.add(losses)
        ours = (p for p in self.pairs if entries[p].role is Role.GRADIENT and entries[p].operands == losses)
        size = pooled((self.a.value(p), self.b.value(self.pairs[p])) for p in ours)
        before = (at for at in self.sizes if at < i and stages[at] == "forward" and entries[at].is_learned)
        forward = max(map(self.sizes.__getitem__, before), default=0.0)
        if not forward:
            return Origin(Cause.BACKWARD, i, j, size, 0.0, size > self.rounding)
        if forward <= self.rounding and size > max(FAR, 10 * self.rounding):
            return Origin(Cause.BACKWARD, i, j, size, forward, True)
        return None

    def unexplained(self) -> Origin | None:
        """The first thing that differs, for a step in which no rule above finds where that began."""
        entries, stages = self.a.plan.entries, self.a.plan.stages
        i = min((at for at in self.sizes if stages[at] and entries[at].is_learned), default=None)
        is_real = max(self.outcome.values()) > self.rounding
        return None if i is None else Origin(Cause.RESULT, i, self.pairs[i], self.sizes[i], None, is_real)

    def idle_state(self) -> Origin | None:
        """A tensor that a module keeps from step to step and that has changed no result: a running mean."""
        a, b = self.a, self.b
        for i, j in self.pairs.items():
            ours, theirs = a.plan.operands(i), b.plan.operands(j)
            if a.call(i).module and a.plan.stages[i] and len(ours) == len(theirs):
                for p, q in zip(ours, theirs, strict=True):
                    given = a.plan.entries[p], b.plan.entries[q]
                    is_state = any(each.role is Role.INPUT and each.is_carried for each in given)
                    if is_state and (size := distance(a.value(p), b.value(q))):
                        return Origin(Cause.STATE, p, q, size, None, size > tolerance(*given))
        return None

    def first_without_graph(self, losses: tuple[int, ...]) -> tuple[Step, int] | None:
        """Where one run loses a graph along which the other sends a gradient."""
        for i, j in sorted(self.pairs.items()):
            for step, index, other, at in ((self.b, j, self.a, i), (self.a, i, self.b, j)):
                sent = other.gradient(at).print if self._is_reached(i, losses) else None
                if sent and sent.norm and not step.plan.entries[index].has_graph:
                    return step, self._cut_before(step, index)
        return None

    def _is_reached(self, i: int, losses: tuple[int, ...]) -> bool:
        """Whether, in either run, its gradient is from the pass of these losses of A."""
        theirs = self.b.plan.entries[self.pairs[i]].backward
        return self.a.plan.entries[i].backward in losses or self.back.get(theirs) in losses

    def _cut_before(self, step: Step, index: int) -> int:
        """An added call that is given a graph, or a parameter that only this run froze, or else this."""
        entries, is_a = step.plan.entries, step is self.a
        paired, other = (self.pairs, self.b) if is_a else (self.back, self.a)
        sources, extra = _until_paired(step, step.plan.operands(index), paired)
        cuts = (at for at in extra if any(entries[each].has_graph for each in step.plan.operands(at)))
        frozen = (
            at for at in sorted(sources) if other.plan.entries[paired[at]].has_graph > entries[at].has_graph
        )
        return next(cuts, next(frozen, index))

    def last_changed_gradient(self, least: float, losses: tuple[int, ...]) -> int | None:
        """The result nearest to the loss whose gradient differs by more than this, or is lost in one run."""
        for i, j in sorted(self.pairs.items(), reverse=True):
            ours, theirs = self.a.gradient(i), self.b.gradient(j)
            is_alike = self.sizes.get(i, 0.0) <= self.rounding and self._is_reached(i, losses)
            if is_alike and (found := ours.print or theirs.print):
                size = distance(ours, theirs)
                if (least and found.norm) if size is None else size > least:
                    return i
        return None


def _are_known(step: Step, index: int) -> bool:
    return all(each != UNKNOWN and step.value(each).print for each in step.plan.entries[index].operands)


def _until_paired(step: Step, start: list[int], paired: dict[int, int]) -> tuple[set[int], list[int]]:
    pending, seen = list(start), set(start)
    while pending:
        if (index := pending.pop()) not in paired:
            fresh = set(step.plan.operands(index)) - seen
            seen |= fresh
            pending += fresh
    return {at for at in seen if at in paired}, sorted(at for at in seen if at not in paired)


def _change(step: Step, index: int) -> float | None:
    """How far a result is from its first operand."""
    given = step.plan.operands(index)
    return distance(step.value(index), step.value(given[0])) if given else None


def _first_that_matters(step: Step, extra: list[int]) -> int | None:
    """The first operation that changes the numbers of the main path, if any does."""
    entries = step.plan.entries
    changing = [at for at in extra if entries[at].operands and _change(step, at) != 0]
    on_path = [at for at in changing if entries[at].is_learned] or changing
    return on_path[0] if on_path else next((at for at in reversed(extra) if not entries[at].operands), None)
