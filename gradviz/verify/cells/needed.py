"""Picks, from all that a kernel has run, the cells that its last cell depends on.

Leaving out too much is caught later, since the finding must first appear again without the fix.
"""

from collections.abc import Collection, Sequence

from gradviz.verify.cells.effects import Effects, effects_of
from gradviz.verify.cells.magics import without_wrappers
from gradviz.verify.cells.notebook import Notebook
from gradviz.verify.program import Execution


def needed_cells(
    history: Sequence[Execution], involved: Collection[int] = (), data: Collection[str] = ()
) -> tuple[Execution, ...]:
    """`involved` are the numbers of cells to keep in any case: those that a finding or its fix points to.

    `data` are the variables that were seen to hold what use does not change, such as a loader.
    """
    effects = [effects_of(cell.text) for cell in history]
    notebook = Notebook(effects, data)
    # A function looks its globals up when it is called, so they may come from cells below its own.
    late: set[str] = set()
    while True:
        kept = _walk_back(history, effects, notebook, involved, late)
        found = late.union(*(names for index in kept for names in effects[index].later.values()))
        if found == late:
            return tuple(history[index] for index in reversed(kept))
        late = found


def _walk_back(
    history: Sequence[Execution],
    effects: list[Effects],
    notebook: Notebook,
    involved: Collection[int],
    late: set[str],
) -> list[int]:
    last = len(history) - 1
    kept, wanted = [last], effects[last].reads | (late - effects[last].binds)
    for index in reversed(range(last)):
        cell, does = history[index], effects[index]
        # After a loop, the state of a generator is that loop's doing, and not worth running it for.
        seeds_next = (
            bool(does.seeds - effects[kept[-1]].seeds) and not notebook.trains(does) and not does.loops
        )
        if cell.failed or is_same_cell(cell, history[last]):
            # An earlier attempt is what "run it again" replaces. It counts only as a name's sole source.
            elsewhere = set[str]().union(*(effects[i].binds for i in range(index) if not history[i].failed))
            again = any(is_same_cell(cell, history[i]) for i in kept)
            matters = bool((does.binds & wanted) - (elsewhere if again else set()))
        else:
            changes = not wanted.isdisjoint(does.binds | notebook.changed_by(does))
            matters = notebook.is_set_up_by(does) or seeds_next or changes
        if matters or cell.count in involved:
            kept.append(index)
            wanted = (wanted if cell.failed else wanted - does.overwrites) | does.reads
            wanted |= (notebook.reachable(does.calls) & late) - does.binds
    return kept


def is_same_cell(one: Execution, other: Execution) -> bool:
    if one.cell_id is not None and one.cell_id == other.cell_id:
        return True
    return without_wrappers(one.text).strip() == without_wrappers(other.text).strip()
