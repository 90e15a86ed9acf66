"""Picks, from all that a kernel has run, the cells that its last cell depends on.

Leaving out too much is caught later, since the finding must first appear again without the fix.
"""

import builtins
from collections.abc import Collection, Sequence

from gradviz.verify.cells.effects import Effects, effects_of
from gradviz.verify.cells.magics import without_wrappers
from gradviz.verify.program import Execution


def needed_cells(history: Sequence[Execution], involved: Collection[int] = ()) -> tuple[Execution, ...]:
    """`involved` are the numbers of cells to keep in any case: those that a finding or its fix points to."""
    effects = [effects_of(cell.text) for cell in history]
    # A function looks its globals up when it is called, so they may come from cells below its own.
    late: set[str] = set()
    while True:
        kept = _walk_back(history, effects, involved, late)
        found = late.union(*(names for index in kept for names in effects[index].later.values()))
        if found == late:
            return tuple(history[index] for index in reversed(kept))
        late = found


def _walk_back(
    history: Sequence[Execution], effects: list[Effects], involved: Collection[int], late: set[str]
) -> list[int]:
    last = len(history) - 1
    constants = set(vars(builtins)).union(*(each.constants for each in effects))
    constants = constants.difference(*(each.binds - each.constants for each in effects))
    bodies = {name: reads for each in effects for name, reads in each.later.items()}
    kept, wanted = [last], effects[last].reads | (late - effects[last].binds)
    for index in reversed(range(last)):
        cell, does = history[index], effects[index]
        seeds_next = bool(does.seeds - effects[kept[-1]].seeds)
        if cell.failed or _is_same_cell(cell, history[last]):
            # An earlier attempt is what "run it again" replaces. It counts only as a name's sole source.
            elsewhere = set[str]().union(*(effects[i].binds for i in range(index) if not history[i].failed))
            again = any(_is_same_cell(cell, history[i]) for i in kept)
            matters = bool((does.binds & wanted) - (elsewhere if again else set()))
        else:
            changed = does.binds | does.stores | (_reachable(does.calls, bodies) - constants)
            matters = does.affects_all or seeds_next or not changed.isdisjoint(wanted)
        if matters or cell.count in involved:
            kept.append(index)
            wanted = (wanted if cell.failed else wanted - does.overwrites) | does.reads
            wanted |= (_reachable(does.calls, bodies) & late) - does.binds
    return kept


def _reachable(names: set[str], bodies: dict[str, set[str]]) -> set[str]:
    """These names, and the globals of the functions among them, and so on."""
    found = list(names)
    for name in found:
        found += bodies.get(name, set()).difference(found)
    return set(found)


def _is_same_cell(one: Execution, other: Execution) -> bool:
    if one.cell_id is not None and one.cell_id == other.cell_id:
        return True
    return without_wrappers(one.text).strip() == without_wrappers(other.text).strip()
