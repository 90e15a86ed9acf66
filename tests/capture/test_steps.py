"""Every way to update weights is recorded, and `stop=True` gets in before each."""

import copy
import math
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn

import gradviz
from tests.capture.programs import blamed, healthy, installed, train

OPTIMIZERS = {
    f"{kind.__name__}-{manner}": partial(kind, **{"foreach": False} if manner == "loop" else {manner: True})
    for kind in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)
    for manner in ("loop", "foreach", "fused")
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_steps_are_counted_and_unchanged(name):
    assert healthy(lambda: train(7, OPTIMIZERS[name]))["steps"] == 7


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("healthy_steps", [0, 45])
def test_a_step_under_a_live_graph_is_blamed(name, healthy_steps):
    def program():
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
        optimizer = OPTIMIZERS[name](model.parameters(), lr=0.01)
        for step in range(healthy_steps + 1):
            optimizer.zero_grad()
            first, second = (model(torch.randn(3, 2)).square().sum() for _ in range(2))
            first.backward()
            optimizer.step()  # culprit
            if step == healthy_steps:
                second.backward()

    finding = blamed(program, "silent-mutation" if "fused" in name else "inplace-modified")
    assert "model[1].weight" in finding["names"]


def test_a_step_counts_once_though_its_optimizer_is_made_after_backward():
    def program():
        layer = nn.Linear(2, 1)
        for _ in range(3):
            layer.zero_grad()
            layer(torch.ones(2)).backward()
            torch.optim.SGD(layer.parameters(), lr=0.1).step()

    data = healthy(program)
    assert (data["steps"], data["history"]["steps"]) == (3, [0, 1, 2])


@pytest.mark.parametrize("bad_step", [0, 37])
@pytest.mark.parametrize(
    "alias", [lambda tensor: tensor.data, torch.Tensor.detach, lambda tensor: tensor[:1]]
)
def test_a_gradient_spoiled_through_an_alias_is_not_blamed_on_the_step(alias, bad_step):
    def program():
        layer = nn.Linear(2, 2)
        optimizer = torch.optim.Adam(layer.parameters())
        for step in range(bad_step + 2):
            optimizer.zero_grad()
            layer(torch.ones(2)).sum().backward()
            if step == bad_step:
                alias(layer.bias.grad).div_(0)  # culprit
            optimizer.step()

    assert blamed(program, "nonfinite")["step"] == bad_step


@pytest.mark.parametrize("reload_step", [None, 35, 37])
def test_an_unread_step_is_blamed_though_the_weights_were_once_reloaded(reload_step):
    def program():
        layer = nn.Linear(2, 2)
        optimizer = torch.optim.Adam(layer.parameters())
        for step in range(40):
            if step == reload_step:
                layer.load_state_dict(copy.deepcopy(layer.state_dict()))
            optimizer.param_groups[0]["weight_decay"] = math.nan if step == 37 else 0
            optimizer.zero_grad()
            layer(torch.ones(2)).sum().backward()
            optimizer.step()  # culprit

    finding = blamed(program, "nonfinite")
    assert (finding["phase"], finding["step"]) == ("update", 37)


@pytest.mark.parametrize("clears_the_model", [False, True])
@pytest.mark.parametrize("unseen_step", [1, 5, 37])
def test_a_gradient_made_out_of_sight_after_clearing_is_not_stale(unseen_step, clears_the_model):
    """DDP does this to parameters that only other ranks have used."""

    def program():
        layer = nn.Linear(2, 2)
        optimizer = torch.optim.Adam(layer.parameters())
        for step in range(unseen_step + 2):
            (layer if clears_the_model else optimizer).zero_grad()
            loss = layer(torch.ones(2)).sum()
            with torch._C.DisableTorchFunction() if step == unseen_step else nullcontext():
                loss.backward()
            optimizer.step()

    healthy(program)


def with_optimizer(name):
    def update(model, loss):
        optimizer = OPTIMIZERS[name](model.parameters(), lr=0.01)
        while True:
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
            yield

    return update


def with_closure(model, loss):
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.001, max_iter=2)

    def closure():
        optimizer.zero_grad()
        value = loss()
        value.backward()
        return value

    while True:
        optimizer.step(closure)
        yield


def by_hand(write):
    def update(model, loss):
        while True:
            model.zero_grad()
            loss().backward()
            with torch.no_grad():
                write(list(model.parameters()))
            yield

    return update


def subtract(weights):
    for weight in weights:
        weight -= 0.01 * weight.grad


def through_data(weights):
    for weight in weights:
        weight.data.add_(weight.grad, alpha=-0.01)


def assign_data(weights):
    for weight in weights:
        weight.data = weight.data - 0.01 * weight.grad


def foreach(weights):
    torch._foreach_add_(weights, [weight.grad for weight in weights], alpha=-0.01)


def from_autograd_grad(model, loss):
    while True:
        gradients = torch.autograd.grad(loss(), list(model.parameters()))
        with torch.no_grad():
            for weight, gradient in zip(model.parameters(), gradients, strict=True):
                weight.copy_(weight - 0.01 * gradient)
        yield


UPDATES = {
    **{name: with_optimizer(name) for name in ("SGD-loop", "Adam-foreach", "Adam-fused")},
    **{write.__name__: by_hand(write) for write in (subtract, through_data, assign_data, foreach)},
    "closure": with_closure,
    "autograd.grad": from_autograd_grad,
}
FAULTS = {
    "forward NaN": lambda scores: (scores - 99).log(),
    "backward NaN": lambda scores: (scores - scores).sqrt(),
    "backward Inf": lambda scores: (scores - scores.detach()).sqrt(),
    "input": lambda scores: scores * torch.tensor(math.nan),
}


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("bad_step", [0, 45])
def test_stop_raises_before_the_weights_are_spoiled(update, fault, bad_step):
    torch.manual_seed(0)
    model, before = nn.Linear(3, 2), installed()

    def loss():
        scores = model(torch.rand(4, 3))
        return (FAULTS[fault](scores) if step >= bad_step else scores.square()).sum()

    steps = UPDATES[update](model, loss)
    with pytest.raises(gradviz.Stopped), gradviz.trace(stop=True) as trace:
        for step in range(bad_step + 3):  # noqa: B007
            next(steps)
    assert step == bad_step
    assert all(weight.isfinite().all() for weight in model.parameters())
    assert [finding.kind for finding in trace.findings] == ["nonfinite"]
    assert installed() == before


@pytest.mark.parametrize("update", UPDATES)
def test_stop_leaves_a_healthy_run_alone(update):
    model = nn.Linear(3, 2)
    steps = UPDATES[update](model, lambda: model(torch.rand(4, 3)).square().sum())
    with gradviz.trace(stop=True) as trace:
        for _ in range(12):
            next(steps)
    assert trace.findings == []
