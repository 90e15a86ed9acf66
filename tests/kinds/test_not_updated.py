"""Which line made an optimizer, and training that stops in mid-run."""

from textwrap import indent

import pytest

from tests.kinds.loops import START, UPDATE, train
from tests.kinds.marked import source
from tests.kinds.programs import Case, apply, assert_diagnosed, run

LOOP = """for step in range(6):
    loss = model(torch.randn(5, 4)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""
SETUP = START.rpartition("optimizer =")[0] + "from torch.optim import SGD, Adam\nhead = model[2]\n"
ADAM = "optimizer = Adam(head.parameters(), 0.1)"
BACKWARD = "loss = model(x).square().mean()\noptimizer.zero_grad()\nloss.backward()\n"


@pytest.mark.parametrize(
    "code",
    [
        f"if head:\n    {ADAM}  # @culprit\nelse:\n    {ADAM.replace('0.1', '0.2')}\n{LOOP}",
        f"{ADAM}  # @culprit\nif not head:\n    {ADAM.replace('Adam', 'SGD')}\n{LOOP}",
        f"{ADAM}\n{ADAM}  # @culprit\n{LOOP}{ADAM}\n",
        f"{ADAM}  # @culprit\n{LOOP}    if step == 9:\n        {ADAM.replace('Adam', 'SGD')}\n",
        f"def make(fast):\n    if fast:\n        return Adam(head.parameters(), lr=0.1)  # @culprit\n"
        f"    return Adam(head.parameters(), lr=0.01)\noptimizer = make(True)\n{LOOP}",
        "for fold in range(2):\n"
        + indent(f"{ADAM}  # @culprit\n{LOOP}{ADAM.replace('0.1', '0.2')}\n", "    "),
    ],
    ids=["settings", "class", "position", "in the loop", "factory", "later in an outer loop"],
)
def test_the_construction_that_ran_is_blamed(code, tmp_path):
    case = Case.parse("", '# expect: {"kind": "not-updated"}\n' + SETUP + code)
    assert_diagnosed(case, run(case.code, tmp_path))


def test_constructions_that_cannot_be_told_apart_are_listed_and_not_blamed(tmp_path):
    code = f"{SETUP}if head:\n    {ADAM}\nelse:\n    {ADAM}\n{LOOP}"
    (finding,) = run(code, tmp_path).alarms
    assert finding.culprit.source.strip() == "loss.backward()"
    assert [place.source.strip() for place in finding.related] == [ADAM, ADAM]
    assert all(apply(fix, code).count(ADAM) == 2 for fix in finding.fixes)


@pytest.mark.parametrize("start", [5, 40, 42, 45, 47])
@pytest.mark.parametrize(
    "ending",
    [
        "if step < {}:\n    optimizer.step()",
        "if step >= {}:\n    optimizer.zero_grad()\noptimizer.step()",
        "if step >= {}:\n    model.zero_grad(set_to_none=False)\noptimizer.step()",
    ],
)
def test_a_stall_is_dated_whatever_was_sampled(ending, start, tmp_path):
    (finding,) = run(train(BACKWARD + ending.format(start), steps=80), tmp_path).alarms
    assert (finding.kind, finding.step) == ("not-updated", start)


@pytest.mark.parametrize(
    "body",
    [
        "model(x).square().mean().backward()\nif step < 40:\n    optimizer.step()\n    optimizer.zero_grad()",
        BACKWARD + "if step % 35 == 0:\n    optimizer.step()",
        BACKWARD + "if step < 40:\n    optimizer.step()\nelse:\n    noise = model[0].weight.grad.norm()",
        "model.train(step < 40)\n" + BACKWARD + "if model.training:\n    optimizer.step()",
        "model[0].requires_grad_(step < 40)\nloss = model(x).square().mean()" + UPDATE,
        "if not step:\n    other = torch.optim.SGD(model[2].parameters(), 0.1)\n"
        + BACKWARD
        + "(optimizer if step < 40 else other).step()",
        BACKWARD
        + "if step < 40:\n    optimizer.step()\nelse:\n    for p in model.parameters():\n"
        + "        p.data.sub_(0.1 * p.grad)",
    ],
    ids=["accumulation", "pauses", "measuring", "eval", "freeze", "other optimizer", "by hand"],
)
def test_lookalikes_of_a_stall(body, tmp_path):
    result = run(train(body, steps=100), tmp_path)
    assert (result.error, result.alarms) == (None, [])


@pytest.mark.parametrize("first_seen", [0, 5])
@pytest.mark.parametrize("clearing", ["optimizer.zero_grad()", "pass"])
def test_a_step_that_runs_out_of_sight_is_still_a_step(clearing, first_seen, tmp_path):
    """So does one that Inductor has compiled."""
    code = f"""
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
        for step in range(40):
            {clearing}
            model(torch.randn(8, 4)).square().mean().backward()
            if step < {first_seen}:
                optimizer.step()
                continue
            with torch.no_grad(), torch._C.DisableTorchFunction():
                for each in model.parameters():
                    each -= 1e-4 * each.grad
    """
    result = run(source(code), tmp_path)
    assert result.error is None and "not-updated" not in [each.kind for each in result.alarms]
    assert "changed out of sight" in str(result.trace)
