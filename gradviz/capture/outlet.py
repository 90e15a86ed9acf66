"""Where the parts of capture send what they have seen, and what they could not see."""

from collections import deque
from collections.abc import Callable
from time import monotonic

from gradviz.model.facts import Fact

MAX_DELAY = 0.2
"""In seconds, as long as the program goes on."""


class Outlet:
    def __init__(self, report: Callable[[Fact], None]) -> None:
        self._report = report
        self._postponed: deque[Fact] = deque()
        self._due = 0.0
        self._blind_spots: dict[str, None] = {}

    def report(self, fact: Fact) -> None:
        self.catch_up()
        self._report(fact)

    def catch_up(self) -> None:
        while self._postponed:
            self._report(self._postponed.popleft())

    def postpone(self, fact: Fact) -> None:
        """For one that holds no news. The rules hear many in a row faster, with their code in the cache."""
        if (now := monotonic()) < self._due:
            self._postponed.append(fact)
        else:
            self._due = now + MAX_DELAY
            self.report(fact)

    def cannot_see(self, sentence: str) -> None:
        self._blind_spots[sentence] = None

    @property
    def blind_spots(self) -> tuple[str, ...]:
        return tuple(self._blind_spots.copy())  # the training thread may be adding to it
