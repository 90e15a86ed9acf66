"""The graphs that a trace holds: whole, or else folded, and always in one piece."""

import pytest
import torch
from msgspec.structs import replace
from torch import nn

import gradviz
from benchmarks.saved_output import notebook_bytes, traced
from gradviz.analysis import drawing
from gradviz.model import storage
from gradviz.model.folding import fold
from gradviz.model.packing import pack
from gradviz.notebook.saved_output import TRACE_TYPE, saved_forms
from tests.render.samples import finding


@pytest.fixture(scope="module")
def deep_model():
    return traced(blocks=100, steps=1)


def graph_of(trace):
    return storage.decode(storage.encode(trace.to_dict())).graph


def calls(graph):
    return sum(node.repeats for node in graph.nodes)


def leads_to_root(graph):
    """Whether every node does, by edges that only go forward."""
    reached = {graph.root}
    for edge in sorted(graph.edges, key=lambda edge: -edge.target):
        if edge.target in reached:
            reached.add(edge.source)
    return reached == {node.id for node in graph.nodes}


def test_a_hundred_blocks_are_saved_whole_even_with_findings(deep_model):
    graph = deep_model.graph
    assert len({node.module for node in graph.nodes if node.op == "layer_norm"}) == 201
    assert calls(graph) == len(graph.nodes) and leads_to_root(graph)
    whole = replace(deep_model, findings=(finding(graph=graph),) * 2)
    forms = saved_forms(whole)
    assert notebook_bytes(forms) < 500_000
    assert storage.decode(storage.encode(forms[TRACE_TYPE])) == whole


def test_a_repeated_block_costs_under_a_kilobyte(deep_model):
    data = storage.to_json_data(deep_model)
    packed = len(pack(data)["packed"]) - len(pack(data | {"graph": None})["packed"])
    assert packed / 100 < 1000


@pytest.mark.parametrize("limit", [4000, 1000, 60, 1])
def test_folding_keeps_every_call_and_what_it_is_asked_to(deep_model, limit):
    graph = deep_model.graph
    wanted = next(
        node for node in graph.nodes if node.module == "model.h[50].mlp.c_fc" and node.op == "addmm"
    )
    folded, ids = fold(graph, limit, [wanted.id])
    assert len(folded.nodes) <= max(limit, 10)
    assert calls(folded) == calls(graph) and leads_to_root(folded)
    assert set(ids.values()) == {node.id for node in folded.nodes}
    (kept,) = (node for node in folded.nodes if node.id == wanted.id)
    assert replace(kept, place=wanted.place) == wanted
    assert folded.places[kept.place] == graph.places[wanted.place]
    if limit == 1000:
        assert [n.repeats for n in folded.nodes if n.module == "model.h[7]" and n.kind == "operation"] == [40]


def test_a_file_that_is_too_large_has_the_graphs_of_its_findings_folded(deep_model, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "MAX_BYTES", 2 * len(storage.encode(deep_model)))
    storage.save(replace(deep_model, findings=(finding(graph=deep_model.graph),) * 3), tmp_path / "run")
    loaded = storage.load(tmp_path / "run")
    assert [calls(each.graph) for each in loaded.findings] == [calls(loaded.graph)] * 3


def test_past_its_limit_the_capture_folds_and_a_finding_keeps_its_culprit(monkeypatch):
    monkeypatch.setattr(drawing, "MAX_NODES", 30)
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(40)))
    with gradviz.trace() as trace:
        model(model[0].bias.abs().neg().sqrt()).sum().backward()
    (found,) = trace.findings
    nodes = {node.id: node for node in found.graph.nodes}
    assert any(node.folded for node in nodes.values()) and leads_to_root(found.graph)
    assert nodes[found.culprit_node].op == "sqrt"
    assert {stop.node for stop in found.path} - {None} <= nodes.keys()


def test_untraced_nodes_beyond_the_nearest_are_one_node():
    state = torch.ones(2, requires_grad=True)
    for _ in range(100):
        state = state.sin()
    with gradviz.trace() as trace:
        state.sum().backward()
    graph = graph_of(trace)
    assert (calls(graph), graph.nodes[0].folded, leads_to_root(graph)) == (102, True, True)


def test_an_ordinary_step_has_both_losses_of_a_gan():
    generator, critic = nn.Linear(2, 2), nn.Linear(2, 1)
    for_generator, for_critic = (torch.optim.SGD(each.parameters(), lr=0.1) for each in (generator, critic))
    with gradviz.trace() as trace:
        for _ in range(3):
            fake = generator(torch.randn(4, 2))
            for_critic.zero_grad()
            loss_d = critic(fake.detach()).mean() - critic(torch.randn(4, 2)).mean()
            loss_d.backward()
            for_critic.step()
            for_generator.zero_grad()
            loss_g = -critic(fake).mean()
            loss_g.backward()
            for_generator.step()
    losses = [node for node in graph_of(trace).nodes if node.name in ("loss_d", "loss_g")]
    assert [(node.progress, node.step) for node in losses] == [("ran", 0)] * 2


def test_the_mask_of_dropout_is_not_taken_for_its_operand():
    weight = torch.ones(4, requires_grad=True)
    with gradviz.trace() as trace:
        hidden = weight + 1
        nn.functional.dropout(hidden).sum().backward()
    (dropout,) = (node for node in graph_of(trace).nodes if node.op == "dropout")
    assert [saved.name for saved in dropout.saved] == [None]


def test_bad_data_has_the_step_of_its_batch_and_its_index_in_both():
    data, weight = torch.ones(40, 3), torch.ones(3, requires_grad=True)
    data[30, 1] = torch.nan
    with gradviz.trace() as trace:
        for start in range(0, 40, 4):
            batch = data[start : start + 4]
            (batch @ weight).sum().backward()
            weight.grad = None
    born = trace.findings[0].path[0]
    assert (born.step, born.name, born.first_in_data) == (7, "data", (30, 1))
    assert (born.batch, born.index) == ("batch", (2, 1))
