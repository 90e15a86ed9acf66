import random
from itertools import pairwise

import nbformat
import pytest
from msgspec.structs import replace

from gradviz.model.graph import Edge, Graph, Node
from gradviz.model.history import History, LayerHistory
from gradviz.model.storage import decode, encode, to_json_data
from gradviz.notebook.saved_output import TRACE_TYPE, saved_forms
from tests.render.samples import at, finding, overwritten_weight, trace, with_text_everywhere


def chain(length):
    """Its names are random, as the readings below are, so that packing is not enough."""
    names = random.Random(0)
    return Graph(
        nodes=tuple(
            Node(
                id=n, kind="operation", op="linear", progress="ran", place=n, name=names.randbytes(150).hex()
            )
            for n in range(length)
        ),
        edges=tuple(Edge(source=n, target=n + 1) for n in range(length - 1)),
        places=tuple(at("x = f(x)", line=n) for n in range(length)),
        root=length - 1,
    )


def history(steps, layers):
    noise = random.Random(0)
    series = (tuple(noise.randrange(100, 1000) / 1000 for _ in range(steps)) for _ in range(layers))
    rows = tuple(LayerHistory(name="block", gradient_norm=each, update_ratio=each[::-1]) for each in series)
    return History(steps=tuple(range(steps)), loss=rows[0].gradient_norm, reach=(0,) * steps, layers=rows)


def reopened(data):
    return decode(encode(saved_forms(data)[TRACE_TYPE]))


def test_a_small_trace_is_saved_whole():
    assert saved_forms(overwritten_weight())[TRACE_TYPE] == to_json_data(overwritten_weight())


@pytest.mark.parametrize(
    "data",
    [
        trace(finding(), history=history(240, 700)),
        trace(finding(graph=chain(3000)), graph=chain(3000), history=history(240, 10)),
        trace(*[overwritten_weight().findings[0]] * 500),
        with_text_everywhere("語<" * 60_000),
    ],
    ids=["plots", "graphs", "findings", "texts"],
)
def test_a_large_trace_fits_in_the_notebook_file_and_says_what_it_lost(data):
    forms = saved_forms(data)
    cell = nbformat.v4.new_code_cell(outputs=[nbformat.v4.new_output("display_data", forms)])
    assert len(nbformat.writes(nbformat.v4.new_notebook(cells=[cell])).encode()) < 500_000
    assert forms[TRACE_TYPE]["findings"][0]["title"][:100] == data.findings[0].title[:100]
    assert "left out to keep the notebook small" in forms[TRACE_TYPE]["blind_spots"][-1]
    assert "left out to keep the notebook small" in forms["text/plain"]


def test_plots_thin_out_before_any_graph_is_folded_and_keep_every_layer():
    whole = replace(overwritten_weight(), graph=chain(100), history=history(240, 700))
    saved = reopened(whole)
    steps = saved.history.steps
    assert steps[-1] == 239
    assert steps[1] - steps[0] == saved.history.stride > 1
    assert saved.history.layers[699].gradient_norm == tuple(
        whole.history.layers[699].gradient_norm[step] for step in steps
    )
    assert saved.graph == chain(100)


def test_a_graph_that_does_not_fit_is_folded_around_what_explains_the_finding():
    graph = reopened(trace(finding(graph=chain(3000), culprit_node=40, focus=(2500,)))).findings[0].graph
    ids = [node.id for node in graph.nodes]
    assert sum(node.repeats for node in graph.nodes) == 3000 > len(ids)
    assert [(edge.source, edge.target) for edge in graph.edges] == list(pairwise(ids))
    assert {40, 2500, 2999} <= {graph.places[node.place].line for node in graph.nodes if not node.folded}
