import re
import shutil
from xml.etree import ElementTree

import pytest

from gradviz.model.graph import Edge, Graph, Node
from gradviz.render.dot import render_dot, render_svg
from tests.render.samples import MARKUP, finding, overwritten_weight, trace, with_text_everywhere

needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz's dot is not on PATH")


def drawn_texts(data):
    return [element.text for element in ElementTree.fromstring(render_svg(data)).findall(".//{*}text")]


def test_a_finding_s_graph(snapshot):
    assert render_dot(overwritten_weight()) == snapshot


def test_a_healthy_trace_shows_an_ordinary_step():
    source = render_dot(trace(graph=overwritten_weight().findings[0].graph))
    assert "lstm" in source
    assert "culprit" not in source


def test_the_parameters_of_one_call_share_a_node_unless_one_is_to_blame():
    weights = [
        Node(id=n, kind="parameter", op="", name=f"w{n}", shape=(4,), progress="ran") for n in range(3)
    ]
    call = Node(id=3, kind="operation", op="lstm", progress="ran")
    graph = Graph(nodes=(*weights, call), edges=tuple(Edge(source=n, target=3) for n in range(3)), places=())
    source = render_dot(trace(finding(graph=graph, culprit_node=1)))
    assert r"w0 [4]\nw2 [4]\nparameters" in source
    assert re.findall(r"n\d -> n\d", source) == ["n0 -> n3", "n1 -> n3"]


def test_a_trace_without_a_graph_says_so():
    with pytest.raises(ValueError, match="no graph"):
        render_dot(trace())


@needs_dot
@pytest.mark.parametrize("text", [MARKUP, "<b>bold</b>", "ends in \\", '"]; x -> y ["', "a|b{c}", "node"])
def test_names_are_drawn_literally(text):
    assert drawn_texts(with_text_everywhere(text)).count(text) == 3


@needs_dot
def test_control_characters_leave_the_svg_well_formed():
    assert r"a\x00\x1b\nb" in drawn_texts(with_text_everywhere("a\x00\x1b\nb"))


def test_svg_without_dot_names_the_program(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(RuntimeError, match="`dot` program"):
        render_svg(overwritten_weight())
