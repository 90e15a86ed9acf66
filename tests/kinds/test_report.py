"""How findings are kept apart, counted and ignored."""

import pytest

from tests.kinds.loops import train
from tests.kinds.programs import run


def test_independent_faults_are_each_reported(tmp_path):
    code = train("loss = F.nll_loss(model(x), torch.zeros(5).long())\nloss.backward()\noptimizer.step()")
    assert [each.kind for each in run(code, tmp_path).alarms] == ["loss-misuse", "stale-gradient"]


def test_a_repeated_fault_is_one_finding_with_a_count(tmp_path):
    (finding,) = run(train("model(x).sum().backward()\noptimizer.step()", steps=9), tmp_path).alarms
    assert (finding.step, finding.count) == (1, 8)


@pytest.mark.parametrize(
    ("comment", "ignore", "shown"),
    [
        ("", ["stale-gradient"], 0),
        ("# gradviz: ignore", [], 0),
        ("# gradviz: ignore[nonfinite, stale-gradient]", [], 0),
        ("# gradviz: ignore[nonfinite]", [], 1),
    ],
)
def test_ignored_findings_are_counted(comment, ignore, shown, tmp_path):
    code = train(f"model(x).sum().backward()\noptimizer.step()  {comment}")
    trace = run(code, tmp_path, ignore=ignore).trace.to_dict()
    assert (len(trace["findings"]), trace["ignored"]) == (shown, 1 - shown)
