"""Gets inside a backward pass: hooks on its nodes, and recording within the user's own code that it runs.

That is the `backward` of custom Functions, reentrant checkpoints, and the user's hooks on tensors.
"""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from torch import Tensor

from gradviz.capture.backward import Running
from gradviz.capture.clock import Clock
from gradviz.capture.compat import api
from gradviz.capture.compat.api import Hooks
from gradviz.capture.compat.chains import grad_fn, root_of
from gradviz.capture.compat.hooks import StandIn, is_users_own
from gradviz.capture.intercept.guard import Guard
from gradviz.capture.intercept.mode import Mode
from gradviz.capture.nonfinite import BackwardCheck, Derivatives
from gradviz.capture.outlet import Outlet
from gradviz.capture.probes import Taps
from gradviz.capture.record import Node, Sites, Values, Walk, tensor_of
from gradviz.capture.steps import ByHand
from gradviz.model.records import Value
from gradviz.model.steps import Detail

SIDE_BY_SIDE = "Two devices ran hooks or custom Functions at the same time, and only one was looked into."


class _Place(NamedTuple):
    """Where in a pass a table of hooks runs. Its hooks are given the leaf if it `is_accumulated`."""

    running: Running
    node: Node
    table: int
    is_accumulated: bool
    thread: int


@dataclass(eq=False)
class Inside:
    """A leaf shows its hooks. Those of other tensors outlive them, and are noted as they are registered."""

    _guard: Guard
    _mode: Mode
    _clock: Clock
    _outlet: Outlet
    _sites: Sites
    _values: Values
    _check: BackwardCheck
    _by_hand: ByHand
    _taps: Taps
    _derivatives: Derivatives

    def __post_init__(self) -> None:
        self._on_nodes: WeakValueDictionary[tuple[int, int], Hooks] = WeakValueDictionary()
        self._turn = threading.RLock()
        self._has_nested = False

    def note_registered(self, tensor: Tensor) -> bool:
        """Returns whether the tensor has a hook that the user wrote."""
        self._taps.note(tensor)
        before, after = api.gradient_hooks(tensor)
        if not any(is_users_own(hook) for table in (before, after) if table for hook in table.values()):
            return False
        if before and (node := grad_fn(tensor)) is not None:
            self._on_nodes[self._clock.time_of(node), id(before)] = before
        return True

    def attach(self, running: Running, watched: Iterable[Node], handles: list[Any]) -> bool:
        """Adds to `handles` what has to be removed afterwards. Returns whether the user has hooks here."""
        if not running.fact.nested:  # a node that raises does not give its turn back
            self._turn, self._has_nested = threading.RLock(), False
        walk, after_node = running.graph.walk, running.flow.watch.after_node
        for node in watched:
            handles.append(node.register_hook(partial(self._guard.run, after_node, node)))
        if running.request.creates_graph:
            for handle in self._derivatives.watch(walk):
                handles.append(handle)
        custom = [
            node for node in walk.risky if isinstance(node, api.CustomNode) and not api.is_compiled(node)
        ]
        for node in custom:
            handles.append(node.register_prehook(lambda _: self._record()))
            handles.append(node.register_hook(lambda *_: self._stop_recording()))
        has_hooks = False
        for node, table, is_accumulated in self._tables(walk):
            run = partial(self._run, _Place(running, node, id(table), is_accumulated, threading.get_ident()))
            for key, hook in list(table.items()):
                if is_users_own(hook):
                    has_hooks = True
                    handles.append(stand_in := StandIn(table, key, run))
                    stand_in.install()
        if running.fact.detail >= Detail.GRAPH:
            running.fact.may_be_tapped = has_hooks or self._taps.may_be_in(walk)
        if self._values.saw_device:
            self._hand_over(running, handles)
            if custom or has_hooks or running.request.creates_graph:
                self._clock.expect_threads()
        return has_hooks

    def _hand_over(self, running: Running, handles: list[Any]) -> None:
        """A device runs the pass on a thread of its own, which is to be known for what it is."""
        if not running.fact.nested:
            self._clock.hand_over()
            self._sites.go_on_from(self._sites.origin())
        for root in filter(None, map(root_of, running.request.outputs)):
            handles.append(root.register_prehook(self._clock.claim_pass))

    def note_gradient_read(self, running: Running, tensor: Tensor, gradient: Tensor) -> None:
        """A hook may look at the gradients of other leaves than its own."""
        if (node := running.graph.node_of(tensor)) is not None:
            self._check.before_hook(running.flow, node, gradient)

    def before_inner_pass(self, outer: Running) -> None:
        if self._values.saw_device and not self._has_nested:
            self._has_nested = True
            older = (tensor_of(each) for each in self._values.with_graphs() if each.first_node < outer.began)
            self._values.threads.before_inner_pass(each for each in older if each is not None)

    def before_unseen_step(self, running: Running, parameters: list[Tensor]) -> None:
        """A library's hook is about to apply these gradients, and may clear them before the pass ends."""
        for tensor in parameters:
            if tensor.grad is not None:
                self.note_gradient_read(running, tensor, tensor.grad)

    def _record(self) -> None:
        """Each device has a thread. They do not wait for a turn, as its holder may be waiting for them."""
        if not self._guard.is_active:
            return
        if self._turn.acquire(blocking=False):
            self._clock.now()  # a thread's nodes have times from its first reading on
            self._mode.push()
        else:
            self._outlet.cannot_see(SIDE_BY_SIDE)

    def _stop_recording(self) -> None:
        self._mode.remove()
        with suppress(RuntimeError):  # this thread did not get the turn
            self._turn.release()

    def _tables(self, walk: Walk) -> Iterator[tuple[Node, Hooks, bool]]:
        for node, tensor in walk.leaves.items():
            before, after = api.gradient_hooks(tensor)
            if before:
                yield node, before, False
            if after:
                yield node, after, True
        if self._on_nodes:
            nodes = {time: node for node, time in walk.times.items()}
            for (time, _), table in list(self._on_nodes.items()):
                if time in nodes:
                    yield nodes[time], table, False

    def _run(self, place: _Place, hook: Callable[..., Any], given: Any) -> Any:
        # An accelerator's backward threads have no Python frames of their own.
        if threading.get_ident() != place.thread and sys._getframe(1).f_back is not None:
            return hook(given)
        self._guard.run(self._before_hook, place, given)
        try:
            self._record()
            result = self._mode.run_hook(place.table, hook, given)
        finally:
            self._stop_recording()
        if not place.is_accumulated:
            self._guard.run(self._after_hook, place, given if result is None else result)
        return result

    def _before_hook(self, place: _Place, given: Any) -> None:
        if place.is_accumulated:  # the hook may update its leaf and clear the gradient, before the pass ends
            self._by_hand.note_new_gradients([self._values.leaves.leaf_of(given)])
        elif isinstance(given, Tensor):
            self._note(place, given)
        if isinstance(gradient := given.grad if place.is_accumulated else given, Tensor):
            self._check.before_hook(place.running.flow, place.node, gradient)

    def _after_hook(self, place: _Place, gradient: Any) -> None:
        values = self._note(place, gradient) if isinstance(gradient, Tensor) else []
        self._check.after_hook(place.running.flow, place.node, values, gradient)

    def _note(self, place: _Place, gradient: Tensor) -> list[Value]:
        value = self._values.value_of(gradient, place.running.fact.site)
        return place.running.flow.watch.note_at_hook(place.node, place.table, value)
