"""A reason comes from the operands, and a name from the object that has it."""

import pytest
import torch

import gradviz
from tests.kinds.marked import diagnosed, source
from tests.kinds.programs import case, run


def one_step(*lines):
    setup = "w = torch.zeros(3, requires_grad=True)", "opt = torch.optim.SGD([w], 0.1)"
    return source(*setup, *lines, "loss.backward()", "opt.step()")


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("(w / w).sum()", "0 divided by 0"),
        ("F.kl_div(torch.zeros(3), w, reduction='sum')", "the target has a graph and holds 0"),
        ("((w + 1e30) * 1e30).sum()", "overflow in float32"),
        ("F.layer_norm(w, [3], eps=0).sum()", "from finite operands"),
        ("w.lgamma().sum()", "from finite operands"),
        ("(w + 1).logit().sum()", "from finite operands"),
    ],
)
def test_the_reason(line, reason, tmp_path):
    assert reason in diagnosed(one_step(f"loss = {line}  # culprit"), tmp_path, "nonfinite").title


@pytest.mark.parametrize(
    "first",
    [
        "(slope,) = torch.autograd.grad(size, w, create_graph=True)",
        "size.backward(create_graph=True); slope, w.grad = w.grad, None",
    ],
)
@pytest.mark.parametrize("size", ["w.norm()", "(w ** 1.5).sum()"])
def test_a_second_derivative_belongs_to_the_forward_line(size, first, tmp_path):
    code = one_step(f"size = {size}  # culprit", first, "loss = (slope - 1).square().sum()")
    finding = diagnosed(code, tmp_path, "nonfinite")
    assert finding.title.startswith("the second derivative of")
    assert "overflow" not in finding.title


@pytest.mark.parametrize("rows", [8, 400])
def test_a_batch_is_not_named_after_its_index(rows, tmp_path):
    code = source(f"""
        from torch.utils.data import DataLoader, TensorDataset
        net, table, answers = nn.Linear(4, 1), torch.randn({rows}, 4), torch.ones({rows}, 1)
        answers[-1] = -1
        for batch_idx, (x, y) in enumerate(DataLoader(TensorDataset(table, answers), 4)):
            F.mse_loss(net(x), y.log()).backward()""")
    (finding,) = run(code, tmp_path).alarms
    assert "y" in finding.names
    assert {"batch_idx", "x"}.isdisjoint([*finding.names, *(stop.name for stop in finding.path)])


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("rent_regression_flat_predictions", "`guess` has shape [40, 1] and `rent` has shape [40]"),
        ("running_total_sent_backward", "`total` carries step 0's graph into step 1"),
        ("sentence_pairs_resume_old_model", "holds `trainer.model`, but its loss is for `model`"),
        ("sentence_pairs_resume_old_model", "this model is stepped"),
        ("sentence_pairs_resume_old_model", "this model gets the gradients"),
    ],
)
def test_what_is_said(name, said, tmp_path):
    assert said in " ".join(str(run(case(name).code, tmp_path).trace).split())


@pytest.mark.parametrize(("given", "kinds"), [(0.0, []), (1.0, ["zero-gradient"])])
def test_a_pass_that_is_given_zeros_blames_no_call(given, kinds):
    weight = torch.ones(3, requires_grad=True)
    with gradviz.trace() as trace:
        for _ in range(8):
            weight.round().backward(torch.full((3,), given))
    assert [each.kind for each in trace.findings] == kinds
