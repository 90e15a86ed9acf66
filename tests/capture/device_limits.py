"""Prints what gradviz itself asks of the simulated device: waits, memory, and work during a capture."""

import sys
from collections import Counter
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path

import simdevice as sim
import torch
from torch import nn
from torch._inductor import cudagraph_trees
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import gradviz
from gradviz.capture.compat import streams
from tests.capture import device_programs as programs
from tests.capture.device_programs import Run, descend, plain, report, show, summary
from tests.capture.programs import bits

OWN = str(Path(gradviz.__file__).parent)
PASSES_CALLS_ON = tuple(f"{OWN}/capture/{folder}/" for folder in ("intercept", "compat"))
TIERS = {"default": {}, "light": {"light": True}, "deep": {"deep": True}}


def is_gradvizs(frame):
    """Whether the innermost frame outside torch is one that makes calls of its own."""
    while frame is not None and frame.f_globals["__name__"].startswith("torch."):
        frame = frame.f_back
    file, name = (frame.f_code.co_filename, frame.f_code.co_name) if frame else ("", "")
    return file.startswith(OWN) and (name == "norms" or not file.startswith(PASSES_CALLS_ON))


def classifier(run):
    """It prepares data on the host, masks, clips and logs."""
    run.scheduler = vars(run).get("scheduler") or torch.optim.lr_scheduler.StepLR(run.optimizer, 100)
    noise = (torch.rand(12, 8) * 2 - 1).to(run.device)
    hidden = run.body(run.stem(run.inputs)).relu() + noise
    keep = torch.bernoulli(torch.full((12, 1), 0.9, device=run.device))
    scores = (hidden * keep).masked_fill(noise > 0.9, -1e4) + run.head(hidden) * hidden
    loss = F.cross_entropy(scores, noise.argmin(1))
    loss.backward()
    nn.utils.clip_grad_norm_(run.model.parameters(), 1.0)
    run.scheduler.step()
    loss.item()


def with_a_zero_gradient(run):
    descend(run.body(run.stem(run.inputs)) + run.head.weight * 0 + run.head.bias)


def binary(run):
    F.binary_cross_entropy(run.model(run.inputs).sigmoid(), (run.inputs[:, :1] > 0).float()).backward()


WAITING = [
    *(classifier, with_a_zero_gradient, programs.checkpointed, programs.offloaded, programs.steps_in_a_hook),
    *(programs.data_parallel, binary, programs.reentrant, programs.gradient_penalty),
]


def waits(setting, tier):
    """In each of some steps in which nothing is sampled."""
    torch.manual_seed(0)
    run, counts = Run("sim", None), Counter()
    first = 20 if setting is with_a_zero_gradient else 5  # until its rule has made up its mind

    def count(is_wait, frame):
        counts[run.step] += is_wait and is_gradvizs(frame)

    with gradviz.trace(**TIERS[tier]):
        run.train(setting, first + 3, lambda: sim.observed(count) if run.step >= first else nullcontext())
    return summary() | {"waits": sorted({counts[step] for step in range(first, first + 3)})}


def peak(dtype, loss_of):
    """Over that of the plain run."""

    def program(context):
        head, inputs = nn.Linear(8, 4000).to("sim", dtype), torch.randn(500, 8).to("sim", dtype)
        labels, sim.peak.value = torch.randint(4000, (500,)).to("sim"), 0
        with context():
            loss_of(head(inputs), labels).backward()
        return sim.peak.value

    return program(gradviz.trace) / program(nullcontext)


LOSSES = {
    "nll_loss": lambda scores, labels: F.nll_loss(scores.log_softmax(1), labels),
    "transposed": lambda scores, labels: F.cross_entropy(scores.T[None] * 2, labels[None]),
    "kl_div": lambda scores, _: F.kl_div(scores.log_softmax(1), scores.detach().softmax(1)),
}


def peaks():
    dtypes = (torch.float32, torch.bfloat16)
    return {f"{name} {dtype}": peak(dtype, loss) for name, loss in LOSSES.items() for dtype in dtypes}


