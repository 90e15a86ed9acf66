"""Works out the cells to run again, from the live objects and from what each cell does."""

import ast
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from gradviz.analysis.words import code, listed_code
from gradviz.kinds import KINDS
from gradviz.model.contents import Contents
from gradviz.model.findings import Finding
from gradviz.model.places import Fix
from gradviz.notebook.rerun import carried, checkpoints, modules, staleness
from gradviz.notebook.rerun.shown import Shown, replaced_definitions, shown_as
from gradviz.source.cells import written_by
from gradviz.verify.cells.effects import effects_of, statements_of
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
        self._statements = {cell: statements_of(cell.text) for cell in cells}
        self._history = [(run, cell) for run in history if (cell := shown_as(run, cells))]
        self._data = [name for name, held in live.items() if held.is_data]
        self._notebook = Notebook([self._effects[cell] for _, cell in self._history], self._data)
        ran = (statement for _, cell in self._history for statement in self._statements[cell])
        self._definitions = {each.name: each for each in ran if isinstance(each, carried.Definition)}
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
        does, reached = self._effects[cell], self._reached(cell)
        return (reached - does.binds) | (does.uses & does.reads)

    def _reached(self, cell: Shown) -> set[str]:
        """The names that a cell looks up, also through the functions and methods that it calls."""
        found, more = set[str](), self._effects[cell].uses | self._effects[cell].calls
        while more:
            found |= self._notebook.reachable(more)
            held = (self._live[name] for name in found & self._live.keys() - self._effects[cell].binds)
            classes = {name for each in held for _, name in each.definitions if name in self._definitions}
            more = self._notebook.reachable(classes) - classes - found
        return found

    def _called(self, cell: Shown) -> dict[str, carried.Definition]:
        reached = self._reached(cell)
        return {name: each for name, each in self._definitions.items() if name in reached}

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
        spoiled, carried_over = self._spoiled_parameters(), dict(self._carried_over())
        for name, held in self._live.items():
            reader = readers.get(name)
            why = staleness.of_parameters(name, self._live, self._renewed, is_wanted=reader is not None)
            if reader is not None:
                why = (
                    staleness.of_contents(held, old)
                    or staleness.of_graphs(name, held, reader.text, self._finding)
                    or ("has weights that the fault has spoiled" if held.parameters & spoiled else why)
                    or carried_over.get(name)
                )
            if why:
                yield name, why

    def _spoiled_parameters(self) -> set[int]:
        if not KINDS[self._finding.kind].spoils_weights:
            return set()
        used = set[str]().union(*map(self._uses, self._targets)) & self._live.keys()
        return set[int]().union(*(self._live[name].parameters for name in used))

    def _carried_over(self) -> Iterator[tuple[str, str]]:
        """The variables that the chosen cells would find as their last run left them."""
        counting = {name for name, each in self._definitions.items() if carried.keeps_count(each)}
        wanted = set[str]().union(*map(self._uses, self._run)) & self._live.keys() - self._definitions.keys()
        for cell in self._run:
            changes = carried.by_cell(self._statements[cell], self._called(cell))
            for name in filter(self._maker, self._uses(cell) & wanted):
                held = self._live[name]
                if why := staleness.of_changes(name, held, changes, is_training=cell in self._targets):
                    yield name, why
                elif any(kind in counting for _, kind in held.definitions):
                    yield name, "keeps a count, and would go on from where it stopped"
                if why is staleness.IN_PLACE:  # a new view would show the old numbers
                    yield from ((other, why) for other in wanted if held.memory & self._live[other].memory)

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
        saved = [path for cell in self._targets for path in checkpoints.saved_by(self._code_of(cell))]
        is_spoiled = bool(self._spoiled_parameters()) or any(
            each.is_nonfinite for each in self._live.values()
        )
        steps = []
        for cell in self._ordered(chosen):
            why, is_optional = chosen[cell], cell not in self._run
            if path := checkpoints.resumed_by(self._code_of(cell), saved):
                why += (
                    f"; it loads {code(ast.unparse(path))}: if the faulty run saved that, move it away first"
                )
                is_saved = any(checkpoints.is_same(path, each) for each in saved)
                is_optional |= is_saved and is_spoiled and self._only_loads(cell)
            steps.append(Step(cell=cell.id, why=why, is_optional=is_optional, is_traced=cell == self._traced))
        return steps

    def _code_of(self, cell: Shown) -> list[ast.stmt]:
        """What it runs itself, with each function before the statement that calls it."""
        called, found = self._called(cell), list[ast.stmt]()
        for statement in self._statements[cell]:
            if not isinstance(statement, carried.Definition):
                names = self._notebook.reachable(effects_of(ast.unparse(statement)).calls)
                found += [*(each for name, each in called.items() if name in names), statement]
        return found

    def _only_loads(self, cell: Shown) -> bool:
        """Whether the other cells can do without it, as they did before there was a file to resume from."""
        others = [each for each in self._run if each != cell]
        lacking = self._effects[cell].binds.difference(*(self._effects[each].binds for each in others))
        is_needed = any(lacking & self._uses(each) for each in others)
        return not (is_needed or cell.is_edited or cell in self._targets)
