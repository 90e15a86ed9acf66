"""The path for accelerators, on which numbers are read in batches. It is also forced on the CPU."""

import math
import sys
import warnings
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.profiler import ProfilerActivity, profile

import gradviz
from gradviz.capture.measure import numbers
from tests.capture.programs import blamed, healthy, needs_cuda, state_of
from tests.stacks.harness import Trap, check


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(numbers, "reads_at_once", lambda tensor: False)
    return request.param


def fit(trap, device, width=4):
    model = nn.Sequential(nn.Linear(width, 8), nn.Tanh(), trap, nn.Linear(8, 1)).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in trap.steps():
        optimizer.zero_grad()
        model(torch.randn(6, width).to(device)).square().mean().backward()
        optimizer.step()
    return state_of(model)


@pytest.mark.parametrize("phase", [None, "forward", "backward"])
def test_a_nan_has_its_line_and_step(device, phase):
    result = check(lambda trap: fit(trap, device), phase)
    assert phase is None or result["step"] == 4


def test_a_nan_from_a_hook_has_its_line(device):
    def program():
        layer = nn.Linear(2, 2).to(device)
        layer.weight.register_hook(lambda gradient: (-gradient).sqrt())  # culprit
        layer(torch.ones(2, device=device)).sum().backward()
        torch.optim.SGD(layer.parameters(), lr=0.1).step()

    assert blamed(program, "nonfinite")["phase"] == "backward"


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_stop_comes_before_the_update(device, phase):
    trap, layer = Trap(phase), nn.Linear(2, 2).to(device)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    with pytest.raises(gradviz.Stopped), gradviz.trace(stop=True):
        for _ in trap.steps():
            optimizer.zero_grad()
            trap(layer(torch.ones(2, device=device))).sum().backward()
            optimizer.step()
    assert layer.weight.isfinite().all()


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_operands_are_captured_at_the_next_occurrence(device, phase):
    weight = torch.tensor([1.0, -4.0 if phase == "forward" else 0.0], device=device, requires_grad=True)

    def explanation(passes):
        with gradviz.trace() as trace:
            for _ in range(passes):
                weight.grad = None
                (weight * 1).sqrt().sum().backward()
        assert len(trace.findings) == 1
        return str(trace)

    assert "[1]" not in explanation(1)
    assert "[1]" in explanation(2)


def test_a_nan_in_the_data_is_blamed_on_its_first_use(device):
    def program():
        layer, inputs = nn.Linear(2, 2).to(device), torch.ones(3, 2)
        inputs.numpy()[1] = float("nan")
        layer(inputs.to(device)).sum().backward()

    with gradviz.trace() as trace:
        program()
    assert [(each.kind, each.phase) for each in trace.findings] == [("nonfinite", "input")]


def test_a_mask_is_harmless_and_a_fully_masked_row_is_not(device):
    def attend(diagonal):
        scores = torch.randn(3, 3).to(device).requires_grad_()
        hidden = torch.ones(3, 3, dtype=torch.bool, device=device).triu(diagonal)
        for _ in range(5):
            masked = scores.masked_fill(hidden, -torch.inf)
            masked.softmax(1).square().sum().backward()

    healthy(lambda: attend(1))
    with gradviz.trace() as trace:
        attend(0)
    assert [each.kind for each in trace.findings] == ["nonfinite"]


def test_a_nan_that_forward_heals_is_followed_through_views(device):
    def program():
        weight = torch.ones(2, 2, device=device, requires_grad=True)
        logs = (weight - torch.eye(2, device=device) * 2).log()  # culprit
        logs.t().square().nan_to_num().sum().backward()

    with gradviz.trace() as trace:
        program()
    assert [each.culprit.source.endswith("# culprit") for each in trace.findings] == [True]


def test_a_nan_in_a_hand_written_update_has_its_line(device):
    def program():
        weight = torch.zeros(2, device=device, requires_grad=True)
        for _ in range(3):
            weight.grad = None
            (weight - 1).square().sum().backward()
            with torch.no_grad():
                ratio = weight.norm() / weight.sum()  # culprit
                weight -= ratio * weight.grad

    assert blamed(program, "nonfinite")["phase"] == "update"


def waits_in_a_step(device, depth, step, kind=torch.optim.SGD):
    """How often gradviz waits for the device in this step of a model that never waits itself."""
    layers = [nn.Linear(4, 4).to(device) for _ in range(depth)]
    weights = [each for layer in layers for each in layer.parameters()]
    optimizer = kind(weights, lr=0.01)
    inputs, hidden = torch.randn(4, 4).to(device), torch.eye(4, dtype=torch.bool, device=device)

    def train():
        optimizer.zero_grad(set_to_none=False)
        state = inputs
        for layer in layers:
            scores = layer(state).mul_(0.5).exp().masked_fill(hidden, -torch.inf)
            state = state + scores.softmax(1).square().div_(2)
        state.mean().backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()

    waits, counting = [], waits_on_cpu if device == "cpu" else waits_on_cuda
    with gradviz.trace() as trace:
        for each in range(step + 1):
            with counting(waits) if each == step else nullcontext():
                train()
    assert (trace.findings, trace.to_dict()["fault"]) == ([], None)
    return len(waits)


