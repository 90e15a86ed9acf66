"""The forms of a trace that are saved with the notebook, kept under a size limit."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import msgspec
from msgspec.structs import replace

from gradviz.model.folding import fold_findings, fold_ordinary_step
from gradviz.model.history import History, thinned
from gradviz.model.packing import TooLargeError, pack
from gradviz.model.storage import encode, to_json_data
from gradviz.model.trace import TraceData, for_views
from gradviz.render.html import render_html
from gradviz.render.text import render_text
from gradviz.verify.results import without_evidence

TRACE_TYPE = "application/vnd.gradviz.trace+json"
MAX_SAVED_BYTES = 500_000
_ROOM = MAX_SAVED_BYTES - 5_000  # less the widget's reference and the output's own fields
_LONGEST_TEXT = 1_000


def saved_forms(trace: TraceData) -> dict[str, object]:
    """Text, HTML and data, which is packed if it has to be.

    If that is not enough, detail goes in the order of `_CUTS`, and a blind spot says what went.
    """
    for smaller in _ever_smaller(for_views(trace)):
        data = to_json_data(smaller)
        forms: dict[str, object] = {
            "text/plain": render_text(smaller),
            "text/html": render_html(smaller),
            TRACE_TYPE: data,
        }
        with suppress(TooLargeError):
            if _fits(forms) or _fits(forms := forms | {TRACE_TYPE: pack(data)}):
                break
    return forms


def _ever_smaller(trace: TraceData) -> Iterator[TraceData]:
    yield trace
    lost: dict[str, None] = {}
    for loss, cut in _CUTS:
        if (smaller := cut(trace)) != trace:
            trace, lost[loss] = smaller, None
            notice = (
                f"left out to keep the notebook small: {', '.join(lost)}; "
                "`gradviz.last().widget()` shows everything until the next trace"
            )
            yield replace(trace, blind_spots=(*trace.blind_spots, notice))


def _fits(forms: dict[str, object]) -> bool:
    """A notebook file puts each value, and each line of a text, on an indented line of its own."""
    if len(content := encode(forms)) > _ROOM:
        return False
    content = msgspec.json.format(content, indent=1)
    return len(content) + 5 * content.count(b"\n") + 12 * content.count(b"\\n") <= _ROOM


def _thin_history(trace: TraceData, points: int) -> TraceData:
    return replace(trace, history=thinned(trace.history, points, digits=3))


def _drop_evidence(trace: TraceData) -> TraceData:
    findings = tuple(map(without_evidence, trace.findings))
    return replace(trace, findings=findings, graph=None, timelines=(), history=History(), memory=None)


def _keep_findings(trace: TraceData, count: int) -> TraceData:
    return replace(trace, findings=trace.findings[:count], blind_spots=trace.blind_spots[:20])


def _clip_texts(trace: TraceData) -> TraceData:
    # Fixes go whole: a clipped edit would damage the code that it is applied to.
    without_fixes = replace(trace, findings=tuple(replace(finding, fixes=()) for finding in trace.findings))
    return msgspec.convert(_clipped(to_json_data(without_fixes)), TraceData)


def _clipped(value: object) -> object:
    if isinstance(value, dict):
        return {key: _clipped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_clipped(item) for item in value[:20]]
    if isinstance(value, str) and len(value) > _LONGEST_TEXT:
        return f"{value[:_LONGEST_TEXT]}…"
    return value


_CUTS: tuple[tuple[str, Callable[[TraceData], TraceData]], ...] = (
    *(
        ("some steps and digits of the plots", partial(_thin_history, points=points))
        for points in (120, 60, 30, 15)
    ),
    ("the values of a recorded step", lambda trace: replace(trace, recording=None)),
    *(
        cut
        for limit in (4000, 1000, 250, 60)
        for cut in (
            ("the calls inside folded parts of findings' graphs", partial(fold_findings, limit=limit)),
            ("the calls inside folded parts of an ordinary step", partial(fold_ordinary_step, limit=limit)),
        )
    ),
    ("some steps and digits of the plots", partial(_thin_history, points=2)),
    ("all graphs, timelines and plots", _drop_evidence),
    ("later findings and blind spots", partial(_keep_findings, count=20)),
    ("fixes and the ends of long texts", _clip_texts),
    ("later findings and blind spots", partial(_keep_findings, count=1)),
)
