import pytest

from gradviz.kinds.diverging.rule import Diverging
from tests.kinds.facts import Script, blamed, edited, hear, objective, review, sgd

EXAMPLES = ["river_gauge_sentinel_batch", "cloning_maximize_left_in_config"]
ADVICE_ONLY = {"river_gauge_sentinel_batch": "what to do with a bad sample cannot be known"}
LOOP = "optimizer = SGD(weights, lr=5.0)\nfor x in data:\n    loss.backward()\n    optimizer.step()"


def heard(losses, rates=None, **fields):
    script, optimizer = Script(LOOP), sgd()
    weight = script.parameter("w", optimizer)
    return hear(Diverging, [review(objective(script, optimizer, weight, losses, rates, **fields))])


def test_a_leap_after_a_large_step_is_blamed_on_the_rate():
    (finding,) = heard([1.0] + [500.0] * 20, [5.0] * 21, moves={0: 3.0})
    assert (finding.severity, blamed(finding)) == ("warning", "SGD(weights, lr=5.0)")
    assert edited(finding) == ["optimizer = SGD(weights, lr=0.05)"]


def test_the_same_leap_with_no_cause_in_sight_is_a_note():
    (finding,) = heard([1.0] + [500.0] * 20, moves={0: 0.01})
    assert finding.severity == "note"


@pytest.mark.parametrize(("growth", "expected"), [(1.0, ["warning"]), (2.0, [])])
def test_a_runaway_loss_is_expected_of_a_range_test(growth, expected):
    found = heard([2.0**step for step in range(20)], [1e-5 * growth**step for step in range(20)])
    assert [finding.severity for finding in found] == expected


@pytest.mark.parametrize(("first", "expected"), [(2.0, ["warning"]), (1e-8, [])])
def test_a_loss_over_classes_is_judged_by_the_level_of_chance(first, expected):
    root = Script("cross_entropy(x, y)").call("cross_entropy", "cross_entropy(x, y)")
    found = heard([first] + [first * (300 + step % 2) for step in range(30)], root=root, chance=10)
    assert [finding.severity for finding in found] == expected
