"""Prints what gradviz counts and says on the simulated device, beside the device's own count.

Each program is a function of `fixed`, which makes it follow the advice. `at_the_limit()` marks where it
is to run out: the faulty run finds the device full there, and the fixed run only notes what is in use.
"""

import gc
import json
import sys
from contextlib import nullcontext, suppress

import simdevice as sim
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import gradviz

DEVICE = "sim:0"
USES = ("parameters", "gradients", "optimizer", "saved", "other")


def narrow_linear(*operands):
    with torch.autocast("sim", enabled=False):
        return F.linear(*(each.bfloat16() for each in operands)).float()


# The device has no rules for autocast. These give it the one that matters most.
RULES = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
RULES[0].fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
RULES[1].impl("linear", narrow_linear, "AutocastPrivateUse1")


def data(*shape):
    return torch.randn(shape).to(DEVICE)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 64), nn.Linear(64, 16)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Tower(nn.Module):
    def __init__(self, reentrant=None, block=Block):
        super().__init__()
        self.stem, self.blocks = nn.Linear(16, 16), nn.ModuleList(block() for _ in range(6))
        self.reentrant = reentrant

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return x


def attention():
    return nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)


def convolutions():
    return nn.Sequential(nn.Conv1d(16, 16, 3, padding=1), nn.BatchNorm1d(16), nn.ReLU(inplace=True))


def mlp():
    return nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(16, 16), nn.Tanh())))


def tied():
    model = nn.Sequential(nn.Linear(16, 2048), nn.Linear(2048, 16), nn.Linear(16, 2048))
    model[2].weight = model[0].weight
    return model


class Views(nn.Linear):
    def forward(self, x):
        first, second, _ = super().forward(x).chunk(3, -1)
        return first.transpose(0, 1).sin() * second.transpose(0, 1)[..., :1].expand(-1, -1, 16)


class Stashing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slopes = [x.cos()]
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.slopes[0]


class Stashed(nn.Linear):
    def forward(self, x):
        return Stashing.apply(super().forward(x))


MODELS = {
    "mlp": (mlp, nullcontext),
    "convolutions": (lambda: Tower(block=convolutions), nullcontext),
    "transformer": (lambda: Tower(block=attention), nullcontext),
    "autocast": (Tower, lambda: torch.autocast("sim", torch.bfloat16)),
    "checkpoints": (lambda: Tower(reentrant=False), nullcontext),
    "reentrant": (lambda: Tower(reentrant=True), nullcontext),
    "tied": (tied, nullcontext),
    "views": (lambda: Views(16, 48), nullcontext),
    "function": (lambda: Stashed(16, 16), nullcontext),
    "offloaded": (Tower, torch.autograd.graph.save_on_cpu),
    "halved": (
        Tower,
        lambda: torch.autograd.graph.saved_tensors_hooks(torch.Tensor.half, torch.Tensor.float),
    ),
}


def on_device(trace):
    found = trace.to_dict()
    assert (found["fault"], found["failed_rules"]) == (None, []), found
    totals = [each["total"] for each in found["memory"]["devices"] if each["device"] == DEVICE]
    return {use: totals[0].get(use, 0) if totals else 0 for use in USES}


def weigh(make, setting):
    """The device counts an untraced step, of which each use is what its stage adds."""

    def step():
        counts = [sim.live.value]
        model = make().to(DEVICE)
        counts.append(sim.live.value)
        optimizer, batch = torch.optim.Adam(model.parameters()), data(8, 16, 16)
        with setting():
            loss = model(batch).float().square().mean()
        forward = sim.live.value - counts[-1]
        loss.backward()
        counts.append(sim.live.value)
        optimizer.step()
        state, with_gradients = sim.live.value - counts[-1], sim.live.value
        optimizer.zero_grad()
        return {
            "model": counts[1] - counts[0],
            "forward": forward,
            "gradients": with_gradients - sim.live.value,
            "optimizer": state,
        }

    true = step()
    with gradviz.trace() as trace:
        step()
    return {"true": true, "counted": on_device(trace)}


marks = []


def at_the_limit(fixed, room=0):
    marks.append(sim.live.value)
    sim.limit.value = 0 if fixed else sim.live.value + room


def train_once(model, optimizer):
    optimizer.zero_grad()
    model(data(4, 16, 16)).square().mean().backward()
    optimizer.step()


def checkpointable(block, setting=nullcontext):
    def program(fixed):
        model = Tower(False if fixed else None, block).to(DEVICE)
        with setting():
            scores = model(data(8, 16, 16))
            at_the_limit(fixed)
            scores.square()  # culprit

    return program


def flat_layers(fixed):
    model, batch = mlp().to(DEVICE), data(256, 16)
    scores = checkpoint_sequential(model, 4, batch, use_reentrant=False) if fixed else model(batch)
    at_the_limit(fixed)
    scores.square()  # culprit


def in_backward(fixed):
    model = Tower(False if fixed else None).to(DEVICE)
    loss = model(data(8, 16, 16)).square().mean()
    at_the_limit(fixed, room=64)
    loss.backward()  # culprit


