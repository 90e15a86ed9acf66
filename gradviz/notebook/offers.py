"""The fixes that this kernel has made, among which the browser may choose."""

from msgspec import Struct

from gradviz.model.findings import Finding
from gradviz.model.places import Fix
from gradviz.model.trace import TraceData
from gradviz.verify.origin import Origin
from gradviz.verify.results import without_evidence

MAX_TRACES = 64
_offered: dict[str, tuple[list[Finding], Origin]] = {}


class Choice(Struct):
    trace: str
    finding: str
    fix: Fix


def add(trace: TraceData, origin: Origin) -> None:
    _offered[trace.id] = [without_evidence(each) for each in trace.findings if each.fixes], origin
    while len(_offered) > MAX_TRACES:
        del _offered[next(iter(_offered))]


def chosen(choice: Choice) -> tuple[Finding, Fix, Origin]:
    """Raises LookupError for a fix that was not made here."""
    findings, origin = _offered[choice.trace]
    matches = [each for each in findings if each.id == choice.finding and choice.fix in each.fixes]
    return matches[0], choice.fix, origin
