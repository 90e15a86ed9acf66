"""Checks take little memory, and one that gets none is skipped."""

import math
from contextlib import nullcontext
from itertools import accumulate

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.profiler import ProfilerActivity, profile

import gradviz
from gradviz.capture.measure import elements, ranges
from tests.capture.programs import blamed, healthy, needs_cuda, train


@pytest.mark.parametrize("shape", [(), (100,), (3, 50), (50, 3), (1, 7, 1, 9), (4, 5, 6)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_ranges_in_parts_are_those_of_the_whole(shape, dtype, monkeypatch):
    monkeypatch.setattr(ranges, "MIN_PART_SIZE", 8)
    tensor = torch.randn(shape).to(dtype)
    wide = tensor.float()
    assert ranges.of_elements(tensor) == (wide.min(), wide.max())
    for axis in range(len(shape)):
        for exponentiate, sums in ((False, wide.sum(axis)), (True, wide.exp().sum(axis))):
            expected = pytest.approx((sums.min().item(), sums.max().item()), abs=1e-3)
            assert ranges.of_sums(tensor, axis, exponentiate) == expected


def test_a_nan_in_one_part_shows_in_the_range(monkeypatch):
    monkeypatch.setattr(ranges, "MIN_PART_SIZE", 8)
    tensor = torch.ones(100).index_fill(0, torch.tensor(50), math.nan)
    assert all(map(math.isnan, ranges.of_elements(tensor)))


def peak_on_cpu(program):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        program()
    events = [each for each in profiler.profiler.kineto_results.events() if each.name() == "[memory]"]
    return max(accumulate(each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())))


def peak_on_cuda(program):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    program()
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("device", "peak"), [("cpu", peak_on_cpu), pytest.param("cuda", peak_on_cuda, marks=needs_cuda)]
)
def test_a_large_loss_barely_raises_the_peak(device, peak, dtype):
    bias = torch.zeros(16_000, device=device, dtype=dtype, requires_grad=True)
    labels = torch.arange(2_000, device=device)

    def program(setting):
        with setting():
            F.nll_loss(F.log_softmax(bias.expand(len(labels), -1) * 2, 1), labels).backward()

    assert peak(lambda: program(gradviz.trace)) <= 1.05 * peak(lambda: program(nullcontext))
    assert gradviz.last().to_dict()["fault"] is None


def out_of_memory(*args, **kwargs):
    raise torch.OutOfMemoryError("out of memory")


def test_a_loss_that_cannot_be_measured_is_skipped(monkeypatch):
    monkeypatch.setattr(ranges, "of_elements", out_of_memory)
    assert healthy(train)["steps"] == 5


def test_a_nan_keeps_its_line_when_its_elements_cannot_be_found(monkeypatch):
    def program():
        logs = (nn.Linear(2, 2)(torch.ones(2)) - 9).log()  # culprit
        logs.sum().backward()

    monkeypatch.setattr(elements, "local", out_of_memory)
    assert "NaN" in blamed(program, "nonfinite")["title"]
