import pytest

from gradviz.kinds.dropped_gradient.rule import DroppedGradient
from gradviz.model.facts import End
from gradviz.model.steps import Clearing, Descent, Stepping, StepSummary
from tests.kinds.facts import Script, blamed, hear, sgd

EXAMPLES = ["latent_flow_accumulation_cleared", "rehearsal_helper_clears_new_task"]
LOOP = """
for x in data:
    optimizer.zero_grad()
    loss.backward()
    if is_due:
        optimizer.step()
"""


def training(dropping, norm=1.0):
    """A step for each character: two passes with a clearing between for `x`, and otherwise one."""
    script, optimizer = Script(LOOP), sgd()
    leaves, clearing = {script.parameter("w", optimizer).leaf}, script.site("optimizer.zero_grad()")
    for step, mark in enumerate(dropping):
        lost = [
            Descent(script.site("loss.backward()"), 1.0, norm, leaves),
            Clearing(clearing, leaves, leaves),
        ]
        kept = Descent(script.site("loss.backward()"), 1.0, 1.0, leaves)
        stepping = Stepping(script.site("optimizer.step()"), optimizer, leaves)
        yield StepSummary(step, (Clearing(clearing, leaves, set()), *lost * (mark == "x"), kept, stepping))
    yield End(len(dropping))


@pytest.mark.parametrize("dropping", ["xx", "xxx", ".....xxx", "xxxxx.", "x" * 16 + "." * 50, "x....xxx"])
def test_a_habit_is_blamed_on_the_clearing(dropping):
    (finding,) = hear(DroppedGradient, training(dropping))
    streak = max(dropping.split("."), key=len)
    assert blamed(finding) == "optimizer.zero_grad()"
    assert (finding.step, finding.count) == (dropping.index(streak), len(streak))
    assert [fix.title for fix in finding.fixes] == ["Clear the gradients after the step"]


@pytest.mark.parametrize("dropping", ["....", "x", "x....", "..xx", "x..x..x..x..", "xxx" + "." * 20])
def test_a_batch_that_is_skipped_now_and_then_is_quiet(dropping):
    assert hear(DroppedGradient, training(dropping)) == []


@pytest.mark.parametrize("norm", [0.0, float("inf"), float("nan")])
def test_a_worthless_gradient_is_no_loss(norm):
    assert hear(DroppedGradient, training("xxxx", norm)) == []
