"""Packs each step's fingerprints, and thins the later steps to stay within a size."""

from msgspec.structs import replace

from gradviz import operators
from gradviz.analysis import naming
from gradviz.model import fingerprints as packing
from gradviz.model.facts import End, Fact
from gradviz.model.fingerprints import Call, Fingerprinted, Fingerprints, StepPrints, Table
from gradviz.model.operators import Trait
from gradviz.model.places import Place
from gradviz.model.records import Value

MAX_CALLS = 40_000
# As text they grow by a third, and the rest of a trace needs room too.
DETAILED_BYTES = 7_000_000
LATER_BYTES = 2_500_000
_BYTES_OF_A_STEP = 24


class FingerprintKeeper:
    facts = (Fingerprinted, End)

    def __init__(self) -> None:
        self._calls: dict[tuple[object, ...], tuple[int, Value]] = {}
        self._steps: list[tuple[int, bool, bytes, bytes]] = []
        self._plans: dict[bytes, bytes] = {}
        self._bytes = {True: 0, False: 0}
        self._stride = 1
        self._endings = 0
        self._table: tuple[tuple[int, int], bytes] | None = None

    def observe(self, fact: Fact) -> None:
        if not isinstance(fact, Fingerprinted):
            self._endings += 1  # some names are found only then
        elif len(self._calls) < MAX_CALLS and (fact.is_detailed or fact.step % self._stride == 0):
            for entry, value in zip(fact.entries, fact.values, strict=True):
                key = value.op, value.site, value.module, value.index, value.leaf and value.leaf.name
                entry.call = self._calls.setdefault(key, (len(self._calls), value))[0]
            if not fact.is_detailed or self._bytes[True] < DETAILED_BYTES:
                self._add(
                    fact.step, fact.is_detailed, packing.pack(fact.entries), packing.pack_prints(fact.prints)
                )
            while self._bytes[False] > LATER_BYTES and self._stride <= fact.step:
                self._thin()

    def _add(self, step: int, is_detailed: bool, plan: bytes, prints: bytes) -> None:
        self._bytes[is_detailed] += _BYTES_OF_A_STEP + len(prints) + (0 if plan in self._plans else len(plan))
        self._steps.append((step, is_detailed, self._plans.setdefault(plan, plan), prints))

    def _thin(self) -> None:
        """By powers of two, so that runs of any two lengths keep steps in common."""
        self._stride *= 2
        kept = [each for each in self._steps if each[1] or each[0] % self._stride == 0]
        self._steps, self._plans, self._bytes = [], {}, {True: 0, False: 0}
        for each in kept:
            self._add(*each)

    def fingerprints(self) -> Fingerprints | None:
        steps = self._steps.copy()  # the training thread may be adding to it
        if not steps:
            return None
        plans = {plan: index for index, plan in enumerate(dict.fromkeys(each[2] for each in steps))}
        state = len(self._calls), self._endings
        if self._table is None or self._table[0] != state:
            self._table = state, packing.pack(_table([value for _, value in self._calls.copy().values()]))
        return Fingerprints(
            table=self._table[1],
            plans=tuple(plans),
            steps=tuple(
                StepPrints(step, detail, plans[plan], prints) for step, detail, plan, prints in steps
            ),
        )


def _table(values: list[Value]) -> Table:
    places: dict[Place, int] = {}
    by_site: dict[object, tuple[int, str]] = {}
    calls = []
    for value in values:
        if (key := (value.site, value.op)) not in by_site:
            place = replace(naming.shown(value.site, value.site), library=())
            by_site[key] = places.setdefault(place, len(places)), naming.expression(value)
        index, text = by_site[key]
        op, is_custom = value.op, value.op.has(Trait.CUSTOM)
        name = naming.name_of(value) if value.leaf or op is not operators.OPTIMIZER_STEP else None
        traits = op.has(Trait.MAY_DRAW), is_custom, naming.in_library_module(value)
        origin = op is operators.OUTSIDE, op is operators.GRADIENT
        calls.append(
            Call(
                op.name if is_custom else op.family,
                text,
                name,
                naming.module_of(value),
                index,
                *traits,
                *origin,
            )
        )
    return Table(calls, list(places))
