"""Nodes made on other threads take their true place in the order of events, and unseen passes are counted."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.capture.programs import healthy, needs_cuda, run_both
from tests.capture.simulated import results_of


def on_a_new_thread(function, *args):
    """The pool is handed no tensor, so the work is not followed."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: function(*args)).result()


@pytest.mark.parametrize("earlier_nodes", [0, 500])
def test_forward_on_worker_threads_is_healthy(earlier_nodes):
    def program():
        for _ in range(earlier_nodes):
            torch.ones(1, requires_grad=True).neg()
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(12):
            optimizer.zero_grad()
            shares = [on_a_new_thread(model, share) for share in torch.randn(6, 4).chunk(2)]
            torch.cat(shares).square().mean().backward()
            optimizer.step()

    # In the first step, a worker's graph cannot be told from one that was made before the trace.
    assert not any(on_a_new_thread(healthy, program)["history"]["reach"][1:])


def backward():
    torch.ones(1, requires_grad=True).exp().backward()


def hidden_from_modes():
    with torch._C.DisableTorchFunction():
        backward()


def reentrant():
    checkpoint(torch.exp, torch.ones(1, requires_grad=True), use_reentrant=True).backward()


@pytest.mark.parametrize(
    ("program", "seen", "unseen"),
    [
        (backward, 1, 0),
        (lambda: on_a_new_thread(backward), 0, 1),
        (lambda: (backward(), hidden_from_modes(), backward()), 2, 1),
        (reentrant, 1, 0),
        (lambda: torch.func.grad(torch.sum)(torch.ones(2)), 0, 0),
    ],
    ids=["plain", "thread", "hidden", "reentrant", "transform"],
)
def test_a_backward_out_of_sight_is_counted(program, seen, unseen):
    data = run_both(program)
    assert (data["backward_calls"], data["unseen_backward_calls"]) == (seen, unseen)


@pytest.fixture(scope="module", params=["sim", pytest.param("cuda", marks=needs_cuda)])
def on_the_device(request, tmp_path_factory):
    """The findings of each program in `device_programs.py`, with backward on the device's own thread."""
    return results_of("device_programs.py", request.param, tmp_path_factory)


@pytest.mark.parametrize("earlier_nodes", [0, 500])
@pytest.mark.parametrize(
    "name", ["gradient_penalty", "second_derivative", "inner_loop", "reentrant", "steps_in_backward"]
)
def test_healthy_on_a_device(name, earlier_nodes, on_the_device):
    assert on_the_device[f"{name} after {earlier_nodes}"] == []


@pytest.mark.parametrize("earlier_nodes", [0, 500])
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("step_before_penalty", "inplace-modified"),
        ("data_write_before_penalty", "silent-mutation"),
        ("nan_in_penalty", "nonfinite"),
        ("nan_before_an_assert", "nonfinite"),
    ],
)
def test_faults_on_a_device(name, kind, earlier_nodes, on_the_device):
    assert on_the_device[f"{name} after {earlier_nodes}"] == [[kind, True]]
