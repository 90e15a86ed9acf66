"""Two deep traces give the first operation whose result differs."""

import pytest
import torch

import gradviz
from gradviz.analysis import fingerprints
from gradviz.capture.fingerprints import printer, prints
from tests.comparing.runs import BY_HAND, REWRITE, span, traced

RELU, SCALE, STEP, MAKE = "h = F.relu(h)", "h * 0.5", "    opt.step()", "model = Net()"
CLIP = "nn.utils.clip_grad_norm_(model.parameters(), 0.1)"
LOSS = "loss = F.cross_entropy(model(x), y)"
BAD_ROW = MAKE, f"data[4, 2, 1] += 1\n{MAKE}"
OTHER_DRAW = "x = x / 2", "x = x / 2\n    if step == 3: torch.rand(1)"

# The change; then the step, the stage, the code that is shown, a name, and whether the inputs were equal.
CHANGES = {
    "seed": (
        (MAKE, f"torch.manual_seed(1); {MAKE}"),
        0,
        "parameters",
        "self.first(x)",
        "model.first.weight",
        None,
    ),
    "one number": (BAD_ROW, 4, "input", "data[4, 2, 1]", "x", None),
    "preparation": (("x / 2", "x / 3"), 0, "input", "x / 3", "x", True),
    "other operation": (("F.relu", "F.gelu"), 0, "forward", "F.gelu(h)", "h", True),
    "constant": ((SCALE, "h * 0.6"), 0, "forward", "h * 0.6", "h", True),
    "added": ((RELU, f"{RELU}\n        h = h * 2"), 0, "forward", "h * 2", "h", True),
    "added in place": (
        (RELU, "h = F.relu(h).clone()\n        h[:, 0].zero_()"),
        0,
        "forward",
        "h[:, 0]",
        None,
        True,
    ),
    "removed": ((f"h = {SCALE}", "pass"), 0, "forward", SCALE, "h", True),
    "tiny setting": (
        ("Norm(16)", "Norm(16, 9e-6)"),
        0,
        "forward",
        "self.norm(self.first(x))",
        "model.norm",
        True,
    ),
    "generator": (OTHER_DRAW, 3, "forward", "self.drop(h)", "model.drop", True),
    "mode": ((MAKE, f"{MAKE}.eval()"), 0, "forward", "self.drop(h)", "model.drop", True),
    "detach": ((SCALE, "h.detach() * 0.5"), 0, "gradient", "h.detach()", "model.norm.weight", True),
    "frozen": (
        (MAKE, f"{MAKE}; model.first.requires_grad_(False)"),
        0,
        "gradient",
        "self.first(x)",
        "model.first.weight",
        True,
    ),
    "hook": ((RELU, f"{RELU}; h.register_hook(torch.neg)"), 0, "gradient", "F.relu(h)", "h", True),
    "function": (
        (RELU, f"{RELU}\n        h = Doubled.apply(h)"),
        0,
        "gradient",
        "Doubled.apply(h)",
        "h",
        True,
    ),
    "not cleared": (
        ("opt.zero_grad()", "pass"),
        1,
        "gradient",
        "self.head(self.drop(h))",
        "model.head.bias",
        True,
    ),
    "clip": ((STEP, f"    {CLIP}\n{STEP}"), 0, "gradient", CLIP, "model.first.weight", None),
    "rate": (("0.01", "0.02"), 0, "update", "opt.step()", "model.head.weight", True),
    "late rate": (
        (STEP, f"    if step == 5: opt.param_groups[0]['lr'] = 0.1\n{STEP}"),
        5,
        "update",
        "opt.step()",
        "model.head.weight",
        True,
    ),
    "left out": (
        ("model.parameters()", "model.head.parameters()"),
        0,
        "update",
        "opt.step()",
        "model.first.weight",
        None,
    ),
    "through data": (
        (STEP, f"{STEP}\n    model.head.bias.data.mul_(0.5)"),
        0,
        "update",
        "model.head.bias.data.mul_(0.5)",
        "model.head.bias",
        None,
    ),
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return traced(tmp_path_factory.mktemp("base"))


def first(a, b):
    return gradviz.compare(a, b).to_dict()["first"]


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_found_at_its_line_from_either_side(base, tmp_path, name):
    change, step, stage, code, variable, inputs_equal = CHANGES[name]
    changed = traced(tmp_path, change)
    found = first(base, changed)
    assert (found["step"], found["stage"], span(found)) == (step, stage, code), found
    assert variable in [*found["names"], None] and not found["is_rounding"]
    assert found["inputs_equal"] is inputs_equal
    back = first(changed, base)
    assert (back["step"], back["stage"], back["is_rounding"]) == (step, stage, False)


@pytest.mark.parametrize(
    "change",
    [
        ("model", "second_try"),
        (RELU, f"{RELU}.clone()"),
        ("import torch\n", "\n\nimport torch\n"),
        ("zero_grad()", "zero_grad(set_to_none=False)"),
        (STEP, f"{STEP}\n    print(model.head.weight.norm().item())"),
        (RELU, "h = torch.utils.checkpoint.checkpoint(F.relu, h, use_reentrant=False)"),
        (RELU, "h = torch.utils.checkpoint.checkpoint(F.relu, h, use_reentrant=True)"),
        (MAKE, f"unused = torch.randn(9, generator=torch.Generator().manual_seed(3))\n{MAKE}"),
    ],
)
def test_changes_that_change_no_number_give_no_difference(base, tmp_path, change):
    found = gradviz.compare(
        base, traced(tmp_path, ("import nn", "import nn, utils; import torch.utils.checkpoint"), change)
    )
    assert found.to_dict()["first"] is None
    assert "no difference in every operation of 6 steps" in str(found)


def test_memory_that_holds_no_values_yet_is_not_compared(tmp_path):
    filled = (
        "out = torch.empty(16, 16); poke(out)\n        for i in range(16): out[i] = h[i]\n        h = out"
    )
    a, b = (
        traced(
            tmp_path,
            (RELU, filled),
            (MAKE, f"poke = lambda t: t.untyped_storage().fill_({byte})\n{MAKE}"),
            (SCALE, scale),
        )
        for byte, scale in ((1, SCALE), (2, "h * 0.7"))
    )
    assert span(first(a, b)) == "h * 0.7"


@pytest.mark.parametrize("change", [REWRITE, (LOSS, f'with torch.autocast("cpu"): {LOSS}')])
def test_rounding_is_told_from_a_real_difference(base, tmp_path, change):
    found = gradviz.compare(base, traced(tmp_path, change))
    assert found.to_dict()["first"]["is_rounding"] and "by no more than rounding" in str(found)


@pytest.mark.parametrize("name", ["one number", "generator", "late rate"])
def test_a_real_difference_is_found_after_rounding(base, tmp_path, name):
    change, step, stage, code, *_ = CHANGES[name]
    found = gradviz.compare(base, traced(tmp_path, REWRITE, change)).to_dict()
    assert (found["first"]["step"], found["first"]["stage"], span(found["first"])) == (step, stage, code)
    assert not found["first"]["is_rounding"] and found["rounding"]["step"] == 0


def test_updates_by_hand(tmp_path):
    no_optimizer = "opt = torch.optim.Adam(model.parameters(), lr=0.01)", "opt = model"
    a = traced(tmp_path, BY_HAND, no_optimizer)
    found = first(a, traced(tmp_path, BY_HAND, no_optimizer, ("0.1 * p", "(0.1 if step < 2 else 0.2) * p")))
    assert (found["step"], found["stage"]) == (2, "update") and "0.2" in span(found)
    found = first(a, traced(tmp_path, BY_HAND, no_optimizer, BAD_ROW))
    assert (found["step"], found["stage"]) == (4, "input")


def test_a_validation_that_differs_is_found_and_said_not_to_train(tmp_path):
    validate = STEP, f"{STEP}\n    with torch.no_grad(): score = model.first(data[7]).abs()"
    found = gradviz.compare(
        traced(tmp_path, validate),
        traced(tmp_path, validate, (".abs()", ".abs() * 1"), ("data[7]", "data[6]")),
    )
    assert span(found.to_dict()["first"]) == "data[6]" and "no loss depends on that" in str(found)


GAN = """\
import torch
torch.manual_seed(0)
maker, critic = torch.nn.Linear(4, 2), torch.nn.Linear(2, 1)
ours, theirs = (torch.optim.Adam(each.parameters()) for each in (maker, critic))
for step in range(4):
    fake = maker(torch.randn(8, 4))
    theirs.zero_grad()
    critic(fake.detach()).exp().mean().backward()
    theirs.step()
    ours.zero_grad()
    critic(fake).neg().exp().mean().backward()
    ours.step()
"""


def test_each_pass_of_a_step_is_judged_by_what_came_before_it(tmp_path):
    found = first(traced(tmp_path, script=GAN), traced(tmp_path, ("theirs.zero_grad()", "pass"), script=GAN))
    assert (found["step"], found["stage"], found["is_rounding"]) == (1, "gradient", False)
    assert sorted(found["names"]) == ["critic.bias", "critic.weight"]


SOLVER = """\
import torch
torch.manual_seed(0)
field, jump = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)

def solve(y, turns):
    for turn in range(turns):
        slope = field(y).tanh()
        y = y + slope * (0.5 if turn < 2 else 0.1)
    return y

y = torch.randn(8, 4)
for turns in (3, 5):
    y = jump(solve(y, turns))
(y * 2).square().mean().backward()
"""


@pytest.mark.parametrize(
    ("turns", "often"), [("(4, 5)", "8 times in A and 9 in B"), ("(4, 4)", "equally often in both")]
)
def test_a_loop_that_takes_one_more_turn_is_named(tmp_path, turns, often):
    a, b = traced(tmp_path, script=SOLVER), traced(tmp_path, ("(3, 5)", turns), script=SOLVER)
    found = first(a, b)
    assert found["title"] == "B runs `linear` in `field` again, where A has gone on"
    assert found["notes"][0].endswith(often) and found["inputs_equal"]
    assert first(b, a)["title"] == "A runs `linear` in `field` again, where B has gone on"


@pytest.mark.parametrize("turns", ["(4, 5)", "(4, 4)", "(2, 9)"])
def test_turns_that_change_nothing_do_not_hide_a_later_difference(tmp_path, turns):
    settled = "else 0.1", "else 0.0"
    a = traced(tmp_path, settled, script=SOLVER)
    b = traced(tmp_path, settled, ("(3, 5)", turns), ("y * 2", "y * 3"), script=SOLVER)
    assert (span(first(a, b)), span(first(b, a))) == ("y * 3", "y * 2")


def test_loops_that_have_changed_places_are_still_matched(tmp_path):
    one, other = "for _ in range(3): h = h.sin()", "for _ in range(3): g = g.cos()"
    a, b = (
        traced(tmp_path, (RELU, "\n        ".join(["g = h + 1", *loops, f"h = h + g * {weight}"])))
        for *loops, weight in ((one, other, 2), (other, one, 3))
    )
    assert span(first(a, b)) == "g * 3"


def test_the_first_of_two_equal_lines_can_be_the_one_that_changed(tmp_path):
    a, b = (traced(tmp_path, (RELU, f"h = {each}; {RELU}")) for each in (SCALE, "h * 0.6"))
    found = first(a, b)
    assert (span(found), found["notes"][0]) == ("h * 0.6", "it is given `0.5` in A and `0.6` in B")


RNN = """\
import torch
torch.manual_seed(0)
rnn, hidden = torch.nn.GRU(3, 5), None
opt = torch.optim.SGD(rnn.parameters(), lr=0.1)
for step in range(3):
    out, hidden = rnn(torch.randn(6, 2, 3), hidden)
    opt.zero_grad()
    out.square().mean().backward()
    opt.step()
    hidden = hidden.detach()
"""


@pytest.mark.parametrize("state", ["torch.zeros_like(hidden)", "hidden.detach() * 0.9", "None"])
def test_a_carried_state_goes_by_its_variable(tmp_path, state):
    a, b = traced(tmp_path, script=RNN), traced(tmp_path, ("hidden.detach()", state), script=RNN)
    for found in (first(a, b), first(b, a)):
        assert (found["step"], found["stage"], found["names"]) == (1, "input", ["hidden"])
        assert found["title"] == "the input `hidden` differs"


def test_a_carried_state_in_a_tuple_goes_by_its_layer(tmp_path):
    lstm = ("GRU", "LSTM"), ("hidden.detach()", "tuple(each.detach() for each in hidden)")
    reset = "each.detach()", "torch.zeros_like(each)"
    found = first(traced(tmp_path, *lstm, script=RNN), traced(tmp_path, *lstm, reset, script=RNN))
    assert (found["step"], found["names"], span(found)) == (1, ["rnn"], "torch.zeros_like(each)")
    assert found["title"] == "the input that `rnn` gets from `each.detach()` differs"


def test_a_parameter_that_has_barely_moved_does_not_hide_one_that_has(tmp_path):
    """No trace sees a write through NumPy. The new version has the parameter read again."""
    write = "p.detach().numpy()[0] += {}; torch.autograd.graph.increment_version(p)"
    writes = (("model.first.bias", "small"), ("model.head.bias", "large"))
    hidden = "".join(f"\n    p = {name}; {write.format(size)}" for name, size in writes)
    a, b = (
        traced(tmp_path, (STEP, STEP + hidden), (MAKE, f"{MAKE}; small, large = {sizes}"))
        for sizes in ((0, 0), (1e-7, 1))
    )
    found = first(a, b)
    assert (found["stage"], found["is_rounding"]) == ("update", False)


def test_a_skipped_update_is_named(base, tmp_path):
    found = first(base, traced(tmp_path, ("opt.step()", "if step != 3: opt.step()")))
    assert (found["step"], found["stage"]) == (3, "update")
    assert found["title"] == "the step has 1 backward pass in A and 2 in B"


def test_running_statistics_count_though_training_does_not_use_them(tmp_path):
    batch_norm, reset = ("LayerNorm", "BatchNorm1d"), (STEP, f"{STEP}\n    model.norm.reset_running_stats()")
    found = first(traced(tmp_path, batch_norm), traced(tmp_path, batch_norm, reset))
    assert (found["step"], found["stage"], found["names"]) == (0, "update", ["model.norm"])


def test_a_validation_before_an_average_is_no_difference(tmp_path):
    average = f"{STEP}\n    with torch.no_grad(): pass; ema.lerp_(model.head.weight, 0.1)"
    changes = (MAKE, f"{MAKE}; ema = torch.zeros(3, 16)"), (STEP, average)
    assert (
        first(traced(tmp_path, *changes), traced(tmp_path, *changes, ("pass;", "model.first(data);"))) is None
    )


def test_a_loader_names_the_batch(tmp_path):
    loop = "for step in range(6):\n    x, y = data[step % 8], labels[step % 8]\n    x = x / 2"
    loader = loop, "for x, y in torch.utils.data.DataLoader([*zip(data[0], labels[0])], 4, drop_last=False):"
    found = first(traced(tmp_path, loader), traced(tmp_path, loader, (MAKE, f"data[0, 9] = 0\n{MAKE}")))
    assert (found["step"], found["stage"], found["names"]) == (2, "input", ["x"])


@pytest.mark.parametrize(
    ("change", "stage"),
    [(BAD_ROW, "input"), (OTHER_DRAW, "forward"), (CHANGES["late rate"][0], "update")],
)
def test_later_steps_still_give_the_stage(tmp_path, monkeypatch, change, stage):
    monkeypatch.setattr(printer, "DETAILED_STEPS", 2)
    found = first(traced(tmp_path), traced(tmp_path, change))
    assert found["stage"] == stage and found["step"] == {"input": 4, "forward": 3, "update": 5}[stage]


def test_a_long_run_is_thinned_and_says_between_which_steps_it_parted(tmp_path, monkeypatch):
    monkeypatch.setattr(printer, "DETAILED_STEPS", 2)
    monkeypatch.setattr(fingerprints, "LATER_BYTES", 3_000)
    longer = "range(6)", "range(40)"
    a, b = (
        traced(tmp_path, longer),
        traced(tmp_path, longer, (OTHER_DRAW[0], OTHER_DRAW[1].replace("3", "19"))),
    )
    assert [step for step, *_ in a.to_dict()["fingerprints"]["steps"]] == [0, 1, 8, 16, 24, 32]
    assert "the steps since 16 were thinned out" in " ".join(str(gradviz.compare(a, b)).split())


@pytest.mark.parametrize("size", [0, 1, 7, prints.WIDTH + 5, 2**20 + 3])
def test_a_print_tells_any_change_and_about_how_large_it_is(size):
    values = torch.randn(size, generator=torch.Generator().manual_seed(0))
    taken = prints.take(values)
    assert taken == prints.take(torch.stack([values, values], 1)[:, 0])
    with torch.autocast("cpu"):
        assert taken == prints.take(values)
    assert taken.norm == pytest.approx(values.double().norm().item(), rel=1e-3)
    for index in {0, size // 2, size - 1} if size else ():
        nudged, moved = values.clone(), values.clone()
        nudged[index], moved[index] = torch.nextafter(values[index], torch.tensor(9.0)), values[index] + 10
        assert prints.take(nudged).digest != taken.digest
        assert 1 < abs(prints.take(moved).projection - taken.projection) < 40


def test_the_digest_wraps_around_as_it_does_without_a_product(monkeypatch):
    values = torch.randn(3 * prints.WIDTH + 5, generator=torch.Generator().manual_seed(0))
    taken = prints.take(values)
    monkeypatch.setattr(prints, "_weighted", lambda rows, weights: (rows * weights).sum(-1, dtype=rows.dtype))
    assert prints.take(values).digest == taken.digest


def test_prints_of_masks_and_nan_are_finite_and_differ():
    taken = [prints.take(torch.tensor([1.0, bad])) for bad in (torch.nan, torch.inf, -torch.inf, -3e38)]
    assert len({each.projection for each in taken}) == 4 and all(each.norm < 1e16 for each in taken)
