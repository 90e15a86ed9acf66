"""Each recipe is silent and unchanged when healthy, and a planted NaN is blamed on its line."""

import threading

import pytest
import torch
from torch import nn

from tests.capture.programs import blamed, healthy, run_both
from tests.stacks.harness import Trap, check, loss_of
from tests.stacks.recipes import (
    RECIPES,
    Momentum,
    fit,
    frozen_encoder_in_eval_mode,
    reentrant_checkpoint,
    torch_func,
    training_on_another_thread_too,
)


@pytest.mark.parametrize("program", RECIPES)
@pytest.mark.parametrize("phase", [None, "forward", "backward"])
def test_recipe(program, phase):
    if (program, phase) == (reentrant_checkpoint, "backward") and torch.__version__ < "2.10":
        pytest.xfail("the call of `checkpoint` is blamed, and not the line inside")
    check(program, phase)


@pytest.mark.parametrize("phase", [None, "forward", "backward"])
def test_anomaly_mode(phase):
    def program(trap):
        with torch.autograd.detect_anomaly():
            return fit(trap)

    with pytest.MonkeyPatch.context() as patch:  # its warning quotes the stack, which tracing adds to
        patch.setattr(torch.fx.traceback, "format_stack", lambda: ["the stack"])
        check(program, phase)


def test_a_nan_inside_a_library_module_has_its_path():
    def program():
        model = nn.Sequential(nn.Linear(4, 1), nn.Sequential(nn.LayerNorm(1, eps=0.0)))
        model(torch.ones(2, 4)).sum().backward()  # culprit

    assert blamed(program, "nonfinite")["culprit"]["module"] == "model[1][0]"


def test_a_nan_in_a_custom_backward_is_blamed_there():
    class Root(torch.autograd.Function):
        forward = staticmethod(lambda context, inputs: inputs.clone())

        @staticmethod
        def backward(context, gradient):
            return (-gradient.abs()).log()  # culprit

    def program():
        return fit(Trap(None), lambda model: Root.apply(loss_of(model)))

    assert blamed(program, "nonfinite")["phase"] == "backward"


def test_a_nan_in_a_custom_optimizer_is_blamed_there():
    class Normalised(Momentum):
        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                spread = weight.grad.std(correction=0)
                weight.sub_(weight.grad / spread, alpha=0.01)  # culprit

    assert blamed(lambda: fit(Trap(None), kind=Normalised), "nonfinite")["phase"] == "update"


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_nan_in_per_sample_gradients_is_blamed_inside_the_transform(phase):
    def program():
        trap = Trap(phase)
        trap.armed, layer = True, nn.Linear(4, 2)
        weights = {name: weight.detach() for name, weight in layer.named_parameters()}

        def loss(weights, row):
            return trap(torch.func.functional_call(layer, weights, row)).square().sum()

        slopes = torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, torch.randn(6, 4))  # transform
        for name, weight in layer.named_parameters():
            weight.grad = slopes[name].mean(0)
        torch.optim.SGD(layer.parameters(), lr=0.1).step()

    (finding,) = run_both(program)["findings"]
    assert finding["phase"] == phase
    assert finding["culprit"]["source"].endswith("# culprit" if phase == "forward" else "# transform")


TRANSFORMS = {
    "jacrev": torch.func.jacrev,
    "jacfwd": torch.func.jacfwd,
    "hessian": torch.func.hessian,
    "functionalize": torch.func.functionalize,
    "vmap": lambda function: torch.func.vmap(function, in_dims=1, randomness="different"),
    "linearize": lambda function: lambda inputs: torch.func.linearize(function, inputs)[1](inputs),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_with_masks_and_healed_values_is_silent_and_unchanged(name):
    def function(inputs):
        scores = (inputs * 2).add_(1).masked_fill(inputs == inputs.min(), -torch.inf)
        healed = (inputs.detach() - 99).log().nan_to_num()
        return scores.softmax(0).sort(0).values + healed

    def program():
        inputs = torch.randn(3, 2, requires_grad=name != "linearize")
        result = TRANSFORMS[name](function)(inputs)
        if result.requires_grad:
            result.square().sum().backward()
        return result, inputs.grad

    healthy(program)


def test_what_is_not_seen_is_listed():
    spots = {
        torch_func: "torch.func",
        training_on_another_thread_too: "another thread",
        frozen_encoder_in_eval_mode: "Transformer layers",
    }
    for program, words in spots.items():
        assert words in " ".join(healthy(lambda run=program: run(Trap(None)))["blind_spots"])


def test_a_trace_can_run_on_any_thread():
    results = []
    thread = threading.Thread(target=lambda: results.append(run_both(lambda: fit(Trap("forward")))))
    thread.start()
    thread.join()
    assert results[0]["findings"][0]["culprit"]["source"].endswith("# culprit")
