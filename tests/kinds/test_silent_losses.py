"""Losses and updates that raise nothing and teach nothing, beside the healthy code that resembles them."""

import pytest

from gradviz.kinds.graph_cut import cuts, dead_terms
from tests.kinds.marked import diagnosed, quiet, source


def training(*lines):
    body = "".join(f"\n    {line}" for line in lines)
    return source(
        "net, other = nn.Linear(4, 1), nn.Linear(4, 1)",
        "opt = torch.optim.SGD([*net.parameters(), *other.parameters()], 0.01)",
        "for i in range(12):\n    x, y = torch.randn(8, 4), torch.randn(8)"
        f"{body}\n    opt.zero_grad()\n    loss.backward()\n    opt.step()",
    )


EVALUATION = ["with torch.no_grad():", "    error = F.l1_loss(net(x), y)"]
BROADCASTS = [
    [*EVALUATION, "loss = F.mse_loss(net(x), y)  # culprit"],
    ["loss = F.mse_loss(net(x), y)  # culprit", "if i == 9:", *(f"    {line}" for line in EVALUATION)],
    ["loss = net(x).square().mean()", EVALUATION[0], f"{EVALUATION[1]}  # culprit"],
    ["loss = (net(x) - (y[:, None] + x[:, 0])).square().mean()  # culprit"],
    ["loss = ((net(x) - y) ** 2).mean().sqrt()  # culprit"],
    ["loss = torch.norm(net(x) - y)  # culprit"],
    ["target = y.unsqueeze(1) + x[:, 0]  # culprit", "loss = F.mse_loss(net(x).squeeze(1), target)"],
    ["gap = net(x) - y  # culprit", "loss = torch.where(gap.abs() < 1, gap**2, gap.abs()).mean()"],
    ["loss = -(F.logsigmoid(net(x)).squeeze(1) * y.unsqueeze(1)).mean()  # culprit"],
    ["target = y + 0.9 * x[:, :1]  # culprit", "loss = F.smooth_l1_loss(net(x), target)"],
    ["loss = ((net(x) - y) / (1 + y.abs())).cosh().log().sum()  # culprit"],
]
PAIRS = [
    ["loss = F.relu(1 - net(x) + net(x - 1).view(-1)).mean()"],
    ["scores = net(x).squeeze(1)", "loss = F.softplus(scores[:, None] - other(x).squeeze(1)).mean()"],
    ["scores = net(x)", "loss = (scores - scores.squeeze(1)).abs().neg().exp().mean()"],
    ["loss = (F.softplus(net(x) - y) * (y[:, None] > y[None])).mean()"],
    ["loss = (net(x) - y).logsumexp(1).square().mean()"],
    ["loss = (x.square().sum(1, keepdim=True) + net(x).squeeze(1) - x @ x.T).square().mean()"],
]


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("lines", BROADCASTS)
def test_a_broadcast_behind_other_operations(lines, tmp_path):
    diagnosed(training(*lines), tmp_path, "loss-misuse", is_edited=True)


@pytest.mark.parametrize(
    "loss",
    [
        "-Normal(net(x), 1.0).log_prob(y).mean()",
        "((net(x) - y) ** 2).sum(1).mean()",
        "F.gaussian_nll_loss(net(x), y, torch.ones(8, 1))",
    ],
)
def test_a_broadcast_that_a_squeeze_would_break_gets_no_edit(loss, tmp_path):
    diagnosed(training(f"loss = {loss}  # culprit"), tmp_path, "loss-misuse", is_edited=False)


@pytest.mark.parametrize("lines", PAIRS)
def test_pairs_that_are_meant(lines, tmp_path):
    quiet(training(*lines), tmp_path)


DRAW = "belief = Normal(net(x), 1.0)"
FIT = "(other(x * z).squeeze(1) - y).square()"


@pytest.mark.parametrize(
    "rest", ["+ belief.loc.square().mean()", "- belief.loc.cos().mean()", "+ belief.log_prob(z).mean()"]
)
@pytest.mark.parametrize("fit", [FIT, "-Normal(other(x * z).squeeze(1), 1.0).log_prob(y)"])
def test_a_draw_that_needs_a_path(fit, rest, tmp_path):
    code = training(DRAW, "z = belief.sample()  # culprit", f"loss = {fit}.mean() {rest}")
    assert "net.weight" in diagnosed(code, tmp_path, "graph-cut", is_edited=True).names


