"""Every step yields one summary, however closely it was looked at."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

from gradviz.capture.tracer import Tracer
from gradviz.model.facts import BackwardPass
from gradviz.model.steps import Clearing, Descent, Detail, Stepping, StepSummary
from tests.capture.programs import without_short_paths


def facts_of(program, kind=StepSummary, needs=Detail.SUMMARY):
    facts, faults = [], []
    tracer = Tracer(facts.append, lambda: needs, faults.append, None)
    tracer.start()
    try:
        result = program()
    finally:
        tracer.finish(None)
    assert faults == []
    return [fact for fact in facts if type(fact) is kind], result


def kinds_of(summary):
    return [type(event) for event in summary.events]


def decaying(steps=100, spike=71):
    torch.manual_seed(0)
    layer, truth = nn.Linear(3, 1), []
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = rate = 0.01 / (step + 1)
        loss = (layer(torch.randn(4, 3)) - (50 if step == spike else 1)).square().mean()
        loss.backward()
        with torch._C.DisableTorchFunction():
            norm = torch.cat([each.grad.flatten() for each in layer.parameters()]).norm().item()
            truth.append((loss.item(), norm, rate))
        optimizer.step()
        optimizer.zero_grad()
    return truth


@pytest.mark.parametrize("setting", [nullcontext, without_short_paths])
def test_each_step_has_its_loss_gradient_and_rate(setting):
    with setting():
        summaries, truth = facts_of(decaying)
    assert [summary.step for summary in summaries] == list(range(100))
    for summary, expected in zip(summaries, truth, strict=True):
        assert kinds_of(summary) == [Clearing, Descent, Stepping][summary.step == 0 :]
        *cleared, descent, stepping = summary.events
        assert (descent.loss, descent.gradient_norm, *stepping.learning_rates) == pytest.approx(expected)
        assert len(descent.leaves) == 2
        assert descent.leaves == stepping.leaves
        assert all(each.leaves == descent.leaves and not each.unused for each in cleared)
    assert len({summary.events[-2].site for summary in summaries}) == 1


def test_a_rule_that_asks_gets_every_pass():
    passes = {need: facts_of(decaying, BackwardPass, need)[0] for need in Detail}
    assert len(passes[Detail.SUMMARY]) < 100
    for need in (Detail.GRADIENTS, Detail.GRAPH, Detail.NODES):
        assert [each.step for each in passes[need] if each.detail >= need] == list(range(100))


@pytest.mark.parametrize("to_none", [True, False])
def test_gradients_cleared_before_any_use_are_marked(to_none):
    def program():
        layer = nn.Linear(3, 1)
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
        for _ in range(50):
            for _ in range(2):
                optimizer.zero_grad(set_to_none=to_none)
                layer(torch.randn(4, 3)).square().mean().backward()
            optimizer.step()

    summaries, _ = facts_of(program)
    assert len(summaries) == 50
    for summary in summaries[1:]:
        assert kinds_of(summary) == [Clearing, Descent, Clearing, Descent, Stepping]
        assert [len(event.unused) for event in summary.events[:3:2]] == [0, 2]


def test_without_an_optimizer_each_backward_is_a_step():
    def program():
        weight = torch.ones(2, requires_grad=True)
        for _ in range(50):
            weight.square().sum().backward()
            with torch.no_grad():
                weight -= 0.01 * weight.grad
            weight.grad = None

    summaries, _ = facts_of(program)
    assert [summary.step for summary in summaries] == list(range(50))
    assert all(kinds_of(summary)[:2] == [Descent, Stepping] for summary in summaries)
    assert not any(event.unused for each in summaries for event in each.events if type(event) is Clearing)


def test_a_scalers_factor_is_taken_out():
    def program():
        weight, scaler = torch.ones(1, requires_grad=True), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.SGD([weight], lr=0.01)
        scaler.scale((3 * weight).sum()).backward()
        scaler.step(optimizer)

    ((summary,), _) = facts_of(program)
    assert (summary.events[0].loss, summary.events[0].gradient_norm) == pytest.approx((3, 3))
