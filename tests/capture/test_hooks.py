"""The user's hooks on tensors and optimizers are code like any other: seen, and left as they were."""

import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradviz
from gradviz.capture.measure import numbers
from tests.capture.programs import blamed, healthy, run_both, state_of
from tests.stacks.harness import Trap


class Run:
    """Trains a small model. `divide` is harmless until `bad_step`."""

    def __init__(self, bad_step=math.inf, trap=None):
        self.model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), trap or nn.Identity(), nn.Linear(8, 1))
        self.weight = self.model[0].weight
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)
        self.bad_step, self.step = bad_step, 0
        self.on_hidden = None

    def divide(self, tensor):
        return tensor.div_(0.0 if self.step >= self.bad_step else 1.0)  # culprit

    def divided(self, tensor):
        return self.divide(tensor.clone())

    def fit(self, steps):
        inputs, targets = torch.randn(6, 4), torch.randn(6, 1)
        for self.step in steps:
            self.optimizer.zero_grad()
            hidden = self.model[:2](inputs)
            if self.on_hidden:
                hidden.register_hook(self.on_hidden)
            nn.functional.mse_loss(self.model[2:](hidden), targets).backward()
            self.optimizer.step()
        return state_of(self.model)


def on_parameter(run):
    run.weight.register_hook(run.divided)


def on_activation(run):
    run.on_hidden = run.divided


def among_others(run):
    for hook in (lambda gradient: gradient * 2, run.divided, lambda gradient: None):
        run.weight.register_hook(hook)


def above_another(run):
    on_activation(run)
    run.weight.register_hook(lambda gradient: gradient * 2)


def through_partial(run):
    run.weight.register_hook(partial(Run.divided, run))


def after_accumulation(run):
    run.weight.register_post_accumulate_grad_hook(lambda weight: discard(run.divide(weight.grad)))


def before_step(run):
    run.optimizer.register_step_pre_hook(lambda *_: discard(run.divide(run.weight.grad)))
    run.optimizer.register_step_pre_hook(lambda *_: None)


def after_step(run):
    run.optimizer.register_step_post_hook(lambda *_: run.divide(run.weight.data))
    run.optimizer.register_step_post_hook(lambda *_: None)


