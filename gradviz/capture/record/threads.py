"""Recognises the nodes that other threads have made, and puts them on the clock."""

from collections.abc import Container, Iterable

from torch import Tensor

from gradviz.capture.clock import Clock
from gradviz.capture.compat import api, saved
from gradviz.capture.compat.chains import grad_fn
from gradviz.capture.record.walk import MAX_NODES, Node, Walk
from gradviz.model.records import Site

MAX_ENTRANCES = 4_096


class OtherThreads:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._entrances: dict[Site, int] = {}
        self._foreign: set[Site] = set()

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


def _is_intact(node: Node) -> bool:
    return not any(saved.unpack_problem(node, slot) for slot, _ in saved.saved_tensors(node))