@contextmanager
def waits_on_cpu(waits):
    """Reading one number is `item`, which torch's profiler sees. A batch is `tolist`, which Python's sees."""

    def note(frame, event, function):
        if event == "c_call" and function.__name__ == "tolist":
            waits.append(function)

    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        sys.setprofile(note)
        try:
            yield
        finally:
            sys.setprofile(None)
    waits += [event for event in profiler.events() if event.name == "aten::item"]


@contextmanager
def waits_on_cuda(waits):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits += [each for each in caught if "called a synchronizing" in str(each.message)]


@pytest.mark.parametrize("step", [0, 8])
def test_the_waits_of_a_sampled_step_do_not_grow_with_the_model(device, step):
    assert 0 < waits_in_a_step(device, 6, step) == waits_in_a_step(device, 2, step) <= 12


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.RMSprop])
@pytest.mark.parametrize("step", [12, 44])
def test_an_ordinary_step_waits_once(device, step, kind):
    assert waits_in_a_step(device, 4, step, kind) == 1


def fit_until(device, fault, steps):
    """The fault is in step 12, in which nothing is sampled."""
    model = nn.Linear(3, 2).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with gradviz.trace() as trace:
        for step in range(steps):
            now = fault if step == 12 else None
            inputs = torch.from_numpy(np.full((4, 3), math.nan if now == "data" else 0.5, np.float32))
            bound = torch.full((4, 2), 200.0 if now == "operand" else 0.0)
            gate = 0 if now == "clipping" else 1
            optimizer.zero_grad()
            scores = model(inputs.to(device).flip(0))  # data
            scaled = scores * bound.to(device).exp()  # operand
            torch.where(scaled.isfinite(), scaled, scores).square().mean().backward()
            model.bias.grad.mul_(gate).div_(gate).clamp_(min=-1)  # clipping
            optimizer.param_groups[0]["lr"] = math.inf if now == "update" else 0.01
            optimizer.step()  # update
    assert trace.to_dict()["fault"] is None
    return trace.findings


@pytest.mark.parametrize("fault", ["data", "operand", "clipping", "update"])
@pytest.mark.parametrize("steps", [13, 16])
def test_a_nan_that_is_read_late_keeps_its_line_and_step(device, fault, steps):
    torch.manual_seed(0)
    (finding,) = fit_until(device, fault, steps)
    assert (finding.kind, finding.step) == ("nonfinite", 12)
    assert finding.culprit.source.endswith(f"# {fault}")


def test_a_custom_backward_is_seen_on_the_devices_thread(device):
    class Root(torch.autograd.Function):
        forward = staticmethod(lambda context, inputs: inputs.clone())

        @staticmethod
        def backward(context, gradient):
            return (-gradient).log()  # culprit

    def program():
        weight = torch.ones(2, device=device, requires_grad=True)
        Root.apply(weight).sum().backward()
        torch.optim.SGD([weight], lr=0.1).step()

    assert blamed(program, "nonfinite")["phase"] == "backward"


@pytest.mark.parametrize("step", [0, 12])
@pytest.mark.parametrize(
    ("spoil", "made"),
    [
        (lambda signs, gap: signs / gap, "made Inf"),
        (lambda signs, gap: (signs + 2 * gap).log(), "made NaN"),
        (lambda signs, gap: (signs + 1 + gap).log(), "made -Inf"),
        (lambda signs, gap: -gap.sqrt(), "made -Inf"),
        (lambda signs, gap: signs * gap.sqrt(), "made Inf"),
        (lambda signs, gap: (signs + 1) * gap.sqrt(), "made NaN"),
    ],
    ids=["both infinities", "log", "log of 0", "falling slope", "infinite slope", "zero times that slope"],
)
def test_the_headline_tells_nan_from_inf(device, spoil, made, step):
    signs = torch.tensor([1.0, -1.0], device=device)
    weight = torch.ones(2, device=device, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.01)
    with gradviz.trace() as trace:
        for each in range(step + 1):
            optimizer.zero_grad()
            spoil(signs, weight - weight.detach() + float(each < step)).sum().backward()
            optimizer.step()
    (finding,) = trace.findings
    assert made in finding.title


@pytest.mark.parametrize(
    "asserting", [lambda p: F.binary_cross_entropy(p, torch.ones_like(p)), lambda p: p.multinomial(1)]
)
@pytest.mark.parametrize("source", ["forward", "input"])
def test_a_nan_is_read_before_a_kernel_asserts_on_it(asserting, source, monkeypatch):
    """A real assert would end this process's use of CUDA, so that is in `device_programs.py`."""
    monkeypatch.setattr(numbers, "reads_at_once", lambda tensor: False)
    data = torch.tensor([1.0, math.nan if source == "input" else -1.0])
    with pytest.raises(RuntimeError), gradviz.trace() as trace:
        chances = (data if source == "input" else data.log()).sigmoid()
        try:
            asserting(chances)
        finally:
            monkeypatch.setattr(numbers, "read_all", lambda scalars: [None] * len(scalars))
    assert [(each.kind, each.phase) for each in trace.findings] == [("nonfinite", source)]
