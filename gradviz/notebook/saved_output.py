"""The forms of a trace that are saved with the notebook, cut down to stay under a size limit."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial

import msgspec
from msgspec.structs import replace

from gradviz.model.graph import Graph
from gradviz.model.history import History
from gradviz.model.storage import encode, to_json_data
from gradviz.model.trace import TraceData
from gradviz.render.html import render_html
from gradviz.render.text import render_text
from gradviz.verify.results import without_evidence

TRACE_TYPE = "application/vnd.gradviz.trace+json"
MAX_SAVED_BYTES = 500_000

_ROOM_FOR_THE_REST = 5_000  # the widget's reference and the output's own fields
_LONGEST_TEXT = 1_000


def saved_forms(trace: TraceData) -> dict[str, object]:
    """Text, HTML and data. Detail goes in the order of `_CUTS`, and a blind spot says what went."""
    forms = _forms(trace)
    lost: dict[str, None] = {}
    for loss, cut in _CUTS:
        if _size_in_notebook(forms) <= MAX_SAVED_BYTES - _ROOM_FOR_THE_REST:
            break
        smaller = cut(trace)
        if smaller != trace:
            trace, lost[loss] = smaller, None
            notice = (
                f"left out to keep the notebook small: {', '.join(lost)}; "
                "`gradviz.last().widget()` shows everything until the next trace"
            )
            forms = _forms(replace(trace, blind_spots=(*trace.blind_spots, notice)))
    return forms


def _forms(trace: TraceData) -> dict[str, object]:
    return {
        "text/plain": render_text(trace),
        "text/html": render_html(trace),
        TRACE_TYPE: to_json_data(trace),
    }


def _size_in_notebook(forms: dict[str, object]) -> int:
    """A notebook file puts each value, and each line of a text, on an indented line of its own."""
    content = msgspec.json.format(encode(forms), indent=1)
    return len(content) + 5 * content.count(b"\n") + 12 * content.count(b"\\n")


def _thin_history(trace: TraceData, points: int, layers: int) -> TraceData:
    old = trace.history
    every = max(-(-len(old.steps) // points), 1)
    # Counted from the end, since the last steps are where a run goes wrong.
    kept = slice((len(old.steps) - 1) % every, None, every)
    history = replace(
        old,
        steps=old.steps[kept],
        loss=old.loss[kept],
        reach=old.reach[kept],
        layers=tuple(
            replace(layer, gradient_norm=layer.gradient_norm[kept], update_ratio=layer.update_ratio[kept])
            for layer in old.layers[:layers]
        ),
        stride=old.stride * every,
        omitted_layers=old.omitted_layers + len(old.layers[layers:]),
    )
    return replace(trace, history=history)


def _trim_ordinary_graph(trace: TraceData, nodes: int) -> TraceData:
    return replace(trace, graph=trace.graph and _nearest(trace.graph, (), nodes))


def _trim_finding_graphs(trace: TraceData, nodes: int) -> TraceData:
    findings = tuple(
        replace(found, graph=found.graph and _nearest(found.graph, (found.culprit_node, *found.focus), nodes))
        for found in trace.findings
    )
    return replace(trace, findings=findings)


def _nearest(graph: Graph, centres: Iterable[int | None], limit: int) -> Graph:
    """The `limit` nodes that are closest to the centres and the root."""
    if len(graph.nodes) <= limit:
        return graph
    neighbours = defaultdict(list)
    for edge in graph.edges:
        neighbours[edge.source].append(edge.target)
        neighbours[edge.target].append(edge.source)
    order = [node for node in dict.fromkeys((*centres, graph.root)) if node is not None]
    order = order or [graph.nodes[-1].id]
    reached = set(order)
    for current in order:  # grows as it is walked: breadth first
        fresh = [node for node in dict.fromkeys(neighbours[current]) if node not in reached]
        reached.update(fresh)
        order += fresh
    kept = set(order[:limit])
    nodes = [node for node in graph.nodes if node.id in kept]
    used = sorted({node.place for node in nodes if node.place is not None} & set(range(len(graph.places))))
    index: dict[int | None, int] = {old: new for new, old in enumerate(used)}
    return replace(
        graph,
        nodes=tuple(replace(node, place=index.get(node.place)) for node in nodes),
        edges=tuple(edge for edge in graph.edges if edge.source in kept and edge.target in kept),
        places=tuple(graph.places[place] for place in used),
        omitted=graph.omitted + len(graph.nodes) - len(nodes),
    )


def _drop_evidence(trace: TraceData) -> TraceData:
    findings = tuple(map(without_evidence, trace.findings))
    return replace(trace, findings=findings, graph=None, history=History())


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
    ("some steps of the plots", partial(_thin_history, points=120, layers=256)),
    ("an ordinary step's version timelines", lambda trace: replace(trace, timelines=())),
    ("some steps of the plots", partial(_thin_history, points=50, layers=256)),
    ("the values of a recorded step", lambda trace: replace(trace, recording=None)),
    *(
        cut
        for nodes in (600, 400, 250, 120, 30)
        for cut in (
            ("an ordinary step's nodes far from the loss", partial(_trim_ordinary_graph, nodes=nodes)),
            ("nodes far from each finding", partial(_trim_finding_graphs, nodes=nodes)),
        )
    ),
    ("some layers of the plots", partial(_thin_history, points=50, layers=32)),
    ("all graphs, timelines and plots", _drop_evidence),
    ("later findings and blind spots", partial(_keep_findings, count=20)),
    ("fixes and the ends of long texts", _clip_texts),
    ("later findings and blind spots", partial(_keep_findings, count=1)),
)
