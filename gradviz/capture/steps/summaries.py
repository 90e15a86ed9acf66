"""Gathers each step's summary."""

from collections import deque

from gradviz.capture.outlet import Outlet
from gradviz.model.records import Leaf, Site
from gradviz.model.steps import Clearing, Descent, Stepping, StepSummary

MAX_EVENTS = 256


class Summaries:
    def __init__(self, outlet: Outlet) -> None:
        self._outlet = outlet
        self._events: deque[Descent | Clearing | Stepping] = deque(maxlen=MAX_EVENTS)
        self._count = 0
        self._is_light = False
        self._growing: tuple[Clearing | Stepping, set[Leaf], set[Leaf]] | None = None

    def add(self, event: Descent | Clearing | Stepping) -> None:
        self._events.append(event)
        self._count += 1
        self._growing = None

    def note_light(self) -> None:
        self._is_light = True

    def add_cleared(self, site: Site, leaf: Leaf, is_unused: bool) -> None:
        """A loop that clears one gradient after another makes one event."""
        leaves, unused = self._grow(Clearing, site)
        leaves.add(leaf)
        if is_unused:
            unused.add(leaf)

    def add_updated_by_hand(self, site: Site, leaf: Leaf) -> None:
        self._grow(Stepping, site)[0].add(leaf)

    def report(self, step: int, may_wait: bool = False) -> None:
        events, omitted = tuple(self._events), self._count - len(self._events)
        self._events.clear()
        is_light, self._is_light, self._count, self._growing = self._is_light, False, 0, None
        (self._outlet.postpone if may_wait else self._outlet.report)(
            StepSummary(step, events, omitted, is_light)
        )

    @property
    def has_gradients(self) -> bool:
        return any(type(event) is Descent for event in self._events)

    def _grow(self, kind: type[Clearing | Stepping], site: Site) -> tuple[set[Leaf], set[Leaf]]:
        growing = self._growing
        if growing is None or type(growing[0]) is not kind or not growing[0].site.is_like(site):
            leaves, unused = set[Leaf](), set[Leaf]()
            event = Clearing(site, leaves, unused) if kind is Clearing else Stepping(site, None, leaves)
            self.add(event)
            growing = self._growing = event, leaves, unused
        return growing[1:]
