"""Prints the findings of programs on the given device: each one's kind, and whether it is the culprit."""

import json
import os
import sys
from contextlib import suppress
from itertools import product

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradviz

DEVICE = sys.argv[1]
if DEVICE == "sim":
    import simdevice  # noqa: F401


def slope_of(output, inputs):
    return torch.autograd.grad(output.sum(), inputs, create_graph=True)[0]


def gradient_penalty(model, inputs, _):
    scores = model(inputs)
    return scores.mean() + (slope_of(scores, inputs).norm(dim=1) - 1).square().mean()


def second_derivative(model, inputs, _):
    values = model(inputs)
    return (slope_of(slope_of(values, inputs), inputs) + values).square().mean()


def inner_loop(model, inputs, _):
    fast = dict(model.named_parameters())
    for _ in range(2):
        loss = torch.func.functional_call(model, fast, inputs).square().mean()
        gradients = torch.autograd.grad(loss, list(fast.values()), create_graph=True)
        fast = {name: fast[name] - 0.1 * gradient for name, gradient in zip(fast, gradients, strict=True)}
    return torch.func.functional_call(model, fast, inputs).square().mean()


def reentrant(model, inputs, _):
    return checkpoint(model, inputs, use_reentrant=True).square().mean()


def step_before_penalty(model, inputs, optimizer):
    scores = model(inputs).sum()
    slope = slope_of(scores, inputs)
    scores.backward(retain_graph=True)
    optimizer.step()  # culprit
    return slope.square().mean()


def data_write_before_penalty(model, inputs, _):
    scores = model(inputs)
    slope = slope_of(scores, inputs)
    model[0].weight.data.mul_(0.5)  # culprit
    return scores.mean() + slope.square().mean()


def nan_in_penalty(model, inputs, _):
    slope = slope_of(model(inputs) * (inputs[:, :1] > 0), inputs)
    return slope.square().sum(1).sqrt().mean() + model(inputs).mean()  # culprit


def nan_before_an_assert(model, inputs, _):
    logs = inputs.log()  # culprit
    chances = model(logs).sigmoid()
    return nn.functional.binary_cross_entropy(chances, torch.ones_like(chances))


def steps_in_backward(model, inputs, optimizer):
    def update(_):
        optimizer.step()
        optimizer.zero_grad()

    with model[0].weight.register_post_accumulate_grad_hook(update):
        model(inputs).square().mean().backward()


def findings(objective, earlier_nodes):
    torch.manual_seed(0)
    for _ in range(earlier_nodes):
        torch.ones(1, requires_grad=True).neg()
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters())
    with suppress(RuntimeError), gradviz.trace() as trace:
        for _ in range(12):
            optimizer.zero_grad()
            loss = objective(model, torch.randn(12, 4).to(DEVICE).requires_grad_(), optimizer)
            if loss is not None:
                loss.backward()
                optimizer.step()
    data = trace.to_dict()
    assert data["fault"] is None
    assert data["steps"] == 12 or trace.findings, data["error"]
    return [(each.kind, each.culprit.source.endswith("# culprit")) for each in trace.findings]


HEALTHY = [gradient_penalty, second_derivative, inner_loop, reentrant, steps_in_backward]
FAULTY = [step_before_penalty, data_write_before_penalty, nan_in_penalty, nan_before_an_assert]

torch.optim.SGD([torch.ones(1)])  # its lazy imports are paid for once, before the forks
for objective, earlier_nodes in product(HEALTHY + FAULTY, (0, 500)):
    if not (child := os.fork()):  # each starts with new autograd threads, whose counters are at zero
        found = findings(objective, earlier_nodes)
        print(json.dumps([f"{objective.__name__} after {earlier_nodes}", found]), flush=True)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
