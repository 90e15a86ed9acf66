"""Ways to train on a device, each healthy and with a NaN. As a script, it prints what their traces say.

A setting is a function of a `Run` that computes the gradients of one step. It passes some tensor through
`run.trap`, which in the last two steps, after the sampled ones, can make a NaN.
"""

import gc
import json
import os
import sys
import warnings
from contextlib import nullcontext, suppress
from functools import partial
from itertools import product

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import gradviz
from tests.capture.programs import bits, state_of
from tests.stacks.harness import Trap

STEPS, BAD_STEP = 7, 5
PHASES = (None, "forward", "backward")


class Run:
    def __init__(self, device, phase):
        self.device, self.trap, self.step = device, Trap(phase), 0
        self.other = device if device == "cpu" else f"{device}:{torch.accelerator.device_count() - 1}"
        self.stem, self.head = nn.Linear(4, 8).to(device), nn.Linear(8, 1).to(device)
        self.body = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), self.trap).to(device)
        self.model = nn.Sequential(self.stem, self.body, self.head)
        self.optimizer = torch.optim.Adam(self.model.parameters())

    def train(self, setting, steps=STEPS, around_step=nullcontext):
        for self.step in range(steps):
            self.trap.armed = self.step >= BAD_STEP
            self.inputs = (torch.randn(12, 4) * 2).to(self.device)
            with around_step():
                if self.optimizer:
                    self.optimizer.zero_grad()
                setting(self)
                if self.optimizer:
                    self.optimizer.step()
        return state_of(self.model)


def descend(scores):
    scores.square().mean().backward()


def slope_of(output, inputs):
    return torch.autograd.grad(output.sum(), inputs, create_graph=True)[0]


def plain(run):
    descend(run.model(run.inputs))


def gradient_penalty(run):
    scores = run.model(run.inputs.requires_grad_())
    descend(scores + slope_of(scores, run.inputs).norm(dim=1, keepdim=True))


def second_derivative(run):
    values = run.model(run.inputs.requires_grad_())
    descend(slope_of(slope_of(values, run.inputs), run.inputs) + values)


def inner_loop(run):
    fast = dict(run.model.named_parameters())
    for _ in range(2):
        loss = torch.func.functional_call(run.model, fast, run.inputs).square().mean()
        gradients = torch.autograd.grad(loss, list(fast.values()), create_graph=True)
        fast = {name: fast[name] - 0.1 * gradient for name, gradient in zip(fast, gradients, strict=True)}
    descend(torch.func.functional_call(run.model, fast, run.inputs))


def checkpointed(run):
    descend(run.head(checkpoint(run.body, run.stem(run.inputs), use_reentrant=False)))


def reentrant(run):
    descend(run.head(checkpoint(run.body, run.stem(run.inputs), use_reentrant=True)))


def nested_reentrant(run):
    def outer(hidden):
        return run.head(checkpoint(run.body, hidden.tanh(), use_reentrant=True))

    descend(checkpoint(outer, run.stem(run.inputs), use_reentrant=True))


def steps_in_a_hook(run):
    if run.optimizer:
        run.optimizer, own = None, {each: torch.optim.Adam([each]) for each in run.model.parameters()}

        def update(parameter):
            own[parameter].step()
            own[parameter].zero_grad()

        for parameter in own:
            parameter.register_post_accumulate_grad_hook(update)
    plain(run)


def steps_in_torchs_hook(run):
    from torch.distributed.optim import _apply_optimizer_in_backward

    if run.optimizer:
        run.optimizer = _apply_optimizer_in_backward(torch.optim.Adam, run.model.parameters(), {})
    plain(run)


def across_devices(run):
    if not run.step:
        run.stem.cpu(), run.head.to(run.other)
        run.optimizer = torch.optim.Adam(run.model.parameters())
    hidden = run.stem(run.inputs.cpu()).to(run.device)
    descend(run.head(run.body(hidden).to(run.other)))


def data_parallel(run):
    descend(nn.DataParallel(run.model)(run.inputs))


def data_parallel_with_checkpoints(run):
    class Checkpointed(nn.Sequential):
        def forward(self, inputs):
            return self[2](checkpoint(self[1], self[0](inputs), use_reentrant=True))

    descend(nn.DataParallel(Checkpointed(*run.model))(run.inputs))


