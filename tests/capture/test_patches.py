"""What gradviz stands in for in torch acts like the original, and gets along with other libraries."""

import inspect
import traceback
from contextlib import nullcontext

import pytest
import torch
from torch.nn import functional as F
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

import gradviz
from gradviz.tracebacks import hide_tracer_frames
from tests.capture.programs import healthy, installed, run_both, train

PATCHED = [(Optimizer, "zero_grad"), (F, "handle_torch_function")]


def wrapped(function, calls):
    def wrapper(*args, **kwargs):
        calls.append(None)
        return function(*args, **kwargs)

    return wrapper


@pytest.mark.parametrize(("owner", "name"), PATCHED)
def test_an_earlier_replacement_stays_in_use(owner, name, monkeypatch):
    calls = []
    monkeypatch.setattr(owner, name, wrapped(getattr(owner, name), calls))
    with gradviz.trace() as trace:
        train(5)
    assert len(calls) >= 5
    assert (trace.findings, trace.to_dict()["steps"]) == ([], 5)


@pytest.mark.parametrize(("owner", "name"), PATCHED)
def test_a_later_replacement_outlives_the_trace(owner, name, monkeypatch):
    monkeypatch.setattr(owner, name, getattr(owner, name))
    with gradviz.trace() as trace:
        setattr(owner, name, theirs := wrapped(getattr(owner, name), []))
    assert getattr(owner, name) is theirs
    with torch.device("cpu"):  # a function mode
        train(2)
    assert trace.to_dict()["operations"] == 0


def test_the_last_of_nested_traces_puts_the_originals_back():
    before = installed()
    with gradviz.trace() as outer:
        with gradviz.trace() as inner:
            train(5)
        train(5)
    assert installed() == before
    assert (inner.to_dict()["steps"], outer.to_dict()["steps"]) == (5, 10)
    assert inner.findings == outer.findings == []


def test_zero_grad_keeps_its_signature():
    expected = inspect.signature(Optimizer.zero_grad), Optimizer.zero_grad.__doc__
    with gradviz.trace():
        assert (inspect.signature(Optimizer.zero_grad), Optimizer.zero_grad.__doc__) == expected


def test_a_mode_inside_the_trace_sees_the_same_calls_and_types():
    class Listing(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append((getattr(func, "__qualname__", ""), types))
            return func(*args, **(kwargs or {}))

    def program():
        seen.clear()
        with Listing():
            train(2, torch.optim.SGD)
        return seen.copy()

    seen = []
    healthy(program)
    assert "relu" in dict(seen)


@pytest.mark.parametrize("reflects", [False, True])
def test_an_operator_can_still_defer_to_the_other_operand(reflects):
    other = type("Other", (), {"__rpow__": lambda *_: "reflected"} if reflects else {})()
    data = run_both(lambda: torch.ones(2) ** other)
    assert (data["error"] is None) == reflects


FAILURES = {
    "function": lambda: F.cross_entropy(torch.ones(2, 3), torch.ones(5, dtype=torch.long)),
    "method": lambda: torch.ones(2).split([5]),
    "backward": lambda: torch.ones(1).backward(),
    "elsewhere in torch": lambda: torch.einsum("ij->k", torch.ones(2, 2)),
    "zero_grad": lambda: torch.optim.SGD([torch.ones(1)]).zero_grad(unknown=True),
}


@pytest.mark.parametrize("failure", FAILURES)
def test_a_shown_traceback_has_the_frames_of_an_untraced_one(failure):
    def frames(setting):
        with pytest.raises((RuntimeError, ValueError, TypeError)) as raised, setting:
            FAILURES[failure]()
        hide_tracer_frames(raised.value)
        return [(each.name, each.lineno) for each in traceback.extract_tb(raised.value.__traceback__)]

    assert frames(gradviz.trace()) == frames(nullcontext())
