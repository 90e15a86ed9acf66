"""A fault in a step that was let by as a repeat is explained as if the step had been watched closely."""

import math
from contextlib import suppress
from functools import partial

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import gradviz
from gradviz.capture.backward import Repeats
from tests.capture.programs import healthy, without_short_paths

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
    "infinite derivative": "nonfinite",
    "dead gradient": "zero-gradient",
}


def fit(fault=None, bad_step=BAD_STEP):
    torch.manual_seed(0)
    first, second = nn.Linear(3, 4), nn.Linear(4, 1)
    optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], lr=1e-3)
    inputs, targets, hidden = torch.rand(8, 3), torch.full((8, 1), 5.0), None
    for step in range(bad_step + 8):
        now = fault if step == bad_step else None
        if now != "not cleared":
            optimizer.zero_grad()
        hidden = hidden if now == "old graph" else first(inputs).tanh()
        scores = second(hidden)
        if now == "overflow in backward":
            scores = (scores - scores.detach()) * 1e30 * 1e30
        if now == "infinite derivative":
            scores = (scores - scores).sqrt()
        if fault == "dead gradient" and step >= bad_step:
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
    steps, admit = [], Repeats.admit

    def counting(self, loss, site):
        repeat = admit(self, loss, site)
        steps.extend([repeat.memory.step] if repeat else [])
        return repeat

    # Under the name of this file, the frame would count as a line of the program.
    counting.__code__ = counting.__code__.replace(co_filename=admit.__code__.co_filename)
    monkeypatch.setattr(Repeats, "admit", counting)
    return steps


def test_only_rounds_that_are_not_sampled_are_let_by(admitted):
    assert healthy(fit)["backward_calls"] == BAD_STEP + 8
    assert admitted == [*range(3, 8), *range(10, 32), *range(34, BAD_STEP + 8)]


def explanation(program, *args):
    with suppress(RuntimeError), gradviz.trace() as trace:
        program(*args)
    data = trace.to_dict()
    assert data["fault"] is None
    findings = [(each.kind, each.step, each.title, each.culprit.line, each.names) for each in trace.findings]
    return findings, data["steps"], data["backward_calls"]


def close_explanation(program, *args):
    with without_short_paths():
        return explanation(program, *args)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("bad_step", [20, BAD_STEP])
def test_a_late_fault_gets_the_same_explanation(fault, bad_step, admitted):
    found = explanation(fit, fault, bad_step)
    assert bad_step - 1 in admitted
    assert FAULTS[fault] in [kind for kind, *_ in found[0]]
    assert found == close_explanation(fit, fault, bad_step)


def leap(bad_step):
    torch.manual_seed(0)
    layer = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1e-3)
    for step in range(bad_step + 1):
        scale = 1e25 if step == bad_step else 1.0
        optimizer.zero_grad()
        scores = layer(torch.rand(8, 3)) * (1 / scale)
        scores = scores * scale
        (scores * scale).mean().backward()
        optimizer.step()


def test_an_overflow_in_backward_after_a_leap_of_the_loss_is_placed_as_in_the_first_step():
    culprits = []
    for bad_step in (0, BAD_STEP):
        with gradviz.trace() as trace:
            leap(bad_step)
        culprits += [(each.kind, each.phase, each.culprit.source.strip()) for each in trace.findings]
    assert culprits == [("nonfinite", "backward", "scores = scores * scale")] * 2


def improvise(moves, fused, has_spare):
    """Trains properly for long enough to take the short paths, and then makes these moves."""
    torch.manual_seed(0)
    model, spare = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 1)), nn.Parameter(torch.ones(1))
    groups = [[*model[0].parameters(), *[spare] * has_spare], model[1].parameters()]
    optimizer = torch.optim.Adam([{"params": each} for each in groups], lr=1e-4, fused=fused)
    other = torch.optim.SGD(model[1].parameters(), lr=1e-4)
    inputs, targets, loss = torch.rand(8, 3), torch.full((8, 1), 5.0), None
    for move in [*ORDINARY * 36, *moves]:
        if move == "clear":
            optimizer.zero_grad()
        elif move == "zero":
            optimizer.zero_grad(set_to_none=False)
        elif move == "clear the model":
            model.zero_grad()
        elif move == "clear the other":
            other.zero_grad()
        elif move == "forward":
            loss = F.mse_loss(model(inputs), targets)
        elif move == "backward":
            loss.backward()
        elif move == "step":
            optimizer.step()
        elif move == "other step":
            other.step()
        elif move == "freeze":
            model[0].requires_grad_(not model[0].bias.requires_grad)
        elif move == "drop a group":
            del optimizer.param_groups[1:]
        elif move == "reassign":
            model[1].bias.grad = model[1].bias.grad
        elif move == "assign":
            spare.grad = torch.ones(1)
        else:
            for weight in model.parameters():
                if weight.grad is not None:
                    weight.grad.fill_(0.5 if move == "refill" else math.nan)


ORDINARY = ["clear", "forward", "backward", "step"]
ODD = ["zero", "clear the model", "clear the other", "other step", "freeze", "assign", "refill", "spoil"]
ODD += ["drop a group", "reassign"]
PHRASES = [ORDINARY, ORDINARY[1:], ORDINARY[:3], ORDINARY[1:3], *([move] for move in ORDINARY + ODD)]


@settings(max_examples=40, derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from(PHRASES), min_size=1, max_size=6), st.booleans(), st.booleans())
@example([["refill", "step"]], False, True)
@example([["step"]], False, True)
@example([["clear", "step"], ORDINARY[1:], ORDINARY[1:]], False, False)
@example([["clear", "forward", "backward", "clear", "step"] * 30], False, False)
@example([ORDINARY, ["forward", "step", "backward"]], True, False)
@example([["drop a group"], ORDINARY, ["other step"]], False, False)
@example([ORDINARY[:3], ["drop a group", "step", "other step"]], False, False)
def test_any_departure_from_the_usual_step_gets_the_same_explanation(phrases, fused, has_spare):
    moves = [move for phrase in phrases for move in phrase]
    program = partial(improvise, moves, fused, has_spare)
    assert explanation(program) == close_explanation(program)
