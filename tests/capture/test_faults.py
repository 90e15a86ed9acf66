"""A fault in gradviz's own code stops the tracing, says so, and changes nothing for the user."""

import importlib
import inspect
import pkgutil

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradviz
from gradviz import capture
from gradviz.capture.backward import Closing, Opening
from gradviz.capture.intercept import Inside
from gradviz.capture.names import variables
from gradviz.capture.steps import StepWatch
from gradviz.diagnosis import Diagnosis
from tests.capture.programs import bits, installed, outcome, state_of, train

# These stand between the user's call and torch, or undo what the others did: nothing can guard them.
UNGUARDED = ("intercept.", "compat.", "tracer", "postmortem", "scratch")
PLUMBING = {
    "cannot_see",
    "tell",
    "stop_telling",
    "on_renewal",
    "forget",
    "remember_frames",
    "set_updating",
    "set_backward_depth",
}


def writes_by_hand():
    layer, kept = nn.Linear(3, 3), []
    for _ in range(3):
        layer.zero_grad(set_to_none=False)
        kept.append(layer(torch.randn(3)).exp().sum())
        kept[-1].backward()
        layer.bias.data = layer.bias.data - 0.1 * layer.bias.grad
    return state_of(layer)


def closures():
    layer, inputs = nn.Linear(3, 3), torch.randn(3, requires_grad=True)
    optimizer = torch.optim.LBFGS(layer.parameters(), max_iter=1)

    def closure():
        loss = checkpoint(layer, inputs, use_reentrant=True).square().sum()
        loss.backward()
        return loss

    return optimizer.step(closure), state_of(layer)


def failed_backward():
    hidden = torch.ones(3, requires_grad=True).exp()
    hidden.detach().numpy()
    hidden[0] += 1
    hidden.sum().backward()


def refused_write():
    torch.ones(3, requires_grad=True).add_(1)


def nan_in_backward():
    inputs = torch.ones(3, requires_grad=True)
    return torch.autograd.grad((inputs - inputs).sqrt().sum(), inputs)


def nan_in_forward():
    layer = nn.Linear(3, 3)
    nn.functional.mse_loss((layer(torch.ones(3)) - 99).sqrt(), torch.ones(3)).backward()
    torch.optim.SGD(layer.parameters(), lr=0.1).step()
    return state_of(layer)


def nan_in_hooks():
    layer = nn.Linear(3, 3)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    optimizer.register_step_pre_hook(lambda *_: None)
    optimizer.register_step_post_hook(lambda *_: None)
    layer.weight.register_hook(lambda gradient: gradient / 2)
    hidden = layer(torch.ones(3))
    hidden.register_hook(lambda gradient: gradient / 0)
    hidden.sum().backward()
    optimizer.step()
    return state_of(layer)


def training():
    return train(4, torch.optim.SGD, nn.Linear(4, 3))


def routine():
    return train(36, torch.optim.SGD, nn.Linear(4, 3))


def light():
    """Its light trace is at rest for a spike, a NaN in backward, and one in forward."""
    layer = nn.Linear(3, 3)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1e-9)
    for step in range(50):
        optimizer.zero_grad()
        hidden = layer(torch.ones(2, 3) * (99 if step == 7 else 1)).abs() * (step != 20)
        (hidden - 9.0 * (step == 45)).sqrt().sum().backward()
        if step != 20:
            optimizer.step()
    return state_of(layer)


SCENES = [refused_write, nan_in_backward, failed_backward, closures, writes_by_hand, nan_in_forward]
SCENES += [nan_in_hooks, training, routine, light]


def own_functions():
    yield Diagnosis, "observe"
    for each in pkgutil.walk_packages(capture.__path__, "gradviz.capture."):
        module = importlib.import_module(each.name)
        is_guarded = not each.name.removeprefix("gradviz.capture.").startswith(UNGUARDED)
        classes = [item for item in vars(module).values() if inspect.isclass(item)]
        for owner in [module, *classes] if is_guarded else ():
            for name, item in vars(owner).items():
                own = inspect.isfunction(item) and item.__module__ == module.__name__
                if own and not name.startswith("__") and name not in PLUMBING:
                    yield owner, name


def failing_at(call, function, calls, kind=KeyError):
    def failing(*args, **kwargs):
        calls.append(None)
        if len(calls) == call:
            raise kind("injected")
        return function(*args, **kwargs)

    return failing


def run_traced(scene):
    traces = []

    def program():
        with gradviz.trace(light=scene is light) as trace:
            traces.append(trace)
            return scene()

    return bits(outcome(program)), traces[0]


@pytest.fixture(scope="module")
def reached():
    """For each scene, the functions that no earlier one reaches, and how often it calls each."""
    found, left = {}, list(own_functions())
    for scene in SCENES:
        run_traced(scene)  # what is cached from now on does not count
        calls = {target: [] for target in left}
        with pytest.MonkeyPatch.context() as patch:
            for (owner, name), made in calls.items():
                patch.setattr(owner, name, failing_at(None, vars(owner)[name], made))
            run_traced(scene)
        found[scene] = {target: len(made) for target, made in calls.items() if made}
        left = [target for target in left if target not in found[scene]]
    assert sum(map(len, found.values())) > 100
    return found


@pytest.mark.parametrize("scene", SCENES)
def test_a_fault_in_any_function_is_contained(scene, reached, monkeypatch, capsys):
    expected, before = bits(outcome(scene)), installed()
    for (owner, name), count in reached[scene].items():
        where, calls, call = f"{owner.__name__}.{name}", [], min((count + 1) // 2, 8)
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, failing_at(call, vars(owner)[name], calls))
            result, trace = run_traced(scene)
        assert result == expected, where
        assert installed() == before, where
        if len(calls) < call:  # the count was taken with more frames on the stack
            continue
        if owner is variables:  # it passes over any object that cannot be read
            capsys.readouterr()
            continue
        assert "injected" in (trace.to_dict()["fault"] or ""), where
        assert capsys.readouterr().err.count("gradviz stopped tracing") == 1, where


@pytest.mark.parametrize(
    ("owner", "name"),
    [(Inside, "attach"), (Opening, "inspect"), (Closing, "close"), (StepWatch, "end")],
)
def test_an_interrupt_inside_gradviz_reaches_the_user_and_tracing_goes_on(owner, name, monkeypatch):
    monkeypatch.setattr(owner, name, failing_at(1, vars(owner)[name], [], KeyboardInterrupt))
    with gradviz.trace() as trace:
        with pytest.raises(KeyboardInterrupt):
            training()
        nan_in_forward()
    assert [finding.kind for finding in trace.findings] == ["nonfinite"]


def test_nothing_is_recorded_after_a_fault(monkeypatch):
    monkeypatch.setattr(Diagnosis, "observe", failing_at(1, Diagnosis.observe, []))
    with gradviz.trace() as trace:
        training()
        operations = trace.to_dict()["operations"]
        training()
    assert trace.to_dict()["operations"] == operations
    assert trace.to_dict()["status"] == "finished"
