"""The two ways to trace a cell: on its own, or as one of many under `%gradtrace on`."""

import sys
from collections.abc import Callable, Hashable
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from msgspec.structs import replace

from gradviz.model.findings import Finding
from gradviz.model.places import Fix
from gradviz.model.trace import TraceData
from gradviz.notebook import history
from gradviz.notebook.faults import contained
from gradviz.notebook.output import CellOutput
from gradviz.notebook.syntax import Options
from gradviz.opening import AnySession, open_session
from gradviz.render.summary import counted, unchecked
from gradviz.source.cells import Cell
from gradviz.verify.origin import Origin, of_cells
from gradviz.verify.program import Program

Finish = Callable[[BaseException | None], None]
Remember = Callable[[Callable[[], TraceData], Origin | None, Callable[[], Any] | None], object]
"""Makes a trace the one that `gradviz.last` returns."""


def trace_cell(shell: InteractiveShell, remember: Remember, cell: Cell, options: Options) -> Finish:
    """Start a trace whose output is shown at once."""
    session = _new_session(cell, options)
    cells = history.so_far()
    # A cell that runs beside another is not in the history, and so cannot be run again.
    is_known = cells and cell.count in (None, cells[-1].count)
    origin = of_cells(cells, shell.user_ns, options.ignore) if is_known else None
    remember(session.snapshot, origin, session.recorded)
    output = CellOutput(shell, session.snapshot, origin)
    output.open()
    session.start()

    def finish(error: BaseException | None) -> None:
        session.finish(error)
        output.close()

    return finish


class Watch:
    """One session, resumed for each cell, so that evidence carries from one cell to the next.

    Once a model with findings has been made anew, that evidence is void, and another session begins.
    """

    def __init__(self, shell: InteractiveShell, remember: Remember, options: Options) -> None:
        self._shell, self._remember = shell, remember
        self._options = options
        self._session: AnySession | None = None
        self._cells = 0
        self._first = len(history.so_far())
        self._origins: dict[str, Origin] = {}

    def trace_cell(self, cell: Cell) -> Finish | None:
        if self._session and self._session.snapshot().status == "running":
            self._session = None  # it stays with a subshell's cell, which has not ended
        if (old := self._session) and (old.snapshot().findings or old.ignored):
            self._session = None if old.has_lost_parameters(self._shell.user_ns) else old
        session, resuming = self._session or _new_session(cell, self._options), self._session is not None
        self._session = session
        self._cells += 1
        before = session.snapshot()
        if before.fault:
            print("gradviz: not tracing after its own fault; `%gradtrace on` starts anew", file=sys.stderr)
            return None
        snapshot = _news_since(before, session, f"{session.id}-{self._cells}", cell)
        origin = self._so_far()
        output = CellOutput(self._shell, snapshot, origin)

        def open_output() -> None:
            with contained("a finding cannot be shown until the cell ends"):
                if snapshot().findings:
                    self._remember(session.snapshot, self._origin, session.recorded)
                    output.open()

        def finish(error: BaseException | None) -> None:
            session.on_findings = None
            session.finish(error)
            if output.is_open or snapshot().findings or unchecked(snapshot()) != unchecked(before):
                self._origins |= {finding.id: origin for finding in snapshot().findings}
                self._remember(session.snapshot, self._origin, session.recorded)
                output.close()
            elif ignored := snapshot().ignored:
                print(f"gradviz: {counted(ignored, 'finding')} ignored")

        session.on_findings = open_output
        if resuming:
            session.resume(cell=cell.count, cell_id=cell.cell_id)
        else:
            self._origins.clear()
            self._remember(session.snapshot, self._origin, session.recorded)
            session.start()
        return finish

    def _origin(self, finding: Finding, fix: Fix) -> Program:
        """The run up to the cell in which the finding was last seen."""
        return (self._origins.get(finding.id) or self._so_far())(finding, fix)

    def _so_far(self) -> Origin:
        return of_cells(history.so_far(self._first), self._shell.user_ns, self._options.ignore)


def _news_since(before: TraceData, session: AnySession, trace_id: str, cell: Cell) -> Callable[[], TraceData]:
    """Snapshots with only the findings that appear or recur after `before`.

    They get an id of their own, or the outputs of earlier cells would follow this cell's stream.
    """
    known = {_identity(finding): finding.count for finding in (*before.findings, *session.ignored)}

    def news(findings: tuple[Finding, ...]) -> tuple[Finding, ...]:
        return tuple(finding for finding in findings if finding.count > known.get(_identity(finding), 0))

    def snapshot() -> TraceData:
        trace = replace(session.snapshot(), id=trace_id, cell=cell.count, cell_id=cell.cell_id)
        return replace(trace, findings=news(trace.findings), ignored=len(news(session.ignored)))

    return snapshot


def _identity(finding: Finding) -> Hashable:
    """A rule may withdraw a finding while it waits for more steps, and then make it again under a new id."""
    return finding.kind, finding.culprit, finding.step, finding.names


def _new_session(cell: Cell, options: Options) -> AnySession:
    return open_session(
        stop=options.stop,
        light=options.light,
        deep=options.deep,
        ignore=options.ignore,
        cell=cell.count,
        cell_id=cell.cell_id,
    )
