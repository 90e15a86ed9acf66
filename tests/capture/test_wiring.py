"""A graph that is known from the records alone is the one that a walk would have found."""

import operator
from contextlib import contextmanager, suppress

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.overrides import wrap_torch_function

import gradviz
from gradviz.capture.backward import Repeats
from gradviz.capture.compat.api import node_number
from gradviz.capture.record import Walk

STEADY_STEPS = 5
OPERANDS = ["weight", "other weight", "constant", "first result", "last result", "last step's result"]


def unseen(operation):
    def run(*operands):
        with torch._C.DisableTorchFunction():
            return operation(*operands)

    return run


def on_a_copy(operation):
    return lambda left, right: operation(left.clone(), right)


@wrap_torch_function(lambda left, get_right: (left,))
def through_a_callback(left, get_right):
    return left * get_right()


OPERATIONS = {
    "add": operator.add,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "add unseen": unseen(operator.add),
    "divide unseen": unseen(operator.truediv),
    "add into a copy unseen": on_a_copy(unseen(operator.iadd)),
    "divide a copy unseen": on_a_copy(unseen(operator.itruediv)),
    "callback": lambda left, right: through_a_callback(left, lambda: right),
}


def fit(usual, changed):
    """Every call is made from one line, so that only the operations and their operands tell plans apart."""
    weights = [nn.Parameter(torch.ones(2)) for _ in range(3)]
    optimizer, old = torch.optim.SGD(weights, lr=1e-6), weights[2] + 1
    for plan in [usual] * STEADY_STEPS + [changed] * 2:
        optimizer.zero_grad()
        results = [weights[0] + 1]
        for operation, *names in plan:
            offered = [*weights[1:], torch.ones(2), results[0], results[-1], old]
            results.append(OPERATIONS[operation](*(offered[OPERANDS.index(name)] for name in names)))
        old = results[0]
        results[-1].sum().backward()
        optimizer.step()


@contextmanager
def compared_with_walks():
    """Gives the steps that were let by without a walk. Each must agree with one."""
    admit, unwalked = Repeats.admit, []

    def checking(self, loss, site):
        repeat = admit(self, loss, site)
        if repeat and isinstance(repeat.memory.numbers, range):
            walk = Walk(node_number, [loss.grad_fn])
            assert not walk.risky
            assert sorted(walk.times.values()) == list(repeat.memory.numbers)
            assert {*map(id, walk.leaves.values())} == {*map(id, repeat.leaves.values())}
            unwalked.append(repeat.memory.step)
        return repeat

    # Under the name of this file, the frame would count as a line of the program.
    checking.__code__ = checking.__code__.replace(co_filename=admit.__code__.co_filename)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Repeats, "admit", checking)
        with suppress(RuntimeError), gradviz.trace() as trace:
            yield unwalked
    assert trace.to_dict()["fault"] is None


SCALE = ("multiply", "last result", "weight")


def test_a_repeated_graph_is_walked_once():
    with compared_with_walks() as unwalked:
        fit([SCALE], [SCALE])
    assert unwalked == [4, 5, 6]


CALLS = st.tuples(st.sampled_from(list(OPERATIONS)), st.sampled_from(OPERANDS), st.sampled_from(OPERANDS))
CHAINED = st.tuples(st.sampled_from(["add", "multiply"]), st.just("last result"), st.sampled_from(OPERANDS))


@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(st.lists(CHAINED, max_size=3), CHAINED, CALLS)
@example([], SCALE, ("divide", "last result", "weight"))
@example([], SCALE, ("multiply", "last result", "other weight"))
@example([SCALE], SCALE, ("multiply", "first result", "weight"))
@example([], ("add", "last result", "last result"), ("add", "last result", "last step's result"))
@example([], ("add unseen", "last result", "constant"), ("divide unseen", "last result", "constant"))
@example(
    [],
    ("add into a copy unseen", "constant", "last result"),
    ("divide a copy unseen", "constant", "last result"),
)
@example([], ("callback", "last result", "weight"), ("callback", "last result", "other weight"))
def test_a_changed_call_is_never_taken_for_the_usual_graph(start, usual, changed):
    with compared_with_walks():
        fit([*start, usual], [*start, changed])
