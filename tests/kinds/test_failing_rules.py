"""A rule that raises is switched off alone, and the trace says so."""

import pytest

from gradviz import Stopped
from gradviz.analysis.history import HistoryKeeper
from gradviz.analysis.overview import Overview
from gradviz.analysis.rewrites.offer import FAILED, offers
from gradviz.diagnosis import Diagnosis
from gradviz.kinds import KINDS
from gradviz.kinds.stale_gradient import fixes
from gradviz.model.facts import End
from gradviz.model.places import Fix
from gradviz.model.steps import Detail, StepSummary
from tests.kinds.loops import train
from tests.kinds.programs import run

TWO_FAULTS = train("loss = F.nll_loss(model(x), torch.zeros(5).long())\nloss.backward()\noptimizer.step()")
BOTH = ["loss-misuse", "stale-gradient"]


def raising(error):
    def broken(*args, **kwargs):
        raise error("injected")

    return broken


def traced(folder, code=TWO_FAULTS):
    result = run(code, folder)
    data = result.trace.to_dict()
    assert (result.error, data["fault"], data["steps"]) == (None, None, 6)
    return data, [finding["kind"] for finding in data["findings"]]


@pytest.mark.parametrize(
    ("kind", "method"),
    [("loss-misuse", "observe"), ("stale-gradient", "_finding"), ("zero-gradient", "needs")],
)
def test_the_other_rules_go_on(kind, method, tmp_path, monkeypatch):
    monkeypatch.setattr(KINDS[kind], method, raising(KeyError))
    data, kinds = traced(tmp_path)
    assert kinds == [each for each in BOTH if each != kind]
    ((failed,), spots) = data["failed_rules"], data["blind_spots"]
    assert failed["kind"] == kind and "injected" in failed["fault"]
    assert sum(f"The check for {kind} was switched off" in spot for spot in spots) == 1


@pytest.mark.parametrize(
    ("owner", "method"),
    [(HistoryKeeper, "observe"), (HistoryKeeper, "history"), (Overview, "observe"), (Overview, "draw")],
)
def test_a_fault_in_a_picture_costs_only_that(owner, method, tmp_path, monkeypatch):
    monkeypatch.setattr(owner, method, raising(KeyError))
    data, kinds = traced(tmp_path)
    assert (kinds, data["failed_rules"]) == (BOTH, [])
    assert any("injected" in spot for spot in data["blind_spots"])


def test_a_fault_in_choosing_fixes_costs_only_the_fixes(tmp_path, monkeypatch):
    monkeypatch.setattr(fixes, "for_reuse", raising(KeyError))
    data, kinds = traced(tmp_path)
    assert (kinds, data["failed_rules"]) == (BOTH, [])
    assert [fix["title"] for fix in data["findings"][1]["fixes"]] == [FAILED]


def test_a_fault_in_one_fix_does_not_take_the_place_of_the_next():
    found = offers(raising(KeyError), lambda: Fix(title="next", safety="advice"), most=1)
    assert [fix.title for fix in found] == ["next", FAILED]


def test_an_error_is_still_reported_when_its_own_rule_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(KINDS["inplace-modified"], "_finding", raising(KeyError))
    result = run(train("h = model(x).exp()\nh += 1\nh.sum().backward()"), tmp_path)
    assert [finding.kind for finding in result.trace.findings] == ["autograd-error"]


@pytest.mark.parametrize("error", [Stopped, KeyboardInterrupt])
def test_stopping_passes_through(error, monkeypatch):
    monkeypatch.setattr(KINDS["not-updated"], "observe", raising(error))
    diagnosis = Diagnosis()
    with pytest.raises(error):
        diagnosis.observe(End(0))
    assert diagnosis.failed_rules() == ()


def test_a_finding_that_an_interrupt_cut_short_is_made_at_the_next_chance(tmp_path, monkeypatch):
    rule = KINDS["stale-gradient"]
    builders = iter([raising(KeyboardInterrupt), rule._finding])
    monkeypatch.setattr(rule, "_finding", lambda *given: next(builders)(*given))
    body = "model(x).sum().backward()\ntry:\n    optimizer.step()\nexcept KeyboardInterrupt:\n    pass"
    assert [finding.id for finding in run(train(body), tmp_path).alarms] == ["stale-gradient-1"]


def test_a_rule_that_hears_summaries_can_ask_for_detail(monkeypatch):
    class Curious(KINDS["autograd-error"]):
        facts, wanted = (StepSummary,), Detail.SUMMARY

        def observe(self, fact):
            self.wanted = Detail.NODES

        def needs(self):
            return self.wanted

    monkeypatch.setitem(KINDS, "curious", Curious)
    diagnosis = Diagnosis()
    assert diagnosis.needs() is Detail.SUMMARY
    diagnosis.observe(StepSummary(0, ()))
    assert diagnosis.needs() is Detail.NODES
