"""What a trace says of how training went."""

import math
import random

import pytest

from gradviz.analysis.trends import course_of
from tests.kinds.marked import source
from tests.kinds.programs import run


def noisy(curve, noise, steps, seed):
    draws = random.Random(seed)
    return [curve(step / steps) + draws.gauss(0, noise) for step in range(steps)]


@pytest.mark.parametrize(
    ("curve", "noise", "steps", "trend"),
    [
        (lambda at: 2 - at, 0.1, 100, "falling"),
        (lambda at: 1 + at, 0.1, 100, "rising"),
        (lambda at: -at, 0.1, 100, "falling"),
        (lambda at: 2.0, 0.05, 100, "flat"),
        (lambda at: 2.0, 1.0, 40, "unknown"),
        (lambda at: 2 - at, 0.0, 5, "unknown"),
        (lambda at: 0.1 + 2 * (at == 0), 0.01, 100, "falling"),
    ],
)
def test_a_trend_is_judged_against_the_noise(curve, noise, steps, trend):
    trends = [course_of(noisy(curve, noise, steps, seed)).trend for seed in range(20)]
    assert trends.count(trend) >= 18, trends


def trained(folder, labels, loss="F.cross_entropy(model(x), y)", steps=60):
    code = source(f"""
        model = nn.Linear(8, 10)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        for step in range({steps}):
            x = torch.randn(512, 8)
            y = {labels}
            optimizer.zero_grad()
            loss = {loss}
            loss.backward()
            optimizer.step()
    """)
    return run(code, folder).trace


def test_a_loss_that_falls_gets_the_all_clear(tmp_path):
    trace = trained(tmp_path, "x.argmax(1)")
    (loss,) = trace.to_dict()["health"]["losses"]
    assert (loss["trend"], loss["name"], loss["place"]["source"].strip()) == (
        "falling",
        "loss",
        "loss.backward()",
    )
    assert "no problems found" in str(trace) and "all 90 parameters learn" in str(trace)


@pytest.mark.parametrize(
    "loss", ["F.cross_entropy(model(x), y)", "-model(x).log_softmax(1).gather(1, y[:, None]).mean()"]
)
def test_a_loss_at_chance_gets_no_all_clear_and_a_next_step(loss, tmp_path):
    text = " ".join(str(trained(tmp_path, "torch.randint(10, (512,))", loss)).split())
    assert "no cause found" in text and "no problems found" not in text
    assert "which is ln 10" in text and "ruled out" in text and "its own label" in text


def test_cuts_are_not_ruled_out_while_a_parameter_gets_no_gradient(tmp_path):
    trace = trained(tmp_path, "torch.randint(10, (512,))", "F.cross_entropy(x @ model.weight.T, y)")
    (ruled_out,) = [
        each["text"] for each in trace.to_dict()["health"]["advice"] if each["topic"] == "ruled out"
    ]
    assert "stale" in ruled_out and "cut" not in ruled_out and "unused" not in ruled_out


def test_a_short_run_has_no_trend(tmp_path):
    (loss,) = trained(tmp_path, "x.argmax(1)", steps=4).to_dict()["health"]["losses"]
    assert loss["trend"] == "unknown"


def test_the_loss_of_a_step_is_the_sum_of_its_passes(tmp_path):
    code = source("""
        weight = nn.Parameter(torch.ones(()))
        optimizer = torch.optim.SGD([weight], lr=0.01)
        for _ in range(3):
            optimizer.zero_grad()
            for part in (1.0, 2.0, 4.0):
                (part * weight).backward()
            optimizer.step()
    """)
    data = run(code, tmp_path).trace.to_dict()
    assert data["health"]["losses"][0]["first"] == data["history"]["loss"][0] == 7


def test_each_optimizer_has_an_objective_of_its_own(tmp_path):
    code = source("""
        up, down = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(()))
        first, second = torch.optim.SGD([down], lr=0.1), torch.optim.SGD([up], lr=0.1)
        for step in range(30):
            first.zero_grad()
            down.square().backward()
            first.step()
            second.zero_grad()
            (up.square() + step / 10).backward()
            second.step()
    """)
    losses = run(code, tmp_path).trace.to_dict()["health"]["losses"]
    assert [each["trend"] for each in losses] == ["falling", "rising"]
    assert math.isclose(losses[0]["first"], 1)


def test_a_late_spike_that_recovers_is_a_note_with_its_step_and_sample(tmp_path):
    code = source("""
        model = nn.Linear(8, 1)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
        for step in range(300):
            x = torch.randn(32, 8)
            y = x.sum(1, keepdim=True)
            if step == 203:
                x[5] *= 300
            optimizer.zero_grad()
            F.l1_loss(model(x), y).backward()
            optimizer.step()
    """)
    (finding,) = run(code, tmp_path).trace.findings
    assert (finding.kind, finding.severity, finding.step) == ("diverging", "note", 203)
    assert "sample 5 of `x`" in finding.notes[0]
