"""Where NaN and Inf are said to come from."""

import pytest

from tests.kinds.loops import START, UPDATE, text, train
from tests.kinds.programs import run


def test_a_late_nan_gets_its_step_sample_and_operand(tmp_path):
    body = "scale = torch.full((5, 1), 2.0)\nscale[3] *= step != 150\nloss = (model(x) * scale.log()).mean()"
    (finding,) = run(train(body + UPDATE, steps=160), tmp_path).alarms
    born = finding.path[0]
    assert (finding.step, born.state, born.index, born.inf) == (150, "born", (3, 0), 1)
    assert [(each.name, each.value) for each in born.operands] == [("scale", "0")]
    assert "log of 0" in finding.title


def test_a_long_expression_is_shortened_to_the_operation_that_failed(tmp_path):
    body = "mask = torch.zeros(5, 1)\nloss = (model(x).softmax(dim=1).square() * mask).sum() / mask.sum()"
    (finding,) = run(train(body + UPDATE), tmp_path).alarms
    assert finding.title.startswith("`… / mask.sum()` made NaN")


def test_nan_to_num_on_the_loss_is_said_not_to_help(tmp_path):
    (finding,) = run(train("loss = (-model(x).abs()).sqrt().mean().nan_to_num()" + UPDATE), tmp_path).alarms
    assert "nan_to_num()` keeps the loss finite, but does not help" in text(finding)


def test_the_inner_step_of_a_composite_is_named(tmp_path):
    code = START + (
        "attend = nn.MultiheadAttention(4, 1, batch_first=True)\n"
        "x, padding = torch.randn(2, 3, 4), torch.tensor([[False] * 3, [True] * 3])\n"
        "attend(x, x, x, key_padding_mask=padding)[0].sum().backward()\n"
    )
    (finding,) = run(code, tmp_path).alarms
    assert "fully masked row" in finding.title and "the first to give them is `softmax`" in text(finding)
    assert finding.culprit.module == "attend"


@pytest.mark.parametrize(
    ("zero_infinity", "kind", "severity"), [(False, "nonfinite", "error"), (True, "loss-misuse", "note")]
)
def test_a_ctc_target_that_cannot_be_aligned(zero_infinity, kind, severity, tmp_path):
    body = (
        "scores = model(torch.randn(6, 4, 4)).log_softmax(2)\n"
        "targets = torch.tensor([[1, 2, 1]] * 4)\n"
        f"loss = F.ctc_loss(scores, targets, [6, 6, 2, 6], [3] * 4, zero_infinity={zero_infinity})"
    )
    (finding,) = run(train(body + UPDATE), tmp_path).trace.findings
    assert (finding.kind, finding.severity) == (kind, severity)
    assert "sample 2" in text(finding) and "2 frames" in text(finding)


def test_bad_data_from_before_the_trace_is_traced_to_its_line(tmp_path):
    code = START + (
        "import gradviz\n"
        "table = torch.ones(6, 4)\n"
        "table[4, 1] = torch.nan\n"
        "loader = torch.utils.data.DataLoader(table, batch_size=2)\n"
        "with gradviz.trace() as trace:\n"
        "    for rows in loader:\n"
        "        model(rows).sum().backward()\n"
        "        optimizer.step()\n"
        "        optimizer.zero_grad()\n"
    )
    (finding,) = run(code, tmp_path, traced=False).variables["trace"].findings
    assert (finding.phase, finding.step, finding.names[0]) == ("input", 2, "table")
    assert "table[4, 1] = torch.nan" in [place.source for place in finding.related]


@pytest.mark.parametrize(
    ("making", "cause"),
    [
        ("torch.save(table, file := io.BytesIO()); file.seek(0); rows = torch.load(file)", "with the data"),
        ("rows = torch.from_numpy(table.numpy())", "with the data"),
        ("rows = torch.zeros(5, 4); rows.numpy()[1] = numpy.nan", "written out of sight"),
        ("rows = torch.empty(5, 4); rows.numpy()[1] = numpy.nan", "never initialised"),
    ],
)
def test_values_that_no_call_made_are_told_apart(making, cause, tmp_path):
    code = START + (
        "import io, gradviz, numpy\n"
        "table = torch.full((5, 4), torch.nan)\n"
        "with gradviz.trace() as trace:\n"
        f"    {making}\n"
        "    model(rows).sum().backward()\n"
    )
    (finding,) = run(code, tmp_path, traced=False).variables["trace"].findings
    assert finding.phase == "input" and cause in finding.title


def test_the_trail_goes_on_through_a_copy_that_the_tracer_cannot_see(tmp_path):
    body = (
        "sent = x.abs().sub(step // 3).log()\n"
        "received = torch.zeros(5, 4)\n"
        "received.numpy()[:] = sent.numpy()\n"
        "loss = model(received).sum()"
    )
    (finding,) = run(train(body + UPDATE), tmp_path).alarms
    assert (finding.phase, finding.step, finding.names[0]) == ("forward", 3, "sent")


def test_initialising_a_model_is_no_update_that_would_excuse_a_bad_gradient(tmp_path):
    code = "import torch\nlayer = torch.nn.Linear(2, 2)\ntorch.nn.init.constant_(layer.bias, 0)\n"
    code += "layer.bias.sqrt().sum().backward()\n"
    assert [finding.kind for finding in run(code, tmp_path).alarms] == ["nonfinite"]


SLOW = """\
import torch
torch.manual_seed(0)
model = torch.nn.Linear(1, 1, bias=False)
opt = torch.optim.SGD(model.parameters(), lr=1.2)
for step in range(450):
    x = torch.ones(32, 1) + 0.2 * torch.randn(1)
    error = model(x) - 3 * x
    loss = error.square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
"""


def test_a_slow_and_uneven_divergence_is_one_finding(tmp_path):
    (finding,) = run(SLOW, tmp_path).alarms
    assert "overflow in float32" in finding.title and "the loss grew from step" in text(finding)
    assert "`model.weight` is not finite" in text(finding) and not finding.fixes


def test_a_loss_that_has_grown_slowly_is_not_blamed_for_a_log_of_zero(tmp_path):
    body = "loss = model(x).sigmoid().mean() + 1.5**step - torch.tensor(40.0 - step).log()"
    (finding,) = run(train(body + UPDATE, steps=41), tmp_path).alarms
    assert "log of 0" in finding.title and "diverging" not in text(finding)


def test_data_that_was_split_long_before_is_still_data(tmp_path):
    code = START + (
        "data = torch.randn(700, 5, 4).numpy().copy()\n"
        "data[690, 0, 0] = float('nan')\n"
        "for x in torch.from_numpy(data):\n"
        "    model(x).square().mean().backward()\n"
    )
    (finding,) = (each for each in run(code, tmp_path).trace.findings if each.kind == "nonfinite")
    assert finding.title == "`x` holds NaN: it came in with the data"


def test_statistics_that_were_spoiled_before_are_not_finite_operands(tmp_path):
    code = START + (
        "norm = nn.BatchNorm1d(4).eval()\n"
        "norm.running_mean.numpy()[0] = float('nan')\n"
        "model(norm(torch.randn(5, 4))).square().mean().backward()\n"
    )
    (finding,) = run(code, tmp_path).alarms
    assert finding.phase == "input" and "finite operands" not in finding.title