def optimizer_in_backward(run):
    def step(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    optimizers = {each: torch.optim.Adam([each]) for each in run.model.parameters()}
    for each in optimizers:
        each.register_post_accumulate_grad_hook(step)
    run.optimizer.step = lambda: None


def update_by_hand(run):
    def update(parameter):
        parameter.data.add_(parameter.grad, alpha=-0.01)
        parameter.grad = None

    for each in run.model.parameters():
        each.register_post_accumulate_grad_hook(update)
    run.optimizer.step = lambda: None


def logging(run):
    seen = []
    run.on_hidden = lambda gradient: seen.append(gradient.norm().item())
    run.weight.register_hook(lambda gradient: seen.append(gradient.detach().numpy().max()))


def moving_gradients(run):
    def put_aside(weight):
        kept[:] = [weight.grad.clone()]
        weight.grad = None

    kept = []
    run.weight.register_post_accumulate_grad_hook(put_aside)
    run.optimizer.register_step_pre_hook(lambda *_: setattr(run.weight, "grad", kept[0]))


def through_numpy(run):
    run.on_hidden = lambda gradient: torch.from_numpy(gradient.numpy().clip(-1, 1) * 1)
    run.weight.register_hook(lambda gradient: torch.from_numpy(gradient.numpy().copy()).float() * 1)


def clipping_all(run):
    def clip(_):
        nn.utils.clip_grad_norm_(run.model.parameters(), 1.0)

    for each in run.model.parameters():
        each.register_post_accumulate_grad_hook(clip)


def clearing_after_step(run):
    run.optimizer.register_step_post_hook(lambda optimizer, *_: optimizer.zero_grad())


def removing_themselves(run):
    registers = [run.weight.register_hook, run.weight.register_post_accumulate_grad_hook]
    registers += [run.optimizer.register_step_pre_hook, run.optimizer.register_step_post_hook]
    handles = []
    for index, register in enumerate(registers):
        handles.append(register(lambda *_, index=index: handles[index].remove()))


def discard(_):
    return None


DIVIDING = [on_parameter, on_activation, among_others, above_another, through_partial, after_accumulation]
DIVIDING += [before_step, after_step]
HARMLESS = [optimizer_in_backward, update_by_hand, logging, clearing_after_step, removing_themselves]
HARMLESS += [moving_gradients, clipping_all, through_numpy]


@pytest.fixture(params=["cpu", "accelerator"])
def path(request, monkeypatch):
    if request.param == "accelerator":
        monkeypatch.setattr(numbers, "reads_at_once", lambda tensor: False)


def fit(attach, steps, **options):
    run = Run(**options)
    attach(run)
    return run.fit(steps)


@pytest.mark.parametrize("attach", DIVIDING + HARMLESS)
def test_healthy_hooks_are_silent_and_change_nothing(attach, path):
    healthy(lambda: fit(attach, range(40)))


@pytest.mark.parametrize("bad_step", [0, 70])
@pytest.mark.parametrize("attach", DIVIDING)
def test_a_nan_from_a_hook_has_its_line(attach, bad_step, path):
    blamed(lambda: fit(attach, range(bad_step + 3), bad_step=bad_step), "nonfinite")


@pytest.mark.parametrize("attach", DIVIDING)
def test_a_hook_that_comes_in_a_routine_step_is_seen(attach):
    def program():
        run = Run(bad_step=70)
        run.fit(step for step in range(73) if step != 70 or not attach(run))

    blamed(program, "nonfinite")


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("attach", DIVIDING + HARMLESS)
def test_a_hook_is_not_blamed_for_a_nan_that_it_was_given(attach, phase, path):
    trap = Trap(phase)
    with gradviz.trace() as trace:
        fit(attach, trap.steps(), trap=trap)
    (finding,) = trace.to_dict()["findings"]
    assert (finding["kind"], finding["phase"]) == ("nonfinite", phase)
    assert "sqrt" in finding["culprit"]["source"]


def test_a_hook_that_heals_a_gradient_is_silent(path):
    def program():
        trap = Trap("backward")
        run = Run(trap=trap)
        run.on_hidden = lambda gradient: gradient.nan_to_num(0, 0, 0)
        return run.fit(trap.steps())

    healthy(program)


def test_a_nan_that_one_hook_healed_is_not_taken_for_a_later_one(path):
    def program():
        layer = nn.Linear(3, 3)
        layer.weight.register_hook(lambda gradient: gradient.clamp(-1, 1))
        hidden = (layer(torch.ones(3)) * 0).sqrt()  # culprit
        hidden.register_hook(lambda gradient: gradient.nan_to_num(0, 0, 0))
        copy = hidden * 1
        copy.register_hook(lambda gradient: gradient * 1)
        copy.sqrt().sum().backward()
        torch.optim.SGD(layer.parameters(), lr=0.1).step()

    blamed(program, "nonfinite")


def test_a_hook_is_not_blamed_for_the_gradient_of_another_leaf(path):
    def program():
        run = Run()
        clip = partial(nn.utils.clip_grad_norm_, [*run.model.parameters()], 1.0)
        run.weight.register_post_accumulate_grad_hook(lambda _: discard(clip()))
        loss = run.model(torch.ones(4)).sum()
        (loss + (run.model[3].bias * 0).sqrt().sum()).backward()  # culprit
        run.optimizer.step()

    blamed(program, "nonfinite")


def test_each_result_of_one_call_has_its_own_hooks(path):
    def program():
        layer = nn.Linear(3, 3)
        parts = layer(torch.ones(3)).chunk(3)
        parts[0].register_hook(lambda gradient: gradient * 2)
        parts[1].register_hook(lambda gradient: gradient / 0)  # culprit
        parts[2].register_hook(lambda gradient: gradient * 2)
        sum(parts).backward()
        torch.optim.SGD(layer.parameters(), lr=0.1).step()

    blamed(program, "nonfinite")


@pytest.mark.parametrize("create_graph", [False, True])
def test_batched_gradients_pass_through_hooks(create_graph, path):
    def function(inputs):
        hidden = inputs.sqrt().expand(9, 3).sin()
        hidden.register_hook(lambda gradient: gradient.clamp(-1, 1) / 2)
        return hidden * inputs

    jacobian = partial(torch.autograd.functional.jacobian, vectorize=True, create_graph=create_graph)
    healthy(lambda: jacobian(function, torch.ones(3)))


@pytest.mark.parametrize("in_hook", [False, True])
def test_reading_gradients_that_a_scaler_will_skip_is_silent(in_hook, path):
    def program():
        run, scaler, norms = Run(), torch.amp.GradScaler("cpu"), []
        if in_hook:
            run.weight.register_hook(lambda gradient: norms.append(gradient.norm().item()))
        for _ in range(12):
            run.optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = nn.functional.mse_loss(run.model(torch.randn(6, 4)), 10 * torch.randn(6, 1))
            scaler.scale(loss).backward()
            norms.append(run.weight.grad.norm().item())
            scaler.step(run.optimizer)
            scaler.update()
        assert not math.isfinite(norms[0])

    healthy(program)


@pytest.mark.parametrize("where", ["backward", "step", "loop"])
@pytest.mark.parametrize("clearing", [None, lambda _: None, torch.zeros_like, lambda gradient: gradient * 0])
def test_clipping_by_assignment_does_not_count_as_clearing(where, clearing):
    def clip(*_):
        layer.weight.grad = layer.weight.grad.clamp(-1, 1)

    layer = nn.Linear(3, 3, bias=False)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
    if where == "backward":
        layer.weight.register_post_accumulate_grad_hook(clip)
    elif where == "step":
        optimizer.register_step_pre_hook(clip)
    with gradviz.trace() as trace:
        for _ in range(12):
            layer(torch.randn(3)).square().sum().backward()
            if where == "loop":
                clip()
            optimizer.step()
            if clearing:
                layer.weight.grad = clearing(layer.weight.grad)
    assert [finding.kind for finding in trace.findings] == ([] if clearing else ["stale-gradient"])


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_hook_under_checkpointing_has_its_line(reentrant):
    def program():
        run = Run(bad_step=0)
        on_parameter(run)
        inputs = torch.randn(6, 4, requires_grad=True)
        checkpoint(run.model, inputs, use_reentrant=reentrant).sum().backward()
        run.optimizer.step()

    blamed(program, "nonfinite")


def test_errors_about_hooks_keep_their_words():
    def shorten(gradient):
        return gradient[:1]

    def program(attach):
        with pytest.raises(RuntimeError) as caught:
            fit(attach, range(1))
        return str(caught.value)

    run_both(lambda: program(lambda run: run.weight.register_hook(shorten)))
    run_both(lambda: program(lambda run: run.optimizer.register_step_pre_hook(lambda *_: 1)))


def test_a_hook_can_replace_the_arguments_of_a_step():
    def program():
        run, calls = Run(), []
        run.optimizer.register_step_pre_hook(lambda _, args, __: (args, {"closure": lambda: calls.append(1)}))
        return run.fit(range(3)), calls

    healthy(program)


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("failing", [None, 0, 1, 2, 3])
def test_hooks_are_put_back_however_they_end(failing, depth):
    def hook(index, *_):
        if index == failing and run.step == 1:
            raise KeyError(index)

    def traced(depth):
        with gradviz.trace() as trace:
            traces.append(trace)
            return traced(depth - 1) if depth > 1 else run.fit(range(3))

    run, traces, hooks = Run(), [], [partial(hook, index) for index in range(4)]
    registers = [run.weight.register_hook, run.weight.register_post_accumulate_grad_hook]
    registers += [run.optimizer.register_step_pre_hook, run.optimizer.register_step_post_hook]
    tables = [register(each).hooks_dict_ref() for register, each in zip(registers, hooks, strict=True)]
    if failing is None:
        traced(depth)
    else:
        with pytest.raises(KeyError):
            traced(depth)
    assert [[*table.values()] for table in tables] == [[each] for each in hooks]
    assert not torch.overrides.has_torch_function((run.weight,))
    assert [trace.to_dict()["fault"] for trace in traces] == [None] * depth
