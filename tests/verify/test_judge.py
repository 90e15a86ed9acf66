import pytest
from msgspec.structs import replace

from gradviz.verify import judge, matching
from gradviz.verify.edits import apply_edits
from gradviz.verify.program import Program
from gradviz.verify.results import Replay
from tests.render.samples import at, finding
from tests.verify.programs import DETACH, LOOP, MODEL, RETAIN, fix_of

BROKEN = MODEL + LOOP
UNCLEARED = BROKEN.replace(*DETACH).replace("optimizer.zero_grad()", "pass")


@pytest.fixture
def tried(observe):
    def run(code, *replacements):
        fix, before = fix_of(code, *replacements), observe(code).replay()
        return judge.compare(before.findings[0], fix, before, observe(apply_edits(code, fix.edits)).replay())

    return run


def test_the_right_fix_is_resolved_and_the_report_shows_the_learning(tried):
    result = tried(BROKEN, DETACH)
    assert result.outcome == "resolved"
    assert result.after.losses[-1] < result.after.losses[0] / 10
    assert set(result.after.moved) == set(result.after.with_gradients) >= {"rnn.weight_ih", "head.bias"}
    text = " ".join(str(result).split())
    assert "steps 1 (error) 12" in text
    assert "parameters that moved 5 of 6 6 of 6" in text
    assert "Every parameter that got gradients and moved still does." in text


@pytest.mark.parametrize(
    ("replacements", "outcome", "reason"),
    [
        ([RETAIN], "another finding", "inplace-modified"),
        ([("range(12)", "range(13)")], "still there", "graph-reused"),
        ([("head(state)", "head(state.detach())")], "another finding", "rnn"),
        ([DETACH, ("optimizer.step()", "pass")], "another finding", ""),
        ([DETACH, ("lr=0.1", "lr=0.0")], "another finding", ""),
        ([("loss.backward()", "pass")], "another finding", ""),
        ([("optimizer.step()", "optimizer.step(); break")], "another finding", "ends before step 1"),
        ([("rnn(x, state)", "rnn(x, stat)")], "could not run", "NameError"),
        (
            [DETACH, ("x = torch.randn(5, 3)", "x = torch.randn(5, 3); rnn.requires_grad_(False)")],
            "another finding",
            "rnn",
        ),
    ],
)
def test_wrong_fixes_are_not_resolved(tried, replacements, outcome, reason):
    result = tried(BROKEN, *replacements)
    assert (result.outcome, reason in result.reason) == (outcome, True), result.reason


def test_a_loss_that_rises_is_not_resolved(tried):
    ascent = ("lr=0.1", "lr=0.001, maximize=True"), ("range(12)", "range(30)")
    result = tried(BROKEN, DETACH, *ascent)
    assert result.outcome in ("trains worse", "another finding") and "loss" in result.reason


@pytest.mark.parametrize(
    ("without", "with_it", "outcome"),
    [
        ([2.3, 9e4, *[14.5] * 38], [2.3, 9e4, *[3e6, 5e6] * 19], "trains worse"),
        ([2.3, 9e4, *[14.5] * 38], [2.3, 2.3, *[1.1] * 38], "resolved"),
        ([2.3 * 0.9**step for step in range(40)], [2.3] * 40, "trains worse"),
        ([2.3 * 0.9**step for step in range(40)], [2.3 * 0.97**step for step in range(40)], "resolved"),
        ([-0.1 * step for step in range(40)], [2.3 * 0.97**step for step in range(40)], "resolved"),
        ([2.3] * 40, [2.3, 2.0, "nonfinite"], "trains worse"),
    ],
)
def test_training_must_be_no_worse(without, with_it, outcome):
    found = finding(severity="warning")
    before, after = Replay(findings=(found,), losses=tuple(without)), Replay(losses=tuple(with_it))
    assert judge.compare(found, fix_of(BROKEN, DETACH), before, after).outcome == outcome


def test_units_that_are_revived_while_the_loss_explodes_are_no_cure(tried):
    code = (
        "import torch\nfrom torch import nn\ntorch.manual_seed(0)\nx = torch.randn(256, 20)\n"
        "net = nn.Sequential(nn.Linear(20, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 9))\n"
        "optimizer = torch.optim.Adam(net.parameters(), lr=30.0)\nfor step in range(120):\n"
        "    rows = x[torch.randint(256, (32,))]\n    optimizer.zero_grad()\n"
        "    nn.functional.cross_entropy(net(rows), rows[:, :9].argmax(1)).backward()\n    optimizer.step()\n"
    )
    assert tried(code, ("ReLU", "LeakyReLU")).outcome in ("trains worse", "still there")


def test_a_fix_that_leaves_one_of_two_broadcasts_is_not_resolved(tried):
    code = MODEL + (
        "for step in range(12):\n    value, gain = head(rnn(x)), x[:, 0]\n"
        "    advantage = gain - value.detach()\n"
        "    loss = (advantage * rnn(x)[:, 0]).mean() + (value - gain).square().mean()\n"
        "    optimizer.zero_grad()\n    loss.backward()\n    optimizer.step()\n"
    )
    assert tried(code, ("value.detach()", "value.detach().squeeze(1)")).outcome == "still there"


def test_gradients_that_are_assigned_by_hand_count(tried):
    weights = "optimizer.param_groups[0]['params']"
    by_hand = f"for p in {weights}: (p.grad,) = torch.autograd.grad(loss, p, retain_graph=True)"
    result = tried(BROKEN, DETACH, ("loss.backward()", by_hand))
    assert (result.outcome, len(result.after.with_gradients)) == ("resolved", 6), result.reason


def test_an_ignore_comment_resolves_nothing(observe, tried):
    line = observe(UNCLEARED).replay().findings[0].culprit.source.strip()
    result = tried(UNCLEARED, (line, f"{line}  # gradviz: ignore"))
    assert (result.outcome, "only hides" in result.reason) == ("still there", True)
    assert tried(UNCLEARED, ("pass", "optimizer.zero_grad()")).outcome == "resolved"


def test_a_fix_cannot_hide_the_fault_that_it_brings(observe, tried):
    line = observe(UNCLEARED).replay().findings[0].culprit.source.strip()
    careless = [DETACH, ("optimizer.zero_grad()", "pass"), (line, f"{line}  # gradviz: ignore")]
    assert tried(BROKEN, *careless).outcome == "another finding"


def test_lines_are_told_apart_by_their_code_and_not_their_comments():
    def reproduces(line, other):
        run = Replay(findings=(finding(culprit=at(other)),))
        return matching.reproduction(finding(culprit=at(line)), run) is not None

    assert reproduces("y = f(x['#1'],", "    y = f(x['#1'],  # the first")
    assert not reproduces("y = x['#1'].log()", "y = x['#2'].log()")


def test_backward_calls_out_of_sight_are_pointed_out(observe):
    before = observe(BROKEN).replay()
    after = replace(observe(BROKEN.replace(*DETACH)).replay(), unseen_backward_calls=3)
    notes = judge.compare(before.findings[0], fix_of(BROKEN, DETACH), before, after).notes
    assert "Not checked: 3 backward calls that ran out of sight." in notes


def test_a_finding_that_does_not_come_back_is_not_reproduced(observe):
    finding = observe(BROKEN).replay().findings[0]
    for code, outcome in (
        (BROKEN.replace(*DETACH), "could not reproduce"),
        (MODEL + "1 / 0", "could not run"),
    ):
        run = observe(code).replay()
        assert matching.reproduction(finding, run) is None
        assert judge.not_reproduced(finding, run, Program()).outcome == outcome
