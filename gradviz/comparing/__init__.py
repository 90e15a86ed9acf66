"""Compares two traces. It reads only what they saved, so it needs no torch."""

from pathlib import PurePath

from gradviz.analysis import words
from gradviz.comparing import changes, curves, operations, readings
from gradviz.comparing.names import matching
from gradviz.comparing.operations import Parting
from gradviz.model.comparison import ComparisonData, Run
from gradviz.model.trace import TraceData
from gradviz.render.summary import verdict


def compare(
    a: TraceData, b: TraceData, labels: tuple[str | None, str | None] = (None, None)
) -> ComparisonData:
    """ValueError if a trace's fingerprints are damaged."""
    names = matching(a, b)
    changed = changes.between(a, b, names)
    deep = (
        operations.search(a.fingerprints, b.fingerprints, names)
        if a.fingerprints and b.fingerprints
        else None
    )
    found = deep or readings.search(a, b, names, changed)
    first = (found.real or found.rounding) if found else None
    limits = list(found.limits) if found else []
    for run, trace, other in (("A", a, b), ("B", b, a)):
        if trace.setup is None:
            limits.append(f"The settings of the model and the optimizer: {run} has no record of them.")
        if trace.fault:
            limits.append(f"The end of {run}: tracing stopped early.")
        if found and trace.steps > other.steps:
            limits.append(f"Steps from {other.steps:,} on: only {run} has them.")
    if found and not deep:
        limits.append("Single operations: that takes two `--deep` traces, from files or from a live kernel.")
    return ComparisonData(
        a=_run(a, labels[0]),
        b=_run(b, labels[1]),
        verdict=_verdict(found),
        first=first,
        rounding=found.rounding if found and found.real else None,
        changes=(shown := changes.shortened(changed)),
        omitted_changes=len(changed) - len(shown),
        curves=tuple(curves.both(a, b, names, first)),
        notes=tuple(found.notes if found else ()),
        limits=tuple(limits),
    )


def _run(trace: TraceData, label: str | None) -> Run:
    files = (PurePath(loss.place.file).name for loss in trace.health.losses if loss.place.file)
    where = trace.program or (next(files, "Trace") if trace.cell is None else f"Cell {trace.cell}")
    losses = [
        f"{words.code(loss.name) if loss.name else 'loss'} from {_level(loss.first)} to {_level(loss.last)}"
        for loss in trace.health.losses[: curves.MAX_OBJECTIVES]
    ]
    return Run(label=label or where, verdict="; ".join([verdict(trace), *losses]))


def _level(loss: float | None) -> str:
    return "NaN or Inf" if loss is None else words.rounded(loss)


def _verdict(found: Parting | None) -> str:
    if found is None:
        return "no verdict: the runs have no training step in common"
    if found.real:
        return f"the runs part in step {found.real.step}"
    if found.rounding:
        return f"the runs part in step {found.rounding.step}, by no more than rounding"
    return f"no difference in {found.extent}"
