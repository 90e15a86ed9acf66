"""Small training programs, and ways to compare a traced run of one with a plain run."""

import gc
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import optimizer as optimizer_module

import gradviz
from gradviz.capture import schedule

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="this torch has no CUDA device")


def small_model():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 3))


def batch():
    return torch.randn(6, 4), torch.randint(3, (6,))


def train(steps=5, make_optimizer=torch.optim.Adam, model=None):
    model = model or small_model()
    optimizer = make_optimizer(model.parameters(), lr=0.01)
    for _ in range(steps):
        inputs, labels = batch()
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    return state_of(model)


def state_of(model):
    return [*model.state_dict().values(), *(each.grad for each in model.parameters())]


def bits(result):
    """A comparable form of a result in which NaN equals NaN, and 0 differs from -0."""
    if isinstance(result, torch.Tensor):
        return _tensor_bits(result)
    if isinstance(result, dict):
        return {key: bits(item) for key, item in result.items()}
    return [bits(item) for item in result] if isinstance(result, list | tuple) else repr(result)


def _tensor_bits(tensor):
    header = type(tensor), tensor.dtype, tensor.layout, tensor.requires_grad, type(tensor.grad_fn).__name__
    plain = tensor.detach()
    if plain.is_nested:
        return header, bits(plain.unbind())
    if plain.is_meta:
        return header, plain.shape
    if plain.is_quantized:
        plain = plain.int_repr()
    flat = plain.to_dense().resolve_conj().resolve_neg().cpu().reshape(-1)
    packed = flat.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return header, plain.shape, packed.numpy().tobytes()


def outcome(program):
    """All that a run may not change: its result or exception, its warnings, and the random state."""
    torch.default_generator.manual_seed(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = program()
        except Exception as error:
            result = type(error), str(error)
    return result, [(each.category, str(each.message)) for each in caught], torch.get_rng_state()


def run_both(program):
    """Runs a program plain and traced, checks that nothing differs, and returns the trace's data."""
    plain = bits(outcome(program))
    traces = []

    def traced_program():
        with gradviz.trace() as trace:
            traces.append(trace)
            return program()

    before = installed()
    traced = bits(outcome(traced_program))
    data = traces[0].to_dict()
    assert (data["fault"], data["failed_rules"]) == (None, [])
    assert traced == plain or traced == bits(outcome(program))  # torch gives some warnings only once
    assert installed() == before
    return data


def healthy(program):
    data = run_both(program)
    assert data["error"] is None, data["error"]
    assert not data["findings"], [finding["title"] for finding in data["findings"]]
    return data


def blamed(program, kind):
    """The one finding of a program, which must be of this kind and blame the line marked `# culprit`."""
    findings = run_both(program)["findings"]
    assert [finding["kind"] for finding in findings] == [kind], [finding["title"] for finding in findings]
    assert findings[0]["culprit"]["source"].endswith("# culprit"), findings[0]["culprit"]
    return findings[0]


@contextmanager
def without_short_paths():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(schedule, "SHORT_PATHS", schedule.ShortPaths.all(are_on=False))
        yield


def installed():
    """Everything global that a tracer could leave behind."""
    layers = nn.Module, nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention
    return (
        torch._C._len_torch_function_stack(),
        torch._C._len_torch_dispatch_stack(),
        torch._C._is_torch_function_enabled(),
        torch.is_grad_enabled(),
        len(optimizer_module._global_optimizer_pre_hooks),
        len(optimizer_module._global_optimizer_post_hooks),
        len(nn.modules.module._global_forward_hooks),
        len(nn.modules.module._global_forward_pre_hooks),
        [vars(layer).get("__call__") for layer in layers],
        torch.optim.Optimizer.zero_grad,
        nn.utils.clip_grad._get_total_norm,
        nn.utils.clip_grad._clip_grads_with_norm_,
        F.handle_torch_function,
        torch._tensor.handle_torch_function,
        torch.autograd._engine_run_backward,
        torch.autograd.profiler.record_function.__exit__,
        warnings._showwarnmsg,
        threading.Thread.start,
        ThreadPoolExecutor.submit,
        sys.getprofile(),
        gc.isenabled(),
    )
