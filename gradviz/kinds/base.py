"""What all rules share: their interface, and the report that they write to."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from msgspec.structs import replace

from gradviz.model.facts import Fact
from gradviz.model.findings import MAX_NAMES, MAX_RELATED, WORST_FIRST, Finding, Severity
from gradviz.model.places import Place, Related
from gradviz.model.steps import Detail
from gradviz.source.names import shorten

MAX_PER_KIND = 20


@dataclass(slots=True)
class Entry:
    finding: Finding
    count: int


class Report:
    """One entry per root cause, in the order observed. `revision` moves when more than a count changes."""

    def __init__(self) -> None:
        self.entries: dict[tuple[str, Hashable], Entry] = {}
        self.explained_errors: set[str] = set()
        self.crowded: set[str] = set()
        self.revision = 0
        self.made = 0

    def of_kind(self, kind: str) -> list[Finding]:
        return [entry.finding for (each, _), entry in self.entries.items() if each == kind]

    def findings(self) -> list[Finding]:
        """Worst first; among equals, what was observed first, since causes come before symptoms."""
        entries = list(self.entries.values())
        for entry in entries:
            if entry.finding.count != entry.count:
                entry.finding = replace(entry.finding, count=entry.count)
        return sorted(
            (entry.finding for entry in entries), key=lambda finding: WORST_FIRST.index(finding.severity)
        )


class Rule(ABC):
    """One kind of fault. The subclass's docstring is the kind's page in the manual."""

    kind: ClassVar[str]
    facts: ClassVar[tuple[type, ...]]
    error_texts: ClassVar[tuple[str, ...]] = ()
    """What PyTorch says for this kind, so that a search for the message finds the page."""

    def __init__(self, report: Report) -> None:
        self.report = report

    @abstractmethod
    def observe(self, fact: Fact) -> None:
        """Takes in one of the `facts` that the rule asks for."""

    def needs(self) -> Detail:
        """How closely the rule needs the next step looked at. Some steps are looked at closely anyway."""
        return Detail.SUMMARY

    def add(self, cause: Hashable, build: Callable[[], Finding], count: int | None = None) -> None:
        """Reports a cause, or counts it once more. `build` runs only the first time."""
        report = self.report
        if (entry := report.entries.get((self.kind, cause))) is not None:
            entry.count = entry.count + 1 if count is None else count
        elif len(report.of_kind(self.kind)) >= MAX_PER_KIND:
            report.crowded.add(self.kind)
        else:
            report.made += 1
            finding = replace(build(), id=f"{self.kind}-{report.made}")
            report.entries[self.kind, cause] = Entry(finding, count or 1)
            report.revision += 1

    def has(self, cause: Hashable) -> bool:
        return (self.kind, cause) in self.report.entries

    def amend(self, cause: Hashable, change: Callable[[Finding], Finding]) -> None:
        if (entry := self.report.entries.get((self.kind, cause))) is not None:
            entry.finding = replace(change(entry.finding), id=entry.finding.id)
            self.report.revision += 1

    def retract(self, cause: Hashable) -> None:
        """Withdraws a suspicion that later evidence has cleared."""
        if self.report.entries.pop((self.kind, cause), None) is not None:
            self.report.revision += 1

    def finding(
        self,
        severity: Severity,
        title: str,
        culprit: Place,
        *,
        names: Iterable[str | None] = (),
        related: Iterable[Related | None] = (),
        notes: Iterable[str | None] = (),
        help: Iterable[str | None] = (),
        **rest: Any,
    ) -> Finding:
        """A finding of this kind, without the blanks and repeats in its lists, and within their limits."""
        return Finding(
            id="",
            kind=self.kind,
            severity=severity,
            title=title,
            culprit=culprit,
            names=distinct_names(names),
            related=tuple(dict.fromkeys(filter(None, related)))[:MAX_RELATED],
            notes=tuple(dict.fromkeys(filter(None, notes))),
            help=tuple(dict.fromkeys(filter(None, help))),
            **rest,
        )


def distinct_names(names: Iterable[str | None]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name if len(name) < 120 else shorten(name) for name in names if name))[
        :MAX_NAMES
    ]
