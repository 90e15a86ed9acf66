"""Remembers which forward call each node of a differentiable gradient is the derivative of."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from gradviz.capture.clock import Clock
from gradviz.capture.record import CallLog, Walk
from gradviz.model.records import NO_NODE, Value

MAX_DERIVATIVES = 20_000
MAX_ORDER = 8


@dataclass(eq=False)
class Derivatives:
    """Only risky nodes are followed, since the derivatives of the others are safe in turn."""

    _clock: Clock
    _log: CallLog

    def __post_init__(self) -> None:
        self._made: deque[tuple[int, int, int]] = deque(maxlen=MAX_DERIVATIVES)
        self._began = 0

    def watch(self, walk: Walk) -> Iterator[Any]:
        """Hooks a pass that creates a graph, and yields the handles."""
        for node in walk.risky:
            yield node.register_prehook(self._begin)
            yield node.register_hook(partial(self._end, walk.times[node]))

    def call_behind(self, time: int) -> Value | None:
        """The forward call of which this node computes a derivative, if it does."""
        source = time
        for _ in range(MAX_ORDER):
            source = next((of for start, stop, of in reversed(self._made) if start <= source < stop), source)
        calls = self._log.newest_first() if source != time else ()
        return next((call for call in calls if call.first_node <= source < call.last_node < NO_NODE), None)

    def _begin(self, *_: object) -> None:
        self._began = self._clock.now()

    def _end(self, time: int, *_: object) -> None:
        self._made.append((self._began, self._clock.now(), time))
