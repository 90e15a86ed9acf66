"""Faults written in other ways than the cases write them, and their harmless lookalikes."""

import pytest

from tests.kinds.loops import START, UPDATE, train
from tests.kinds.programs import run


@pytest.mark.parametrize(
    "loss",
    ["F.mse_loss(model(x)[:, :1], x[:, 0])", "((model(x)[:, :1] - x[:, 0]) ** 2).mean()"],
)
def test_a_broadcast_target_is_found_however_the_loss_is_written(loss, tmp_path):
    (finding,) = run(train(f"loss = {loss}" + UPDATE), tmp_path).alarms
    assert finding.kind == "loss-misuse" and "[5, 5]" in finding.title


@pytest.mark.parametrize(
    "cut",
    [
        "torch.autograd.Variable(out, requires_grad=True)",
        "torch.autograd.Variable(out)",
        "nn.Parameter(out)",
        "out.data",
        "torch.Tensor(out.tolist())",
        "torch.from_numpy(out.detach().numpy())",
        "out.long().float()",
    ],
)
def test_the_same_cut_in_other_words(cut, tmp_path):
    (finding,) = run(
        train(f"out = model(x)\nlost = {cut}\nloss = lost.square().mean()" + UPDATE), tmp_path
    ).alarms
    assert (finding.kind, finding.culprit.source.strip()) == ("graph-cut", f"lost = {cut}")


def test_a_step_with_no_backward(tmp_path):
    code = train("loss = F.mse_loss(model(x), x[:, :3])\nloss.backward\noptimizer.step()")
    (finding,) = run(code, tmp_path).alarms
    assert (finding.kind, finding.culprit.source.strip()) == ("not-updated", "optimizer.step()")
    assert run(train("optimizer.step()"), tmp_path).alarms == []  # as when a schedule is plotted


def test_an_update_that_replaces_the_leaf(tmp_path):
    code = (
        START + "w = torch.ones(3, requires_grad=True)\nfor _ in range(5):\n    (w * 2).sum().backward()\n "
        "   w = w - 0.1 * w.grad\n"
    )
    result = run(code, tmp_path)
    assert isinstance(result.error, TypeError)
    assert [(each.kind, each.culprit.source.strip()) for each in result.alarms] == [
        ("not-updated", "w = w - 0.1 * w.grad")
    ]


@pytest.mark.parametrize("leaks_first", [True, False])
@pytest.mark.parametrize(
    "harmless",
    [
        "kept.append(loss.item())",
        "kept.append(float(loss))",
        "kept.append(model(x).sum().detach())",
        "kept.append(step)",
        "if step < 0:\n    kept.append(model(x).sum())",
    ],
)
@pytest.mark.filterwarnings("ignore:Converting a tensor")
def test_of_two_lines_that_fill_a_list_the_one_that_keeps_the_graph_is_blamed(
    harmless, leaks_first, tmp_path
):
    stores = ["kept.append(loss)", harmless][:: 1 if leaks_first else -1]
    code = "kept = []\n" + train("\n".join(["loss = model(x).sum()", *stores]) + UPDATE, steps=12)
    (finding,) = run(code, tmp_path).alarms
    assert (finding.kind, finding.culprit.source.strip()) == ("graph-growth", "kept.append(loss)")


def test_a_running_total_too_long_to_count_is_still_growth(tmp_path, monkeypatch):
    monkeypatch.setattr("gradviz.capture.probes.retained_graphs.MAX_LINEAGE", 60)
    body = "loss = model(x).sum()\ntotal = loss + (total if step else 0)"
    (finding,) = run(train(body + UPDATE, steps=120), tmp_path).alarms
    assert (finding.kind, finding.names[0]) == ("graph-growth", "total")


def test_a_window_of_fixed_length_is_not_growth(tmp_path):
    body = "loss = model(x).sum()\nrecent = [*(recent if step else []), loss][-10:]"
    assert run(train(body + UPDATE, steps=40), tmp_path).alarms == []


def test_validation_without_no_grad_is_growth(tmp_path):
    code = train("loss = model(x).sum()" + UPDATE) + (
        "model.eval()\ntotal = 0\nfor x in torch.randn(8, 5, 4):\n    total += F.mse_loss(model(x), "
        "x[:, :3])\n"
    )
    (finding,) = run(code, tmp_path).alarms
    assert (finding.kind, finding.names[0]) == ("graph-growth", "total")
