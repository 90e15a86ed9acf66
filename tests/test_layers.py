"""The numbers of the Gradients view: each layer's readings, and each objective's curve."""

import math
from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gradviz
from gradviz.analysis.history import HistoryKeeper
from gradviz.capture.measure import numbers
from gradviz.capture.probes import units
from gradviz.model import storage
from gradviz.model.facts import BackwardPass
from gradviz.model.history import thinned
from gradviz.model.records import Leaf, Site
from gradviz.model.training import LayerOutput


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def train(model, loss_of, steps=2, rate=0.1, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    with gradviz.trace(**options) as trace:
        for step in range(steps):
            loss = loss_of(step)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    assert trace.to_dict()["fault"] is None
    return trace


def at(trace, step):
    return {row["layer"]: row for row in trace.layers() if row["step"] == step}


def rms(tensor):
    return pytest.approx(tensor.square().mean().sqrt().item(), rel=5e-3)


@pytest.mark.parametrize("reads_at_once", [True, False], ids=["cpu", "as on a device"])
def test_a_row_has_what_one_would_measure_by_hand(reads_at_once, monkeypatch, tmp_path):
    monkeypatch.setattr(numbers, "reads_at_once", lambda tensor: reads_at_once)
    model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(inplace=True), nn.Linear(16, 8), nn.Tanh())
    x = torch.randn(32, 4)
    with torch.no_grad():
        model[0].bias.copy_(torch.tensor([-99.0] * 4 + [1.0] * 12))
        model[2].bias[:3] = 50
        hidden, before, loss = model[0](x), model[0].weight.clone(), model(x).square().mean().item()
    trace = train(model, lambda _: model(x).square().mean(), steps=1)

    gradient = math.hypot(*(each.grad.norm() for each in model[0].parameters()))
    first, second = trace.layers()
    assert first == {
        "step": 0,
        "layer": "model[0]",
        "parameters": 80,
        "objective": "loss",
        "gradient_norm": pytest.approx(gradient, rel=6e-6),
        "update_ratio": pytest.approx(((model[0].weight - before).norm() / before.norm()).item(), rel=1e-3),
        "activation_scale": rms(hidden),
        "dead_share": 4 / 16,
        "loss": pytest.approx(loss, rel=6e-6),
        "learning_rate": 0.1,
        "nonfinite": False,
    }
    assert second["dead_share"] == 3 / 8
    trace.save(tmp_path / "run.gradtrace")
    assert gradviz.load(tmp_path / "run.gradtrace").layers() == [first, second]


def test_every_layer_of_a_deep_model_is_kept_with_its_units():
    model = nn.Sequential(*(part for _ in range(60) for part in (nn.Linear(8, 8), nn.ReLU())))
    rows = at(train(model, lambda _: model(torch.randn(16, 8)).sum(), steps=1), 0)
    assert list(rows) == [f"model[{index}]" for index in range(0, 120, 2)]
    assert all(row["dead_share"] is not None for row in rows.values())


class WrittenOutGELU(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.04 * x**3)))


@pytest.mark.parametrize("gelu", [nn.GELU, WrittenOutGELU])
def test_only_the_units_below_a_gelu_are_dead(gelu):
    model = nn.Sequential(nn.Linear(4, 8), gelu())
    model[0].bias.data = torch.tensor([-20.0] * 2 + [20.0] * 6)
    assert at(train(model, lambda _: model(torch.randn(16, 4)).mean()), 0)["model[0]"]["dead_share"] == 2 / 8


def test_tied_unused_and_penalised_weights():
    model = nn.ModuleDict({"table": nn.Embedding(9, 4), "head": nn.Linear(4, 9, bias=False)})
    model.head.weight, model["spare"] = model.table.weight, nn.Linear(2, 2)
    tokens, anchor = torch.arange(5), torch.full((9, 4), 100.0)
    looked_up = model.table(tokens).detach()
    scores = model.head(looked_up).detach()

    def loss_of(_):
        return model.head(model.table(tokens)).mean() + (model.table.weight - anchor).mean()

    rows = at(train(model, loss_of), 0)
    table, head, spare = (rows[f"model.{name}"] for name in ("table", "head", "spare"))
    assert (table["activation_scale"], head["activation_scale"]) == (rms(looked_up), rms(scores))
    assert table["gradient_norm"] == head["gradient_norm"] > 0
    assert spare["gradient_norm"] is spare["update_ratio"] is None


