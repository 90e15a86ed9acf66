"""A loop that tests for NaN keeps it from the update, and may stop training without a word."""

import pytest
import torch

import gradviz
from tests.capture.programs import train
from tests.kinds.programs import run
from tests.light.programs import LATE, program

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


@pytest.fixture
def findings(reading, tmp_path):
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


def test_a_test_that_would_have_raised_is_ruled_out(findings):
    loss = "(model(torch.randn(8, 4)).square().mean() + 1).log()"
    assert findings("False", action="raise ValueError", afterwards=loss, light=True) == []
    assert findings("False", afterwards="model(torch.randn(1, 4))", light=True) == []


@pytest.mark.parametrize("light", [False, True])
def test_a_constant_in_place_of_each_loss_trains_nothing(light, findings):
    found = findings("step >= 80", action="loss = torch.zeros((), requires_grad=True)", light=light)
    assert (found[0].severity, found[0].culprit.line) == ("error", 7)


@pytest.fixture
def late_fault(reading, tmp_path):
    """The loss stays finite, and a derivative is not."""

    def find(light, bad="bad", stop=False, needs_line=True, **parts):
        loss = f"(F.mse_loss(out, y) * float(not ({bad}))).sqrt()  # @culprit"
        case = program(**{"loss": loss, "steps": 130} | parts)
        result = run(case.code, tmp_path, light=light, stop=stop)
        found = [each for each in result.trace.findings if each.kind == "nonfinite"]
        assert len(result.alarms) <= 1 and all(each.step in (LATE, LATE + 1) for each in found)
        may_lack_a_line = not needs_line or (light and reading == "late" and not stop)
        assert all({each.culprit.line} == case.marks["culprit"] or may_lack_a_line for each in found)
        return found

    return find


CLIPPED = "if not nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite(): "


@pytest.mark.parametrize("light", [False, True])
@pytest.mark.parametrize(
    ("action", "severity"), [("break", "error"), ("raise RuntimeError", "error"), ("continue", "note")]
)
def test_a_test_of_the_gradients(action, severity, light, late_fault):
    assert [(each.severity, each.step) for each in late_fault(light, after=CLIPPED + action)] == [
        (severity, LATE)
    ]


@pytest.mark.parametrize("light", [False, True])
@pytest.mark.parametrize(("bad", "severity"), [("bad", "note"), ("step >= 100", "error")])
def test_gradients_that_are_replaced(bad, severity, light, late_fault):
    after = "for each in model.parameters(): each.grad.nan_to_num_(0, 0, 0)"
    assert late_fault(light, bad, after=after)[0].severity == severity


def test_a_light_trace_that_may_stop_has_the_line(late_fault):
    assert len(late_fault(light=True, stop=True)) == 1


def test_clipping_in_a_closure_adds_no_second_finding(late_fault):
    update = """def closure():
        optimizer.zero_grad()
        F.mse_loss(model(x, bad), y * (nan if bad else 1)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step(closure)"""
    assert len(late_fault(light=True, backward="pass", update=update, needs_line=False)) == 1


SKIPPED_BATCH = program(
    setup="model.first = nn.Sequential(model.first, nn.BatchNorm1d(8, affine=False))",
    before="x[0, 0] = nan if bad else 0",
    backward="if loss.isnan(): continue\n    loss.backward()",
)


def test_a_skipped_batch_that_spoils_statistics(reading, tmp_path):
    (finding,) = run(SKIPPED_BATCH.code, tmp_path).alarms
    assert (finding.step, finding.culprit.source.strip()) == (LATE, "x[0, 0] = nan if bad else 0")
    assert "model.first[1].running_mean" in finding.names


@pytest.mark.parametrize("ending", ["pass", "model.eval(), model(torch.randn(4, 4), False)"])
def test_a_skipped_batch_that_spoils_statistics_at_rest(ending, tmp_path):
    (finding,) = run(SKIPPED_BATCH.code + ending, tmp_path, light=True).alarms
    assert finding.title.startswith("NaN got into `model.first[1].running_mean`")


def test_gradients_that_are_applied_count_once_a_step(late_fault):
    assert [each.count for each in late_fault(light=False)] == [30]


def test_an_earlier_model_that_takes_no_part_is_not_audited():
    earlier = torch.nn.BatchNorm1d(2)
    earlier.running_mean.fill_(torch.nan)
    with gradviz.trace(light=True) as trace:
        train(steps=20)
    assert not trace.findings


def test_spoiled_weights_whose_losses_are_skipped_at_rest_are_one_finding(reading, tmp_path):
    case = program(
        before="bad and model.first.weight.data.div_(0)",
        backward="if not loss.isfinite(): continue\n    loss.backward()",
    )
    (finding,) = run(case.code, tmp_path, light=True).alarms
    assert "model.first.weight" in finding.names


def test_bad_input_at_rest_gives_way_to_its_birth(reading, tmp_path):
    case = program(
        before=f"x = (x * 0).div(0) if step >= {LATE} else x  # @culprit",
        update="[each.grad.nan_to_num_(0, 0, 0) for each in model.parameters()], optimizer.step()",
    )
    (finding,) = run(case.code, tmp_path, light=True).alarms
    assert ({finding.culprit.line}, finding.step) == (case.marks["culprit"], LATE)
