"""How findings are kept apart, counted and ignored."""

import pytest

from gradviz.model.findings import Finding
from gradviz.model.places import Place
from gradviz.report import Report, Symptom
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


@pytest.mark.parametrize(
    ("yields_to", "shown"),
    [
        ({"a": "b", "b": "a"}, "ac"),
        ({"a": "b", "b": "c", "c": "a"}, "a"),
        ({"a": "b", "b": "c"}, "c"),
        ({"c": "b", "b": "a"}, "a"),
    ],
)
def test_findings_that_yield_to_one_another_leave_one(yields_to, shown):
    report = Report()
    for kind in "abc":
        finding = Finding(id="", kind=kind, severity="warning", title="", culprit=Place())
        report.add((kind, 0), lambda finding=finding: finding, None)
        report.explain((kind, 0), Symptom.NO_STEPS.of(kind))
        report.yield_to((kind, 0), Symptom.NO_STEPS.of(yields_to.get(kind, "")))
    assert "".join(finding.kind for finding in report.findings()) == shown