def test_activations_are_measured_only_in_close_steps(monkeypatch):
    model, seen, note = nn.Linear(2, 2), set(), units.Units.note
    monkeypatch.setattr(units.Units, "note", lambda *args: seen.add(args[1].step) or note(*args))
    history = train(model, lambda _: model(torch.ones(3, 2)).mean(), steps=40).to_dict()["history"]
    assert history["activation_steps"] == sorted(seen) == [0, 1, 2, 8, 9, 32, 33]


def train_a_gan():
    maker, critic = nn.Linear(2, 2), nn.Linear(2, 1)
    for_maker, for_critic = (
        torch.optim.SGD(maker.parameters(), 0.1),
        torch.optim.SGD(critic.parameters(), 0.3),
    )
    expected = []
    with gradviz.trace() as trace:
        for _ in range(4):
            fake = maker(torch.randn(8, 2))
            judged = F.softplus(critic(fake.detach())).mean()
            for_critic.zero_grad()
            judged.backward()
            norm = math.hypot(*(each.grad.norm().item() for each in critic.parameters()))
            for_critic.step()
            fooled = F.softplus(-critic(fake)).mean()
            for_maker.zero_grad()
            fooled.backward()
            for_maker.step()
            expected.append((judged.item(), fooled.item(), norm))
    return trace, expected


def test_a_gan_has_two_curves_and_its_critic_keeps_its_own_gradient():
    trace, expected = train_a_gan()
    one, other = trace.to_dict()["history"]["objectives"]
    norms = [row["gradient_norm"] for row in trace.layers() if row["layer"] == "critic"]
    for found, wanted in zip((one["loss"], other["loss"], norms), zip(*expected, strict=True), strict=True):
        assert found == pytest.approx(wanted, rel=6e-6)
    assert [(row["objective"], row["learning_rate"]) for row in at(trace, 3).values()] == [
        ("fooled", 0.1),
        ("judged", 0.3),
    ]


def test_thinning_keeps_a_spike_the_first_nan_and_every_layer():
    model = nn.Linear(2, 1)

    def loss_of(step):
        return (model(torch.ones(2)).square().sum() + 1) * {333: 50, 601: math.nan}.get(step, 1)

    trace = train(model, loss_of, steps=610, rate=1e-4)
    whole = storage.decode(storage.encode(trace.to_dict())).history
    thin = thinned(whole, 8, digits=2)
    for history in (whole, thin):
        ((objective,), (layer,)) = history.objectives, history.layers
        curve = dict(zip(objective.steps, objective.loss, strict=True))
        assert objective.spikes == (333,) and curve[333] > 20 * curve[0]
        assert objective.steps[objective.loss.index("nonfinite")] == 601
        assert history.steps[history.loss.index("nonfinite")] == 601
        assert len(layer.gradient_norm) == len(history.steps) and any(layer.update_ratio)
        assert len(layer.activation_scale) == len(history.activation_steps)
    assert len(thin.steps) <= 11 and len(thin.activation_steps) <= 4
    last = trace.layers()[-1]
    assert last["nonfinite"] and math.isnan(last["gradient_norm"])


def test_a_deep_trace_gives_each_term_a_column():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))

    def loss_of(_):
        fit = model(torch.ones(4, 2)).square().mean()
        decay = 0.5 * model[1].weight.abs().sum()
        return fit + decay

    rows = train(model, loss_of, steps=3, rate=1e-3, deep=True).layers()
    given = {row["layer"]: row["gradient_from decay"] for row in rows if row["gradient_from fit"]}
    assert given == {"model[0]": None, "model[1]": pytest.approx(0.5 * math.sqrt(2))}


@pytest.mark.parametrize(("count", "most"), [(2, 240), (1400, 48)])
def test_a_million_steps_leave_a_bounded_history_that_spans_them(count, most):
    keeper, site = HistoryKeeper(), Site()
    gradients = {Leaf(True, 1, index, f"w{index}"): 1.0 for index in range(count)}
    for step in range(0, 10**6, 512):
        keeper.observe(LayerOutput(site, None, next(iter(gradients)), step, 1.0))
        fact = BackwardPass(
            site=site, step=step, roots=(), accumulates=True, retained=False, gradients=gradients
        )
        keeper.observe(fact)
    history = keeper.history([])
    assert len(history.layers) == count
    assert most // 3 <= len(history.steps) <= most and len(history.activation_steps) == 16
    for steps in (history.steps, history.activation_steps):
        assert (steps[0], steps[-1]) == (0, step)
        assert max(b - a for a, b in pairwise(steps)) < 150_000


def test_a_trace_of_format_1_has_rows(request):
    rows = gradviz.load(request.path.parent / "samples" / "format-1.gradtrace").layers()
    assert rows[0]["gradient_norm"] > 0 and rows[0]["loss"] > 0 and rows[0]["activation_scale"] is None
