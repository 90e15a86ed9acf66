"""Makes a graph smaller without taking it apart: calls that ran in a row become one node."""

import re
from collections.abc import Collection, Hashable, Iterator
from itertools import groupby, takewhile
from operator import itemgetter

from msgspec.structs import replace

from gradviz.model.findings import Finding, Timeline
from gradviz.model.graph import Edge, Graph, Node, Progress
from gradviz.model.trace import TraceData

_MOST_TELLING_FIRST: tuple[Progress, ...] = ("failed", "freed", "ran", "pending", "no-gradient")
_SEGMENT = re.compile(r"[.\[]?[^.\[]+")

Run = list[Node]


def fold(graph: Graph, limit: int, keep: Collection[int | None] = ()) -> tuple[Graph, dict[int, int]]:
    """The graph in about `limit` nodes, and the new id of each old one. The root and `keep` stay whole."""
    if len(graph.nodes) <= limit:
        return graph, {node.id: node.id for node in graph.nodes}
    kept = {*keep, graph.root}
    for runs in _ever_longer_runs([node for node in graph.nodes if not _is_leaf(node)], min(limit // 8, 16)):
        groups = _groups(graph, runs, kept)
        if len(groups) <= limit:
            break
    ids = {node.id: group[-1].id for group in groups for node in group}
    nodes = sorted(map(_joined, groups), key=lambda node: node.id)
    used = sorted({node.place for node in nodes if node.place is not None} & set(range(len(graph.places))))
    index: dict[int | None, int] = {old: new for new, old in enumerate(used)}
    folded = replace(
        graph,
        nodes=tuple(replace(node, place=index.get(node.place)) for node in nodes),
        edges=_edges(graph, ids),
        places=tuple(graph.places[place] for place in used),
    )
    return folded, ids


def fold_ordinary_step(trace: TraceData, limit: int) -> TraceData:
    return replace(trace, graph=trace.graph and fold(trace.graph, limit, _nodes_of(trace.timelines))[0])


def fold_findings(trace: TraceData, limit: int) -> TraceData:
    def folded(finding: Finding) -> Finding:
        stops = (stop.node for stop in finding.path)
        keep = [finding.culprit_node, *finding.focus, *stops, *_nodes_of(finding.timelines)]
        return replace(finding, graph=finding.graph and fold(finding.graph, limit, keep)[0])

    return replace(trace, findings=tuple(map(folded, trace.findings)))


def _nodes_of(timelines: tuple[Timeline, ...]) -> list[int | None]:
    return [event.node for timeline in timelines for event in timeline.events]


def _is_leaf(node: Node) -> bool:
    return node.kind in ("parameter", "input")


def _path(node: Node) -> list[str]:
    return _SEGMENT.findall(node.module or "")


def _ever_longer_runs(calls: list[Node], fewest: int) -> Iterator[list[Run]]:
    """Calls of modules, innermost first. Where the next would swallow the model, neighbours join instead."""
    yield (runs := [[node] for node in calls])
    paths = list(map(_path, calls))
    for depth in sorted({len(path) for path in paths} - {0}, reverse=True)[:32]:
        keys = [
            (node.step, path[:depth]) if len(path) >= depth else node.id
            for node, path in zip(calls, paths, strict=True)
        ]
        in_a_row = groupby(zip(keys, calls, strict=True), itemgetter(0))
        longer = [[node for _, node in run] for _, run in in_a_row]
        if len(longer) < fewest:
            break
        yield (runs := longer)
    while len(runs) > 1:
        yield (runs := [[node for run in runs[at : at + 2] for node in run] for at in range(0, len(runs), 2)])


def _groups(graph: Graph, runs: list[Run], kept: set[int | None]) -> list[Run]:
    """The runs, split at the kept nodes; and the parameters, and the inputs, that each is first to use."""
    groups = [
        list(part)
        for run in runs
        for _, part in groupby(run, lambda node: node.id if node.id in kept else None)
    ]
    holder = {node.id: at for at, group in enumerate(groups) for node in group}
    user = {edge.source: holder.get(edge.target) for edge in reversed(graph.edges)}
    leaves: dict[Hashable, Run] = {}
    for node in filter(_is_leaf, graph.nodes):
        leaves.setdefault(node.id if node.id in kept else (node.kind, user.get(node.id)), []).append(node)
    return [*groups, *leaves.values()]


def _joined(group: Run) -> Node:
    first, last = group[0], group[-1]
    if first is last:
        return first
    shared = takewhile(lambda names: len(set(names)) == 1, zip(*map(_path, group), strict=False))
    return Node(
        id=last.id,
        kind=last.kind if all(node.kind == last.kind for node in group) else "operation",
        op=first.op if _is_leaf(first) else f"{first.op.split(' … ')[0]} … {last.op.split(' … ')[-1]}",
        progress=min((node.progress for node in group), key=_MOST_TELLING_FIRST.index),
        name=first.name if _is_leaf(first) else None,
        module="".join(names[0] for names in shared) or None,
        step=last.step,
        nonfinite=any(node.nonfinite for node in group),
        repeats=sum(node.repeats for node in group),
        folded=True,
    )


def _edges(graph: Graph, ids: dict[int, int]) -> tuple[Edge, ...]:
    """One edge for each pair of nodes and carrier. It is detached only if all that it stands for are."""
    edges: dict[Hashable, Edge] = {}
    for edge in graph.edges:
        source, target = ids.get(edge.source), ids.get(edge.target)
        if source is not None and target is not None and source != target:
            known = edges.get(key := (source, target, edge.carrier))
            if known is None or known.detached:
                edges[key] = replace(edge, source=source, target=target)
    return tuple(edges.values())
