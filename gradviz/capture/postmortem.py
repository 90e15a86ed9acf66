"""Gathers facts about an error in untraced code, from its traceback and the graph that survives."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

from torch import Tensor

from gradviz.capture.clock import Clock
from gradviz.capture.compat import api, saved, swaps
from gradviz.capture.compat.chains import grad_fn
from gradviz.capture.measure import layout, numbers
from gradviz.capture.measure.readings import Readings
from gradviz.capture.names import Found, Namer, variables
from gradviz.capture.outlet import Outlet
from gradviz.capture.probes import Failures, MemoryWatch, Tallier, exhaustion_behind, refusals
from gradviz.capture.record import (
    CallLog,
    Codes,
    Modules,
    Node,
    Optimizers,
    Sites,
    Values,
    Walk,
    WriteLog,
    graph,
    is_freed,
)
from gradviz.capture.schedule import Schedule
from gradviz.model.facts import BackwardNode, BackwardPass, Fact, FailedCall, NonfiniteState
from gradviz.model.records import Site, Value
from gradviz.model.steps import Detail
from gradviz.source import names

SIGNATURE_DEPTH = 4
_ENTRIES = {"backward": "tensors", "grad": "outputs"}


def examine(
    error: BaseException | None, namespace: dict[str, Any], report: Callable[[Fact], None], step: int = 0
) -> None:
    """Reports what can still be seen. It reads tensors and runs none of the user's code."""
    swaps.allow()
    clock, outlet, modules = Clock(), Outlet(report), Modules()
    clock.step = step
    schedule, codes = Schedule(clock, lambda: Detail.GRAPH), Codes(outlet)
    sites = Sites(codes, modules, schedule)
    log = CallLog(schedule)
    values = Values(clock, schedule, outlet, sites, log)
    namer = Namer(codes, values, modules, Optimizers())
    with api.without_functions():
        site = sites.of_error(error) if error else Site()
        codes.add_globals(namespace)
        namer.remember_frames(error.__traceback__ if error else None)
        namer.survey()
        if exhausted := exhaustion_behind(error):
            tallier = Tallier(clock, values, modules, namer, log)
            memory = MemoryWatch(clock, outlet, codes, values, modules, log, Readings(), tallier)
            report(replace(memory.take_failure(exhausted, sites.of_error(exhausted)), observed=False))
            return
        for fact in refusals.explain(error, site, codes, values, namer) if error else ():
            report(fact)
        if isinstance(error, RuntimeError):
            message = f"{type(error).__name__}: {error}"
            if roots := _roots(error):
                failures = Failures(clock, values, WriteLog(clock, values), namer)
                backward = _failed_pass(roots, message, site, values, namer, failures)
                backward.step = step
                report(backward)
            else:
                call, target = values.describe_unseen(site), _written(site, values, namer)
                report(FailedCall(call=call, error=message, observed=False, target=target))
        report(_nonfinite_state(values, site))


def _written(site: Site, values: Values, namer: Namer) -> Value | None:
    """The leaf that the failed line names as the one to write to."""
    name = names.written(site)
    found = (each for scope in namer.scopes() for each in variables.search([scope]))
    tensor = next(
        (e.item for e in found if name and e.path == name.text and variables.is_tensor(e.item)), None
    )
    if tensor is None or not tensor.is_leaf:
        return None
    value = values.value_of(tensor, site)
    if value.leaf is not None:
        value.leaf.gradient_read = tensor.grad is not None
    return value


def _roots(error: BaseException) -> list[Tensor]:
    """The tensors that the failed backward or `autograd.grad` started from."""
    traceback, roots = error.__traceback__, []
    while traceback is not None:
        frame, traceback = traceback.tb_frame, traceback.tb_next
        if frame.f_globals.get("__name__") == "torch.autograd" and frame.f_code.co_name in _ENTRIES:
            given = variables.of_frame(frame).get(_ENTRIES[frame.f_code.co_name], ())
            roots = [given] if isinstance(given, Tensor) else [t for t in given if isinstance(t, Tensor)]
    return roots


