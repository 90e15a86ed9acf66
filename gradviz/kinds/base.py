"""The interface of a rule."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, ClassVar

from msgspec.structs import replace

from gradviz.analysis import naming, settings
from gradviz.analysis.rewrites.offer import guarded
from gradviz.model.facts import Fact
from gradviz.model.findings import MAX_NAMES, MAX_RELATED, Finding, Severity
from gradviz.model.places import Fix, Related
from gradviz.model.records import Value
from gradviz.model.steps import Detail
from gradviz.report import Evidence, Report
from gradviz.source import places
from gradviz.source.names import shorten

_RELOAD = (
    "start the program or the kernel again, or reload the module and make its objects anew; then trace again"
)


class Rule(ABC):
    """One kind of fault. The subclass's docstring is the kind's page in the manual."""

    kind: ClassVar[str]
    order: ClassVar[int]
    """Rules hear a fact from the lowest order up, so that a cause is reported before its symptoms."""
    facts: ClassVar[tuple[type, ...]]
    spoils_weights: ClassVar[bool] = False
    """Whether a model has to be made anew after this fault, though its numbers are finite."""
    error_texts: ClassVar[tuple[str, ...]] = ()
    """What PyTorch says for this kind, so that a search for the message finds the page."""

    def __init__(self, report: Report) -> None:
        self.report = report
        self._stated: set[Hashable] = set()

    @abstractmethod
    def observe(self, fact: Fact) -> None:
        """Takes in one of the `facts` that the rule asks for."""

    def needs(self) -> Detail:
        """How closely the rule needs the next step looked at. Some steps are looked at closely anyway."""
        return Detail.SUMMARY

    def add(
        self,
        cause: Hashable,
        build: Callable[[], Finding],
        count: int | None = None,
        explains: Evidence | None = None,
    ) -> None:
        """Reports a cause, or counts it once more. `build` runs only the first time."""
        self.report.add((self.kind, cause), build, count)
        if explains:
            self.explain(cause, explains)

    def restate(self, causes: Mapping[Any, Callable[[], Finding]]) -> None:
        """For a rule that judges the whole run anew each time: these are now all its findings."""
        for cause in self._stated - causes.keys():
            self.retract(cause)
        for cause, build in causes.items():
            self.amend(cause, lambda _, build=build: build())  # type: ignore[misc]
            self.add(cause, build, count=1)
        self._stated = set(causes)

    def yield_to(self, cause: Hashable, evidence: Evidence) -> None:
        """Marks a finding as a symptom, to be left out if any other accounts for this."""
        self.report.yield_to((self.kind, cause), evidence)

    def explain(self, cause: Hashable, evidence: Evidence) -> None:
        """Notes that a reported cause accounts for these symptoms, so that other rules leave them out."""
        self.report.explain((self.kind, cause), evidence)

    def is_explained(self, evidence: Evidence) -> bool:
        """Whether a finding that the user will see accounts for any of this."""
        return not all(map(self.report.is_ignored, self.report.explaining(evidence)))

    def has(self, cause: Hashable) -> bool:
        return (self.kind, cause) in self.report

    def amend(self, cause: Hashable, change: Callable[[Finding], Finding]) -> None:
        self.report.amend((self.kind, cause), change)

    def retract(self, cause: Hashable) -> None:
        """Withdraws a suspicion that later evidence has cleared."""
        self.report.retract((self.kind, cause))

    def finding(
        self,
        severity: Severity,
        title: str,
        culprit: naming.Where,
        *,
        names: Iterable[str | None] = (),
        related: Iterable[Related | None] = (),
        notes: Iterable[str | None] = (),
        help: Iterable[str | None] = (),
        fixes: Callable[[], tuple[Fix, ...]] = tuple,
        **rest: Any,
    ) -> Finding:
        """A finding of this kind, without the blanks and repeats in its lists, and within their limits."""
        related = [*related, *(settings.behind(culprit) if isinstance(culprit, Value) else ())]
        place = naming.shown(culprit)
        if changed := next((each for each in (place, *related) if each and each.is_outdated), None):
            name = places.describe(replace(changed, line=None))
            notes = [f"{name}: this file changed since it was imported, and its old code ran", *notes]
            help, fixes = [_RELOAD], tuple
        return Finding(
            id="",
            kind=self.kind,
            severity=severity,
            title=title,
            culprit=place,
            names=distinct_names(names),
            related=tuple(dict.fromkeys(filter(None, related)))[:MAX_RELATED],
            notes=tuple(dict.fromkeys(filter(None, notes))),
            help=tuple(dict.fromkeys(filter(None, help))),
            fixes=guarded(fixes),
            **rest,
        )


def distinct_names(names: Iterable[str | None]) -> tuple[str, ...]:
    shortened = (name if len(name) < 120 else shorten(name) for name in names if name)
    return tuple(dict.fromkeys(shortened))[:MAX_NAMES]
