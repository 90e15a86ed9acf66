"""Tells the backward passes that only repeat the last one, and lets the simplest go by unexamined."""

from __future__ import annotations

from collections.abc import Container
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from torch import Tensor

from gradviz.capture import measure, nodes, private, sampling
from gradviz.capture.finite import Call
from gradviz.capture.ledger import tensors_of
from gradviz.capture.wiring import Wiring, wiring_of
from gradviz.model.facts import BackwardPass, EarlierPass
from gradviz.model.records import Leaf, Value

if TYPE_CHECKING:
    from gradviz.capture.tracer import Tracer

MAX_LOSS_GROWTH = 2


class _Graph(Struct):
    """The leaves that a loss reaches, the numbers of the nodes on the way, and the lowest of those."""

    leaves: dict[Leaf, Tensor]
    numbers: Container[int]
    oldest: int


class Repeat(Struct):
    """A pass that was let by: its loss, the leaves that it reaches, and what is to be remembered of it."""

    root: Value
    leaves: dict[Leaf, Tensor]
    memory: EarlierPass


class Routine:
    """Its model is the last pass whose gradients were read, if they were in order.

    A model `is_simple` if its graph was all new, and had no node that needs a hook.
    """

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._ledger = tracer.ledger
        self._model: BackwardPass | None = None
        self._wiring: Wiring | None = None
        self.is_simple = False

    def follow(self, model: BackwardPass, has_hooks: bool) -> None:
        self._model, self._wiring = model, None
        self.is_simple = not has_hooks and not model.reach and model.loss_scale == 1

    def give_up(self) -> None:
        self._model, self.is_simple = None, False

    def model_for(self, loss: float | None) -> BackwardPass | None:
        """The pass that one with this loss may repeat, unless a closer look is due."""
        model = self._model
        if model is None or loss is None or self._ledger.sampled:
            return None
        is_calm = abs(loss) <= MAX_LOSS_GROWTH * abs(model.loss or 0.0)
        return model if is_calm and self._tracer.steps.has_stepped else None

    def is_spike(self, loss: float | None) -> bool:
        """Whether a loss has leapt so far that its derivative may overflow at any node."""
        model = self._model
        return model is not None and abs(loss or 0.0) > measure.LARGE * max(abs(model.loss or 0.0), 1.0)

    def admit(self, call: Call) -> Repeat | None:
        """Lets a simple `loss.backward()` by. If it goes wrong, it can still be examined afterwards."""
        tracer, ledger, loss = self._tracer, self._ledger, call.args[0]
        root = ledger.known(loss)
        if root is None or root.shape or root.taint or root.leaf or not root.inputs:
            return None
        model = self.model_for(root.total)
        if model is None or ledger.backward_depth or ledger.readings.waiting:
            return None
        if tracer.finite.exposed_nodes or tracer.losses.waiting:
            return None
        for option in call.kwargs.values():
            if option is not None and option is not False:
                return None
        if ledger.sites.current(4)[0] is not model.site:
            return None
        made = range(ledger.boundary, private.next_node_number())
        if self._wiring and root.last_node == made.stop and self._wiring == wiring_of(ledger.recent, made):
            graph: _Graph | None = _Graph(tensors_of(model.gradients), made, made.start)
        else:
            graph = self._walk(loss, made)
        if graph is None or graph.leaves.keys() != model.gradients.keys():
            self._wiring = None
            return None
        if tracer.writes.last_unversioned_clock > graph.oldest:
            return None
        ledger.updating = False
        tracer.leaves.before_backward(graph.leaves)
        memory = EarlierPass(model.site, ledger.step, made.stop, False, True, graph.numbers)
        return Repeat(root, graph.leaves, memory)

    def _walk(self, loss: Tensor, made: range) -> _Graph | None:
        """The graph, if it is simple. If the round made no other nodes, its wiring now stands for it."""
        ledger, walk = self._ledger, nodes.Walk((loss.grad_fn,))
        if walk.wild or walk.oldest < made.start or not 0 < len(walk.numbers) < nodes.MAX_NODES:
            self.is_simple = False
            return None
        numbers, leaves = {*walk.numbers.values()}, ledger.leaves_of(walk.leaves.values())
        is_whole = len(walk.numbers) == len(made) and numbers.issuperset(made)
        wiring = wiring_of(ledger.recent, made) if is_whole else None
        # A call can reach leaves that are not among its operands, through a function that it is given.
        self._wiring = wiring if wiring and leaves.keys() <= {*wiring} else None
        return _Graph(leaves, numbers, walk.oldest)

    def confirm(self, repeat: Repeat) -> bool:
        """Checks the gradients of a pass that was let by, and ends its round if they are mild."""
        tracer = self._tracer
        gradients: list[Any] = [tensor.grad for tensor in repeat.leaves.values()]
        is_charted = sampling.is_charted_step(self._ledger.step)
        if not (self._chart(repeat, gradients) if is_charted else measure.are_mild(gradients)):
            return False
        tracer.leaves.after_backward(repeat.leaves)
        is_news = is_charted and not tracer.steps.trains_exactly(repeat.leaves)
        tracer.steps.note_gradients(are_mild=True, is_news=is_news)
        tracer.losses.unspent = 0
        tracer.backward.remember(repeat.memory)
        tracer.backward.calls += 1
        tracer.start_round()
        return True

    def _chart(self, repeat: Repeat, gradients: list[Any]) -> bool:
        """Reports the pass with its gradients' norms, and makes it the model, if they are mild."""
        tracer, ledger = self._tracer, self._ledger
        norms = measure.mild_norms(gradients)
        if norms is None:
            return False
        self._model = BackwardPass(
            site=repeat.memory.site,
            step=ledger.step,
            roots=(repeat.root,),
            accumulates=True,
            retained=False,
            loss=repeat.root.total,
            gradients=dict(zip(repeat.leaves, norms, strict=True)),
            recent=ledger.recent,
            escapes=tuple(tracer.escapes),
            earlier=tuple(tracer.backward.earlier),
            trace_clock=ledger.start_clock,
        )
        ledger.report(self._model)
        return True
