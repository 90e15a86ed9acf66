"""However traced code ends, torch is left as it was found."""

from contextlib import suppress

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import gradviz
from tests.capture.programs import blamed, healthy, installed, run_both, train


def in_forward(error):
    class Failing(nn.Module):
        def forward(self, inputs):
            raise error

    nn.Sequential(nn.Linear(2, 2), Failing())(torch.ones(2))


def raiser(error):
    def fail(*_):
        raise error

    return fail


def in_tensor_hook(error):
    hidden = torch.ones(2, requires_grad=True).exp()
    hidden.register_hook(raiser(error))
    hidden.log().sum().backward()


def in_custom_backward(error):
    class Failing(torch.autograd.Function):
        forward = staticmethod(lambda context, inputs: inputs.clone())
        backward = staticmethod(raiser(error))

    Failing.apply(torch.ones(2, requires_grad=True)).sum().backward()


def in_step(error):
    class Failing(torch.optim.SGD):
        step = raiser(error)

    train(make_optimizer=Failing)


def in_closure(error):
    torch.optim.LBFGS([torch.ones(2, requires_grad=True)]).step(raiser(error))


def in_fast_path(error):
    layer = nn.TransformerEncoderLayer(4, 2, batch_first=True).eval()
    layer.linear1.register_forward_hook(raiser(error))
    with torch.no_grad():
        layer(torch.ones(1, 2, 4))


PLACES = [in_forward, in_tensor_hook, in_custom_backward, in_step, in_closure, in_fast_path]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("kind", "status"), [(ValueError, "failed"), (KeyboardInterrupt, "interrupted")])
def test_an_exception_passes_through_and_leaves_nothing_behind(place, kind, status):
    before, error = installed(), kind("planted")
    with pytest.raises(kind) as raised, gradviz.trace() as trace:
        place(error)
    assert raised.value is error
    assert error.__context__ is None
    assert installed() == before
    data = trace.to_dict()
    assert (data["status"], data["fault"]) == (status, None)
    train(2)
    assert trace.to_dict()["operations"] == data["operations"]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt])
def test_tracing_goes_on_after_a_caught_exception(place, kind):
    with gradviz.trace() as trace:
        with pytest.raises(kind):
            place(kind())
        weight = torch.ones(2, requires_grad=True)
        (-weight).log().sum().backward()
    assert ("nonfinite", "forward") in [(each.kind, each.phase) for each in trace.findings]


@pytest.mark.parametrize("healthy_steps", [0, 40])
def test_recording_resumes_after_a_step_that_raised(healthy_steps):
    def program():
        layer = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(layer.parameters(), lr=1e-4)
        for step in range(healthy_steps + 1):
            optimizer.zero_grad()
            layer(torch.ones(2)).sum().backward()
            if step == healthy_steps:
                optimizer.register_step_pre_hook(raiser(ValueError()))
            with suppress(ValueError):
                optimizer.step()
        (layer(torch.ones(2)) - 99).log().sum().backward()  # culprit

    assert blamed(program, "nonfinite")["phase"] == "forward"


@pytest.mark.parametrize("interrupted", [False, True])
def test_no_hook_stays_on_a_retained_graph(interrupted):
    weight = torch.ones(2, requires_grad=True)
    hidden = weight.exp()
    loss = hidden.log().sum()
    if interrupted:
        hidden.register_hook(raiser(KeyboardInterrupt()))
    with gradviz.trace():
        try:
            loss.backward(retain_graph=True)
        except KeyboardInterrupt:
            assert interrupted
    for node in (loss.grad_fn, loss.grad_fn.next_functions[0][0], hidden.grad_fn):
        assert len(node.register_hook(lambda *_: None).hooks_dict_ref()) == 1


def test_a_mode_that_outlives_the_trace_stays_in_place():
    class Counting(TorchFunctionMode):
        calls = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.calls += 1
            return func(*args, **(kwargs or {}))

    before, mode = installed(), Counting()
    with gradviz.trace():
        mode.__enter__()
    torch.ones(1)
    mode.__exit__(None, None, None)
    assert mode.calls == 1
    assert installed() == before


def test_training_is_unchanged():
    assert healthy(lambda: train(20))["steps"] == 20


def test_errors_and_warnings_are_unchanged():
    def program():
        nn.functional.mse_loss(torch.ones(3, 1), torch.ones(3))
        torch.ones(2) @ torch.ones(3)

    assert run_both(program)["error"].startswith("RuntimeError")
