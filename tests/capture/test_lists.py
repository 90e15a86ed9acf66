"""Calls on lists of tensors, as in clipping, scaling and moving averages."""

import math

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

import gradviz
from gradviz.capture.measure import numbers
from tests.capture.programs import blamed, healthy, state_of

LATE = 12
"""Nothing is sampled in this step."""


def fit(before_step, depth=2):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(depth)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(LATE + 2):
        optimizer.zero_grad()
        model(torch.randn(6, 4)).square().mean().backward()
        before_step([*model.parameters()], step == LATE)
        optimizer.step()
    return state_of(model)


def by_hand(parameters):
    gradients = [each.grad for each in parameters]
    total = torch.stack(torch._foreach_norm(gradients)).norm()
    torch._foreach_div_(gradients, total.clamp(min=1))


def reductions(clip, depth):
    """Those that gradviz adds to the clipping in one step. A kernel for a whole list counts once."""
    found = []

    def before_step(parameters, is_late):
        with profile(activities=[ProfilerActivity.CPU]) if is_late else torch.no_grad() as profiler:
            clip(parameters)
        if is_late:
            found.append(sum(each.name in ("aten::sum", "aten::aminmax") for each in profiler.events()))

    with gradviz.trace():
        fit(before_step, depth)
    return found[0]


def test_the_kernels_that_check_a_list_do_not_grow_with_it(monkeypatch):
    monkeypatch.setattr(numbers, "reads_at_once", lambda tensor: False)
    assert reductions(by_hand, 2) == reductions(by_hand, 8) > 0


def test_clipping_ordinary_gradients_needs_no_check(reading):
    assert reductions(lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.1), 8) == 0


@pytest.mark.parametrize("limit", [0.1, 1, math.inf])
def test_clipping_changes_nothing(limit, reading):
    norms = []

    def clip(parameters, _):
        norms.append(nn.utils.clip_grad_norm_(parameters, limit))

    healthy(lambda: (fit(clip), norms[-LATE:]))


def test_a_nan_that_clipping_spreads_keeps_its_line(reading):
    def spoil(parameters, is_late):
        if is_late:
            parameters[1].grad.mul_(0).div_(0)  # culprit
        nn.utils.clip_grad_norm_(parameters, 1.0)

    assert blamed(lambda: fit(spoil), "nonfinite")["step"] == LATE


def test_a_limit_of_nan_is_blamed(reading):
    def clip(parameters, is_late):
        nn.utils.clip_grad_norm_(parameters, math.nan if is_late else 1.0)  # culprit

    assert blamed(lambda: fit(clip), "nonfinite")["step"] == LATE


def test_each_result_has_only_its_own_operands(reading):
    def program():
        weight = torch.ones(2, requires_grad=True)
        unused = (-weight).sqrt()
        _, logs = torch._foreach_log([unused, -weight])  # culprit
        logs.sum().backward()

    blamed(program, "nonfinite")


def test_scalars_of_several_types_are_read_in_order(monkeypatch):
    monkeypatch.setattr(numbers, "reads_at_once", lambda tensor: False)
    dtypes = [torch.float32, torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.bfloat16]
    scalars = [torch.tensor(index, dtype=dtype) for index, dtype in enumerate(dtypes)]
    assert numbers.read_all([None, *scalars]) == [None, *range(len(dtypes))]


class Through(TorchDispatchMode):
    """Under it a call on lists raises no version, as seems to be so for `_foreach_lerp_` on CUDA."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("first", [0, LATE])
def test_a_write_that_raises_no_version_is_found(first, reading):
    def program():
        student, teacher = nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False)
        optimizer = torch.optim.SGD(student.parameters(), lr=0.1)
        for step in range(LATE + 2):
            loss = teacher(student(torch.randn(6, 4))).square().mean()
            if step >= first:
                with torch.no_grad(), Through():
                    torch._foreach_lerp_([*teacher.parameters()], [*student.parameters()], 0.1)  # culprit
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    finding = blamed(program, "silent-mutation")
    assert finding["step"] == first
    assert "`_foreach_lerp_` did not raise the versions" in finding["notes"][0]
