"""Each experiment finds its fault in many forms, and leaves the deliberate look-alikes alone."""

import pytest

from tests.deep.programs import ALTERED, blind_spots, few_steps, program, remarks, traced, verdict
from tests.kinds.programs import apply, assert_diagnosed, case, cases, run


@pytest.mark.parametrize(
    "each", [*cases(deep=True), case("pgd_adversarial_training")], ids=lambda each: each.name
)
def test_case(each, tmp_path):
    with few_steps():
        result = run(each.code, tmp_path, deep=True)
    assert_diagnosed(each, result)
    assert "bit for bit" in remarks(result, "replayed")[0]
    assert not [spot for spot in blind_spots(result) if "replay" in spot or "failed" in spot]
    with few_steps():
        assert result.outcome == run(each.code, tmp_path, traced=False).outcome


def test_the_fix_of_a_derivative_cures_it(tmp_path):
    code = case("cooling_pinn_derivative_without_graph").code
    with few_steps():
        (finding,) = run(code, tmp_path, deep=True).alarms
    with few_steps():
        result = run(apply(finding.fixes[0], code), tmp_path, deep=True)
    assert remarks(result, "replayed") and not result.alarms


FUNCTION = """
class Op(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = {forward}
        ctx.save_for_backward(x, y)
        return y

    @staticmethod
    def backward(ctx, g):
        x, y = ctx.saved_tensors
        return {backward}

first, last = nn.Linear(4, 6), nn.Linear(6, 1)
optimizer = torch.optim.SGD([*first.parameters(), *last.parameters()], 0.01)
for step in range(3):
    optimizer.zero_grad()
    h = first(torch.randn(8, 4))
    last(Op.apply(h) + h).square().mean().backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("forward", "backward", "severity"),
    [
        ("x * x.sigmoid()", "g * (x.sigmoid() + y * (1 - x.sigmoid()))", None),
        ("x * x.sigmoid()", "g * x.sigmoid()", "warning"),
        ("x * x", "g * x", "warning"),
        ("x.float().softmax(-1)", "y * (g - (g * y).sum(-1, keepdim=True))", None),
        ("x.softmax(-1)", "g * y * (1 - y)", "warning"),
        ("x.relu()", "g * (x > 0)", None),
        ("x.relu()", "g * (g > 0)", "note"),
        ("x.relu() ** 2", "g * x.relu()", "warning"),
        ("x.tanh()", "g", "note"),
        ("x.clamp(-0.3, 0.3)", "g", "note"),
        ("x.exp()", "g * x.clamp(max=0).exp()", "note"),
        ("x.tanh()", "None", "note"),
        ("x.sign() * x.abs().mean()", "g", None),
        ("(x > 0).float() * x.abs().mean()", "g * 0.5", None),
        ("x.view_as(x)", "-0.3 * g", None),
        ("x.half().float()", "g", None),
        ("F.dropout(x, 0.5)", "g * (y != 0) * 2", None),
    ],
)
def test_custom_function(forward, backward, severity, tmp_path):
    result = traced(tmp_path, FUNCTION.format(forward=forward, backward=backward))
    assert verdict(result, "wrong-gradient") == ([(severity, "Op.apply(h)")] if severity else [])
    assert not [spot for spot in blind_spots(result) if "`Op`" in spot or "replay" in spot]


NUMPY = "torch.from_numpy(np.{})"


@pytest.mark.parametrize(
    ("forward", "backward", "severity"),
    [
        ("sin(2 * x.numpy())", "2 * g * (2 * x).cos()", None),
        ("sin(2 * x.numpy())", "g * (2 * x).cos()", "warning"),
        ("tanh(x.numpy().astype('f'))", "g * (1 - y * y)", None),
        ("tanh(x.numpy().astype('f'))", "g * (1 - y)", "warning"),
        ("dot(x.numpy(), np.eye(6, dtype='f')) ** 3", "g * x**2", "warning"),
        ("maximum(x.numpy(), 0)", "g * (x > 0)", None),
        ("sign(x.numpy()) * abs(x.numpy()).mean()", "g * (1 - x.tanh() ** 2)", None),
    ],
)
def test_a_function_that_computes_in_numpy(forward, backward, severity, tmp_path):
    result = traced(tmp_path, FUNCTION.format(forward=NUMPY.format(forward), backward=backward))
    assert verdict(result, "wrong-gradient") == ([(severity, "Op.apply(h)")] if severity else [])
    assert not [spot for spot in blind_spots(result) if "`Op`" in spot]


def test_a_forward_that_is_called_again_changes_nothing_of_the_users(tmp_path):
    forward = (
        "(calls.append(x), setattr(Op, 'last', x), total.add_(1), np.random.rand(), next(ticks), {})[-1]"
    )
    code = (
        "np.random.seed(0); calls, total, ticks = [], torch.zeros(()), iter(range(10**6))",
        FUNCTION.format(forward=forward.format(NUMPY.format("square(x.numpy())")), backward="g * x"),
        "state = torch.tensor([len(calls), Op.last is calls[-1], np.random.rand(), next(ticks)])",
    )
    result = traced(tmp_path, *code)
    assert verdict(result, "wrong-gradient") == [("warning", "Op.apply(h)")]
    assert result.outcome == run(program(*code), tmp_path, traced=False).outcome


@pytest.mark.parametrize(
    ("factor", "reason"),
    [("np.random.rand()", "gave other results"), ("next(stream)", "uses a `generator`")],
)
def test_a_forward_that_cannot_be_repeated_is_a_blind_spot(factor, reason, tmp_path):
    code = FUNCTION.format(forward=NUMPY.format(f"sin(x.numpy()) * {factor}"), backward="g * x")
    result = traced(tmp_path, "np.random.seed(0); stream = (2 for _ in range(3))", code)
    assert verdict(result, "wrong-gradient") == []
    assert any("`Op` was not tested" in spot and reason in spot for spot in blind_spots(result))


@pytest.mark.parametrize(("kept", "expected"), [("ctx", []), ("Sine", [("warning", "Sine.apply(h)")])])
def test_a_function_that_is_right_only_on_the_call_that_backward_reaches_first(kept, expected, tmp_path):
    function = f"""
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            {kept}.slope = x.cos()
            return x.sin()

        @staticmethod
        def backward(ctx, g):
            return g * {kept}.slope
    """
    result = traced(tmp_path, function, ALTERED.format("for _ in range(3): h = Sine.apply(h)"))
    assert verdict(result, "wrong-gradient") == expected


HOOK, ONCE = "h.register_hook(lambda g: {})", "step or {}"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (HOOK.format("g.flip(1)"), ("warning", "g.flip(1)")),
        (HOOK.format("seen.update(size=g.abs_().mean().item())"), ("warning", "g.abs_()")),
        (HOOK.format("g @ second.weight.detach()"), ("note", "g @ second.weight.detach()")),
        (ONCE.format("second.weight.register_hook(lambda g: g.t() * 1)"), ("warning", "g.t() * 1")),
        (
            ONCE.format("second.register_full_backward_hook(lambda _, g, __: (g[0].roll(1, 1),))"),
            ("warning", "g[0].roll(1, 1)"),
        ),
        (
            ONCE.format("last.register_full_backward_pre_hook(lambda _, g: (0.1 - g[0],))"),
            ("warning", "0.1 - g[0]"),
        ),
        (HOOK.format("seen.update(g=g.clone())"), None),
        (HOOK.format("g.clamp_(-0.01, 0.01)"), None),
        (HOOK.format("g / max(1e-3, g.norm().item())"), None),
        (HOOK.format("-0.3 * g"), None),
        (HOOK.format("g * mask"), None),
        (HOOK.format("g + torch.randn_like(g)"), None),
        (HOOK.format("g - g.mean(1, True)"), None),
        ("[" + HOOK.format("g.flip(1)") + " for _ in range(2)]", None),
        ("h.data = F.normalize(h.data)", ("warning", "h.data")),
        ("h.data /= h.data.std()", ("warning", "h.data /= h.data.std()")),
        ("with torch.no_grad(): h.tanh_()", ("warning", "h.tanh_()")),
        ("h = h * h.detach(); h.data.mul_(3)", ("warning", "h.data.mul_(3)")),
        ("h.data.mul_(mask)", ("note", "h.data.mul_(mask)")),
        ("h.data.sub_(h.data.max())", ("note", "h.data.sub_(h.data.max())")),
        ("h.data = h.data.sign()", None),
        ("h.data.mul_(4).round_().div_(4)", None),
        ("h.data.clamp_(-0.2, 0.2)", None),
        ("h.data = second.weight.data[torch.cdist(h.data, second.weight.data).argmin(1)]", None),
        ("h = h + (h.sign() - h).detach(); h.data.add_(torch.randn(8, 6))", None),
        ("second.weight.data.mul_(0.9)", None),
    ],
)
def test_hooks_and_writes_that_change_the_gradient(line, expected, tmp_path):
    result = traced(tmp_path, ALTERED.format(line))
    assert verdict(result, "wrong-gradient") == ([expected] if expected else [])
    assert not [spot for spot in blind_spots(result) if "replay" in spot]
    assert result.outcome == run(program(ALTERED.format(line)), tmp_path, traced=False).outcome
    for finding in result.alarms:
        assert "of the loss in float64" in finding.notes[0] and "all of the difference" in finding.notes[0]


CLASSIFIER = """
layers = nn.ModuleDict({{"a": nn.Linear(4, 8), "out": nn.Linear(8, 3), "f": {layer}}})
a, out, f = layers.values()
optimizer = torch.optim.SGD(layers.parameters(), 0.01)
X, Y = torch.randn(36, 5, 4), torch.randint(3, (36,))
for x, y in {batches}:
    optimizer.zero_grad()
    h = a(x)
    mixed = {body}
    F.cross_entropy(out(mixed), y).backward()
    optimizer.step()
