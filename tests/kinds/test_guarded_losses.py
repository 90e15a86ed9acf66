"""A loop that tests its loss keeps NaN from backward, and may stop training without a word."""

import pytest

from gradviz.capture.measure import numbers
from tests.kinds.programs import run

LOOP = """\
import math, sys, torch
def train():
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(120):
        error = model(torch.randn(8, 4)).square().mean()
        loss = (error + (-1e3 if {bad} else 1)).log()  # culprit
        if {test}:
            {action}
        optimizer.zero_grad()
        (loss / 2).backward()
        optimizer.step()
    {afterwards}
try:
    train()
except SystemExit:
    pass
"""
TESTS = ["not loss.isfinite()", "torch.isnan(loss.detach()).any()", "math.isnan(loss.item())", "loss != loss"]


@pytest.fixture(params=["at once", "late"])
def findings(request, monkeypatch, tmp_path):
    if request.param == "late":
        monkeypatch.setattr(numbers, "reads_at_once", lambda tensor: False)

    def find(bad, test=TESTS[0], action="break", afterwards="pass", **options):
        code = LOOP.format(bad=bad, test=test, action=action, afterwards=afterwards)
        result = run(code, tmp_path, **options)
        assert result.error is None and len(result.alarms) <= 1
        return result.trace.findings

    return find


@pytest.mark.parametrize("action", ["break", "sys.exit(1)"])
@pytest.mark.parametrize("test", TESTS)
def test_a_loss_at_which_training_ends_is_an_error(test, action, findings):
    (finding,) = findings("step == 100", test, action)
    assert (finding.severity, finding.step, finding.culprit.line) == ("error", 100, 7)
    assert "no backward on this loss, so training stopped in step 100" in " ".join(finding.notes)
    assert [each.line for each in finding.related] == [8]


def test_so_is_the_very_first(findings):
    assert [(each.severity, each.step) for each in findings("step == 0")] == [("error", 0)]


@pytest.mark.parametrize("bad", ["step == 100", "step in (50, 119)", "step % 3 == 2"])
def test_a_skipped_batch_is_a_note(bad, findings):
    assert [(each.severity, each.culprit.line) for each in findings(bad, action="continue")] == [("note", 7)]


@pytest.mark.parametrize(("bad", "count"), [("step > 109 or step == 5", 10), ("50 <= step < 90", 24)])
def test_skipping_every_batch_is_an_error(bad, count, findings):
    (finding,) = findings(bad, "math.isnan(loss.item()) and not loss.isfinite()", "continue")
    assert finding.severity == "error" and f"{count} such losses in a row" in " ".join(finding.notes)


def test_a_statistic_is_no_training_loss(findings):
    assert findings("False", afterwards="model(torch.randn(1, 4)).std().isnan().item()") == []


@pytest.mark.parametrize("action", ["break", "continue"])
def test_a_light_trace_points_at_the_test_that_it_did_not_see(action, findings):
    (finding,) = findings("step >= 100", action=action, light=True)
    assert (finding.severity, finding.step, finding.culprit.line) == ("note", 100, 8)
    assert findings("False", action=action, light=True) == []
    assert findings("False", "False", afterwards="model(torch.randn(1, 4))", light=True) == []
