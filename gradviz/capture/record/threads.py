"""Recognises the nodes that other threads have made, and puts them on the clock."""

from collections import deque
from collections.abc import Callable, Container, Iterable
from typing import Any
from weakref import ref

from torch import Tensor

from gradviz.capture.clock import Clock
from gradviz.capture.compat import api, saved
from gradviz.capture.compat.chains import grad_fn
from gradviz.capture.record.calls import Call, tensors_in
from gradviz.capture.record.walk import MAX_NODES, Node, Walk
from gradviz.model.records import NO_NODE, Site, Value

MAX_ENTRANCES = 4_096


class OtherThreads:
    """They `are_recorded` once the calls of a worker are among those of the traced thread."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._entrances: dict[Site, int] = {}
        self._foreign: set[Site] = set()
        self.are_recorded = False

    def note_recorded(self) -> None:
        self.are_recorded = True

    def time_of_unknown(self, node: Node, site: Site) -> int:
        """The time of a node whose tensor was not seen being made, as with `DataParallel`'s workers.

        A number that this thread has not reached is another's. So is one that seems older than the last
        backward, if this line has met such tensors before, and no backward or write has marked the graph.
        """
        clock = self._clock
        time, now = clock.time_of(node), clock.now()
        if len(self._entrances) >= MAX_ENTRANCES:
            self._entrances, self._foreign = {}, set()
        is_habit = self._entrances.setdefault(site, clock.last_pass) < clock.last_pass
        if time < now and not (is_habit and (time < clock.last_pass or site in self._foreign)):
            return time
        nodes = [each for each in self._unstamped([node]) if not clock.last_pass <= clock.time_of(each) < now]
        if time >= now or all(map(_is_intact, nodes)):
            clock.adopt(nodes, since=now)
            self._foreign.add(site)
        return clock.time_of(node)

    def after_create_graph(
        self, gradients: Iterable[Tensor], walk: Walk, given: list[Tensor], own: range, since: int
    ) -> None:
        """Adopts what a device's thread has built. This thread made the nodes whose numbers are `own`.

        New nodes join old ones only at those that ran, at their children, and at the `given` gradients.
        """
        old = {*walk.seen, *(child for node in walk.times for child, _ in node.next_functions)}
        old.update(map(grad_fn, given))
        new = self._unstamped(map(grad_fn, gradients), old)
        if foreign := [node for node in new if api.node_number(node) not in own]:
            self._clock.adopt(foreign, since)

    def before_inner_pass(self, older: Iterable[Tensor]) -> None:
        """A pass on a device's thread can run into these tensors' nodes, and would take them for its own."""
        for node in self._unstamped(map(grad_fn, older)):
            self._clock.stamp(node, is_own=False)

    def _unstamped(self, roots: Iterable[Node], ends: Container[Node] = ()) -> set[Node]:
        found: set[Node] = set()
        pending = list(roots)
        while pending and len(found) < MAX_NODES:
            node = pending.pop()
            is_operation = node is not None and type(node) is not api.AccumulateGrad
            if is_operation and node not in found and node not in ends and not self._clock.has_stamped(node):
                found.add(node)
                pending += [child for child, _ in node.next_functions]
        return found


class WorkerNodes:
    """Stamps the nodes of one job as they are made, which is the only time that their thread is known."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._first = 0
        self._without_graph: deque[ref[Tensor]] = deque(maxlen=MAX_NODES)

    def begin(self) -> None:
        self._first = api.next_node_number()
        self._clock.begin_thread()

    def before_call(self, call: Call, known: Callable[[Tensor], Value | None]) -> None:
        """An operand's node is this job's only if no call made it, as with a custom Function's."""
        for tensor in call.tensors():
            if (node := grad_fn(tensor)) is not None and not self._clock.has_stamped(node):
                if (value := known(tensor)) is not None and value.first_node != NO_NODE:
                    self._clock.stamp(node, is_own=False)
                else:
                    self._stamp_from(node)

    def after_call(self, results: list[Any]) -> None:
        for tensor in tensors_in(results):
            if (node := grad_fn(tensor)) is None:
                self._without_graph.append(ref(tensor))
            else:
                self._stamp_from(node)

    def end(self) -> None:
        """A custom Function gives its results their node after its last call."""
        for tensor in (alive() for alive in self._without_graph):
            if tensor is not None:
                self._stamp_from(grad_fn(tensor))
        self._clock.end_thread()

    def _stamp_from(self, root: Node) -> None:
        pending, own = [root], range(self._first, api.next_node_number())
        while pending:
            node = pending.pop()
            if (
                node is not None
                and type(node) is not api.AccumulateGrad
                and not self._clock.has_stamped(node)
            ):
                self._clock.stamp(node, is_own := api.node_number(node) in own)
                pending += [child for child, _ in node.next_functions] if is_own else ()


def _is_intact(node: Node) -> bool:
    return not any(saved.unpack_problem(node, slot) for slot, _ in saved.saved_tensors(node))
