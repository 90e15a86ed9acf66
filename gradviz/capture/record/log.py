"""The records of the last few rounds, in order, and how long they are kept."""

from collections import deque
from collections.abc import Iterator

from gradviz.capture.schedule import Schedule
from gradviz.model.records import NO_NODE, Value

KEPT_ROUNDS = 3
KEPT_CALLS = 2_000
MAX_CALLS = 100_000
MAX_ESCAPES = 256


class CallLog:
    """`recent` has this round's calls, and `escapes` those that turned a tensor into plain data.

    For each record that is added, one of the `retired` is dropped. With as many objects freed as made,
    Python's garbage collector is not set off, which would cost as much as the recording.
    """

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self.recent: list[Value] = []
        self.retired: list[Value] = []
        self.escapes: deque[Value] = deque(maxlen=MAX_ESCAPES)
        self._rounds: deque[list[Value]] = deque()
        self._kept = 0

    @property
    def is_full(self) -> bool:
        return len(self.recent) > MAX_CALLS

    def add(self, value: Value) -> None:
        self.recent.append(value)
        if self.retired:
            self.retired.pop()

    def add_escape(self, value: Value) -> None:
        self.escapes.append(value)

    def newest_first(self) -> Iterator[Value]:
        for values in (self.recent, *reversed(self._rounds)):
            yield from reversed(values)

    def end_round(self) -> None:
        """Cuts old records loose. Links along which a gradient can flow live as long as the user's graph."""
        rounds = self._rounds
        rounds.append(self.recent)
        self._kept += len(self.recent)
        self.recent, self.retired = [], []
        self.escapes.clear()
        while rounds and (
            self._kept > MAX_CALLS
            or (len(rounds) > KEPT_ROUNDS and (self._kept > KEPT_CALLS or len(rounds) > KEPT_CALLS))
        ):
            oldest, too_many = rounds.popleft(), self._kept > MAX_CALLS
            self._kept -= len(oldest)
            if not too_many and self._schedule.takes.paced_freeing:
                self.retired += oldest
            for value in oldest:
                if value.first_node == NO_NODE or too_many:
                    value.cut_loose()
