"""Records inside the hooks that the user has put on tensors, which can change a gradient on its way."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakValueDictionary

from torch import Tensor

from gradviz import operators
from gradviz.capture import backflow, measure, private
from gradviz.capture.chains import grad_fn
from gradviz.capture.hooks import StandIn, is_users_own
from gradviz.capture.nodes import Node, Walk
from gradviz.capture.passes import Running
from gradviz.capture.private import Hooks
from gradviz.capture.readings import Numbers
from gradviz.model.records import Value

if TYPE_CHECKING:
    from gradviz.capture.tracer import Tracer


class _Place(NamedTuple):
    """Where in a pass a table of hooks runs. Its hooks are given the leaf if it `is_accumulated`."""

    running: Running
    node: Node
    table: int
    is_accumulated: bool
    thread: int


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
        for node, table, is_accumulated in self._tables(running.walk):
            run = partial(self._run, _Place(running, node, id(table), is_accumulated, threading.get_ident()))
            for key, hook in list(table.items()):
                if is_users_own(hook):
                    running.has_hooks = True
                    running.watch.keep(StandIn(table, key, run))

    def gradient_read(self, tensor: Tensor, gradient: Tensor) -> None:
        """A hook may look at the gradients of other leaves than its own."""
        running = self._tracer.backward.current
        if running is not None and running.has_hooks and (node := running.node_of(tensor)) is not None:
            self._check(running, node, gradient)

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

    def _run(self, place: _Place, hook: Callable[..., Any], given: Any) -> Any:
        tracer = self._tracer
        # An accelerator's backward threads have no Python frames of their own.
        if threading.get_ident() != place.thread and sys._getframe(1).f_back is not None:
            return hook(given)
        tracer.guarded(self._enter, place, given)
        tracer.enter_node()
        try:
            result = hook(given)
        finally:
            tracer.leave_node()
        if not place.is_accumulated:
            tracer.guarded(self._leave, place, given if result is None else result)
        return result

    def _enter(self, place: _Place, given: Any) -> None:
        if place.is_accumulated:
            self._tracer.leaves.before_hook(given)
        else:
            self._note(place, given)
        gradient = given.grad if place.is_accumulated else given
        if isinstance(gradient, Tensor):
            self._check(place.running, place.node, gradient)

    def _leave(self, place: _Place, gradient: Any) -> None:
        values = self._note(place, gradient)
        if len(values) > 1 and (values[-2].taint is not None or self._ledger.readings.waiting):
            link = partial(_pass_on, values[-2], values[-1])
            self._ledger.readings.ask([measure.lazy_total(gradient)], link)
        if place.node not in place.running.walk.leaves:  # it may have healed or spoiled all that lies below
            self._ledger.readings.ask((), lambda _: place.running.so_far.clear())

    def _note(self, place: _Place, gradient: Any) -> list[Value]:
        if not isinstance(gradient, Tensor):
            return []
        values = place.running.watch.through_hooks.setdefault((place.node, place.table), [])
        values.append(self._ledger.value_of(gradient, place.running.fact.site))
        return values

    def _check(self, running: Running, node: Node, gradient: Tensor) -> None:
        value = self._ledger.value_of(gradient, running.fact.site)
        if value.op is operators.OUTSIDE:
            value.op = operators.GRADIENT
        self._ledger.readings.ask([measure.lazy_total(gradient)], partial(self._link, running, node, value))

    def _link(self, running: Running, node: Node, value: Value, read: Numbers) -> None:
        """A gradient that comes in spoiled gets its cause, so that the hook is not taken for it."""
        if not measure.is_bad(read[0]):
            value.taint = None
        elif value.taint is None:
            value.taint = backflow.arrival_so_far(running, node, self._ledger, self._tracer.transforms)
            self._tracer.finite.seen_any = True


def _pass_on(given: Value, returned: Value, read: Numbers) -> None:
    """The way from one to the other may lead out of sight, as through NumPy."""
    if given.taint is not None and measure.is_bad(read[0]):
        is_linked = returned.taint is not None and given.taint in returned.taint.trail()
        returned.taint = returned.taint if is_linked else given.taint
