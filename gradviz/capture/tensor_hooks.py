"""Records inside the hooks that the user has put on tensors, which can change a gradient on its way."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from torch import Tensor

from gradviz.capture import backflow, measure, private
from gradviz.capture.hooks import StandIn, is_users_own
from gradviz.capture.ledger import grad_fn
from gradviz.capture.nodes import Node, Walk
from gradviz.capture.passes import Running
from gradviz.capture.private import Hooks
from gradviz.capture.readings import Numbers
from gradviz.model import operators
from gradviz.model.records import Value

if TYPE_CHECKING:
    from gradviz.capture.tracer import Tracer


class TensorHooks:
    """A leaf shows its hooks. Those of other tensors outlive them, and are noted as they are registered."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._ledger = tracer.ledger
        self._on_nodes: WeakValueDictionary[tuple[int, int], Hooks] = WeakValueDictionary()

    def note_registered(self, tensor: Tensor) -> None:
        before, after = private.gradient_hooks(tensor)
        if any(is_users_own(hook) for table in (before, after) if table for hook in table.values()):
            self._tracer.routine.is_simple = False
            if before and (node := grad_fn(tensor)) is not None:
                self._on_nodes[private.node_number(node), id(before)] = before

    def look_inside(self, running: Running) -> None:
        thread = threading.get_ident()
        for node, table, is_accumulated in self._tables(running.walk):
            run = partial(self._run, running, node, is_accumulated, thread)
            for key, hook in list(table.items()):
                if is_users_own(hook):
                    running.has_hooks = True
                    running.watch.keep(StandIn(table, key, run))

    def _tables(self, walk: Walk) -> Iterator[tuple[Node, Hooks, bool]]:
        for node, tensor in walk.leaves.items():
            before, after = private.gradient_hooks(tensor)
            if before:
                yield node, before, False
            if after:
                yield node, after, True
        if self._on_nodes:
            nodes = {number: node for node, number in walk.numbers.items()}
            for (number, _), table in list(self._on_nodes.items()):
                if number in nodes:
                    yield nodes[number], table, False

    def _run(
        self,
        running: Running,
        node: Node,
        is_accumulated: bool,
        thread: int,
        hook: Callable[..., Any],
        given: Any,
    ) -> Any:
        tracer = self._tracer
        # An accelerator's backward threads have no Python frames of their own.
        if threading.get_ident() != thread and sys._getframe(1).f_back is not None:
            return hook(given)
        tracer.guarded(self._enter, running, node, given, is_accumulated)
        tracer.enter_node()
        try:
            result = hook(given)
        finally:
            tracer.leave_node()
        if not is_accumulated:
            tracer.guarded(self._leave, running, node, given if result is None else result)
        return result

    def _enter(self, running: Running, node: Node, given: Any, is_accumulated: bool) -> None:
        if is_accumulated:
            self._tracer.leaves.before_hook(given)
        gradient = given.grad if is_accumulated else given
        if isinstance(gradient, Tensor):
            value = self._ledger.value_of(gradient, running.fact.site)
            if value.op is operators.OUTSIDE:
                value.op = operators.GRADIENT
            self._ledger.readings.ask(
                [measure.lazy_total(gradient)], partial(self._link, running, node, value)
            )

    def _link(self, running: Running, node: Node, value: Value, read: Numbers) -> None:
        """A gradient that comes in spoiled gets its cause, so that the hook is not taken for it."""
        if not measure.is_bad(read[0]):
            value.taint = None
        elif value.taint is None:
            value.taint = backflow.arrival_so_far(running, node, self._ledger, self._tracer.transforms)
            self._tracer.finite.seen_any = True

    def _leave(self, running: Running, node: Node, gradient: Any) -> None:
        if isinstance(gradient, Tensor):
            running.watch.from_hooks[node] = self._ledger.value_of(gradient, running.fact.site)
