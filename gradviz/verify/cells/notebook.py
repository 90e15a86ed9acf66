"""What a cell does, given the functions that all the cells define and what the variables hold."""

import builtins
from collections.abc import Collection, Iterable, Sequence

from gradviz.verify.cells.effects import Effects


class Notebook:
    def __init__(self, cells: Sequence[Effects], data: Collection[str]) -> None:
        constants = set(vars(builtins)).union(*(each.constants for each in cells))
        self.constants = constants.difference(*(each.binds - each.constants for each in cells))
        self._variables = set[str]().union(*(each.binds for each in cells)) - self.constants
        self._data = set(data)
        self._bodies = {name: reads for each in cells for name, reads in each.later.items()}
        self._writers = set[str]().union(*(each.writers for each in cells))
        self._trainers = set[str]().union(*(each.trainers for each in cells))

    def reachable(self, names: Iterable[str]) -> set[str]:
        """These names, and the globals of the functions among them, and so on."""
        found = list(names)
        for name in found:
            found += self._bodies.get(name, set()).difference(found)
        return set(found)

    def changed_by(self, cell: Effects) -> set[str]:
        """The variables whose objects it may change."""
        used = self.reachable(cell.calls) - self.constants
        is_writing = not self._writers.isdisjoint(self.reachable(cell.calls) - self._trainers)
        return cell.stores | (used if is_writing else used - self._data)

    def is_set_up_by(self, cell: Effects) -> bool:
        """Whether it changes the process as a whole. A progress bar has `set_` methods too."""
        return cell.affects_all or not cell.settings <= self._variables

    def trains(self, cell: Effects) -> bool:
        return cell.trains or not self._trainers.isdisjoint(self.reachable(cell.calls))
