"""Programs in which the obvious edit would run and compute something else, or crash further on."""

import pytest
import torch

from tests.kinds.marked import quiet, source
from tests.kinds.programs import apply, run
from tests.kinds.test_sound_edits import START, training

WEIGHTS = "w = torch.ones(3, requires_grad=True)\nb = torch.zeros(1, requires_grad=True)\n"
FIT = "loss = (x @ w + b - 1).square().mean(); loss.backward(); "
REBIND = "with torch.no_grad():;     w = w - 0.1 * w.grad;     b = b - 0.1 * b.grad"
DEQUE = "from collections import deque\npast = deque([{}], maxlen=2)"
PENALTY = "size = net.weight.square().sum().item(); loss = net(x).square().mean() + "
STD = "std = nn.Parameter(torch.full((3,), {}))\noptimizer.add_param_group({{'params': [std]}})"
LAYERS = "layers = [{}]\ndef model(x):\n    for layer in layers:\n        x = layer(x)\n    return x"
HIDDEN = """class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.layers = nn.Linear(3, 1), None
        self.layers = [nn.Linear(3, 3), lambda h: h.tanh()]
    def forward(self, x):
        return self.head(self.layers[1](self.layers[0](x)))
model = Net()
optimizer = torch.optim.SGD(model.parameters(), 0.1)"""
CLOSURE = """optimizer = torch.optim.LBFGS(net.parameters(), 0.1, 4)
def closure():
    loss = (net(x) - x).square().mean()
    loss.backward()
    return loss
for _ in range(6):
    {}"""


def by_hand(body, above=""):
    lines = "".join(f"    {line}\n" for line in body.split("; "))
    return source(START, WEIGHTS + above, f"for _ in range(12):\n{lines}")


def logging(body):
    return training(f"out = net(x); loss = out.square().mean(); {body}", "log, outs = [], []").replace(
        "(6)", "(60)"
    )


def edits_for(code, folder):
    return [fix for fix in run(code, folder).alarms[0].fixes if fix.edits]


# Each program, with the line that it is meant to be the same as.
SAME = {
    "scores that are rebound": (
        "z = net(x) * 500; p = z.softmax(1); z = z.mean(); loss = (z - p.log().mean()) * 1e-3",
        "z = net(x) * 500; loss = (z.mean() - z.log_softmax(1).mean()) * 1e-3",
    ),
    "scores under the name of their sigmoid": (
        "z = net(x) * 500; z = torch.sigmoid(z); loss = -z.log().mean() * 1e-3",
        "loss = -F.logsigmoid(net(x) * 500).mean() * 1e-3",
    ),
    "random scores": (
        "e = (net(x) + torch.randn(5, 3) + 99).exp(); p = e / e.sum(1, keepdim=True); loss = p[:, 0].sum()",
        "loss = (net(x) + torch.randn(5, 3)).softmax(1)[:, 0].sum()",
    ),
    "a random selection": (
        "loss = net(x)[torch.rand(5) > 0.9].mean()",
        "h = net(x)[torch.rand(5) > 0.9]; loss = h.sum() / max(h.numel(), 1)",
    ),
    **{
        f"an alias: {alias}": (
            f"h = net(x).exp(); {alias}; h += 1; loss = h.sum() + kept[0].square().sum()",
            f"h = net(x).exp() + 1; {alias}; loss = h.sum() + kept[0].square().sum()",
        )
        for alias in ("kept = h", "kept = h[:, :1]", "kept = [h]")
    },
    "an alias in the caller": (
        "g = net(x).exp(); loss = shift(g).sum() + g.square().sum()",
        "g = net(x).exp() + 1; loss = g.sum() + g.square().sum()",
    ),
}
CURED = {
    "updates with a computation after them": by_hand(
        FIT + "w -= 0.1 * w.grad; b -= 0.1 * b.grad; w.grad.zero_(); b.grad.zero_(); h = x @ w; h += 1"
    ),
    "rounding below 0": training("loss = (net(x).square() * (x > 0) - 1e-8).sqrt().mean()"),
    "a branch that is not picked": training("h = net(x); loss = torch.where(h > 0, h.sqrt(), h).mean()"),
    "a state in a deque": training(
        "h = (net(x) + past[-1]).tanh(); past.append(h); loss = h.sum()", DEQUE.format("x")
    ),
    "pairs in a deque": training(
        "h = (net(x) + past[-1][0]).tanh(); past.append((h, 1)); loss = h.sum()", DEQUE.format("(x, 0)")
    ),
    "a state read back from a deque": training(
        "past.append((net(x) + past[-1]).tanh()); loss = past[-1].sum()", DEQUE.format("x")
    ),
    "a lambda among hidden layers": training("loss = model(x).square().mean()", HIDDEN),
    "a softmax among layers": training(
        "loss = F.cross_entropy(model(x), labels)", LAYERS.format("net, nn.Softmax(1)")
    ),
    "probabilities that are drawn from": training(
        "p = net(x).softmax(1); loss = F.cross_entropy(p, labels); torch.multinomial(p, 1)"
    ),
    "probabilities that are used after training": training(
        "loss = F.cross_entropy(model(x), labels)", "model = nn.Sequential(net, nn.Softmax(1))"
    )
    + "torch.multinomial(model(x), 1)\n",
    "a number that is also stored": training(
        PENALTY + "size; round(size, 2); sizes.append(size)", "import json\nsizes = []"
    )
    + "json.dumps(sizes)\n",
    "a closure": source(START, CLOSURE.format("optimizer.step(closure)")),
    "a closure, cleared outside": source(
        START, CLOSURE.format("optimizer.zero_grad()\n    optimizer.step(closure=closure)")
    ),
    "the log of a spread": training("loss = -(net(x) * torch.tensor([0, 1, 1])).std(0).log().mean()"),
    "graphs in a tuple": logging("log.append((out, loss))"),
    "graphs in a dict": logging("log.append({'out': out, 'loss': loss, 'n': 1})"),
    "graphs in two lists": logging("log.append(loss); outs.append(out)"),
    "graphs in a joined list": logging("log += [loss]"),
    "graphs in a named list": logging("parts = [out, loss]; log.append(parts)"),
}
NOT_EDITED = {
    "an exp that is used twice": training(
        "e = torch.exp(net(x) * 200); loss = (e / e.sum(1, keepdim=True))[0, 0] + e.mean()"
    ),
    "an exp whose scores are rebound": training(
        "z = net(x) * 200; e = torch.exp(z); z = z * 0; loss = torch.log(e.sum(1)).mean()"
    ),
    "a write in the forward pass": by_hand("w *= 2; " + FIT + "w.grad = b.grad = None"),
    "a mask in the forward pass": training("net.weight *= x[:3] > 0; loss = net(x).square().mean()"),
    "an update with its own forward pass": by_hand("w -= 0.1 * torch.autograd.grad((x @ w).sum(), w)[0]"),
    "an update that calls one": by_hand(
        "w -= 0.1 * slope()", "def slope():\n    return torch.autograd.grad((x @ w).sum(), w)[0]"
    ),
    **{
        f"values far outside the domain of {call}": training(f"loss = (net(x) * 5).{call}.mean()")
        for call in ("log()", "sqrt()", "pow(1.5)", "acos()", "sqrt().nan_to_num(5)")
    },
    "small values, half of them negative": training("loss = (net(x) * 1e-4).sqrt().mean()"),
    "a function among layers": training(
        "loss = model(x).sum()", LAYERS.format("net, lambda h: h - 100, F.relu")
    ),
    "one call for several losses": training(
        "loss = sum(f(net(x), y) for f, y in [(nn.MSELoss(), x), (nn.NLLLoss(), labels)])"
    ),
    "a number that goes through math": training(PENALTY + "math.sqrt(size)", "import math"),
    "a negative divisor": training("loss = (net(x) / torch.tensor([-1e-8, 0, 1])).mean()"),
    **{
        f"a learned std of {start}": training(
            "loss = (net(x).square() / std**2 + std.log()).mean()", STD.format(start)
        )
        for start in (-0.5, 0.0)
    },
}


