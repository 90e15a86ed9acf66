"""The computation graph in Graphviz's DOT language, and drawn as SVG."""

from collections import defaultdict
from itertools import groupby

import graphviz
from msgspec.structs import replace

from gradviz.model.graph import Edge, Graph, Node, NodeKind, SavedTensor
from gradviz.model.trace import TraceData
from gradviz.render.characters import visible, wrap
from gradviz.render.summary import counted, location

_RED, _GREY, _FONT = "#c62828", "#707070", "Helvetica"
_SHAPE: dict[NodeKind, str] = {
    "operation": "box",
    "parameter": "cylinder",
    "input": "ellipse",
    "cut": "octagon",
    "untraced": "box",
}
_PROGRESS = {"failed": "backward failed here", "freed": "freed by an earlier backward"}


def render_dot(trace: TraceData) -> str:
    """The graph of the first finding that has one, or else that of an ordinary step."""
    return str(_diagram(trace).source)


def render_svg(trace: TraceData) -> str:
    try:
        return str(_diagram(trace).pipe(format="svg", encoding="utf-8", quiet=True))
    except graphviz.ExecutableNotFound:
        raise RuntimeError(
            "SVG export needs Graphviz's `dot` program on PATH. Install Graphviz, "
            "or export .html or .dot, which need nothing more."
        ) from None


def _diagram(trace: TraceData) -> graphviz.Digraph:
    finding = next((finding for finding in trace.findings if finding.graph), None)
    graph = finding.graph if finding else trace.graph
    if graph is None:
        raise ValueError("this trace has no graph to export: no backward pass was traced")
    caption = wrap(f"{finding.severity}[{finding.kind}]: {finding.title}", 80) if finding else []
    if graph.omitted:
        caption.append(f"{counted(graph.omitted, 'more node')} not shown")
    diagram = graphviz.Digraph(
        "gradviz",
        graph_attr={"label": _label(*caption), "labelloc": "t", "fontname": _FONT},
        node_attr={"fontname": _FONT, "fontsize": "11"},
        edge_attr={"fontname": _FONT, "fontsize": "10"},
    )
    culprit = finding.culprit_node if finding else None
    bundles = _parameter_bundles(graph, culprit)
    merged = {node.id for bundle in bundles.values() for node in bundle[1:]}
    drawn = (node for node in graph.nodes if node.id not in merged)
    by_step = sorted(drawn, key=lambda node: (node.step is not None, node.step or 0))
    for step, nodes in groupby(by_step, key=lambda node: node.step):
        region = graphviz.Digraph(None if step is None else f"cluster_step_{step}")
        if step is not None:
            region.attr(label=f"step {step}", labeljust="l", style="rounded", color=_GREY)
        for node in nodes:
            attributes = _node_attributes(node, graph, node.id == culprit)
            if node.id in bundles:
                attributes["label"] = _label(*map(_with_shape, bundles[node.id]), "parameters")
            region.node(f"n{node.id}", **attributes)
        diagram.subgraph(region)
    for edge in graph.edges:
        if edge.source not in merged:
            shown = replace(edge, shape=None) if edge.source in bundles else edge
            diagram.edge(f"n{edge.source}", f"n{edge.target}", **_edge_attributes(shown))
    return diagram


def _parameter_bundles(graph: Graph, culprit: int | None) -> dict[int, list[Node]]:
    """Sound parameters that feed the same calls, by the id of the first. In a row they are pages wide."""
    uses = defaultdict(set)
    for edge in graph.edges:
        uses[edge.source].add((edge.target, edge.detached, edge.carrier))
    targets = {edge.target for edge in graph.edges}
    alike = defaultdict(list)
    for node in graph.nodes:
        if node.kind == "parameter" and node.id != culprit and node.id not in targets and not node.nonfinite:
            alike[frozenset(uses[node.id])].append(node)
    return {nodes[0].id: nodes for nodes in alike.values() if len(nodes) > 1}


def _with_shape(node: Node) -> str:
    return " ".join(filter(None, (node.name or node.op, _shape(node.shape))))


def _shape(shape: tuple[int, ...] | None) -> str | None:
    return None if shape is None else f"[{', '.join(map(str, shape))}]"


def _node_attributes(node: Node, graph: Graph, culprit: bool) -> dict[str, str]:
    known_place = node.place is not None and 0 <= node.place < len(graph.places)
    label = _label(
        "culprit" if culprit else None,
        node.name,
        f"{node.op} ({node.repeats} calls)" if node.repeats > 1 else node.op,
        node.module and f"in {node.module}",
        location(graph.places[node.place or 0]) if known_place else None,
        *filter(None, map(_conflict, node.saved)),
        "not finite" if node.nonfinite else None,
        _PROGRESS.get(node.progress),
    )
    attributes = {"label": label, "shape": _SHAPE[node.kind]}
    if node.kind == "untraced" or node.progress == "freed":
        attributes["style"] = "dashed"
    if culprit or node.nonfinite or node.progress == "failed":
        attributes |= {"color": _RED, "penwidth": "3" if culprit else "2"}
    return attributes


def _conflict(saved: SavedTensor) -> str | None:
    if saved.saved_version is None or saved.current_version in (None, saved.saved_version):
        return None
    return f"{saved.name or saved.slot}: saved at version {saved.saved_version}, now {saved.current_version}"


def _edge_attributes(edge: Edge) -> dict[str, str]:
    attributes = {"label": _label(edge.carrier, _shape(edge.shape), "detached" if edge.detached else None)}
    if edge.carrier:
        attributes |= {"color": _RED, "fontcolor": _RED, "penwidth": "2"}
    elif edge.detached:
        attributes |= {"color": _GREY, "style": "dotted"}
    return attributes


def _label(*lines: str | None) -> str:
    """Graphviz reads backslashes, character entities and a surrounding <...> in labels as markup."""
    literal = (visible(line[:200]).replace("\\", "\\\\").replace("&", "&amp;") for line in lines if line)
    label: str = graphviz.nohtml("\\n".join(literal))
    return label
