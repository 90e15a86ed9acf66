"""Sampling and forgetting cost no diagnosis, and what is kept stays bounded."""

import gc
import math
import subprocess
import sys

import pytest
import torch
from torch import nn

import gradviz
from gradviz.capture.record import log, walk
from gradviz.model.records import Value


def run(steps, change, make_optimizer=torch.optim.SGD):
    """Trains, letting `change` alter the data and the optimizer in the last step."""
    torch.manual_seed(0)
    model = nn.Linear(3, 1)
    optimizer = make_optimizer(model.parameters(), lr=1e-3)
    with gradviz.trace() as trace:
        for step in range(steps):
            inputs, offsets = torch.rand(8, 3), torch.ones(8, 1)
            if step == steps - 1:
                change(inputs, offsets, optimizer)
            scores = model(inputs)  # input
            shifted = scores.square() * offsets
            roots = shifted.sqrt()  # sqrt
            optimizer.zero_grad()
            (roots + scores.square()).mean().backward()
            optimizer.step()  # step
    (finding,) = trace.findings
    assert (finding.kind, finding.step) == ("nonfinite", steps - 1)
    return finding, str(trace)


def test_a_nan_after_thousands_of_steps_has_its_line_and_sample():
    finding, text = run(2_100, lambda inputs, offsets, optimizer: offsets[5].neg_())
    assert finding.culprit.source.endswith("# sqrt")
    assert "[5, 0]" in text


def test_a_late_nan_in_backward_has_its_line_and_sample():
    finding, text = run(150, lambda inputs, offsets, optimizer: offsets[5].zero_())
    assert (finding.phase, finding.culprit.source[-6:]) == ("backward", "# sqrt")
    assert "[5, 0]" in text


def test_a_late_nan_in_the_data_has_its_sample():
    finding, text = run(150, lambda inputs, offsets, optimizer: inputs.numpy()[6].fill(math.nan))
    assert finding.phase == "input"
    assert "[6, 0]" in text


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam, torch.optim.RMSprop])
@pytest.mark.parametrize("rate", [math.nan, math.inf])
def test_a_late_nan_in_the_update_is_blamed_on_the_step(kind, rate):
    finding, _ = run(150, lambda inputs, offsets, optimizer: optimizer.param_groups[0].update(lr=rate), kind)
    assert (finding.phase, finding.culprit.source[-6:]) == ("update", "# step")


def train_with_a_gate(close):
    """`close` is applied from a step whose gradients' norms would not be taken."""
    model = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    with gradviz.trace() as trace:
        for step in range(52):
            scores = model(torch.rand(8, 3))
            optimizer.zero_grad()
            ((close(scores) if step >= 44 else scores) - 5).square().mean().backward()
            optimizer.step()
    return trace


def test_an_overflow_in_a_tame_derivative_is_found_between_charted_steps():
    (finding,) = train_with_a_gate(lambda scores: (scores - scores.detach()) * 1e30 * 1e30).findings
    assert (finding.kind, finding.phase, finding.step) == ("nonfinite", "backward", 44)


def test_a_gradient_that_dies_between_charted_steps_is_found():
    (finding,) = train_with_a_gate(lambda scores: (scores - 99).relu()).findings
    assert (finding.kind, finding.step) == ("zero-gradient", 44)


def test_uneventful_steps_are_charted_in_pairs():
    steps = train_with_a_gate(lambda scores: scores).to_dict()["history"]["steps"]
    assert steps == [*range(34), 48, 49]


def records_alive():
    gc.collect()
    return sum(type(item) is Value for item in gc.get_objects())


def test_records_do_not_pile_up_behind_writes_and_carried_state(monkeypatch):
    monkeypatch.setattr("gradviz.capture.record.writes.MAX_AGE", 500)
    layer, state = nn.Linear(2, 2), torch.zeros(2)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
    counts = []
    with gradviz.trace():
        for step in range(1, 241):
            state = state.detach()
            for _ in range(20):
                state = layer(state).tanh()
            optimizer.zero_grad()
            (state - 1).abs_().sum().backward()
            optimizer.step()
            if step in (100, 240):
                counts.append(records_alive())
    assert counts[1] - counts[0] < 1_000


def test_a_loop_without_backward_is_summarised(monkeypatch):
    monkeypatch.setattr(log, "MAX_CALLS", 500)
    before, state = records_alive(), torch.ones(2)
    with gradviz.trace() as trace:
        for _ in range(5_000):
            state = state.cos()
        assert records_alive() - before < 1_500
    assert "only the latest were kept" in " ".join(trace.to_dict()["blind_spots"])


def test_a_huge_graph_is_summarised_and_its_nan_still_found(monkeypatch):
    monkeypatch.setattr(walk, "MAX_NODES", 100)
    with gradviz.trace() as trace:
        state = (-torch.ones(2, requires_grad=True)).sqrt()  # culprit
        for _ in range(200):
            state = state + 1
        state.sum().backward()
    assert "only 100 nodes were checked" in " ".join(trace.to_dict()["blind_spots"])
    assert trace.findings[0].culprit.source.endswith("# culprit")


def test_a_graph_deeper_than_the_recursion_limit_is_explained():
    with pytest.raises(RuntimeError), gradviz.trace() as trace:
        first = state = torch.ones(2, requires_grad=True).exp()
        for _ in range(3 * sys.getrecursionlimit()):
            state = state + 1
        first.add_(1)  # culprit
        state.sum().backward()
    assert trace.to_dict()["fault"] is None
    assert trace.findings[0].culprit.source.endswith("# culprit")


def test_importing_and_loading_the_extension_hook_nothing():
    program = """
from IPython.core.interactiveshell import InteractiveShell
from tests.capture.programs import installed
import sys, torch
shell, before = InteractiveShell.instance(), installed()
shell.run_line_magic("load_ext", "gradviz")
import gradviz.session
shell.user_ns["installed"] = installed
assert shell.run_cell("installed()").result == before
assert before[:2] == (0, 0) and before[4:8] == (0, 0, 0, 0) and sys.gettrace() is None
"""
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)