def _failed_pass(
    roots: list[Tensor], message: str, site: Site, values: Values, namer: Namer, failures: Failures
) -> BackwardPass:
    walk = Walk(api.node_number, map(grad_fn, roots))
    described = graph.describe(walk, {}, values)
    starts = tuple(values.value_of(tensor, site) for tensor in roots)
    found = [each for scope in namer.scopes() for each in variables.search([scope])]
    backward = BackwardPass(site=site, step=0, roots=starts, accumulates=True, retained=False, observed=False)
    backward.error, backward.nodes = message, list(described.values())
    held = [(each, node) for each in found if variables.is_tensor(each.item) and (node := grad_fn(each.item))]
    for variable, node in held:
        if node in walk.times:
            _name(described[node], values.value_of(variable.item, site), variable, namer)
    reused = "second time" in message
    if reused or saved.versions_in(message):
        twins = list(_earlier_twins(held, walk))
        backward.trace_clock = _start_of_step(walk, twins, described, guess=reused)
        for variable, _, twin in twins:
            if walk.times[twin] < backward.trace_clock and variable.item not in set(roots):
                value = described[twin].value or values.describe_unseen(site)
                value.first_node, value.last_node = walk.times[twin], walk.times[twin] + 1
                value.shape = layout.shape_of(variable.item)
                _name(described[twin], value, variable, namer)
                backward.recurring.add(value)
    # What this pass itself has freed looks the same as what an earlier one did, so go by age.
    freed = [node for node in walk.in_running_order() if reused and is_freed(node)]
    for node in [node for node in freed if walk.times[node] < backward.trace_clock] or freed[-1:]:
        described[node].freed = True
    backward.failed_node = failures.failed_node(described, message)
    for tensor, value in zip(roots, starts, strict=True):
        if (start := described.get(grad_fn(tensor))) is not None:
            start.value = start.value or value
    return backward


def _name(node: BackwardNode, value: Value, variable: Found, namer: Namer) -> None:
    node.value = node.value or value
    node.value.holdings = node.value.holdings or namer.holdings(variable.item)
    node.value.names = tuple(dict.fromkeys((*node.value.names, variable.holder)))


def _signature(node: Node, depth: int, known: dict[tuple[Node, int], Hashable]) -> Hashable:
    """Equal for the nodes that one line makes in different steps: their type and the nearest parameters."""
    if (node, depth) not in known:
        edges = [edge for edge in node.next_functions if edge[0] is not None] if depth else []
        own = frozenset(id(child.variable) for child, _ in edges if type(child) is api.AccumulateGrad)
        known[node, depth] = node.name(), own
        if edges and not own:  # the first step lacks the edge to the step before, so follow only the newest
            newest, output = max(edges, key=lambda edge: api.node_number(edge[0]))
            known[node, depth] = node.name(), output, _signature(newest, depth - 1, known)
    return known[node, depth]


def _earlier_twins(held: list[tuple[Found, Node]], walk: Walk) -> Iterator[tuple[Found, Node, Node]]:
    """Each variable, its node, and an older node like it that is in the graph: its value a step ago.

    A carried tensor has been overwritten by the time that backward fails, so this is all that is left.
    """
    known: dict[tuple[Node, int], Hashable] = {}
    alike: dict[Hashable, list[Node]] = {}
    for node in walk.in_running_order():
        alike.setdefault(_signature(node, SIGNATURE_DEPTH, known), []).append(node)
    for variable, node in held:
        twins = alike.get(_signature(node, SIGNATURE_DEPTH, known), [])
        older = [twin for twin in twins if walk.times[twin] < api.node_number(node)]
        yield from ((variable, node, twin) for twin in older[:256])


def _start_of_step(
    walk: Walk, twins: list[tuple[Found, Node, Node]], described: dict[Node, BackwardNode], guess: bool
) -> int:
    """The number of the first node of the failing step.

    The earlier step's loss is not in this graph, so its nodes leave a gap in the numbers.
    """
    times = sorted(walk.times.values())
    gaps = [(later - earlier, later) for earlier, later in pairwise(times) if later - earlier > 1]
    if twins:
        # The step is as long as the distance between twins, and begins at a gap that far from the end.
        periods = {api.node_number(node) - walk.times[twin] for _, node, twin in twins}
        spanning = [
            (size, start)
            for size, start in gaps
            if any(0 <= p - (times[-1] - start + 1) < size for p in periods)
        ]
        if spanning:
            return max(spanning)[1]
    named = {described[node].number for node in walk.times if described[node].value}
    return max(gaps, key=lambda gap: (gap[1] - gap[0] in named, gap[0]))[1] if gaps and guess else 0


def _nonfinite_state(values: Values, site: Site) -> NonfiniteState:
    named = [
        (leaf.name, tensor)
        for leaf in values.leaves.all()
        if isinstance(tensor := leaf.alive(), Tensor) and leaf.name
    ]
    parameters = tuple(name for name, tensor in named if numbers.is_bad(numbers.norms([tensor])[0]))
    with_gradients = [
        (name, tensor.grad) for name, tensor in named if tensor.is_leaf and tensor.grad is not None
    ]
    gradients = tuple(
        name for name, gradient in with_gradients if numbers.is_bad(numbers.norms([gradient])[0])
    )
    return NonfiniteState(site, parameters, gradients)