def side_stream(run):
    """The program never waits for what the side stream does last."""
    main, side = torch.accelerator.current_stream(), torch.Stream(run.device)
    side.wait_stream(main)
    with side:
        scores = run.model(run.inputs)
        main.wait_stream(side)
        run.spread = scores.detach().std()
    descend(scores)


def offloaded(run):
    hidden = run.body(run.stem(run.inputs))
    run.log = torch.empty(12, 8).copy_(hidden.detach(), non_blocking=True)
    on_host = hidden.to("cpu", non_blocking=True)
    torch.accelerator.synchronize()
    descend(run.head((on_host * 2).to(run.device, non_blocking=True)))


def written_through_a_view(run):
    hidden = torch.zeros(12, 8, device=run.device)
    hidden[:6].add_(run.body(run.stem(run.inputs[:6])))
    descend(run.head(hidden))


def vectorised(run):
    descend(torch.vmap(run.model)(run.inputs))


ASSERTING = {
    "binary_cross_entropy": lambda p: F.binary_cross_entropy(p, torch.ones_like(p)),
    "its target": lambda p: F.binary_cross_entropy(torch.full_like(p, 0.5), p),
    "multinomial": lambda p: torch.multinomial(input=p.T, num_samples=1),
    "bernoulli": torch.bernoulli,
    "bernoulli_": lambda p: torch.full_like(p, torch.nan).bernoulli_(p),
    "poisson": torch.poisson,
}


def asserting(calls, run):
    chances = run.model(run.inputs).sigmoid()
    descend(chances + sum(call(chances.detach()).float().mean() for call in calls))


SETTINGS = {
    each.__name__: each
    for each in (
        *(plain, gradient_penalty, second_derivative, inner_loop, checkpointed, reentrant, nested_reentrant),
        *(steps_in_a_hook, steps_in_torchs_hook, across_devices, data_parallel),
        *(data_parallel_with_checkpoints, side_stream, offloaded, written_through_a_view, vectorised),
    )
}
NUMBERED = ("gradient_penalty", "second_derivative", "inner_loop", "nested_reentrant", "data_parallel")
"""Other threads make nodes in these, whose numbers collide with this thread's in a new process."""


def step_before_penalty(run):
    scores = run.model(run.inputs.requires_grad_()).sum()
    slope = slope_of(scores, run.inputs)
    scores.backward(retain_graph=True)
    run.optimizer.step()  # culprit
    descend(slope)


def data_write_before_penalty(run):
    scores = run.model(run.inputs.requires_grad_())
    slope = slope_of(scores, run.inputs)
    run.stem.weight.data.mul_(0.5)  # culprit
    descend(scores + slope)


def nan_in_penalty(run):
    slope = slope_of(run.model(run.inputs.requires_grad_()) * (run.inputs[:, :1] > 0), run.inputs)
    descend(slope.square().sum(1, keepdim=True).sqrt() + run.model(run.inputs))  # culprit


def nan_in_second_derivative(run):
    values = run.model(run.inputs.requires_grad_())
    curve = (values - values.detach()).pow(1.5)  # culprit
    descend(slope_of(curve, run.inputs) + values)


def write_in_a_replica(run):
    class Shifted(nn.Sequential):
        def forward(self, inputs):
            return super().forward(inputs).sigmoid().sub_(0.5)  # culprit

    descend(nn.DataParallel(Shifted(*run.model))(run.inputs))


def nan_before_the_scatter(run):
    logs = run.inputs.log()  # culprit
    descend(nn.DataParallel(run.model)(logs))


def nan_from_unseen_code(run):
    with torch._C.DisableTorchFunction():
        made = [run.stem(run.inputs).log() if run.trap.armed else run.stem(run.inputs)]
    hidden = made.pop() * 2  # culprit
    descend(run.head(run.body(hidden)))


def nan_through_data(run):
    plain(run)
    if run.trap.armed:
        run.stem.weight.data.div_(0).mul_(0)  # culprit


def nan_from_the_weights_it_spoils(run):
    plain(run)
    if run.trap.armed:
        run.stem.weight.grad += run.stem.weight.detach() / 0  # culprit


