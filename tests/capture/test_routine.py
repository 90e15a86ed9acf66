"""A fault in a step that was let by as routine is explained as if the step had been watched closely."""

import math
from contextlib import suppress

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gradviz
from gradviz.capture.routine import Routine
from tests.capture.programs import healthy

BAD_STEP = 44
FAULTS = {
    "overwritten": "inplace-modified",
    "overwritten through data": "silent-mutation",
    "step before backward": "inplace-modified",
    "second backward": "graph-reused",
    "old graph": "graph-reused",
    "not cleared": "stale-gradient",
    "second step": "stale-gradient",
    "overflow in backward": "nonfinite",
    "NaN from a hook": "nonfinite",
    "NaN after backward": "nonfinite",
    "wild derivative": "nonfinite",
    "dead gradient": "zero-gradient",
}


def fit(fault=None):
    torch.manual_seed(0)
    first, second = nn.Linear(3, 4), nn.Linear(4, 1)
    optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], lr=1e-3)
    inputs, targets, hidden = torch.rand(8, 3), torch.full((8, 1), 5.0), None
    for step in range(BAD_STEP + 8):
        now = fault if step == BAD_STEP else None
        if now != "not cleared":
            optimizer.zero_grad()
        hidden = hidden if now == "old graph" else first(inputs).tanh()
        scores = second(hidden)
        if now == "overflow in backward":
            scores = (scores - scores.detach()) * 1e30 * 1e30
        if now == "wild derivative":
            scores = (scores - scores).sqrt()
        if fault == "dead gradient" and step >= BAD_STEP:
            scores = (scores - 99).relu()
        if now == "NaN from a hook":
            hidden.register_hook(lambda gradient: gradient * math.nan)
        loss = F.mse_loss(scores, targets)
        if now == "overwritten":
            hidden.mul_(2)
        if now == "overwritten through data":
            hidden.data.mul_(2)
        if now == "step before backward":
            second.weight.grad = torch.ones(1, 4)
            optimizer.step()
        for _ in range(2 if now == "second backward" else 1):
            loss.backward()
        if now == "NaN after backward":
            first.bias.grad.sub_(99).sqrt_()
        for _ in range(2 if now == "second step" else 1):
            optimizer.step()
    return [*first.parameters(), *second.parameters()]


@pytest.fixture
def admitted(monkeypatch):
    steps, admit = [], Routine.admit

    def counting(self, call):
        repeat = admit(self, call)
        steps.extend([repeat.memory.step] if repeat else [])
        return repeat

    # Under the name of this file, the frame would count as a line of the program.
    counting.__code__ = counting.__code__.replace(co_filename=admit.__code__.co_filename)
    monkeypatch.setattr(Routine, "admit", counting)
    return steps


def test_only_steps_that_are_not_charted_are_let_by(admitted):
    assert healthy(fit)["backward_calls"] == BAD_STEP + 8
    assert admitted == [*range(34, 40), *range(42, 48), 50, 51]


def explanation(fault):
    with suppress(RuntimeError), gradviz.trace() as trace:
        fit(fault)
    assert trace.to_dict()["fault"] is None
    return [(each.kind, each.step, each.title, each.culprit.line, each.names) for each in trace.findings]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_late_fault_gets_the_same_explanation(fault, admitted, monkeypatch):
    found = explanation(fault)
    assert BAD_STEP - 1 in admitted
    assert FAULTS[fault] in [kind for kind, *_ in found]
    monkeypatch.setattr(Routine, "admit", lambda self, call: None)
    assert found == explanation(fault)
