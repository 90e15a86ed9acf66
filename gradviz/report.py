"""The findings of one trace: one per root cause, with the symptoms that each accounts for."""

from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial

from msgspec.structs import replace

from gradviz.model.findings import WORST_FIRST, Finding
from gradviz.model.places import Place
from gradviz.model.records import Site
from gradviz.source import comments
from gradviz.source.syntax import location

MAX_PER_KIND = 20
MAX_EVIDENCE = 4096

Key = tuple[str, Hashable]
"""A kind, and one of its root causes."""
Evidence = set[tuple["Symptom", Hashable]]


class Symptom(Enum):
    """What one fault can do that another rule would report. Each is said of particular records."""

    ERROR = auto()
    """A line raised this error."""
    WRONG_LOSS = auto()
    """The loss at a site computes the wrong thing, and these leaves follow it."""
    NEW_LEAVES = auto()
    """A site makes new leaves in every step."""
    NO_GRADIENT = auto()
    """These leaves get no gradient."""
    WRONG_STEP = auto()
    """The step at a site updates other parameters than those that its loss is for."""
    OLD_GRAPH = auto()
    """The tensors made at a site keep an old graph."""

    KEPT_GRAPHS = auto()
    """These variables keep the graphs of many steps or batches."""

    FULL_OF_GRAPHS = auto()
    """The graphs that these variables keep have filled the memory."""

    BAD_STEPS = auto()
    """These leaves take steps that are too large, or that lead the wrong way."""
    BLOWN_UP = auto()
    """The loss that these leaves descend has blown up."""
    NO_STEPS = auto()
    """These leaves stay as they are."""

    def of(self, records: Iterable[Hashable]) -> Evidence:
        """Sites count as one if the user's part of their stacks is the same."""
        return {(self, location(each, None) if isinstance(each, Site) else each) for each in records}


def mistrained(leaves: Collection[Hashable]) -> Evidence:
    """Any other reason why these leaves learn nothing good."""
    reasons = (Symptom.WRONG_LOSS, Symptom.NO_GRADIENT, Symptom.BAD_STEPS, Symptom.BLOWN_UP, Symptom.NO_STEPS)
    return {each for reason in reasons for each in reason.of(leaves)}


def raised(site: Site, error: str) -> Evidence:
    return Symptom.ERROR.of([(location(site), error)])


@dataclass(slots=True)
class _Entry:
    finding: Finding
    count: int
    evidence: Evidence = field(default_factory=set)
    unless: Evidence = field(default_factory=set)


class Report:
    """`made` counts the findings so far, and `revision` moves when more than a count changes."""

    def __init__(self, ignore: Iterable[str] = ()) -> None:
        self.crowded: set[str] = set()
        self.made = self.revision = 0
        self._ignore = frozenset(ignore)
        self._entries: dict[Key, _Entry] = {}

    def __contains__(self, key: Key) -> bool:
        return key in self._entries

    def add(self, key: Key, build: Callable[[], Finding], count: int | None) -> None:
        if (entry := self._entries.get(key)) is not None:
            entry.count = entry.count + 1 if count is None else count
        elif sum(kind == key[0] for kind, _ in self._entries) >= MAX_PER_KIND:
            self.crowded.add(key[0])
        else:
            finding = build()  # first, so that an interrupt or a fault in it changes nothing
            self.made, self.revision = self.made + 1, self.revision + 1
            self._entries[key] = _Entry(replace(finding, id=f"{key[0]}-{self.made}"), count or 1)

    def explain(self, key: Key, evidence: Evidence) -> None:
        if (entry := self._entries.get(key)) is not None:
            entry.evidence = entry.evidence | evidence if len(entry.evidence) < MAX_EVIDENCE else evidence

    def yield_to(self, key: Key, evidence: Evidence) -> None:
        """Hides a finding for as long as another, made before or after it, accounts for any of this."""
        if (entry := self._entries.get(key)) is not None:
            entry.unless = evidence

    def amend(self, key: Key, change: Callable[[Finding], Finding]) -> None:
        if (entry := self._entries.get(key)) is not None:
            entry.finding = replace(change(entry.finding), id=entry.finding.id)
            self.revision += 1

    def annotate(self, kind: str, place: Place, note: str) -> bool:
        for key, entry in self._entries.items():
            at, notes = entry.finding.culprit, tuple(dict.fromkeys([*entry.finding.notes, note]))
            is_there = (at.file, at.cell, at.line) == (place.file, place.cell, place.line)
            if is_there and key[0] != kind and entry.finding.severity != "note":
                self.amend(key, partial(replace, notes=notes))
                return True
        return False

    def retract(self, key: Key) -> None:
        if self._entries.pop(key, None) is not None:
            self.revision += 1

    def explaining(self, evidence: Evidence) -> list[Finding]:
        """The findings, ignored or not, that account for any of this."""
        return [entry.finding for entry in self._entries.values() if not evidence.isdisjoint(entry.evidence)]

    def is_ignored(self, finding: Finding) -> bool:
        return finding.kind in self._ignore or comments.ignores(finding.culprit.source, finding.kind)

    def findings(self) -> list[Finding]:
        """Worst first; among equals, what was observed first, since causes come before symptoms."""
        entries = list(self._entries.values())
        for entry in entries:
            if entry.finding.count != entry.count:
                entry.finding = replace(entry.finding, count=entry.count)
        causes = [
            each for each in entries if each.finding.severity != "note" and not self.is_ignored(each.finding)
        ]
        stands_for = {id(each): each for each in entries}
        for each in reversed(entries):  # of findings that yield to one another, the first stays
            others = (stands_for[id(o)] for o in causes if not each.unless.isdisjoint(o.evidence))
            if cause := next((other for other in others if other is not each), None):
                stands_for = {key: cause if old is each else old for key, old in stands_for.items()}
        shown = (each.finding for each in entries if stands_for[id(each)] is each)
        return sorted(shown, key=lambda each: WORST_FIRST.index(each.severity))
