"""Compiled and scripted code gives the same results, and is listed as a blind spot."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import gradviz
from tests.capture.programs import bits, blamed, outcome, state_of
from tests.stacks.harness import Trap, check

BACKENDS = ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this torch has no TorchScript"
)


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    torch._dynamo.reset()
    yield
    torch._dynamo.reset()


def body():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


def fit(model, run, trap):
    optimizer = torch.optim.Adam(model.parameters())
    for _ in trap.steps():
        optimizer.zero_grad()
        trap(run(torch.randn(6, 4))).square().mean().backward()
        optimizer.step()
    return state_of(model)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("phase", [None, "forward", "backward"])
def test_compiled_model(backend, phase):
    def program(trap):
        model = body()
        return fit(model, torch.compile(model, backend=backend, fullgraph=True), trap)

    outcome(lambda: program(Trap(None)))
    result = check(program, phase)
    assert phase or "torch.compile" in " ".join(result["blind_spots"])


class Broken(nn.Module):
    """Compiles into two graphs, with eager code between."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
        self.head = nn.Linear(4, 1)

    def forward(self, inputs):
        hidden = self.encoder(inputs[None])
        torch._dynamo.graph_break()
        return self.head(hidden)


@pytest.mark.parametrize("make", [body, Broken])
@pytest.mark.parametrize("warmed", [False, True])
def test_each_function_compiles_at_most_once_more(make, warmed):
    def compilations(traces):
        torch._dynamo.reset()
        torch.manual_seed(0)
        counter, model = CompileCounterWithBackend("eager"), make()
        run = torch.compile(model, backend=counter)
        if warmed or not traces:
            fit(model, run, Trap(None))
        for _ in range(traces):
            with gradviz.trace() as trace:
                fit(model, run, Trap(None))
            assert (trace.findings, trace.to_dict()["fault"]) == ([], None)
        return counter.frame_count

    assert 0 < compilations(3) <= compilations(0) * (1 + warmed)


@pytest.mark.parametrize("warmed", [False, True])
def test_a_whole_compiled_step_compiles_at_most_once_more(warmed):
    def run(traces):
        torch._dynamo.reset()
        torch.manual_seed(0)
        counter, model, inputs = CompileCounterWithBackend("eager"), body(), torch.randn(6, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

        @torch.compile(backend=counter)
        def step():
            optimizer.zero_grad()
            first, second = nn.functional.relu(model(inputs)).split(3)
            ((1 - first) ** 2 + second).mean().backward()
            optimizer.step()

        for block in range(4):
            with gradviz.trace() if traces and block >= warmed else nullcontext():
                for _ in range(3):
                    step()
        return counter.frame_count, bits(state_of(model))

    (plain_count, plain), (traced_count, traced) = run(traces=False), run(traces=True)
    assert traced == plain
    assert 0 < traced_count <= plain_count * (1 + warmed)
    assert (gradviz.last().findings, gradviz.last().to_dict()["fault"]) == ([], None)


def test_code_that_the_compiler_rewrote_is_not_taken_for_an_edited_file():
    def broken(inputs):
        logs = (-inputs).log()
        torch._dynamo.graph_break()
        return logs * 2

    with gradviz.trace() as trace:
        torch.compile(broken, backend="eager")(torch.ones(3, requires_grad=True)).sum().backward()
    assert trace.findings[0].culprit.source and "changed since" not in str(trace)


def test_compiled_optimizer_step():
    def program(trap):
        model = body()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        step = torch.compile(lambda: optimizer.step(), backend="eager")
        for _ in trap.steps():
            optimizer.zero_grad()
            trap(model(torch.randn(6, 4))).square().mean().backward()
            step()
        return state_of(model)

    assert "changed since" not in " ".join(check(program, None)["blind_spots"])


class Doubling(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result * 2 if func is torch.sin else result


def test_a_mode_of_the_users_acts_on_compiled_code_as_it_does_untraced():
    def program():
        with Doubling():
            return torch.compile(lambda inputs: torch.sin(inputs), backend="eager")(torch.ones(2)).tolist()

    plain = program()
    with gradviz.trace():
        assert program() == plain


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_nan_from_compiled_code_is_blamed_on_the_call(backend):
    weight = torch.ones(3, requires_grad=True)
    with gradviz.trace() as trace:
        scores = torch.compile(lambda inputs: (-inputs).log(), backend=backend)(weight)  # culprit
        scores.sum().backward()
    (finding,) = trace.findings
    assert (finding.kind, finding.phase) == ("nonfinite", "forward"), finding.title
    assert finding.culprit.source.endswith("# culprit")
    assert "torch.compile" in " ".join(trace.to_dict()["blind_spots"])


@pytest.mark.slow
def test_a_nan_from_a_generated_kernel_is_blamed_where_it_is_first_used():
    """Inductor's kernels make no torch call, so nothing of them is seen."""
    with gradviz.trace() as trace:
        scores = torch.compile(lambda inputs: (-inputs).log())(torch.ones(3, requires_grad=True))
        scores.sum().backward()  # culprit
    (finding,) = trace.findings
    assert finding.title.startswith("`scores` holds NaN: it was made by code that was not traced")
    assert finding.culprit.source.endswith("# culprit")
    assert "torch.compile" in " ".join(trace.to_dict()["blind_spots"])


@needs_torchscript
@pytest.mark.parametrize(
    "convert", [lambda model: torch.jit.script(model), lambda model: torch.jit.trace(model, torch.ones(6, 4))]
)
@pytest.mark.parametrize("phase", [None, "forward", "backward"])
def test_torchscript(convert, phase):
    def program(trap):
        model = convert(body())
        return fit(model, model, trap)

    result = check(program, phase)
    assert phase or "TorchScript" in " ".join(result["blind_spots"])


def undefined_root(inputs):
    return (inputs - inputs - 1).sqrt() * 2


def steep_root(inputs):
    return (inputs - inputs).sqrt() * 2


@needs_torchscript
@pytest.mark.parametrize("function", [undefined_root, steep_root])
def test_a_nan_inside_torchscript_is_blamed_where_its_result_is_used(function):
    def program():
        roots = torch.jit.script(function)(torch.ones(2, requires_grad=True))
        roots.sum().backward()  # culprit

    assert "not traced" in blamed(program, "nonfinite")["title"]


def test_export():
    def program():
        return torch.export.export(body(), (torch.ones(6, 4),)).module()(torch.ones(6, 4))

    expected = bits(outcome(program)[0])
    with gradviz.trace() as trace:
        result = outcome(program)[0]
    assert (bits(result), trace.findings, trace.to_dict()["fault"]) == (expected, [], None)
