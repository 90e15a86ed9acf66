"""The sentences that text and HTML share, so that both give the same diagnosis."""

from collections import Counter
from pathlib import Path

from gradviz.model.findings import Finding
from gradviz.model.places import Edit, PackageLine, Place, Safety
from gradviz.model.trace import TraceData
from gradviz.render import comparison

SAFETY: dict[Safety, str] = {"safe": "safe", "changes-gradients": "changes gradients", "advice": "advice"}
_PHASE = {
    "input": "in the input",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "update": "in the update",
}


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def unchecked(trace: TraceData) -> list[tuple[str, str]]:
    """What should have been checked and was not, each with its heading. These weigh as much as a finding."""
    gaps = [f"kind `{rule.kind}`, once its rule had failed ({rule.fault})" for rule in trace.failed_rules]
    if trace.unseen_backward_calls:
        calls = counted(trace.unseen_backward_calls, "backward call")
        gaps.append(f"{calls} that ran out of the trace's sight, as on another thread")
    stopped = [("gradviz fault", f"{trace.fault} (nothing after this was checked)")] if trace.fault else []
    return stopped + [("not checked", gap) for gap in gaps]


def is_all_clear(trace: TraceData) -> bool:
    """True only if a whole run was watched, backward included, and nothing was found or ignored."""
    return not (trace.findings or trace.ignored or _reservation(trace))


def verdict(trace: TraceData) -> str:
    """The trace in one line."""
    if trace.comparison:
        return trace.comparison.verdict
    extent = ", ".join(
        counted(number, noun)
        for number, noun in ((trace.steps, "step"), (trace.operations, "operation"))
        if number
    )
    within = (f" in {extent}" if extent else "") + _processes(trace)
    ignored = f"; {counted(trace.ignored, 'finding')} ignored" if trace.ignored else ""
    if trace.findings:
        severities = Counter(finding.severity for finding in trace.findings)
        found = ", ".join(counted(number, severity) for severity, number in severities.items())
        return f"{found}{within}{ignored}{'; part of the run was not checked' if unchecked(trace) else ''}"
    if reservation := _reservation(trace):
        return f"{reservation}{f' ({extent})' if extent else ''}{_processes(trace)}{ignored}"
    return f"{'nothing else found' if trace.ignored else 'no problems found'}{within}{ignored}"


def remarks(trace: TraceData) -> list[tuple[str, str]]:
    """What qualifies the verdict, each with its heading."""
    if trace.comparison:
        return comparison.remarks(trace.comparison)
    said = []
    if trace.error and trace.status != "interrupted":
        # PyTorch's messages go on to give advice, such as `retain_graph=True`, that a finding corrects.
        line = _first_line(trace.error)
        said.append(("raised", line.partition(". ")[0] if trace.findings else line))
    if trace.status == "interrupted" and (trace.findings or unchecked(trace)):
        said.append(("interrupted", "the run did not finish"))
    if trace.status == "running" and (trace.findings or unchecked(trace)):
        said.append(("unfinished", "the run had not ended when this was written"))
    is_explained = any(finding.severity != "note" for finding in trace.findings)
    health = (*trace.health.summary, *(() if is_explained else trace.health.advice))
    said += [(remark.topic, remark.text) for remark in health]
    return said + unchecked(trace) + [("not observed", spot) for spot in trace.blind_spots]


def explanation(finding: Finding, trace: TraceData) -> list[tuple[str, str]]:
    """What follows a finding's excerpt, each with its heading. Steps are unknown where nothing was traced."""
    seen = [("seen", _occurrence(finding))] if trace.operations else []
    return seen + [("note", note) for note in finding.notes] + [("help", advice) for advice in finding.help]


def _processes(trace: TraceData) -> str:
    if trace.world_size is None:
        return ""
    if trace.rank is not None:
        return f", on rank {trace.rank} of {trace.world_size:,}"
    present = f"{trace.world_size - len(trace.missing_ranks):,} of " if trace.missing_ranks else ""
    return f", on {present}{counted(trace.world_size, 'rank')}"


def _occurrence(finding: Finding) -> str:
    phase = f", {_PHASE[finding.phase]}" if finding.phase else ""
    often = "once," if finding.count == 1 else f"{finding.count:,} times, first"
    return f"{often} in step {finding.step}{phase}"


def document(where: Place | Edit) -> str:
    """The cell or file, with paths under the working directory made relative."""
    if where.file is not None:
        try:
            return str(Path(where.file).relative_to(Path.cwd()))
        except (ValueError, OSError):
            return where.file
    if where.cell is not None:
        return f"Cell {where.cell}"
    return "A cell" if where.cell_id else "Unknown place"


def location(place: Place) -> str:
    if place.line is None:
        return document(place)
    return f"{document(place)}{', line ' if place.file is None else ':'}{place.line}"


def context(place: Place) -> str:
    """The module and the library frame that the user's line led into, if any."""
    parts = [f"in `{place.module}`"] if place.module else []
    # One frame outside any module is only the function that the line visibly calls.
    if not place.inside and len(place.library) > (0 if place.module else 1):
        frame = place.library[-1]
        line = "" if frame.line is None else f":{frame.line}"
        parts.append(f"inside `{frame.function}` ({frame.file}{line})")
    return ", ".join(parts)


def package_location(line: PackageLine) -> str:
    release = " ".join(filter(None, [line.package, line.version]))
    return f"inside `{line.function}` ({release}, {line.file}{'' if line.line is None else f':{line.line}'})"


def _reservation(trace: TraceData) -> str:
    """Why having no findings does not mean that all is well."""
    if trace.fault:
        return "no verdict: tracing stopped early"
    if unchecked(trace):
        return "no verdict: part of the run was not checked"
    if trace.missing_ranks:
        return "no verdict on the whole job: nothing found on the ranks that left a trace"
    if trace.status == "running":
        return "unfinished, nothing found so far"
    if trace.status == "interrupted":
        return "interrupted, nothing found until then"
    if trace.error or trace.status == "failed":
        return "the code failed, and gradviz found no autograd cause"
    if not trace.backward_calls:
        return "no verdict on training: no backward pass was traced"
    if trace.health.is_unlinked is True:
        return "no verdict on training: no update could be linked to a loss"
    if stuck := [loss for loss in trace.health.losses if loss.trend in ("flat", "rising")]:
        return (
            f"no cause found, but {'the' if len(trace.health.losses) == 1 else 'a'} loss is {stuck[0].trend}"
        )
    return ""


def _first_line(error: str) -> str:
    line = error.strip().partition("\n")[0]
    return line if len(line) <= 400 else f"{line[:400]}…"