@pytest.mark.parametrize(
    "lines",
    [
        [f"cost = {FIT}", "loss = cost.mean() + (belief.log_prob(z).squeeze(1) * cost.detach()).mean()"],
        ["loss = belief.log_prob(z).sum() * (z.squeeze(1) - y).square().mean()"],
        ["loss = belief.log_prob(z).sum() * float(z.numpy().mean()) + other(x * z).square().mean()"],
        ["loss = (-0.5 * (z - belief.loc).square().squeeze(1) * y).mean()"],
        ["loss = torch.dot(belief.log_prob(z).squeeze(1), z.squeeze(1).square())"],
        [
            "dream = Normal(other(x), 1.0).sample()",
            f"loss = {FIT}.mean() - Normal(net(x * dream), 1.0).log_prob(y[:, None]).mean()",
        ],
        ["z = z.detach()", f"loss = {FIT}.mean() + belief.loc.square().mean()"],
        ["loss = (net(x * z).squeeze(1) - y).square().mean() + belief.loc.square().mean()"],
    ],
)
def test_a_draw_that_needs_none(lines, tmp_path):
    quiet(training(DRAW, "z = belief.sample()", *lines), tmp_path)


@pytest.mark.parametrize(
    "prior",
    ["torch.distributions.Uniform(-9.0, 9.0).log_prob(net.bias).sum()", "(net.bias < 9).float().log().sum()"],
)
def test_a_flat_prior_is_constant_by_nature(prior, tmp_path):
    quiet(training(f"loss = net(x).square().mean() - {prior}"), tmp_path)


SETUP = "net = nn.Linear(4, 1)\nopt = torch.optim.SGD(net.parameters(), 0.01)"


@pytest.mark.parametrize(
    ("clear", "restore"),
    [("opt.zero_grad()", "each.grad = kept"), ("opt.zero_grad(set_to_none=False)", "each.grad.add_(kept)")],
)
def test_gradients_that_are_put_back_are_not_lost(clear, restore, tmp_path):
    loop = f"""
        for i in range(40):
            net(torch.randn(8, 4)).square().mean().backward()
            aside = [each.grad.clone() for each in net.parameters()]
            {clear}
            for each, kept in zip(net.parameters(), aside):
                {restore}
            opt.step()
            {clear}"""
    quiet(source(SETUP, loop), tmp_path)


@pytest.mark.parametrize("forgotten", ["pass", "loss.backward"])
def test_a_hand_written_loss_that_is_never_sent_backward(forgotten, tmp_path):
    loop = f"""
        for i in range(5):
            loss = net(torch.randn(8, 4)).square().mean()
            opt.zero_grad()
            {forgotten}
            opt.step()  # culprit"""
    assert "loss" in diagnosed(source(SETUP, loop), tmp_path, "not-updated", is_edited=True).names


def test_a_model_that_is_loaded_in_eval_mode_and_never_stepped(tmp_path):
    loop = """
        net.eval()
        for i in range(8):
            opt.zero_grad()  # culprit
            net(torch.randn(8, 4{})).square().mean().backward()"""
    diagnosed(source(SETUP, loop.format("")), tmp_path, "not-updated")
    quiet(source(SETUP, loop.format(", requires_grad=True")), tmp_path)


def test_gradients_that_are_zeroed_in_place_are_lost_though_put_back(tmp_path):
    loop = """
        for i in range(8):
            net(torch.randn(8, 4)).square().mean().backward()
            aside = [each.grad for each in net.parameters()]
            opt.zero_grad(set_to_none=False)  # culprit
            for each, kept in zip(net.parameters(), aside):
                each.grad = kept
            opt.step()"""
    diagnosed(source(SETUP, loop), tmp_path, "not-updated")


def narrow(dtype, rate):
    return source(f"""
        net = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 1)).to(torch.{dtype})
        opt = torch.optim.Adam(net.parameters(), {rate})
        for i in range(20):
            opt.zero_grad()
            (net(torch.randn(8, 4).to(torch.{dtype})) - 1).square().mean().backward()
            opt.step()  # culprit""")


def test_updates_that_round_away_show_the_gap(tmp_path):
    finding = diagnosed(narrow("bfloat16", 1e-3), tmp_path, "not-updated")
    assert "net[1].weight" in finding.names
    assert "numbers near 1 are 0.007812 apart, and the learning rate is 0.001" in finding.notes[-1]


@pytest.mark.parametrize(("dtype", "rate"), [("bfloat16", 3e-2), ("float32", 1e-3)])
def test_updates_that_show_are_quiet(dtype, rate, tmp_path):
    quiet(narrow(dtype, rate), tmp_path)


def test_a_long_loop_that_adds_constants_is_searched_a_few_times(tmp_path, monkeypatch):
    searches, behind = [], cuts.behind
    monkeypatch.setattr(cuts, "behind", lambda *given: searches.append(1) or behind(*given))
    loop = """
        speed, time = torch.ones(2, requires_grad=True), torch.zeros(2)
        shown, place = speed.detach(), speed
        for i in range(300):
            time = time + 0.1
            place = place + time
        place.sum().backward()"""
    quiet(source(loop), tmp_path)
    assert 0 < len(searches) <= 2 * dead_terms.MAX_SEARCHES