"""
LOADER = "DataLoader(TensorDataset(X, Y), 12, shuffle=True)"
PICKED = "((X[rows], Y[rows]) for rows in torch.randperm(36).split(12))"
SLICED = "zip(X.split(12), Y.split(12))"
ENCODER = "nn.TransformerEncoderLayer(8, 2, 8{})"


@pytest.mark.parametrize(
    ("layer", "body", "batches", "expected"),
    [
        ("nn.LSTM(8, 8)", "f(h)[0][:, -1]", LOADER, ("warning", "f(h)")),
        ("nn.LSTM(8, 8)", "f(h)[0].mean(1)", SLICED, ("warning", "f(h)")),
        ("nn.LSTM(8, 8, batch_first=True)", "f(h)[0][:, -1]", SLICED, None),
        ("nn.LSTM(8, 8)", "f(h.transpose(0, 1))[0][-1]", PICKED, None),
        ("nn.GRU(8, 8)", "f(h.view(5, 12, 8))[0][-1]", PICKED, ("warning", "h.view(5, 12, 8)")),
        (ENCODER.format(""), "f(h).mean(1)", PICKED, ("warning", "f(h)")),
        (ENCODER.format(", batch_first=True"), "f(h).mean(1)", LOADER, None),
        (ENCODER.format(""), "f(h.mean(1))", LOADER, ("note", "f(h.mean(1))")),
        (
            ENCODER.format(""),
            "f(f(h.transpose(0, 1)).transpose(0, 1)).mean(1)",
            LOADER,
            ("note", "f(f(h.transpose(0, 1)).transpose(0, 1))"),
        ),
        (
            ENCODER.format(", batch_first=True"),
            "f(h.transpose(0, 1))[0]",
            LOADER,
            ("warning", "f(h.transpose(0, 1))"),
        ),
        ("nn.BatchNorm1d(5)", "f(h).mean(1)", LOADER, None),
        (
            "nn.BatchNorm1d(5)",
            "F.normalize(f(h), dim=0).mean(1)",
            LOADER,
            ("warning", "F.normalize(f(h), dim=0)"),
        ),
        ("nn.Identity()", "(h - h.mean(0)).amax(1)", LOADER, ("note", "h.mean(0)")),
        ("nn.Identity()", "h.view(4, 3, -1).view(12, 5, 8).sum(1)", LOADER, None),
        ("nn.Identity()", "(0.7 * h + 0.3 * h.roll(1, 0)).sum(1)", LOADER, None),
    ],
)
def test_samples_that_mix(layer, body, batches, expected, tmp_path):
    result = traced(tmp_path, CLASSIFIER.format(layer=layer, body=body, batches=batches))
    assert verdict(result, "batch-mixing") == ([expected] if expected else [])
    assert not [spot for spot in blind_spots(result) if "mixing" in spot]


LANGUAGE_MODEL = """
layers = nn.ModuleDict({{"table": nn.Embedding(11, 16), "out": nn.Linear(16, 11), "f": {layer}}})
table, out, f = layers.values()
optimizer = torch.optim.SGD(layers.parameters(), 0.01)
def attend(h, hide):
    scores = h @ h.mT / 16
    return hide(scores) @ h
