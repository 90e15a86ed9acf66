"""The short path for a plain `loss.backward()` that repeats the last pass: only its gradients are read."""

from collections.abc import Container
from dataclasses import dataclass

from msgspec import Struct
from torch import Tensor

from gradviz.capture.backward.log import PassLog
from gradviz.capture.clock import Clock
from gradviz.capture.compat.chains import root_of
from gradviz.capture.measure import numbers
from gradviz.capture.measure.readings import Readings
from gradviz.capture.nonfinite import Taints
from gradviz.capture.outlet import Outlet
from gradviz.capture.probes import LossWatch
from gradviz.capture.record import CallLog, Values, Walk, WriteLog, tensors_of
from gradviz.capture.schedule import Schedule
from gradviz.model.facts import BackwardPass, EarlierPass
from gradviz.model.records import NO_NODE, Leaf, Site, Value
from gradviz.operators import OUTSIDE

Wiring = list[object]


class Repeat(Struct):
    """A pass that was let by: its loss, the leaves that it reaches, and what is to be remembered of it."""

    root: Value
    leaves: dict[Leaf, Tensor]
    memory: EarlierPass


@dataclass(eq=False)
class Repeats:
    """It `is_open` while the last pass had a graph that was all new, and no node that needs a hook."""

    _clock: Clock
    _schedule: Schedule
    _outlet: Outlet
    _values: Values
    _log: CallLog
    _writes: WriteLog
    _readings: Readings
    _taints: Taints
    _losses: LossWatch
    _passes: PassLog

    def __post_init__(self) -> None:
        self._wiring: Wiring | None = None
        self.is_open = False

    def follow(self, fact: BackwardPass, needs_hooks: bool) -> None:
        if fact is self._schedule.model:
            self._wiring = None
            self.is_open = not (needs_hooks or self._values.saw_float16 or fact.reach or fact.loss_scale != 1)

    def give_up(self) -> None:
        self.is_open = False

    def admit(self, loss: Tensor, site: Site) -> Repeat | None:
        """Lets a pass by. If it goes wrong, it can still be examined afterwards."""
        clock, schedule, root = self._clock, self._schedule, self._values.known(loss)
        if root is None or root.shape or root.taint or root.leaf or not root.inputs:
            return None
        model = schedule.model_for(root.total)
        if model is None or model.site is not site or not schedule.takes.repeated_pass:
            return None
        if clock.backward_depth or self._readings.waiting or self._taints.exposed or self._losses.waiting:
            return None
        made = range(clock.last_pass, clock.now())
        times: Container[int] = made
        if self._wiring and root.last_node == made.stop and self._wiring == wiring_of(self._log.recent, made):
            leaves, oldest = tensors_of(model.gradients), made.start
        else:
            walk = Walk(clock.time_of, (root_of(loss),))
            if walk.risky or walk.oldest < made.start or walk.is_partial or not walk.times:
                self.give_up()
                return None
            leaves, oldest = self._values.leaves.leaves_of(walk.leaves.values()), walk.oldest
            times = self._learn_wiring(walk, leaves, made)
        if leaves.keys() != model.gradients.keys():
            self._wiring = None
            return None
        if self._writes.last_unversioned_clock > oldest:
            return None
        self._passes.before_pass(leaves)
        return Repeat(root, leaves, EarlierPass(site, clock.step, made.stop, False, True, times, clock.turn))

    def _learn_wiring(self, walk: Walk, leaves: dict[Leaf, Tensor], made: range) -> set[int]:
        """If the round made no other nodes than these, its wiring now stands for the graph."""
        times = {*walk.times.values()}
        is_whole = len(walk.times) == len(made) and times.issuperset(made)
        is_wanted = is_whole and self._schedule.takes.same_wiring
        wiring = wiring_of(self._log.recent, made) if is_wanted else None
        # A call can reach leaves that are not among its operands, through a function that it is given.
        self._wiring = wiring if wiring and leaves.keys() <= {*wiring} else None
        return times

    def confirm(self, repeat: Repeat) -> bool:
        """Ends a pass that was let by, unless its gradients are zero, large or not finite."""
        norms = numbers.plain_norms([tensor.grad for tensor in repeat.leaves.values()])
        if not norms:
            return False
        passes, site, loss = self._passes, repeat.memory.site, repeat.root.total
        gradients = dict(zip(repeat.leaves, norms, strict=True))
        passes.note_gradients(site, loss, gradients, are_ordinary=True, is_repeat=True)
        self._losses.take()
        if self._schedule.is_due():
            fact = passes.new_fact(site, (repeat.root,), accumulates=True, retained=False)
            fact.loss, fact.gradients = loss, gradients
            self._schedule.note_reported(fact, is_wary=False)
            self._outlet.report(fact)
        passes.end_pass(repeat.memory, gradients, is_nested=False, was_let_by=True)
        return True


def wiring_of(calls: list[Value], nodes: range) -> Wiring | None:
    """Each call that made nodes, how many, and to which nodes and leaves it joined them.

    Times count from the first node, so that rounds compare. None if any node was made out of sight.
    """
    wiring: Wiring = []
    start = reached = nodes.start
    for value in calls:
        if value.first_node == reached and value.op is not OUTSIDE:
            reached = value.last_node
            wiring += value.op, value.site, reached - start
            for source in value.inputs:
                if source.requires_grad:
                    wiring.append(source.leaf or source.first_node - start)
        elif value.first_node != NO_NODE:
            return None
    return wiring if reached == nodes.stop else None
