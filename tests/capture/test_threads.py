"""Nodes made on other threads take their true place in the order of events, and unseen passes are counted."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradviz
from tests.capture.programs import healthy, run_both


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


def test_the_gradients_of_a_model_that_the_trace_never_met_are_not_read():
    """Another thread may be freeing them, and the read would then crash the process."""

    class Watched(torch.nn.Parameter):
        reads = 0

        @property
        def grad(self):
            Watched.reads += 1

    other = torch.nn.ParameterList([Watched(torch.ones(2))])
    with gradviz.trace():
        torch.nn.Linear(2, 1)(torch.ones(2)).sum().backward()
    assert (len(other), Watched.reads) == (1, 0)