def routed(rows):
    experts = rows[:, :3].argmax(1)
    order = experts.argsort(stable=True)
    parts = rows[order].split(experts.bincount().tolist())
    return torch.cat([part * at for at, part in enumerate(parts)])[order.argsort()]

def convolve(h, left, right):
    return f(F.pad(h.mT, (left, right))).mT
ahead = torch.ones(8, 8).triu(1).bool()
for step in range(3):
    optimizer.zero_grad()
    text = torch.randint(11, (8, 9))
    h = table(x := text[:, :-1])
    h = h + {body}
    F.cross_entropy(out(h.relu()).flatten(0, 1), {targets}.flatten()).backward()
    optimizer.step()
"""
NEXT, TAGS = "text[:, 1:]", "(text[:, :-1] * 3 % 7)"
ATTEND = "F.scaled_dot_product_attention(h, h, h{})"
FILL = "s.masked_fill({}, -1e9)"


@pytest.mark.parametrize(
    ("layer", "body", "targets", "expected"),
    [
        ("None", ATTEND.format(", is_causal=True"), NEXT, None),
        ("None", ATTEND.format(""), NEXT, ("warning", ATTEND.format(""))),
        ("None", ATTEND.format(""), TAGS, None),
        ("None", ATTEND.format(", ahead.float()"), TAGS, ("warning", ATTEND.format(", ahead.float()"))),
        ("None", f"attend(h, lambda s: {FILL.format('ahead')}.softmax(-1))", NEXT, None),
        (
            "None",
            f"attend(h, lambda s: {FILL.format('ahead.T')}.softmax(-1))",
            NEXT,
            ("warning", FILL.format("ahead.T")),
        ),
        (
            "None",
            f"attend(h, lambda s: {FILL.format('ahead.triu(2)')}.softmax(-1))",
            NEXT,
            ("warning", FILL.format("ahead.triu(2)")),
        ),
        ("None", "attend(h, lambda s: s.softmax(-1) * ~ahead)", NEXT, ("warning", "s.softmax(-1) * ~ahead")),
        ("nn.GRU(16, 16, batch_first=True)", "f(h)[0]", NEXT, None),
        ("nn.GRU(16, 8, batch_first=True, bidirectional=True)", "f(h)[0]", NEXT, ("warning", "f(h)")),
        ("nn.Conv1d(16, 16, 3)", "convolve(h, 2, 0)", NEXT, None),
        ("nn.Conv1d(16, 16, 3)", "convolve(h, 1, 1)", NEXT, ("warning", "F.pad(h.mT, (left, right))")),
        ("nn.Conv1d(16, 16, 3)", "convolve(h, 2, 0).flip(1)", TAGS, ("note", "convolve(h, 2, 0).flip(1)")),
        ("None", "h * (x.roll(-1, 1) > 5)[..., None]", NEXT, ("warning", "x.roll(-1, 1)")),
        ("None", "h / (x != 0).sum(1)[:, None, None]", NEXT, ("note", "(x != 0).sum(1)")),
        ("None", "h * (h >= h.topk(3, 1).values[:, -1:])", NEXT, ("note", "h.topk(3, 1)")),
        ("nn.Embedding(9, 16)", "f((x != 0).cumsum(1))", NEXT, None),
        ("nn.Linear(16, 16)", "torch.where(h.argmax(-1, True) > 7, f(h), h)", NEXT, None),
        ("None", "routed(h.flatten(0, 1)).view_as(h)", NEXT, None),
        ("nn.BatchNorm1d(16)", "f(h.mT).mT", NEXT, None),
        ("nn.GroupNorm(1, 16)", "f(h.mT).mT", NEXT, ("warning", "f(h.mT)")),
        ("None", "(h.mean(1, True) + torch.randn(1, 1, 16))", NEXT, ("note", "h.mean(1, True)")),
        (
            "None",
            "fft.irfft(fft.rfft(h, 16, 1) * fft.rfft(torch.ones(8, 1), 16, 0), 16, 1)[:, :8]",
            NEXT,
            None,
        ),
    ],
)
def test_leaks_from_the_future(layer, body, targets, expected, tmp_path):
    result = traced(tmp_path, LANGUAGE_MODEL.format(layer=layer, body=body, targets=targets))
    assert verdict(result, "future-leak") == ([expected] if expected else [])
    assert verdict(result, "batch-mixing") == []


def test_the_gradient_is_split_by_term(tmp_path):
    result = traced(
        tmp_path,
        """
        first, second = nn.Linear(2, 2), nn.Linear(2, 1)
        optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], 0.0)
        x = torch.randn(4, 2)
        for step in range(2):
            optimizer.zero_grad()
            h = first(x)
            fit, flat = second(h).mean() + 0 * h.sum(), (h * 0).sum()
            loss = h.sum()
            loss += 0.1 * -h.sum()
            (torch.stack([fit]).sum() + (loss + flat) / 2).backward()
            optimizer.step()
        (alone,) = torch.autograd.grad(first(x).sum() / 2, first.weight)
        """,
    )
    terms = {each["name"]: each["layers"] for each in result.trace.to_dict()["health"]["terms"]}
    whole = (result.variables["alone"].norm() ** 2 + 8) ** 0.5
    assert set(terms["torch.stack([fit]).sum()"]) == {"first", "second"} and terms["flat"] == {}
    assert terms["loss"] == {"first": pytest.approx(whole)}
    assert terms["0.1 * -h.sum()"] == {"first": pytest.approx(whole / 10)}
    assert any("`flat`" in text and "no gradient" in text for text in remarks(result, "term"))
    assert "`loss` and `0.1 * -h.sum()` pull against each other, with a cosine of -1.00" in remarks(
        result, "terms"
    )


def test_a_flat_loss_suggests_a_deep_trace_only_to_one_that_is_not(tmp_path):
    code = "import torch\nw = torch.ones(1, requires_grad=True)\no = torch.optim.SGD([w], 1e-4)\n"
    code += "for _ in range(60):\n    o.zero_grad(); (w * 1e-2 + torch.rand(1) + 9).backward(); o.step()\n"
    assert "`--deep`" in str(run(code, tmp_path).trace)
    assert "`--deep`" not in str(run(code, tmp_path, deep=True).trace)


@pytest.mark.parametrize(
    ("pooled", "expected"),
    [
        ("by_time.reshape(7, 5, 12).mean(1)", [("warning", "by_time.reshape(7, 5, 12)")]),
        ("by_time.mean(0)", []),
    ],
)
def test_pooling_after_a_reshape_that_only_looks_like_the_batch(pooled, expected, tmp_path):
    code = f"""
        first, last = nn.Linear(10, 12), nn.Linear(12, 2)
        optimizer = torch.optim.SGD([*first.parameters(), *last.parameters()], 0.01)
        for x, y in DataLoader(TensorDataset(torch.randn(21, 5, 10), torch.randint(2, (21,))), 7):
            by_time = first(x).transpose(0, 1)
            optimizer.zero_grad()
            F.cross_entropy(last({pooled}), y).backward()
            optimizer.step()
    """
    assert verdict(traced(tmp_path, code), "batch-mixing") == expected
