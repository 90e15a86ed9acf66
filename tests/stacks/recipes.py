"""Ways of training that real code uses, each around a model with a trap in it."""

import copy
import io
import threading

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import gradviz
from tests.capture.programs import state_of
from tests.stacks.harness import loss_of, model_with

RECIPES = []


def recipe(function):
    RECIPES.append(function)
    return function


def fit(trap, loss=loss_of, model=None, before_step=lambda model: None, kind=torch.optim.Adam):
    model = model or model_with(trap)
    optimizer = kind(model.parameters(), lr=0.01)
    for _ in trap.steps():
        optimizer.zero_grad()
        loss(model).backward()
        before_step(model)
        optimizer.step()
    return state_of(model)


@recipe
def autocast(trap):
    return fit(trap, torch.autocast("cpu", torch.bfloat16)(loss_of))


def scaled(trap, steps, **settings):
    model, scaler = model_with(trap), torch.amp.GradScaler("cpu", init_scale=2.0**19)
    optimizer = torch.optim.Adam(model.parameters(), **settings)
    for _ in trap.steps(steps):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < 2**19, "no step was skipped"
    return state_of(model)


@recipe
def grad_scaler(trap):
    return scaled(trap, 32 if trap.phase == "backward" else 10)


@recipe
def grad_scaler_with_a_fused_step(trap):
    return scaled(trap, 32 if trap.phase == "backward" else 10, fused=True)


@recipe
def accumulation_and_scheduler(trap):
    model = model_with(trap)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 4)
    for _ in trap.steps():
        for _ in range(3):
            (loss_of(model) / 3).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad(set_to_none=False)
    return state_of(model)


@recipe
def clipping(trap):
    def clip(model):
        nn.utils.clip_grad_value_(model.parameters(), 0.5)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    return fit(trap, before_step=clip)


@recipe
def lbfgs(trap):
    model, inputs = model_with(trap), torch.randn(20, 4)
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=2)

    def closure():
        optimizer.zero_grad()
        loss = (model(inputs) - inputs[:, :1].sin()).square().mean()
        loss.backward()
        return loss

    for _ in trap.steps():
        optimizer.step(closure)
    return state_of(model)


class Momentum(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                velocity = self.state[weight].setdefault("velocity", torch.zeros_like(weight))
                weight.sub_(velocity.mul_(0.9).add_(weight.grad), alpha=group["lr"])


@recipe
def custom_optimizer(trap):
    return fit(trap, kind=Momentum)


@recipe
def optimizer_subclass(trap):
    class Decaying(torch.optim.Adam):
        def step(self):
            super().step()
            self.param_groups[0]["lr"] *= 0.9

    return fit(trap, kind=Decaying)


@recipe
def hand_written_update(trap):
    model = model_with(trap)
    for _ in trap.steps():
        loss_of(model).backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.01 * weight.grad
                weight.grad.zero_()
    return state_of(model)


def checkpointed(trap, reentrant):
    def loss(model):
        return checkpoint(model[1:], model[0](torch.randn(6, 4)), use_reentrant=reentrant).square().mean()

    return fit(trap, loss)


@recipe
def reentrant_checkpoint(trap):
    return checkpointed(trap, True)


@recipe
def non_reentrant_checkpoint(trap):
    return checkpointed(trap, False)


@recipe
def double_backward(trap):
    def penalised(model):
        inputs = torch.randn(6, 4, requires_grad=True)
        scores = model(inputs)
        (slope,) = torch.autograd.grad(scores.sum(), inputs, create_graph=True)
        return scores.mean() + slope.square().mean()

    return fit(trap, penalised)


@recipe
def inside_vmap(trap):
    return fit(trap, lambda model: torch.func.vmap(model)(torch.randn(6, 4)).square().mean())


@recipe
def torch_func(trap):
    def loss(model):
        slopes = torch.func.vmap(torch.func.grad(lambda row: model[0](row).tanh().sum()))(torch.randn(6, 4))
        weights = dict(model.named_parameters())
        return torch.func.functional_call(model, weights, slopes).square().mean()

    return fit(trap, loss)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, inputs):
        context.save_for_backward(inputs)
        return inputs**3

    @staticmethod
    def backward(context, gradient):
        return gradient * 3 * context.saved_tensors[0] ** 2


@recipe
def custom_function(trap):
    return fit(trap, lambda model: Cube.apply(model(torch.randn(6, 4))).square().mean())


@recipe
def users_hooks(trap):
    model, seen = model_with(trap), []
    model[0].register_forward_hook(lambda module, inputs, output: output * 2)
    model[3].register_full_backward_hook(lambda module, sent, arrived: seen.append(sent))
    model[0].weight.register_hook(lambda gradient: gradient / 2)
    model[0].bias.register_post_accumulate_grad_hook(lambda bias: seen.append(bias.grad.clone()))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: seen.append("pack") or t.detach(), lambda t: t):
        return fit(trap, model=model), seen


@recipe
def users_modes(trap):
    seen = []

    class Functions(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func.__name__)
            return func(*args, **(kwargs or {}))

    class Kernels(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func.__name__)
            return func(*args, **(kwargs or {}))

    with Functions(), Kernels(), torch.device("cpu"):
        return fit(trap), seen


@recipe
def nested_trace(trap):
    with gradviz.trace() as inner:
        result = fit(trap)
    return result, [finding.title for finding in inner.findings], inner.to_dict()["steps"]


@recipe
def loader_workers(trap):
    batches = iter(DataLoader(TensorDataset(torch.randn(24, 4)), batch_size=4, shuffle=True, num_workers=2))
    return fit(trap, lambda model: model(next(batches)[0]).square().mean())


@recipe
def training_on_another_thread_too(trap):
    other, inputs = nn.Linear(4, 1), torch.randn(6, 4)
    optimizer = torch.optim.SGD(other.parameters(), lr=0.01)

    def work():
        for _ in range(20):
            optimizer.zero_grad()
            other(inputs).square().mean().backward()
            optimizer.step()

    thread = threading.Thread(target=work)
    thread.start()
    result = fit(trap)
    thread.join()
    return result, state_of(other)


@recipe
def deepcopy_and_save(trap):
    copies = []

    def keep(model):
        file = io.BytesIO()
        torch.save(model, file)
        copies.append((state_of(copy.deepcopy(model)), b"gradviz" in file.getvalue()))
        file.seek(0)
        copies.append(torch.load(file, weights_only=False).state_dict())

    return fit(trap, before_step=keep), copies


@recipe
def frozen_encoder_in_eval_mode(trap):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2).eval()
    padding, features = torch.tensor([[False, False, True], [False, False, False]]), []

    def loss(model):
        with torch.no_grad():
            features.append(encoder(torch.randn(2, 3, 4), src_key_padding_mask=padding))
        assert not features[-1][0, 2].any(), "the fast path zeroes the padding"
        return model(features[-1]).square().mean()

    return fit(trap, loss), features
