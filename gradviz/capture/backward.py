"""Watches each call of `backward` and `autograd.grad` from start to end."""

from __future__ import annotations

import gc
import math
from bisect import bisect_right
from collections import deque
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from gradviz.capture import backflow, measure, nodes, private, roots, sampling
from gradviz.capture.chains import grad_fn, root_of
from gradviz.capture.finite import Call
from gradviz.capture.gradients import GradientWatch
from gradviz.capture.nodes import Node, Walk
from gradviz.capture.passes import Running
from gradviz.model.facts import BackwardPass, EarlierPass, Mutation, Saved
from gradviz.model.records import Leaf, Site, Taint
from gradviz.model.steps import Detail

if TYPE_CHECKING:
    from gradviz.capture.tracer import Tracer

REMEMBERED_PASSES = 16
MAX_SURVEYS = 4


class BackwardWatch:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._ledger = tracer.ledger
        self.earlier: deque[EarlierPass] = deque(maxlen=REMEMBERED_PASSES)
        self._passes_at: dict[Site, int] = {}
        self._running: list[Running] = []
        self._reported_error: int | None = None
        self._mutated_at: set[Site] = set()
        self._suspicious = False
        self._saw_zero = False
        self._measured_nodes = 0
        self._surveys = 0
        self.calls = 0

    def begin(self, call: Call, accumulates: bool) -> Running:
        # Walking a graph makes an object per node, for a moment. That alone should not start a collection.
        collecting = gc.isenabled()
        gc.disable()
        try:
            running = self._begin(call, accumulates)
            if not running.described:
                running.walk.let_go()
        finally:
            if collecting:
                gc.enable()
        return running

    @property
    def current(self) -> Running | None:
        return self._running[-1] if self._running else None

    def review(self, call: Call, error: Exception | None) -> None:
        """Examines a pass that was let by as routine, and that failed or left unusual gradients."""
        self.end(self._open(call, accumulates=True), None, error)

    def _begin(self, call: Call, accumulates: bool) -> Running:
        running = self._open(call, accumulates)
        self._running.append(running)
        self._ledger.backward_depth += 1
        self._inspect(running)
        return running

    def _open(self, call: Call, accumulates: bool) -> Running:
        tracer, ledger, kwargs = self._tracer, self._ledger, call.kwargs
        ledger.updating = False  # a step that raised has left it set
        site = ledger.sites.current()[0]
        earlier_passes = self._passes_at.get(site, 0)
        self._passes_at[site] = earlier_passes + 1
        outputs = _tensors(call.args[0])
        targets = _tensors(kwargs.get("inputs") if accumulates else call.args[1])
        retained = kwargs.get("retain_graph")
        fact = BackwardPass(
            site=site,
            step=ledger.step,
            roots=tuple([ledger.value_of(tensor, site) for tensor in outputs]),
            targets=tuple([ledger.value_of(tensor, site) for tensor in targets]),
            accumulates=accumulates,
            retained=bool(kwargs.get("create_graph") if retained is None else retained),
            nested=ledger.backward_depth > 0,
            detail=Detail.GRAPH if ledger.sampled or not earlier_passes else Detail.GRADIENTS,
            recent=ledger.recent,
            escapes=tuple(tracer.escapes),
            earlier=tuple(self.earlier),
            trace_clock=ledger.start_clock,
        )
        roots.read(fact, outputs, ledger.readings, tracer.finite)
        if (
            fact.detail >= Detail.GRAPH or self._suspicious
        ):  # worth a wait of its own, to know which nodes to hook
            ledger.readings.settle()
        walk, leaves = self._walk(fact, outputs, targets)
        if fact.detail >= Detail.GRAPH:
            self._choose_detail(fact, len(walk.numbers), is_first=not earlier_passes)
        watch = GradientWatch(ledger, walk, tracer.finite.suspects, tracer.guarded)
        return Running(
            fact, walk, watch, targets, private.next_node_number(), frozenset(walk.numbers.values()), leaves
        )

    def _walk(
        self, fact: BackwardPass, outputs: list[Tensor], targets: list[Tensor]
    ) -> tuple[Walk, dict[Leaf, Tensor]]:
        """The nodes that the pass will run, and the leaves whose `.grad` it will add to."""
        ledger = self._ledger
        starts = [root_of(tensor) for tensor in outputs]
        walk = Walk(starts, [grad_fn(tensor) or tensor for tensor in targets] if targets else None)
        leaves = ledger.leaves_of(walk.leaves.values()) if fact.accumulates else {}
        if fact.accumulates and None in starts:
            leaves |= ledger.leaves_of(t for t in outputs if t.is_leaf and t.requires_grad)
        if len(walk.numbers) >= nodes.MAX_NODES:
            ledger.cannot_see(f"Of a larger backward graph, only {nodes.MAX_NODES:,} nodes were checked.")
            fact.detail = Detail.GRADIENTS
        return walk, leaves

    def _choose_detail(self, fact: BackwardPass, size: int, is_first: bool) -> None:
        self._measured_nodes += size
        is_early = self._tracer.rounds < 3 and self._measured_nodes <= sampling.MEASURED_NODES
        fact.detail = Detail.NODES if is_first or is_early or self._saw_zero else Detail.GRAPH

    def _inspect(self, running: Running) -> None:
        """Looks at all that the pass is about to destroy, and hooks the nodes."""
        tracer, ledger, fact, walk = self._tracer, self._ledger, running.fact, running.walk
        tracer.leaves.before_backward(running.leaves)
        if tracer.finite.seen_any:
            backflow.note_carried(running, ledger)
        oldest = walk.oldest
        if oldest < ledger.boundary:
            old = (node for node, number in walk.numbers.items() if number < ledger.boundary)
            running.freed = set(filter(nodes.is_freed, old))
            fact.reach = len(ledger.step_clocks) - bisect_right(ledger.step_clocks, oldest)
        running.changes = tracer.mutations.changes(walk, oldest)
        if fact.detail >= Detail.GRAPH:
            running.describe(ledger)
        if fact.detail is Detail.NODES or running.changes:
            self._note_saved(running)
        spoiled = running.spoiled_root
        if spoiled is None or not spoiled.reported:
            may_overflow = (
                self._suspicious or tracer.recorder.saw_float16 or tracer.routine.is_spike(fact.loss)
            )
            thorough = fact.detail is Detail.NODES or may_overflow
            running.watch.attach(thorough, fact.detail is Detail.NODES, tracer.finite.exposed_nodes)
        running.watch.look_inside(tracer.enter_node, tracer.leave_node)
        tracer.tensor_hooks.look_inside(running)

    def _note_saved(self, running: Running) -> None:
        for node, described in running.describe(self._ledger).items():
            if described.leaf is None:
                described.saved = nodes.saved_by(node, self._ledger)
                for saved in described.saved:
                    saved.writes = self._tracer.writes.to(saved.storage, most=4)

    def release(self, running: Running) -> None:
        """Removes the pass's hooks. It cannot fail, and is called however the pass ends."""
        running.watch.detach()
        if running in self._running:
            self._running.remove(running)
            self._ledger.backward_depth -= 1

    def release_all(self) -> None:
        for running in self._running[::-1]:
            self.release(running)

    def end(self, running: Running, result: Any, error: Exception | None) -> None:
        tracer, ledger, fact = self._tracer, self._ledger, running.fact
        if error is not None or not running.leaves:
            ledger.readings.settle()
        elif not self._read_gradients(running):
            self.remember(running.memory)
            self._report(running, {}, {}, None, is_news=False)
            return
        self._name_new_leaves(fact, error)
        total = sum(fact.gradients.values())
        if self._running and not math.isfinite(total):  # as under reentrant checkpointing
            outer = self._running[-1]
            handed_in = backflow.arrivals(outer, ledger, tracer.transforms).values()
            running.inflow = outer.spoiled_root or next(reversed(handed_in), None)
        arriving = backflow.arrivals(running, ledger, tracer.transforms)
        spoiled = {} if math.isfinite(total) else backflow.taint_gradients(running, arriving, ledger)
        if arriving or spoiled:
            tracer.finite.seen_any = True
        self._suspicious = bool(arriving or spoiled) or total > measure.LARGE
        if self._suspicious or self._saw_zero:
            tracer.routine.give_up()
        elif fact.gradients:
            has_hooks = running.has_hooks or bool(running.walk.wild) or tracer.recorder.saw_float16
            tracer.routine.follow(fact, has_hooks)
        if fact.gradients:
            tracer.steps.note_gradients(are_mild=not self._suspicious, is_news=True)
        if running.described:
            running.fill_in_flow(succeeded=error is None)
        if error is not None:
            self._examine_failure(running, error)
            ledger.boundary = private.next_node_number()
        else:
            if not fact.accumulates:
                backflow.record_results(running, result, arriving, ledger)
            self.remember(running.memory)
        self._report(running, spoiled, arriving, error)

    def remember(self, finished: EarlierPass) -> None:
        self.earlier.append(finished)
        self._ledger.boundary = private.next_node_number()

    def _read_gradients(self, running: Running) -> bool:
        """Returns whether the rules need to hear of this pass."""
        fact = running.fact
        reached = {leaf: grad for leaf, tensor in running.leaves.items() if (grad := tensor.grad) is not None}
        self._tracer.leaves.after_backward(reached)
        gradients, readings = list(reached.values()), self._ledger.readings
        if not readings.waiting and self._is_like_the_last(running, reached) and measure.are_mild(gradients):
            self._tracer.steps.note_gradients(are_mild=True, is_news=False)
            return False
        norms = measure.confirmed_norms(readings.settle(*measure.lazy_norms(gradients)), gradients)
        if None in norms:
            self._ledger.cannot_see("The gradients of some tensors could not be read, and count as healthy.")
        fact.gradients = {
            leaf: 1.0 if norm is None else norm for leaf, norm in zip(reached, norms, strict=True)
        }
        self._saw_zero = 0 in norms
        return True

    def _is_like_the_last(self, running: Running, reached: dict[Leaf, Tensor]) -> bool:
        """Whether this pass is due no detail, and nothing sets it apart from the last that was read."""
        fact = running.fact
        last = self._tracer.routine.model_for(fact.loss)
        if (
            last is None
            or fact.detail >= Detail.GRAPH
            or fact.nested
            or running.described
            or running.watch.saw_nonfinite
        ):
            return False
        return (
            not sampling.is_charted_step(fact.step)
            and fact.site is last.site
            and fact.reach == last.reach
            and running.spoiled_root is None
            and reached.keys() == last.gradients.keys()
        )

    def _report(
        self,
        running: Running,
        spoiled: dict[Leaf, Taint],
        arriving: dict[Node, Taint],
        error: Exception | None,
        is_news: bool = True,
    ) -> None:
        tracer, ledger, fact = self._tracer, self._ledger, running.fact
        ends_round = fact.accumulates and not fact.nested
        losses = tracer.losses.take() if ends_round else []
        for loss in losses:
            loss.used_by = fact
            ledger.report(loss)
        tracer.damage.after_backward(fact, losses or tracer.losses.waiting, spoiled)
        if error is not None and arriving and "nan" in str(error):  # anomaly mode
            tracer.damage.failed(error, fact.site, running.spoiled_root or next(reversed(arriving.values())))
        if error is None and running.changes:
            self._report_mutations(running)
        if is_news and (error is None or fact.error is not None):
            ledger.report(fact)
        if not fact.nested:
            self.calls += 1
            if error is None:
                tracer.after_backward(fact)

    def _report_mutations(self, running: Running) -> None:
        for change in running.changes:
            node, cause = running.described[change.node], change.write or change.alias
            saved = next((s for s in node.saved if s.storage == change.storage), Saved(change.slot))
            if cause is not None and cause.site not in self._mutated_at:
                self._mutated_at.add(cause.site)
                self._tracer.namer.survey()
                self._tracer.autopsy.identify(saved)
            self._ledger.report(Mutation(running.fact, node, saved, change.write, change.alias))

    def _name_new_leaves(self, fact: BackwardPass, error: Exception | None) -> None:
        if error is not None or self._passes_at[fact.site] == 1:
            self._tracer.namer.survey()
        elif self._surveys < MAX_SURVEYS:
            for leaf in fact.gradients:
                if leaf.name is None and leaf.is_parameter:
                    self._surveys += 1
                    self._tracer.namer.survey()
                    break

    def _examine_failure(self, running: Running, error: Exception) -> None:
        if id(error) == self._reported_error:  # an inner pass, as in checkpointing, has explained it
            return
        self._reported_error = id(error) if running.fact.nested else None
        autopsy = self._tracer.autopsy
        if not running.described:
            running.describe(self._ledger)
            running.fill_in_flow(succeeded=False)
        running.fact.error = f"{type(error).__name__}: {error}"
        running.fact.failed_node = autopsy.failed_node(running.described, str(error))
        autopsy.name_old_tensors(running.described)


def _tensors(given: Any) -> list[Tensor]:
    if given is None:
        return []
    if isinstance(given, Tensor):
        return [given]
    items = given.values() if isinstance(given, Mapping) else given if isinstance(given, list | tuple) else ()
    return [item for item in items if isinstance(item, Tensor)]
