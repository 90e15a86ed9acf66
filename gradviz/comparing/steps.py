"""One step of one run, unpacked, and how far its tensors are from those of the other run."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from functools import cached_property, lru_cache
from typing import NamedTuple

from gradviz.comparing.names import Names
from gradviz.model import fingerprints as packing
from gradviz.model.comparison import Stage
from gradviz.model.fingerprints import UNKNOWN, Call, Entry, Fingerprints, Print, Role, StepPrints, Table
from gradviz.model.places import Place

ROUNDING = {"float64": 1e-12, "complex128": 1e-12, "float32": 1e-5, "complex64": 1e-5}
ROUNDING |= {"float16": 1e-2, "bfloat16": 5e-2}
"""The largest relative difference that another order of summation is taken to make. Integers have none."""
_OWN_ERROR = 1e-5
"""Of a projection of the same numbers on another device."""
_STAGES: dict[Role, Stage] = {Role.LOSS: "forward", Role.GRADIENT: "gradient", Role.UPDATE: "update"}
_ORDER = [*_STAGES.values(), None]
_OF_PARAMETERS = (Role.PARAMETER, Role.GRADIENT, Role.UPDATE)


class Plan:
    """A step's entries. Each has the stage that it feeds, which is None for such as a validation's.

    In a run whose only step has no loss, everything counts as the forward pass.
    """

    def __init__(self, entries: list[Entry], table: Table, names: Names, is_only: bool) -> None:
        for index, entry in enumerate(entries):
            is_sound = all(UNKNOWN <= each < index for each in entry.operands)
            if not is_sound or not 0 <= entry.call < len(table.calls) or len(entries) > packing.MAX_ENTRIES:
                raise ValueError("its fingerprints are damaged: they refer to what is not there")
        self.entries, self.calls = entries, [table.calls[entry.call] for entry in entries]
        self._table, self._names = table, names
        self.is_training = not is_only or any(entry.role is Role.LOSS for entry in entries)
        self.stages = [_STAGES.get(each.role) if self.is_training else _STAGES[Role.LOSS] for each in entries]
        for index in reversed(range(len(entries))):
            for source in self.operands(index):
                if entries[source].role not in _STAGES:
                    self.stages[source] = min(self.stages[source], self.stages[index], key=_ORDER.index)

    def operands(self, index: int) -> list[int]:
        return [each for each in self.entries[index].operands if each != UNKNOWN]

    def user_of(self, index: int) -> str | None:
        """The first module that computes with an entry."""
        return next(filter(None, (self.calls[at].module for at in self.consumers.get(index, ()))), None)

    def place(self, index: int) -> Place:
        places, at = self._table.places, self.calls[index].place
        return places[at] if 0 <= at < len(places) else Place()

    @cached_property
    def consumers(self) -> dict[int, list[int]]:
        found = defaultdict(list)
        for index in range(len(self.entries)):
            for source in self.operands(index):
                found[source].append(index)
        return found

    @cached_property
    def outcomes(self) -> dict[Role, dict[Hashable, int]]:
        """Each loss, and each parameter's last gradient and last value."""
        found: dict[Role, dict[Hashable, int]] = {role: {} for role in _STAGES}
        for index, (entry, call) in enumerate(zip(self.entries, self.calls, strict=True)):
            role = Role.UPDATE if entry.role is Role.PARAMETER else entry.role
            if role in found:
                name = None if role is Role.LOSS else self._names(call.name)
                found[role][name or len(found[role])] = index
        return found

    @cached_property
    def keys(self) -> list[tuple[Hashable, ...]]:
        """What each entry shares with its counterpart, from the most to the least."""
        return [self._keys(index) for index in range(len(self.entries))]

    def _keys(self, index: int) -> tuple[Hashable, ...]:
        entry, call, is_aside = self.entries[index], self.calls[index], self.stages[index] is None
        if entry.role in _OF_PARAMETERS:
            name = self._names(call.name)
            return (
                (entry.role, name, call.operator),
                (entry.role, name),
                (entry.role, entry.shape, call.operator),
            )
        if entry.role is Role.LOSS:
            return (entry.role,) * 3
        kind = entry.role, is_aside, entry.role is Role.RESULT and call.operator
        return (kind, self._names(call.module), call.text), (kind, self._names(call.module)), kind


class Reading(NamedTuple):
    entry: Entry
    print: Print | None


class Step(NamedTuple):
    number: int
    is_detailed: bool
    plan: Plan
    prints: list[Print | None]

    def value(self, index: int) -> Reading:
        return Reading(self.plan.entries[index], self.prints[2 * index])

    def gradient(self, index: int) -> Reading:
        return Reading(self.plan.entries[index], self.prints[2 * index + 1])

    def call(self, index: int) -> Call:
        return self.plan.calls[index]


class Steps:
    """The steps of one run. ValueError if they are damaged."""

    def __init__(self, packed: Fingerprints, names: Names) -> None:
        self.kept: dict[int, StepPrints] = {each.step: each for each in packed.steps}
        table = packing.unpack(packed.table, Table)
        if any(not 0 <= each.plan < len(packed.plans) for each in packed.steps):
            raise ValueError("its fingerprints are damaged: they refer to what is not there")
        self._plan: Callable[[int], Plan] = lru_cache(maxsize=4)(
            lambda index: Plan(
                packing.unpack(packed.plans[index], list[Entry]), table, names, len(self.kept) == 1
            )
        )

    def __getitem__(self, number: int) -> Step:
        kept = self.kept[number]
        plan = self._plan(kept.plan)
        return Step(number, kept.is_detailed, plan, packing.unpack_prints(kept.prints, 2 * len(plan.entries)))


def distance(a: Reading, b: Reading) -> float | None:
    """About the norm of the difference over that of the values. It is 0 only for the same bits."""
    if a.entry.shape != b.entry.shape:
        return math.inf
    if a.print is None or b.print is None:
        return None
    gap, size = _gap(a.print, b.print)
    found = gap / size if size else 0.0
    if a.print.digest == b.print.digest and not found > _OWN_ERROR:
        return 0.0
    return max(found, 1e-17) if math.isfinite(found) else math.inf


def pooled(pairs: Iterable[tuple[Reading, Reading]]) -> float:
    """The distance of many tensors as one, so that a gradient which is all noise does not count."""
    gaps, sizes = [], []
    for a, b in pairs:
        if (found := distance(a, b)) == math.inf:
            return math.inf
        if a.print and b.print:
            sizes.append(size := _gap(a.print, b.print)[1])
            gaps.append((found or 0.0) * size)
    return math.hypot(*gaps) / math.hypot(*sizes) if any(gaps) else 0.0


def tolerance(*entries: Entry) -> float:
    return max((ROUNDING.get(entry.dtype, 0.0) for entry in entries), default=0.0)


def _gap(a: Print, b: Print) -> tuple[float, float]:
    """Norms are kept in single precision, so only a clear gap between them counts."""
    size = max(a.norm, b.norm) or max(abs(a.projection), abs(b.projection))
    of_norms = abs(a.norm - b.norm)
    return max(abs(a.projection - b.projection), of_norms if of_norms > _OWN_ERROR * size else 0.0), size