def nan_in_data_that_is_overwritten(run):
    if run.trap.armed:
        with torch._C.DisableTorchFunction():
            run.inputs = run.inputs.log()
    run.inputs.sub_(1)  # culprit
    plain(run)


FAULTS = {
    nan_from_the_weights_it_spoils: "nonfinite",
    nan_in_data_that_is_overwritten: "nonfinite",
    step_before_penalty: "inplace-modified",
    data_write_before_penalty: "silent-mutation",
    nan_in_penalty: "nonfinite",
    nan_in_second_derivative: "nonfinite",
    write_in_a_replica: "inplace-modified",
    nan_before_the_scatter: "nonfinite",
    nan_from_unseen_code: "nonfinite",
    nan_through_data: "nonfinite",
}


def outcome(setting, device, phase, context):
    torch.manual_seed(0)
    run, state = Run(device, phase), None
    with suppress(RuntimeError), context():
        state = run.train(setting)
    return None if state is None else bits(state)


def summary():
    """Of the last trace."""
    data = gradviz.last().to_dict()
    alarms = [each for each in gradviz.last().findings if each.severity != "note"]
    return {
        **{key: data[key] for key in ("steps", "error", "fault", "failed_rules", "blind_spots")},
        "findings": [[each.kind, each.culprit.source.endswith("# culprit")] for each in alarms],
        "when": [[each.phase, each.step] for each in alarms],
        "titles": [each.title for each in alarms],
        "races": sys.modules["simdevice"].races.value if "simdevice" in sys.modules else 0,
    }


def report(setting, device, phase=None, earlier_nodes=0, **options):
    """Earlier nodes set the numbers of this thread apart from those of a device's."""
    for _ in range(earlier_nodes):
        torch.ones(1, requires_grad=True).neg()
    traced, result = outcome(setting, device, phase, partial(gradviz.trace, **options)), summary()
    is_faulty = phase or result["findings"]
    return result | {"is_unchanged": not is_faulty and traced == outcome(setting, device, phase, nullcontext)}


def show(name, result):
    print(json.dumps([name, result]), flush=True)
    if "simdevice" in sys.modules:
        sys.modules["simdevice"].reset()


def in_a_new_process(function, *args):
    """Its backward threads are new, so their nodes are numbered from 0."""
    if not (child := os.fork()):
        try:
            function(*args)
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


def show_each_phase(names, device):
    for name, phase in product(names, PHASES):
        show(f"{name} {phase}", report(SETTINGS[name], device, phase, 500 * (phase == "backward")))


def show_asserts(names, device):
    for name in names:
        show(f"{name} forward", report(partial(asserting, [ASSERTING[name]]), device, "forward"))


def show_faults(faults, device, earlier_nodes):
    for fault in faults:
        show(f"{fault.__name__} {earlier_nodes}", report(fault, device, None, earlier_nodes))


def show_the_rest(device):
    show_each_phase([name for name in SETTINGS if name not in NUMBERED], device)
    show_faults([fault for fault in FAULTS if "penalty" not in fault.__name__], device, 0)
    show("asserting calls None", report(partial(asserting, ASSERTING.values()), device))


def warm_up(device):
    """Lazy imports are paid for once, before the forks."""
    if device == "sim":
        import simdevice  # noqa: F401
    import torch.distributed.optim

    warnings.simplefilter("ignore")
    torch.optim.SGD([torch.ones(1)])
    with gradviz.trace():
        torch.zeros(1).log().item()
    gc.freeze()


if __name__ == "__main__":
    warm_up(DEVICE := sys.argv[1])
    for name in NUMBERED:
        in_a_new_process(show_each_phase, [name], DEVICE)
    for fault, earlier_nodes in product(FAULTS, (0, 500)):
        if "penalty" in fault.__name__:
            in_a_new_process(show_faults, [fault], DEVICE, earlier_nodes)
    in_a_new_process(show_the_rest, DEVICE)
    for names in [ASSERTING] if DEVICE == "sim" else [[name] for name in ASSERTING]:  # CUDA stays broken
        in_a_new_process(show_asserts, names, DEVICE)
