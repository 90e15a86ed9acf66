"""With the collector off, every tensor dies at the same moment as it does untraced."""

import gc
import weakref
from contextlib import nullcontext, suppress
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import gradviz
from gradviz.capture.record import tensor_of
from tests.capture.programs import batch, small_model, train


class Morgue:
    """Notes, at each `look`, which of the watched objects and storages are gone."""

    def __init__(self):
        self._probes = []
        self.seen = []

    def watch(self, item):
        reference = weakref.ref(item)
        self._probes.append(lambda: reference() is None)
        if isinstance(item, torch.Tensor):
            self._probes.append(StorageWeakRef(item.untyped_storage()).expired)
        return item

    def look(self):
        self.seen.append([probe() for probe in self._probes])


def hooked(morgue):
    model = morgue.watch(small_model())
    optimizer = morgue.watch(torch.optim.SGD(model.parameters(), lr=0.1))
    optimizer.register_step_post_hook(morgue.watch(lambda *_: None))
    model[0].weight.register_hook(lambda gradient: morgue.watch(morgue.watch(gradient) / 2))
    for _ in range(3):
        hidden = morgue.watch(model(batch()[0]))
        hidden.register_hook(morgue.watch(lambda gradient: morgue.look()))
        hidden.sum().backward()
        del hidden
        morgue.look()
        optimizer.step()
    del model, optimizer
    morgue.look()


def training(morgue):
    model = morgue.watch(small_model())
    optimizer = morgue.watch(torch.optim.SGD(model.parameters(), lr=0.1))
    morgue.watch(model[0].weight)
    for _ in range(10):
        inputs, labels = map(morgue.watch, batch())
        scores = morgue.watch(model(inputs))
        loss = morgue.watch(F.cross_entropy(scores, labels))
        loss.backward()  # the first one makes gradviz search these locals for names
        del inputs, labels, scores
        morgue.look()
        morgue.watch(model[0].weight.grad)
        optimizer.step()
        optimizer.zero_grad()
        del loss
        morgue.look()


def outer_locals(morgue):
    held = morgue.watch(torch.ones(3))
    train(2)
    del held
    morgue.look()


def module_argument(morgue):
    class Dropping(nn.Module):
        def forward(self, box):
            hidden = box.pop() * 2
            morgue.look()
            return hidden

    Dropping()([morgue.watch(torch.ones(3))])


def freed_during_backward(morgue):
    weight = torch.ones(3, requires_grad=True)
    for _ in range(5):
        early = weight * 2
        early.register_hook(lambda gradient: morgue.look())
        loss = morgue.watch(morgue.watch(early.exp()).sin()).cos().sum()
        loss.backward()


def abandoned_graph(morgue):
    weight = torch.ones(3, requires_grad=True)
    loss = morgue.watch(weight.exp()).sin().sum()
    loss.backward(retain_graph=True)
    morgue.look()
    del loss
    morgue.look()


def failed_backward(morgue):
    weight = torch.ones(3, requires_grad=True)
    hidden = morgue.watch(weight.exp())
    loss = morgue.watch(hidden.sum())
    hidden.add_(1)
    with suppress(RuntimeError):
        loss.backward()
    del hidden, loss
    morgue.look()


def refused_write(morgue):
    weight = morgue.watch(torch.ones(3, requires_grad=True))
    with suppress(RuntimeError):
        weight.add_(1)
    del weight
    morgue.look()


def with_nan(morgue):
    layer = nn.Linear(3, 3)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    hidden = morgue.watch(layer(morgue.watch(torch.ones(2, 3))))
    morgue.watch((hidden - 100).log()).sum().backward()
    optimizer.step()
    del hidden
    morgue.look()


def kept_losses(morgue):
    layer, losses = nn.Linear(3, 3), []
    for _ in range(12):
        losses.append(morgue.watch(layer(torch.ones(3)).sum()))
        losses[-1].backward()
    del losses
    morgue.look()


def checkpointed(morgue):
    layer = nn.Linear(3, 3)
    for reentrant in (True, False):
        inputs = morgue.watch(torch.ones(3, requires_grad=True))
        loss = checkpoint(lambda x: morgue.watch(layer(x)).sin(), inputs, use_reentrant=reentrant).sum()
        loss.backward()
        del inputs, loss
        morgue.look()


def failed_step(morgue):
    weight = morgue.watch(torch.ones(3, requires_grad=True))
    weight.grad = torch.ones(3).to_sparse()
    with suppress(RuntimeError):
        torch.optim.Adam([weight]).step()
    del weight
    morgue.look()


PROGRAMS = [
    hooked,
    training,
    outer_locals,
    module_argument,
    freed_during_backward,
    abandoned_graph,
    failed_backward,
    refused_write,
    with_nan,
    kept_losses,
    checkpointed,
    failed_step,
]


def deaths(program, context):
    morgue = Morgue()
    torch.manual_seed(0)
    gc.disable()
    try:
        with context as trace:
            program(morgue)
            morgue.look()
        morgue.look()
    finally:
        gc.enable()
    assert trace is None or trace.to_dict()["fault"] is None
    return morgue.seen


@pytest.mark.parametrize("program", PROGRAMS)
def test_tensors_die_when_they_would_untraced(program):
    deaths(program, nullcontext())  # torch's lazy imports leave cycles that hold the importing frames
    expected = deaths(program, nullcontext())
    assert any(expected[-1])
    assert deaths(program, gradviz.trace()) == expected


def test_the_users_own_snapshot_of_locals_is_left_alone():
    def function():
        marker = 1
        snapshot = locals()
        train(2)
        return snapshot

    with gradviz.trace():
        assert function()["marker"] == 1


@pytest.mark.parametrize("tier", [{}, {"light": True}, {"deep": True}], ids=str)
def test_parameters_can_be_swapped_in_a_trace_and_after_it(tier, monkeypatch):
    """Torch refuses to swap a tensor that has a weak reference, and `Module.to` swaps sharded ones."""
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    model = small_model()
    with gradviz.trace(**tier) as trace:
        train(model=model)
        train(model=model.double().float())
    assert (trace.findings, trace.to_dict()["fault"]) == ([], None)
    assert model.double()[0].weight.dtype is torch.float64
    watcher = weakref.ref(model[0].weight, print)
    with pytest.raises(RuntimeError, match="swap"):
        model.float()
    del watcher


def test_a_tensor_that_only_torch_held_stays_whole_while_gradviz_reads_it():
    """Another thread, such as that of a collective call, can let go of it at any moment."""
    holder = torch.zeros(3, requires_grad=True)
    holder.grad = torch.ones(3)
    tensor = tensor_of(SimpleNamespace(ref=weakref.ref(holder.grad)))
    holder.grad = None
    assert tensor.tolist() == [1, 1, 1]
