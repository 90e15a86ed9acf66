"""On a torch that lacks a private API, one capability goes off, and the trace says which."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gradviz.capture.compat import api
from tests.cli.commands import gradviz

# Each API is hidden only while gradviz looks for it, since torch itself needs them.
PROGRAM = """
import contextlib, json, operator, sys
import torch
import gradviz

def trace_without(path):
    for name in [name for name in sys.modules if name.startswith(("gradviz.capture", "gradviz.session"))]:
        del sys.modules[name]
    owner, _, name = path.rpartition(".")
    owner = operator.attrgetter(owner)(torch) if owner else torch
    found = getattr(owner, name)
    setattr(owner, name, None)
    with contextlib.suppress(ImportError):
        __import__("gradviz.capture.compat.api")
    tracing = None if "gradviz.capture.compat.api" in sys.modules else gradviz.trace()
    setattr(owner, name, found)
    model = torch.nn.Linear(2, 1)
    with tracing or gradviz.trace() as trace:
        for step in range(6):
            (model(torch.ones(2)).square() + (4.5 - step) * 99).log().sum().backward()
    assert model.weight.grad is not None
    data = trace.to_dict()
    return data["fault"], data["blind_spots"], repr(trace), [each.culprit.line for each in trace.findings]

print(json.dumps({path: trace_without(path) for path in sys.argv[1:]}))
"""
LINE_OF_LOG = 20
OPTIONAL = [
    "_C._autograd._get_creation_meta",
    "_C._autograd.SavedTensor",
    "_C._are_functorch_transforms_active",
    "_C._functorch.get_unwrapped",
    "_C._is_tracing",
    "_C._len_torch_dispatch_stack",
    "_C._DisableTorchDispatch",
    "_C._get_dispatch_mode",
    "Tensor._backward_hooks",
    "Tensor._post_accumulate_grad_hooks",
    "_C._dynamo.eval_frame.set_code_exec_strategy",
    "_C._FunctionBase",
    "_C._current_graph_task_id",
    "_C._is_torch_function_mode_enabled",
    "_foreach_norm",
    "nn.Module._wrapped_call_impl",
]
ESSENTIAL = [
    "_C._autograd._get_sequence_nr",
    "_C.DisableTorchFunction",
    "_C._push_on_torch_function_stack",
    "_C._functions.AccumulateGrad",
]


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    script = tmp_path_factory.mktemp("missing") / "program.py"
    script.write_text(PROGRAM)
    command = [sys.executable, script, *OPTIONAL, *ESSENTIAL]
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    run = subprocess.run(command, capture_output=True, text=True, env=env)
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)


@pytest.mark.parametrize("path", OPTIONAL)
def test_the_rest_still_works(path, traces):
    fault, blind_spots, _, lines = traces[path]
    assert any(spot.startswith(f"This torch has no `torch.{path}") for spot in blind_spots)
    assert (fault, lines) == (None, [LINE_OF_LOG])


@pytest.mark.parametrize("path", ESSENTIAL)
def test_the_users_code_runs_untraced(path, traces):
    fault, _, verdict, lines = traces[path]
    assert (
        fault
        == f"tracing cannot start with torch {torch.__version__} (ImportError: it has no `torch.{path}`)"
    )
    assert "no verdict" in verdict and not lines


@pytest.mark.parametrize(
    ("version", "is_old"), [("2.9.0a0+git1a2b3c", False), ("2.10.0.dev20260101", False), ("2.8.0", True)]
)
def test_any_build_is_traced_and_an_old_one_is_named(version, is_old, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    said = runpy.run_path(api.__file__)["missing"]
    assert any("older than 2.9" in sentence for sentence in said) == is_old


def test_a_program_runs_to_its_end_and_strict_fails_if_the_tracer_cannot_be_imported(tmp_path):
    (tmp_path / "torch.py").write_text("__version__ = '1.0.1'")
    (tmp_path / "train.py").write_text("import torch\nprint('trained')")
    done = gradviz(
        "run", "--strict", "train.py", cwd=tmp_path, env={"PYTHONPATH": str(Path(__file__).parents[2])}
    )
    assert (done.returncode, done.stdout) == (3, "trained\n")
    assert "gradviz: tracing cannot start with torch 1.0.1" in done.stderr
    assert "no verdict" in done.stderr
