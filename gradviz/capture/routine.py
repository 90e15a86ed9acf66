"""Tells the backward passes that only repeat the last one, and lets the simplest go by unexamined."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from msgspec import Struct
from torch import Tensor

from gradviz.capture import measure, nodes, private, sampling
from gradviz.capture.finite import Call
from gradviz.model.facts import BackwardPass, EarlierPass
from gradviz.model.records import Leaf, Value

if TYPE_CHECKING:
    from gradviz.capture.tracer import Tracer

MAX_LOSS_GROWTH = 2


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
        self.is_simple = False

    def follow(self, model: BackwardPass, has_hooks: bool) -> None:
        self._model = model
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
        walk = nodes.Walk((loss.grad_fn,))
        numbers = walk.numbers
        if walk.wild or walk.oldest < ledger.boundary or not 0 < len(numbers) < nodes.MAX_NODES:
            self.is_simple = False
            return None
        leaves = ledger.leaves_of(walk.leaves.values())
        if leaves.keys() != model.gradients.keys() or tracer.writes.last_unversioned_clock > walk.oldest:
            return None
        ledger.updating = False
        tracer.leaves.before_backward(leaves)
        clock = private.next_node_number()
        return Repeat(
            root, leaves, EarlierPass(model.site, ledger.step, clock, False, True, {*numbers.values()})
        )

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
