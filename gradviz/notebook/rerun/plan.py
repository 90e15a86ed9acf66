"""Works out the cells to run again, from the live objects and from what each cell does."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from gradviz.analysis.words import code, listed_code
from gradviz.model.contents import Contents
from gradviz.model.findings import Finding
from gradviz.model.places import Fix
from gradviz.notebook.rerun import modules, staleness
from gradviz.notebook.rerun.shown import Shown, replaced_definitions, shown_as
from gradviz.source.cells import written_by
from gradviz.verify.cells.effects import effects_of
from gradviz.verify.cells.needed import needed_cells
from gradviz.verify.cells.notebook import Notebook
from gradviz.verify.program import Execution


class Step(Struct, frozen=True, kw_only=True):
    """Runs the `cell` with this id, or reloads `modules`. The user decides on one that `is_optional`."""

    why: str
    cell: str | None = None
    modules: tuple[str, ...] = ()
    is_optional: bool = False
    is_traced: bool = False


class Plan(Struct, frozen=True, kw_only=True):
    """With a reason to `restart`, the steps follow that."""

    steps: tuple[Step, ...]
    restart: str | None = None


def plan_for(
    finding: Finding,
    fix: Fix,
    cells: Sequence[Shown],
    history: Sequence[Execution],
    traced: Execution,
    live: Mapping[str, Contents],
) -> Plan:
    planner = _Planner(finding, cells, history, traced, live)
    files = [Path(edit.file) for edit in fix.edits if edit.file is not None]
    for run in history:
        cell = shown_as(run, cells)
        if cell and cell.is_edited and (written := written_by(cell.text)):
            files.append(Path(run.directory or ".", Path(written.path).expanduser()))
    try:
        return planner.in_this_kernel(modules.to_reload(dict.fromkeys(path.resolve() for path in files)))
    except modules.Unsound as reason:
        return planner.after_restart(str(reason))


class _Planner:
    """`_run` are the cells chosen so far, and `_renewed` the variables that they will make anew."""

    def __init__(
        self,
        finding: Finding,
        cells: Sequence[Shown],
        history: Sequence[Execution],
        traced: Execution,
        live: Mapping[str, Contents],
    ) -> None:
        self._finding, self._cells, self._live = finding, cells, live
        self._effects = {cell: effects_of(cell.text) for cell in cells}
        self._history = [(run, cell) for run in history if (cell := shown_as(run, cells))]
        self._data = [name for name, held in live.items() if held.is_data]
        self._notebook = Notebook([self._effects[cell] for _, cell in self._history], self._data)
        self._traced = shown_as(traced, cells)
        # Under `%gradtrace on`, backward and the step may each have a cell of their own.
        places = [each for each in finding.related if each.role in ("backward", "step") and not each.function]
        self._targets = {cell for run, cell in self._history if run.count in {each.cell for each in places}}
        self._targets.update(filter(None, [self._traced]))
        self._needed = self._needed_by_targets()
        self._run = {cell: "trains" for cell in cells if cell in self._targets}
        self._run |= {cell: "has the fix" for cell in cells if cell.is_edited}
        self._optional: dict[Shown, str] = {}
        self._renewed: set[str] = set()

    def in_this_kernel(self, reloaded: dict[str, str]) -> Plan:
        old = set[tuple[str, str]]().union(
            *(replaced_definitions(c, self._cells) for c in self._run if c.is_edited)
        )
        self._renewed = {name for _, name in old}
        old |= {
            each for held in self._live.values() for each in held.definitions if each[0] in reloaded.values()
        }
        self._renewed |= {
            name
            for name in self._notebook.constants & self._live.keys()
            if self._live[name].definitions & old
        }
        while True:
            known = len(self._run), len(self._renewed)
            self._renew()
            self._follow_uses()
            for name, why in self._stale(old):
                if (maker := self._maker(name)) is None:
                    return self.after_restart(f"No cell makes {code(name)} anew, and it {why}.")
                self._run.setdefault(maker, f"{code(name)} {why}")
                self._renewed.add(name)
            if known == (len(self._run), len(self._renewed)):
                break
        steps = self._steps(self._optional | self._run)
        writers = [
            step for step in steps if any(c.id == step.cell and written_by(c.text) for c in self._cells)
        ]
        reload = [Step(modules=tuple(reloaded), why="Python keeps the code that it imported")] * bool(
            reloaded
        )
        return Plan(steps=(*writers, *reload, *(step for step in steps if step not in writers)))

    def after_restart(self, reason: str) -> Plan:
        first = {cell: why for cell, why in self._run.items() if cell.is_edited or cell in self._targets}
        self._optional, self._run = {}, dict.fromkeys(self._needed, "is needed by the training") | first
        return Plan(steps=tuple(self._steps(self._run)), restart=reason)

    def _needed_by_targets(self) -> list[Shown]:
        runs = [replace(run, text=cell.text, cell_id=cell.id) for run, cell in self._history]
        lasts = (Execution(text=cell.text, cell_id=cell.id) for cell in self._targets)
        ids = {run.cell_id for last in lasts for run in needed_cells([*runs, last], data=self._data)}
        return [cell for cell in self._cells if cell.id in ids]

    def _uses(self, cell: Shown) -> set[str]:
        """The variables that a cell takes from the kernel as it runs."""
        does = self._effects[cell]
        return (self._notebook.reachable(does.uses | does.calls) - does.binds) | (does.uses & does.reads)

    def _renew(self) -> None:
        for cell in self._run.keys() - self._targets:
            does = self._effects[cell]
            derived = {name for name in does.later if does.later[name] & does.uses & self._renewed}
            self._renewed |= (does.binds - does.constants) | derived

    def _follow_uses(self) -> None:
        """A cell that built on an old object, or set it up, has to do so with the new one."""
        wanted = set[str]().union(*map(self._uses, self._run))
        for cell in self._needed:
            used, does = sorted(self._uses(cell) & self._renewed), self._effects[cell]
            if not used or cell in self._run:
                continue
            if self._notebook.trains(does) and wanted.isdisjoint(does.binds - does.reads):
                self._optional[cell] = f"trained the old {listed_code(used, 1)}; tick it if that was meant"
            else:
                self._run[cell] = f"uses {listed_code(used, 1)}"

    def _stale(self, old: set[tuple[str, str]]) -> Iterator[tuple[str, str]]:
        readers = {name: cell for cell in self._ordered(self._run)[::-1] for name in self._uses(cell)}
        for name, held in self._live.items():
            reader = readers.get(name)
            why = staleness.of_parameters(name, self._live, self._renewed, is_wanted=reader is not None)
            if reader is not None:
                why = (
                    staleness.of_contents(held, old)
                    or staleness.of_graphs(name, held, reader.text, self._finding)
                    or why
                )
                does = self._effects[reader]
                if reader not in self._targets and name in does.reads & does.binds and self._maker(name):
                    why = why or "is changed each time that a later cell runs"
            if why:
                yield name, why

    def _maker(self, name: str) -> Shown | None:
        """The cell that last bound a variable without building on its old value."""
        ran = [cell for _, cell in reversed(self._history)]
        for wanted in (name, "*"):
            makers = (c for c in ran if wanted in self._effects[c].binds - self._effects[c].reads)
            if maker := next(makers, None):
                return maker
        return None

    def _ordered(self, chosen: Mapping[Shown, str]) -> list[Shown]:
        """From the top down, except that a cell waits for what only a cell below it makes."""
        found: dict[Shown, None] = {}

        def add(cell: Shown, waiting: set[Shown]) -> None:
            above = self._cells[: self._cells.index(cell)]
            lacking = self._uses(cell).difference(*(self._effects[each].binds for each in above))
            for other in chosen:
                if other not in waiting and other not in found and lacking & self._effects[other].binds:
                    add(other, waiting | {other})
            found.setdefault(cell)

        for cell in self._cells:
            if cell in chosen:
                add(cell, {cell})
        return list(found)

    def _steps(self, chosen: Mapping[Shown, str]) -> list[Step]:
        return [
            Step(
                cell=cell.id,
                why=chosen[cell],
                is_optional=cell not in self._run,
                is_traced=cell == self._traced,
            )
            for cell in self._ordered(chosen)
        ]
