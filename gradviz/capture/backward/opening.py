"""Looks at a graph before a backward pass destroys it."""

from collections.abc import Iterable
from dataclasses import dataclass

from gradviz.capture.backward import roots
from gradviz.capture.backward.log import PassLog
from gradviz.capture.backward.running import Request, Running
from gradviz.capture.clock import Clock
from gradviz.capture.compat import api
from gradviz.capture.compat.chains import root_of
from gradviz.capture.measure.readings import Readings
from gradviz.capture.nonfinite import BackwardCheck, OperandCheck
from gradviz.capture.outlet import Outlet
from gradviz.capture.probes import MutationWatch
from gradviz.capture.record import CallLog, Node, PassGraph, Values, Walk, WriteLog, saved_by
from gradviz.capture.record import walk as walks
from gradviz.capture.schedule import Schedule
from gradviz.model.records import Site
from gradviz.model.steps import Detail

WRITES_PER_SAVED_TENSOR = 4


@dataclass(eq=False)
class Opening:
    _clock: Clock
    _schedule: Schedule
    _outlet: Outlet
    _values: Values
    _log: CallLog
    _writes: WriteLog
    _readings: Readings
    _operands: OperandCheck
    _check: BackwardCheck
    _mutations: MutationWatch
    _passes: PassLog

    def open(self, request: Request, site: Site, has_run: bool = False) -> Running:
        """Edges outlast a pass, so one that `has_run` can still be walked."""
        clock, schedule, values = self._clock, self._schedule, self._values
        starts = tuple([values.value_of(tensor, site) for tensor in request.outputs])
        fact = self._passes.new_fact(site, starts, request.accumulates, request.retains_graph)
        fact.targets = tuple([values.value_of(tensor, site) for tensor in request.targets])
        is_first = schedule.is_first_pass(site)
        roots.read(fact, request.outputs, self._readings, self._operands)
        if schedule.is_close or is_first or schedule.is_wary:  # worth a wait, to know which nodes to hook
            self._readings.settle()
        tops = [root_of(tensor) for tensor in request.outputs]
        walk = Walk(clock.time_of, tops, [root_of(tensor) or tensor for tensor in request.targets])
        leaves = values.leaves.leaves_of(walk.leaves.values()) if request.accumulates else {}
        if request.accumulates and None in tops:
            leaves |= values.leaves.leaves_of(t for t in request.outputs if t.is_leaf and t.requires_grad)
        if walk.is_partial:
            self._outlet.cannot_see(
                f"Of a larger backward graph, only {walks.MAX_NODES:,} nodes were checked."
            )
        fact.detail = (
            Detail.GRADIENTS if walk.is_partial else schedule.detail_of_graph(len(walk.times), is_first)
        )
        freed = set()
        if walk.oldest < clock.last_pass and not has_run:
            freed = {
                node for node, time in walk.times.items() if time < clock.last_pass and walks.is_freed(node)
            }
            fact.reach = clock.steps_since(walk.oldest)
        graph = PassGraph(fact, walk, freed, values, self._log)
        flow = self._check.begin(fact, graph)
        return Running(request, fact, graph, flow, leaves, clock.now(), api.next_node_number(), is_first)

    def inspect(self, running: Running) -> Iterable[Node]:
        """Looks at all that the pass is about to destroy, and returns the nodes to watch as they run."""
        schedule, fact, graph = self._schedule, running.fact, running.graph
        self._passes.before_pass(running.leaves)
        self._check.note_carried(running.flow, running.leaves)
        running.changes = self._mutations.changes(graph.walk)
        if fact.detail >= Detail.GRAPH:
            graph.describe()
        if fact.detail is Detail.NODES and running.request.given:
            fact.is_given_zeros = {*self._readings.norms(running.request.given)} == {0}
        if fact.detail is Detail.NODES or running.changes:
            self._note_saved(graph)
        if (spoiled := running.flow.spoiled_root) is not None and spoiled.reported:
            return ()
        is_thorough = self._values.saw_float16 or schedule.hooks_every_node(fact)
        may_peek = schedule.takes.peek
        return running.flow.watch.choose(is_thorough, fact.detail is Detail.NODES, may_peek)

    def _note_saved(self, graph: PassGraph) -> None:
        for node, described in graph.describe().items():
            if described.leaf is None:
                described.saved = saved_by(node, self._values.leaves)
                for saved in described.saved:
                    saved.writes = self._writes.to(saved.storage, most=WRITES_PER_SAVED_TENSOR)