def starved(setting, phase, tier, period):
    """One in every `period` of gradviz's own allocations fails."""
    asked = Counter()

    def refuse(is_wait, frame):
        is_own = not is_wait and is_gradvizs(frame)
        asked[is_own] += 1
        return is_own and asked[True] % period == 0

    def program(context):
        torch.manual_seed(0)
        run = Run("sim", phase)
        with sim.observed(refuse), context():
            return bits(run.train(setting))

    return {
        "is_unchanged": program(partial(gradviz.trace, **TIERS[tier])) == program(nullcontext)
    } | summary()


def stand_in_for_cuda():
    """Torch's answers about CUDA's streams are given from those of this device. Returns a capture."""
    captured = set()
    streams.HAS_CUDA, streams._current_device = True, torch.accelerator.current_device_index
    streams._handle = lambda device: torch.accelerator.current_stream(device).stream_id
    torch.cuda.is_initialized = lambda: True
    torch.cuda.is_current_stream_capturing = lambda: torch.accelerator.current_stream().stream_id in captured

    @contextmanager
    def capture(observer, stream, is_announced):
        torch.accelerator.synchronize()
        captured.update([stream.stream_id] if is_announced else [])
        with stream, sim.observed(observer):
            yield
        captured.clear()
        torch.accelerator.synchronize()

    return capture


def with_everything(run):
    class Twice(torch.autograd.Function):
        forward = backward = staticmethod(lambda _, tensor: tensor * 2)

    hidden = Twice.apply(run.stem(run.inputs))
    hidden.register_hook(lambda gradient: gradient.clamp(-1, 1))
    scores = run.head(checkpoint(run.body, hidden, use_reentrant=False, preserve_rng_state=False))
    descend(scores + torch.bernoulli(scores.detach().sigmoid()) if run.step == 6 else scores)
    nn.utils.clip_grad_norm_(run.model.train().parameters(), 1.0)


def captured(tier, at, by):
    """What gradviz does to the device while step `at` is captured, by hand or as `torch.compile` would."""
    capture, run, stream, own, theirs = stand_in_for_cuda(), Run("sim", None), torch.Stream("sim"), [], []
    cudagraph_trees.get_container(0).tree_manager = None
    if by == "compiler":  # it also rehearses on this stream, in the graph's memory
        manager = cudagraph_trees.CUDAGraphTreeManager.__new__(cudagraph_trees.CUDAGraphTreeManager)
        manager.stream = type("Stream", (), {"cuda_stream": stream.stream_id})
        cudagraph_trees.get_container(0).tree_manager = manager

    def note(is_wait, frame):
        (own if is_gradvizs(frame) else theirs).append(f"{frame and frame.f_code.co_name} {is_wait=}")

    def around_step():
        return capture(note, stream, by == "hand") if run.step == at else nullcontext()

    with gradviz.trace(**TIERS[tier]):
        run.train(with_everything, at + 3, around_step)
    return summary() | {"own": own, "theirs": len(theirs)}


def without_float64(tier):
    sim.no_double.value = 1
    return report(classifier, "sim", "forward", **TIERS[tier])


def unrelated_assert():
    run = Run("sim", None)
    with suppress(RuntimeError), gradviz.trace():
        run.train(plain, 5)
        run.model(run.inputs).log()
        sim.broken.value = 1
        run.model(run.inputs)
    return summary()


if __name__ == "__main__":
    programs.warm_up(sys.argv[1])
    for tier in ("default", "light"):
        for setting in WAITING:
            show(f"waits {setting.__name__} {tier}", waits(setting, tier))
    show("peaks", peaks())
    for tier in TIERS:
        for period in (1, 7):
            show(f"starved None {tier} {period}", starved(classifier, None, tier, period))
            show(f"starved forward {tier} {period}", starved(plain, "forward", tier, period))
        show(f"without float64 {tier}", without_float64(tier))
    show("unrelated assert", unrelated_assert())
    for name, setting in (("assert", binary), ("side stream", programs.side_stream)):
        show(f"light {name}", report(setting, "sim", "forward", light=True))
    show("light replicas", report(programs.data_parallel, "sim", "backward", light=True))
    for tier in TIERS:  # last, since the stand-ins stay
        for at, by in ((0, "hand"), (6, "hand"), (6, "compiler")):
            show(f"captured {tier} {at} {by}", captured(tier, at, by))
