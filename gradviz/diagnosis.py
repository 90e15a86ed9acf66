"""Hands facts to the rules, and keeps what the views need besides their findings."""

from collections.abc import Iterable

from gradviz.analysis import timelines
from gradviz.analysis.drawing import Drawing
from gradviz.analysis.history import HistoryKeeper
from gradviz.kinds import KINDS
from gradviz.kinds.base import Report, Rule
from gradviz.model.facts import BackwardPass, Fact
from gradviz.model.findings import Finding, Timeline
from gradviz.model.graph import Graph
from gradviz.model.steps import Detail
from gradviz.source import comments

OVERVIEW_PASSES = 3


class Diagnosis:
    def __init__(self, ignore: Iterable[str] = ()) -> None:
        self._ignore = frozenset(ignore)
        if unknown := sorted(self._ignore - KINDS.keys()):
            raise ValueError(f"unknown kind {unknown[0]!r}; the kinds are {', '.join(sorted(KINDS))}")
        self.report = Report()
        self.history = HistoryKeeper()
        self._rules = [rule(self.report) for rule in KINDS.values()]
        self._listeners: dict[type, list[Rule]] = {}
        for rule in self._rules:
            for fact_type in rule.facts:
                self._listeners.setdefault(fact_type, []).append(rule)
        self._samplers = [rule for rule in self._rules if type(rule).needs is not Rule.needs]
        self._needs: Detail | None = None
        self._ordinary: BackwardPass | None = None
        self._passes = 0
        self._drawn: tuple[BackwardPass, Graph, tuple[Timeline, ...]] | None = None

    def observe(self, fact: Fact) -> None:
        for rule in self._listeners.get(type(fact), ()):
            rule.observe(fact)
        self._needs = None
        self.history.observe(fact)
        if (
            isinstance(fact, BackwardPass)
            and (fact.detail is Detail.NODES or fact.error is not None)
            and fact.nodes
            and not fact.nested
            and self._passes < OVERVIEW_PASSES
        ):
            self._passes += fact.accumulates
            if self._ordinary is None or len(fact.nodes) >= len(self._ordinary.nodes):
                self._ordinary = fact

    def needs(self) -> Detail:
        if self._needs is None:  # only a fact can change a rule's mind
            self._needs = max(rule.needs() for rule in self._samplers)
        return self._needs

    def findings(self) -> tuple[tuple[Finding, ...], int]:
        """The findings to show, and how many the user asked not to see."""
        found = self.report.findings()
        shown = tuple(
            f for f in found if f.kind not in self._ignore and not comments.ignores(f.culprit.source, f.kind)
        )
        return shown, len(found) - len(shown)

    def overview(self) -> tuple[Graph | None, tuple[Timeline, ...]]:
        """An ordinary step. It is drawn only when someone looks."""
        backward = self._ordinary
        if backward is None:
            return None, ()
        drawn = self._drawn
        if drawn is None or drawn[0] is not backward:
            drawing = Drawing(backward)
            drawn = self._drawn = backward, drawing.graph, timelines.of_pass(backward, drawing)
        return drawn[1:]