@pytest.mark.parametrize(("body", "meant"), SAME.values(), ids=SAME)
def test_a_safe_edit_gives_the_results_that_were_meant(body, meant, tmp_path):
    code = training(body, "def shift(h):\n    h += 1\n    return h")
    fixes = [fix for fix in edits_for(code, tmp_path) if fix.safety == "safe"]
    expected = run(training(meant), tmp_path, traced=False).variables["net"].weight
    assert fixes
    for fix in fixes:
        torch.testing.assert_close(
            run(apply(fix, code), tmp_path, traced=False).variables["net"].weight, expected
        )


@pytest.mark.parametrize("code", CURED.values(), ids=CURED)
def test_every_edit_runs_and_cures(code, tmp_path):
    fixes = edits_for(code, tmp_path)
    assert fixes
    for fix in fixes:
        quiet(apply(fix, code), tmp_path)


@pytest.mark.parametrize("code", NOT_EDITED.values(), ids=NOT_EDITED)
def test_no_edit_is_offered_where_it_would_be_wrong(code, tmp_path):
    assert edits_for(code, tmp_path) == []


@pytest.mark.parametrize(
    "update",
    [
        REBIND,
        REBIND + "; w.grad = None; b.grad = None",
        REBIND + ";     w.grad.zero_();     b.grad.zero_()",
        "w = w - 0.1 * w.grad; b = b - 0.1 * b.grad",
    ],
)
def test_an_update_by_rebinding_is_made_in_place(update, tmp_path):
    code = by_hand(FIT + update)
    meant = by_hand(FIT + "w.data -= 0.1 * w.grad; b.data -= 0.1 * b.grad; w.grad = b.grad = None")
    (fix,) = edits_for(code, tmp_path)
    assert run(apply(fix, code), tmp_path).variables["w"].equal(run(meant, tmp_path).variables["w"])


def test_rebinding_is_not_blamed_for_another_error(tmp_path):
    result = run(by_hand(FIT + REBIND + "; w.requires_grad_(); b.requires_grad_(); None.shape"), tmp_path)
    assert result.alarms == []


@pytest.mark.parametrize(
    ("loss", "snapshot"),
    [
        ("(net.weight.tanh() - old).square().sum()", "net.weight.tanh()"),
        ("F.mse_loss(net(x), old)", "net(x)"),
        ("F.mse_loss(net(x), old)", "nn.Linear(3, 3)(x)"),
        ("((net(x).log_softmax(1) - old).exp() * x).mean()", "net(x).log_softmax(1)"),
        ("(net(x).softmax(1) / old * x).mean()", "net(x).softmax(1)"),
        ("net(x + old).square().mean()", "net.bias * torch.randn(3)"),
    ],
)
def test_a_snapshot_is_not_computed_in_every_step(loss, snapshot, tmp_path):
    code = training(f"loss = net(x).sum() + {loss}", f"old = {snapshot}")
    assert [fix.title for fix in edits_for(code, tmp_path)] == ["Detach `old` once, where it is made"]
