"""Hands facts to the rules, and keeps what the views need besides their findings."""

import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from gradviz.analysis.fingerprints import FingerprintKeeper
from gradviz.analysis.health import HealthKeeper
from gradviz.analysis.history import HistoryKeeper
from gradviz.analysis.memory import MemoryKeeper
from gradviz.analysis.objectives import Objectives
from gradviz.analysis.overview import Overview
from gradviz.analysis.setups import SetupKeeper
from gradviz.kinds import KINDS
from gradviz.kinds.base import Rule
from gradviz.model.errors import Stopped
from gradviz.model.facts import Fact
from gradviz.model.findings import Finding, Timeline
from gradviz.model.fingerprints import Fingerprints
from gradviz.model.graph import Graph
from gradviz.model.health import Health
from gradviz.model.history import History
from gradviz.model.memory import Memory
from gradviz.model.setup import Setup
from gradviz.model.steps import Detail
from gradviz.model.trace import FailedRule
from gradviz.report import MAX_PER_KIND, Report

Listener = (
    Rule
    | HistoryKeeper
    | Overview
    | Objectives
    | HealthKeeper
    | MemoryKeeper
    | SetupKeeper
    | FingerprintKeeper
)
T = TypeVar("T")


def describe_fault(fault: Exception) -> str:
    where = traceback.extract_tb(fault.__traceback__)[-1]
    return f"{type(fault).__name__}: {fault} ({Path(where.filename).name}, line {where.lineno})"


class Diagnosis:
    """A listener that raises is switched off alone, and the others go on."""

    def __init__(self, ignore: Iterable[str] = (), is_deep: bool = False) -> None:
        kinds = frozenset(ignore)
        if unknown := sorted(kinds - KINDS.keys()):
            raise ValueError(f"unknown kind {unknown[0]!r}; the kinds are {', '.join(sorted(KINDS))}")
        self.report = Report(kinds)
        self._history, self._overview, self._health = HistoryKeeper(), Overview(), HealthKeeper(is_deep)
        self._memory, self._setup, self._fingerprints = MemoryKeeper(), SetupKeeper(), FingerprintKeeper()
        self._objectives = Objectives(self._history.note_loss, self.observe)
        self._keepers: dict[Listener, str] = {
            self._history: "The plot of the steps",
            self._overview: "The graph of an ordinary step",
            self._memory: "The count of memory",
            self._health: "The summary of training",
            self._objectives: "The watch on the loss",
            self._setup: "The record of the settings",
            self._fingerprints: "The record of fingerprints",
        }
        self._rules = [rule(self.report) for rule in KINDS.values()]
        self._faults: dict[Listener, str] = {}
        self._needs: Detail | None = None
        self._connect()

    def observe(self, fact: Fact) -> None:
        kind = type(fact)
        if kind in self._changing_needs:
            self._needs = None
        for listener in self._listeners.get(kind, ()):
            try:
                listener.observe(fact)
            except Exception as fault:
                self._switch_off(listener, fault)

    def needs(self) -> Detail:
        """The most detail that any rule asks for. Only a fact that it hears can change a rule's mind."""
        if self._needs is None:
            most = Detail.SUMMARY
            for rule in self._asking:
                try:
                    most = max(most, rule.needs())
                except Exception as fault:
                    self._switch_off(rule, fault)
            self._needs = most
        return self._needs

    def findings(self) -> tuple[tuple[Finding, ...], tuple[Finding, ...]]:
        """The findings to show, and those that the user asked not to see."""
        found = self.report.findings()
        hidden = tuple(filter(self.report.is_ignored, found))
        return tuple(each for each in found if not any(each is other for other in hidden)), hidden

    def overview(self) -> tuple[Graph | None, tuple[Timeline, ...]]:
        drawn = None if self._overview in self._faults else self._ask(self._overview, self._overview.draw)
        return drawn or (None, ())

    def history(self) -> History:
        return self._ask(self._history, self._history.history, self._objectives.all()) or History()

    def health(self, history: History) -> Health:
        health = self._ask(self._health, self._health.health, self._objectives.all(), history) or Health()
        return replace(health, is_unlinked=True) if self._objectives.is_unlinked else health

    def setup(self) -> Setup | None:
        return self._ask(self._setup, self._setup.setup)

    def fingerprints(self) -> Fingerprints | None:
        return self._ask(self._fingerprints, self._fingerprints.fingerprints)

    def memory(self) -> Memory | None:
        return None if self._memory in self._faults else self._ask(self._memory, self._memory.draw)

    def failed_rules(self) -> tuple[FailedRule, ...]:
        failed = (rule for rule in self._rules if rule in self._faults)
        return tuple(FailedRule(kind=rule.kind, fault=self._faults[rule]) for rule in failed)

    def blind_spots(self) -> list[str]:
        parts: dict[Listener, str] = {rule: f"The check for {rule.kind}" for rule in self._rules}
        parts |= self._keepers
        failed = [
            f"{part} was switched off after a fault in gradviz: {self._faults[listener]}"
            for listener, part in parts.items()
            if listener in self._faults
        ]
        crowded = sorted(self.report.crowded)
        limits = [f"Only the first {MAX_PER_KIND} findings of kind {kind} are kept." for kind in crowded]
        return failed + limits + self._objectives.blind_spots()

    def _ask(self, keeper: Listener, answer: Callable[..., T], *arguments: object) -> T | None:
        try:
            return answer(*arguments)
        except Exception as fault:
            self._switch_off(keeper, fault)
            return None

    def _connect(self) -> None:
        everyone: list[Listener] = [*self._rules, *self._keepers]
        working = [each for each in everyone if each not in self._faults]
        kinds = {kind for each in working for kind in each.facts}
        self._listeners = {kind: [each for each in working if kind in each.facts] for kind in kinds}
        self._asking = [r for r in working if isinstance(r, Rule) and type(r).needs is not Rule.needs]
        self._changing_needs = {kind for rule in self._asking for kind in rule.facts}

    def _switch_off(self, listener: Listener, fault: Exception) -> None:
        if isinstance(fault, Stopped):
            raise fault
        self._faults.setdefault(listener, describe_fault(fault))
        self._needs = None
        self._connect()
