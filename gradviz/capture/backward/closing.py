"""Reads what a backward pass has left, and reports it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gradviz import operators
from gradviz.capture.backward.log import PassLog
from gradviz.capture.backward.running import Running, tensors_among
from gradviz.capture.clock import Clock
from gradviz.capture.compat import api
from gradviz.capture.compat.chains import grad_fn
from gradviz.capture.measure import numbers
from gradviz.capture.measure.readings import Readings
from gradviz.capture.names import Namer
from gradviz.capture.nonfinite import BackwardCheck, DamageWatch
from gradviz.capture.outlet import Outlet
from gradviz.capture.probes import Failures, LossWatch, Outliers, is_out_of_memory
from gradviz.capture.record import Node, Values
from gradviz.capture.schedule import Schedule
from gradviz.model.facts import Mutation, Saved
from gradviz.model.records import Leaf, Site, Taint
from gradviz.model.steps import Detail

MAX_SURVEYS = 4


@dataclass(eq=False)
class Closing:
    _clock: Clock
    _schedule: Schedule
    _outlet: Outlet
    _values: Values
    _readings: Readings
    _namer: Namer
    _check: BackwardCheck
    _damage: DamageWatch
    _losses: LossWatch
    _failures: Failures
    _passes: PassLog
    _outliers: Outliers

    def __post_init__(self) -> None:
        self._explained_error: int | None = None
        self._mutated_at: set[Site] = set()
        self._surveys = 0

    def close(self, running: Running, outer: Running | None, result: Any, error: Exception | None) -> None:
        fact, flow = running.fact, running.flow
        if error is None and running.request.creates_graph and self._values.saw_device:
            self._adopt_new_nodes(running, result)
        is_repeat = False
        if error is None and running.leaves:
            is_repeat = self._read_gradients(running)
        else:
            self._readings.settle()
        total = sum(fact.gradients.values())
        if outer is not None and not math.isfinite(total):  # as under reentrant checkpointing
            self._check.note_inflow(flow, outer.flow, running.request.given)
        arriving = self._check.arrivals(flow)
        spoiled = {} if math.isfinite(total) else self._check.mark_gradients(flow, arriving)
        is_wary = bool(arriving or spoiled) or total > numbers.LARGE
        is_reported = not is_repeat or fact.detail > Detail.SUMMARY
        if is_reported:
            self._name_new_leaves(running, error)
            self._schedule.note_reported(fact, is_wary)
            if fact.gradients and not fact.nested:
                self._outliers.examine(fact, running.is_first)
        if fact.gradients:
            self._passes.note_gradients(
                fact.site, fact.loss, fact.gradients, not is_wary, is_repeat, fact.loss_scale
            )
        running.fill_in_flow(succeeded=error is None)
        if error is not None:
            self._examine_failure(running, error)
        elif not fact.accumulates:
            self._record_results(running, result, arriving)
        self._report_causes(running, spoiled, arriving, error)
        if is_reported and (error is None or fact.error is not None):
            self._outlet.report(fact)
        self._passes.end_pass(running.memory if error is None else None, fact.gradients, fact.nested)

    def _adopt_new_nodes(self, running: Running, result: Any) -> None:
        made = tensors_among(result or [tensor.grad for tensor in running.leaves.values()])
        own = range(running.number, api.next_node_number())
        self._values.threads.after_create_graph(
            made, running.graph.walk, running.request.given, own, running.began
        )

    def _read_gradients(self, running: Running) -> bool:
        """Returns whether the pass only repeats the last that was reported."""
        fact, flow = running.fact, running.flow
        reached = {leaf: grad for leaf, tensor in running.leaves.items() if (grad := tensor.grad) is not None}
        gradients = list(reached.values())
        if not self._readings.waiting and (plain := numbers.plain_norms(gradients)):
            fact.gradients = dict(zip(reached, plain, strict=True))
            is_eventful = running.graph.described or flow.watch.saw_nonfinite or flow.spoiled_root
            return not is_eventful and self._schedule.is_repeat(fact)
        norms = self._readings.norms(gradients)
        if None in norms:
            self._outlet.cannot_see("The gradients of some tensors could not be read, and count as healthy.")
        fact.gradients = {
            leaf: 1.0 if norm is None else norm for leaf, norm in zip(reached, norms, strict=True)
        }
        return False

    def _record_results(self, running: Running, result: Any, arriving: dict[Node, Taint]) -> None:
        """Records what `autograd.grad` returned."""
        fact, now = running.fact, self._clock.now()
        gradients = result.values() if isinstance(result, Mapping) else result
        for index, (target, gradient) in enumerate(zip(running.request.targets, gradients, strict=False)):
            if isinstance(gradient, Tensor):
                value = self._values.add(operators.AUTOGRAD_GRAD, (fact.site, None), fact.roots, gradient)
                value.index = index
                if value.requires_grad and now > running.began:
                    value.first_node, value.last_node = running.began, now
                arrived = arriving.get(running.graph.node_of(target) or grad_fn(target)) if arriving else None
                self._check.mark_returned(running.flow, value, gradient, arrived)

    def _report_causes(
        self,
        running: Running,
        spoiled: dict[Leaf, Taint],
        arriving: dict[Node, Taint],
        error: Exception | None,
    ) -> None:
        fact = running.fact
        losses = self._losses.take() if fact.accumulates and not fact.nested else []
        for loss in losses:
            loss.used_by = fact
            self._outlet.report(loss)
        self._damage.after_backward(fact, losses or self._losses.waiting, spoiled)
        self._damage.blame_assert(error, fact.site)
        if error is not None and arriving and "nan" in str(error):  # anomaly mode
            self._damage.failed(
                error, fact.site, running.flow.spoiled_root or next(reversed(arriving.values()))
            )
        for change in running.changes if error is None else ():
            node, cause = running.graph.described[change.node], change.write or change.alias
            saved = next((each for each in node.saved if each.storage == change.storage), Saved(change.slot))
            if cause is not None and cause.site not in self._mutated_at:
                self._mutated_at.add(cause.site)
                self._namer.survey_if_affordable()
                self._failures.identify(saved)
            self._outlet.report(Mutation(fact, node, saved, change.write, change.alias))

    def _name_new_leaves(self, running: Running, error: Exception | None) -> None:
        if error is not None:
            self._namer.survey()
        elif running.is_first:
            self._namer.survey_if_affordable()
        elif self._surveys < MAX_SURVEYS and any(
            e.name is None and e.is_parameter for e in running.fact.gradients
        ):
            self._surveys += 1
            self._namer.survey()

    def _examine_failure(self, running: Running, error: Exception) -> None:
        if id(error) == self._explained_error:  # by an inner pass, as in checkpointing
            return
        if is_out_of_memory(error):  # the graph is not at fault, and the program may go on
            return
        fact, graph = running.fact, running.graph
        self._explained_error = id(error) if fact.nested else None
        if not graph.described:
            graph.describe()
            running.fill_in_flow(succeeded=False)
        fact.error = f"{type(error).__name__}: {error}"
        fact.failed_node = self._failures.failed_node(graph.described, str(error))
        self._failures.name_old_tensors(graph.described)