def in_first_update(fixed):
    model = tied().to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), foreach=True)
    model(data(2, 16)).sum().backward()
    at_the_limit(fixed, room=600_000)
    optimizer.step()  # culprit


def in_moving(fixed):
    at_the_limit(fixed, room=200_000)
    tied().to(DEVICE)  # culprit


def in_evaluation(fixed):
    model = Tower().to(DEVICE)
    train_once(model, torch.optim.SGD(model.parameters()))
    model.eval()
    total = 0
    for index, batch in enumerate(data(6, 8, 16, 16)):
        at_the_limit(fixed or index < 5)
        with torch.set_grad_enabled(not fixed):
            total += F.mse_loss(model(batch), batch)  # culprit


def kept_graphs(fixed):
    model, sizes = Tower().to(DEVICE), []
    optimizer = torch.optim.SGD(model.parameters())
    for step in range(8):
        train_once(model, optimizer)
        batch = data(8, 16, 16)
        at_the_limit(fixed or step < 7)
        size = model(batch).mean()
        sizes.append(size.detach() if fixed else size)  # culprit
        del size


def carried_state(fixed):
    model, state = Tower().to(DEVICE), data(8, 16, 16)
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
    for step in range(3):
        at_the_limit(fixed or step < 2)
        state = model(state)  # culprit
        state.mean().backward(retain_graph=True)
        optimizer.step()
        state = state.detach() if fixed else state


@torch.no_grad()
def collected_results(fixed):
    model, results, batch = Tower().to(DEVICE), [], data(8, 16, 16)
    for index in range(40):
        at_the_limit(fixed or index < 39)
        results.append(model(batch).cpu() if fixed else model(batch))  # culprit


def after_an_error(fixed):
    def fail():
        scores = Tower().to(DEVICE)(data(8, 16, 16))
        return scores[99]

    try:
        fail()
    except IndexError as error:
        sys.last_value = None if fixed else error
    at_the_limit(fixed)
    torch.ones(4, device=DEVICE)  # culprit


FAULTY = {
    "blocks": checkpointable(Block),
    "attention": checkpointable(attention),
    "convolutions": checkpointable(convolutions),
    "autocast": checkpointable(Block, lambda: torch.autocast("sim", torch.bfloat16)),
    **{
        each.__name__: each
        for each in (
            *(flat_layers, in_backward, in_first_update, in_moving, in_evaluation),
            *(kept_graphs, carried_state, collected_results, after_an_error),
        )
    },
}


def tidy():
    sys.last_value, sim.limit.value = None, 0
    marks.clear()
    gc.collect()
    assert sim.live.value < 4096, "the trace keeps more alive than its flag for each unit"


def exhaust(program):
    """With the limit lifted once it has been hit, any allocation in the report would show in the peak."""
    with suppress(torch.OutOfMemoryError), gradviz.trace() as trace:
        try:
            program(False)
        finally:
            live = sim.peak.value = sim.live.value
            sim.limit.value = 0
    found = {"allocated": sim.peak.value - live, "live": live, "counted": sum(on_device(trace).values())}
    found |= {"findings": trace.to_dict()["findings"], "text": str(trace), "full": marks[-1]}
    tidy()
    program(True)
    return found | {"cured": marks[-1]}


def search_for_batch_size(stage):
    def reach(here):
        at_the_limit(fixed=here != stage or batch_size <= 8, room=64)

    with gradviz.trace() as trace:
        model, batch_size = Tower().to(DEVICE), 64
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(12):
            try:
                optimizer.zero_grad()
                reach("forward")
                loss = model(data(batch_size, 16, 16)).square().mean()
                reach("backward")
                loss.backward()
                optimizer.step()
            except torch.OutOfMemoryError:
                batch_size //= 2
    on_device(trace)
    return {"batch_size": batch_size, "findings": [each.title for each in trace.findings]}


def nearly_full():
    """Each of gradviz's own looks at the large logits would fail."""

    def program():
        model, labels = nn.Linear(4, 4096).to(DEVICE), torch.zeros(64, dtype=torch.long).to(DEVICE)
        F.cross_entropy(model(data(64, 4)), labels).backward()

    sim.peak.value = 0
    program()
    sim.limit.value = sim.peak.value + 1024
    with gradviz.trace() as trace:
        program()
    on_device(trace)
    return [each.title for each in trace.findings]


def show(name, result):
    print(json.dumps([name, result]), flush=True)
    tidy()


if __name__ == "__main__":
    torch.optim.SGD([torch.ones(1)])  # its lazy imports keep the frames that they are called from
    gc.freeze()
    for name, model in MODELS.items():
        show(f"weigh {name}", weigh(*model))
    for name, program in FAULTY.items():
        show(name, exhaust(program))
    for stage in ("forward", "backward"):
        show(f"search in {stage}", search_for_batch_size(stage))
    show("nearly full", nearly_full())
