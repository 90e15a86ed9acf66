"""Verifies a fix on the program that the command line names. Nothing that a trace names is run."""

import sys
from pathlib import Path

from msgspec.structs import replace

from gradviz.cli import terminal
from gradviz.cli.invocation import Invocation
from gradviz.cli.status import CommandError
from gradviz.model.findings import Finding
from gradviz.model.places import Edit, Fix, Place
from gradviz.model.trace import TraceData
from gradviz.ranks.merge import name_ranks
from gradviz.ranks.process import JOB_OF_ONE
from gradviz.verify.program import Execution, Program, warning
from gradviz.verify.results import Verification
from gradviz.verify.trial import TIMEOUT, verify


def is_resolved(
    invocation: Invocation, trace: TraceData, finding: Finding, fix: Fix, timeout: float | None
) -> bool:
    if timeout is not None and not timeout > 0:
        raise CommandError(f"--timeout must be a positive number of seconds, not {timeout:g}")
    program = _program(invocation, [finding.culprit, *finding.related, *fix.edits])
    ranks = trace.world_size or 1
    if ranks > 1 or trace.job is not None:
        program = replace(program, environment=JOB_OF_ONE)
    terminal.say(sys.stderr, warning(program))
    verification = verify(program, finding, fix, timeout=timeout or TIMEOUT)
    if ranks > 1:
        verification = _as_one_of_several(verification, finding, ranks)
    print(f"\n{verification}", flush=True)
    return verification.outcome == "resolved"


def _as_one_of_several(verification: Verification, finding: Finding, ranks: int) -> Verification:
    alone = f"The trace is of {ranks:,} ranks, and verification runs one process, as rank 0 of 1."
    if verification.after is not None:
        return replace(verification, notes=(*verification.notes, f"{alone} Try the whole job too."))
    seen_on = name_ranks(finding.ranks or [finding.rank or 0])
    advice = (
        f"{alone} This finding was on {seen_on}. If it needs that data or the other ranks, "
        "it cannot be verified: use --write without --verify, and trace the job again."
    )
    return replace(verification, notes=(advice, *verification.notes))


def _program(invocation: Invocation, places: list[Place | Edit]) -> Program:
    arguments = tuple(invocation.arguments)
    if invocation.as_module:
        return Program(module=invocation.target, arguments=arguments, search_path=_path_from(Path.cwd()))
    path = Path(invocation.target).absolute()
    if invocation.cells is None:
        return Program(script=str(path), arguments=arguments, search_path=_path_from(path.resolve().parent))
    # A trace from JupyterLab has the execution counts of that day, not those of Run All.
    counts = {place.cell_id: place.cell for place in places if place.cell_id}
    cells = tuple(
        Execution(
            text=cell.text,
            count=counts.get(cell.cell_id or "", None if cell.count in counts.values() else cell.count),
            cell_id=cell.cell_id,
            failed=None if "raises-exception" in cell.tags else False,
            traced=True,
        )
        for cell in invocation.cells
    )
    return Program(cells=cells, directory=str(path.parent), search_path=_path_from(path.parent))


def _path_from(folder: Path) -> tuple[str, ...]:
    return tuple(sys.path if sys.flags.safe_path else [str(folder), *sys.path[1:]])
