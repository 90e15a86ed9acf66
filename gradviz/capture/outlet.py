"""Where the parts of capture send what they have seen, and what they could not see."""

from collections.abc import Callable

from gradviz.model.facts import Fact


class Outlet:
    def __init__(self, report: Callable[[Fact], None]) -> None:
        self.report = report
        self._blind_spots: dict[str, None] = {}

    def cannot_see(self, sentence: str) -> None:
        self._blind_spots[sentence] = None

    @property
    def blind_spots(self) -> tuple[str, ...]:
        return tuple(self._blind_spots.copy())  # the training thread may be adding to it
