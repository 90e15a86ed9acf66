"""Side streams and CUDA graphs. Without a device, torch's answers about them are stood in for."""

from contextlib import contextmanager

import pytest
import torch
from torch import nn

import gradviz
from gradviz.capture.compat import streams
from gradviz.capture.measure import numbers
from gradviz.capture.measure.readings import Readings
from tests.capture.programs import healthy, needs_cuda, state_of
from tests.stacks.harness import Trap, check

UNSEEN = "What runs in a CUDA graph was not seen."


class Training:
    def __init__(self, device, **options):
        self.model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).to(device)
        self.optimizer = torch.optim.Adam(self.model.parameters(), **options)
        self.inputs = torch.randn(6, 4).to(device)

    def backward(self):
        self.optimizer.zero_grad()
        self.model(self.inputs).square().mean().backward()

    def step(self):
        self.backward()
        self.optimizer.step()


@pytest.fixture
def capturing(monkeypatch):
    """A block that passes for a capture, and in which gradviz may not look at a tensor."""
    monkeypatch.setattr(streams, "HAS_CUDA", True)
    monkeypatch.setattr(numbers, "reads_at_once", lambda tensor: False)

    @contextmanager
    def block():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(streams, "is_making_graph", lambda: True)
            for look in ("lazy_total", "lazy_peak", "lazy_ends", "lazy_norms", "read_all"):
                patch.setattr(numbers, look, lambda _: pytest.fail("looked during a capture"))
            yield

    return block


@pytest.mark.parametrize("warm_up", [0, 3])
def test_nothing_is_looked_at_during_a_capture(capturing, warm_up):
    def program():
        training = Training("cpu")
        for _ in range(warm_up):
            training.step()
        with capturing():
            training.step()
        for _ in range(4):
            training.step()

    data = healthy(program)
    assert (data["steps"], UNSEEN in data["blind_spots"]) == (warm_up + 4, True)


def test_gradients_from_a_replay_are_not_stale(capturing):
    def program():
        training = Training("cpu")
        training.step()
        with capturing():
            training.backward()
        for _ in range(6):
            training.optimizer.step()

    assert healthy(program)["unseen_backward_calls"] == 1


@contextmanager
def on_a_side_stream():
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        yield
    torch.cuda.current_stream().wait_stream(side)


@needs_cuda
def test_a_scalar_from_a_slow_stream_is_waited_for():
    readings, found, ones = Readings(), [], torch.ones(7, device="cuda")
    torch.stack([ones.sum()] * 2).tolist()  # loading these kernels would wait for every stream
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.zeros((), device="cuda")
        torch.cuda._sleep(200_000_000)
        readings.ask([numbers.lazy_total(ones)], found.extend)
    readings.settle()
    assert found == [7]


@needs_cuda
@pytest.mark.parametrize("captures_update", [False, True])
def test_a_graph_captured_by_hand(captures_update):
    def program():
        training, graph = Training("cuda", capturable=captures_update), torch.cuda.CUDAGraph()
        with on_a_side_stream():
            for _ in range(3):
                training.step()
        with torch.cuda.graph(graph):
            training.step() if captures_update else training.backward()
        for _ in range(6):
            graph.replay()
            if not captures_update:
                training.optimizer.step()
        return state_of(training.model)

    assert UNSEEN in healthy(program)["blind_spots"]


def graphed_on_cpu(model, samples):
    """Like `make_graphed_callables`: a Function that fills the same tensors each time, out of sight."""
    parameters, unseen = dict(model.named_parameters()), torch._C.DisableTorchFunction
    inputs, outputs = samples[0].clone(), torch.zeros(len(samples[0]), 1)

    class Graphed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, given, *_):
            inputs.copy_(given)
            with unseen():
                outputs.copy_(model(inputs))
            return outputs.detach()

        @staticmethod
        def backward(ctx, gradient):
            with unseen(), torch.enable_grad():
                copies = {name: each.detach().requires_grad_() for name, each in parameters.items()}
                result = torch.func.functional_call(model, copies, inputs)
                return None, *torch.autograd.grad(result, [*copies.values()], gradient)

    return lambda given: Graphed.apply(given, *parameters.values())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("phase", [None, "forward", "backward"])
def test_a_nan_after_a_graphed_module_has_its_line(device, phase, reading):
    def program(trap):
        training = Training(device)
        make = graphed_on_cpu if device == "cpu" else torch.cuda.make_graphed_callables
        graphed = make(training.model, (training.inputs,))
        for _ in trap.steps():
            training.optimizer.zero_grad()
            trap(graphed(training.inputs)).square().mean().backward()
            training.optimizer.step()
        return state_of(training.model)

    check(program, phase)


@needs_cuda
@pytest.mark.slow
def test_the_graphs_of_torch_compile():
    training, trap = Training("cuda"), Trap("forward")
    compiled = torch.compile(training.model, mode="reduce-overhead")
    with gradviz.trace() as trace:
        for _ in trap.steps():
            training.optimizer.zero_grad()
            trap(compiled(training.inputs)).square().mean().backward()
            training.optimizer.step()
    data = trace.to_dict()
    assert (data["fault"], UNSEEN in data["blind_spots"]) == (None, True)
    assert [each.culprit.source.endswith("# culprit") for each in trace.findings] == [True]
