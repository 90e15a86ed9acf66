"""Torch's own samples of every operator and module give the same outcome untraced, traced, and traced deeply.

By default a seeded slice runs. With GRADVIZ_SAMPLES=all, everything does.
"""

import copy
import os
import random
from functools import partial
from itertools import islice

import pytest
import torch
from torch.testing._internal import common_methods_invocations, common_modules
from torch.utils._pytree import tree_leaves, tree_map

import gradviz
from tests.capture.programs import bits, outcome

EVERYTHING = os.environ.get("GRADVIZ_SAMPLES") == "all"
MOST_SAMPLES = None if EVERYTHING else 4
RARER_DTYPES = torch.complex64, torch.bfloat16, torch.float16, torch.int64


def chosen(database, count):
    return database if EVERYTHING else random.Random(0).sample(database, count)


def fresh(item):
    """A copy with the same strides, since a sample may be written to and is used several times."""
    if not isinstance(item, torch.Tensor):
        return item
    return (
        copy.deepcopy(item.detach()).requires_grad_(item.requires_grad)
        if item.layout == torch.strided
        else (item.detach().clone().requires_grad_(item.requires_grad))
    )


def forward_and_backward(function, args, kwargs, parameters=()):
    args, kwargs = tree_map(fresh, (args, kwargs))
    given = [item for item in tree_leaves((args, kwargs)) if isinstance(item, torch.Tensor)]
    try:
        result = function(*args, **kwargs)
    except Exception as error:
        return type(error), str(error), given
    roots = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor) and each.requires_grad]
    try:
        if roots:
            torch.autograd.backward(roots, [torch.ones_like(each) for each in roots])
    except Exception as error:
        return result, type(error), str(error)
    return result, given, [each.grad for each in (*given, *parameters) if each.is_leaf]


def compare(programs):
    """Runs them all plain, and then all in one trace, so that both sampled and ordinary rounds occur."""
    plain = [bits(outcome(program)) for program in programs]
    for deep in (False, True):
        with gradviz.trace(deep=deep) as trace:
            traced = [outcome(program) for program in programs]
        assert trace.to_dict()["fault"] is None
        assert_same(programs, plain, traced)


def assert_same(programs, plain, traced):
    for index, (program, expected, result) in enumerate(zip(programs, plain, traced, strict=True)):
        if bits(result) != expected:
            # Torch gives some warnings once per process, and leaves some results partly unwritten.
            again = [bits(outcome(program)) for _ in range(3)]
            assert bits(result) in again or any(each != expected for each in again), f"sample {index} differs"


def samples_of(op):
    supported = op.supported_dtypes("cpu")
    main = [dtype for dtype in (torch.float32,) if dtype in supported]
    rarer = [dtype for dtype in RARER_DTYPES if dtype in supported]
    for dtype in main + rarer:
        differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
        samples = op.sample_inputs("cpu", dtype, requires_grad=differentiable)
        yield from islice(samples, MOST_SAMPLES if dtype in main or not main else 1)
    if op.error_inputs_func is not None:
        yield from (each.sample_input for each in islice(op.error_inputs("cpu"), MOST_SAMPLES))


@pytest.fixture(autouse=True)
def _repeatable():
    """Unwritten memory is filled, and warnings that torch would give only once are given always."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.set_warn_always(True)
    yield
    torch.use_deterministic_algorithms(False)
    torch.set_warn_always(False)


@pytest.mark.parametrize("op", chosen(common_methods_invocations.op_db, 24), ids=lambda op: op.formatted_name)
def test_operator(op):
    samples = list(samples_of(op))
    calls = [(op, sample) for sample in samples]
    if op.inplace_variant is not None:
        calls += [(partial(in_place, op), sample) for sample in samples[:2]]
    compare(
        [partial(forward_and_backward, call, (each.input, *each.args), each.kwargs) for call, each in calls]
    )


def in_place(op, first, *args, **kwargs):
    return op.inplace_variant(tree_map(torch.clone, first), *args, **kwargs)


def run_module(info, sample, training):
    made, given = sample.constructor_input, sample.forward_input
    args, kwargs = copy.deepcopy((made.args, made.kwargs))
    module = info.module_cls(*args, **kwargs).train(training)
    result = forward_and_backward(module, given.args, given.kwargs, module.parameters())
    return result, list(module.buffers())


@pytest.mark.parametrize("info", chosen(common_modules.module_db, 6), ids=lambda info: info.formatted_name)
def test_module(info):
    programs = []
    for training in (True, False):
        samples = info.module_inputs_func(
            info, device="cpu", dtype=torch.float32, requires_grad=True, training=training
        )
        runnable = (sample for sample in samples if sample.forward_input is not None)
        programs += [partial(run_module, info, each, training) for each in islice(runnable, MOST_SAMPLES)]
    compare(programs)
