"""What can be said after the fact, about code that was not traced."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from gradviz.session import explain
from tests.kinds.programs import apply, cases, run

RAISING = [case for case in cases() if case.expect.get("raises")]
FOUNDING = {
    "audio_next_chunk": ["self.memory", "self.cell"],
    "next_word_lstm": ["carry"],
    "stateful_autoencoder": ["self.wide_state", "self.narrow_state", "self.restore_state"],
    "stateful_autoencoder_retained": ["self.wide_state", "self.narrow_state", "self.restore_state"],
    "translator_on_cached_embeddings": ["embedded"],
}


def explained(result):
    """Keeps the frames of the test, and so its variables, out of view."""
    error = result.error and result.error.with_traceback(result.error.__traceback__.tb_next)
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(explain, error, result.variables).result()


@pytest.mark.parametrize("case", RAISING, ids=lambda case: case.name)
def test_the_kind_is_told_and_nothing_changes(case, tmp_path):
    result = run(case.code, tmp_path, traced=False)
    before = result.outcome
    trace = explained(result)
    assert trace.fault is None
    assert trace.findings[0].kind == case.expect["kind"]
    assert result.outcome == before


def test_a_loss_without_a_name_is_joined_to_its_graph(tmp_path):
    code = "import torch\nh = torch.ones(3, requires_grad=True).exp()\nh.add_(1)\n(h * 2).sum().backward()\n"
    graph = explained(run(code, tmp_path, traced=False)).findings[0].graph
    assert graph.nodes[graph.root].op == "SumBackward0"
    assert graph.root in [edge.target for edge in graph.edges]


@pytest.mark.parametrize(
    "case", [case for case in RAISING if case.name in FOUNDING], ids=lambda case: case.name
)
def test_the_carrier_is_named_and_the_fix_cures(case, tmp_path):
    result = run(case.code, tmp_path, traced=False)
    finding = explained(result).findings[0]
    assert set(FOUNDING[case.name]) <= set(finding.names)
    assert finding.culprit.line in case.marks["culprit"]
    fixed = run(apply(finding.fixes[0], case.code), tmp_path)
    assert (fixed.error, fixed.alarms) == (None, [])


def test_an_unrelated_error_gives_no_finding(tmp_path):
    result = run(
        "import torch\nmodel = torch.nn.Linear(2, 2)\nmodel(torch.ones(3))\n", tmp_path, traced=False
    )
    assert explained(result).findings == ()


def test_spoiled_parameters_are_reported_with_no_error(tmp_path):
    code = "import torch\nmodel = torch.nn.Linear(2, 2)\nmodel.bias.data[0] = torch.nan\n"
    (finding,) = explained(run(code, tmp_path, traced=False)).findings
    assert (finding.kind, finding.names) == ("nonfinite", ("model.bias",))
