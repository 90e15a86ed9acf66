"""Counts, now and then, the graphs that the user's variables keep alive."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from gradviz import operators
from gradviz.capture.clock import Clock
from gradviz.capture.compat import api
from gradviz.capture.compat.chains import root_of
from gradviz.capture.names import Namer, variables
from gradviz.capture.outlet import Outlet
from gradviz.capture.record import Codes, Values, Walk, saved_by
from gradviz.capture.schedule import Schedule
from gradviz.model.facts import Holder, RetainedGraphs
from gradviz.model.records import MIXED, NO_NODE, Holding, Value

MIN_GRAPHS = 3
MAX_LINEAGE = 20_000
MAX_WEIGHED = 64


@dataclass(eq=False)
class GraphCount:
    _clock: Clock
    _schedule: Schedule
    _outlet: Outlet
    _codes: Codes
    _values: Values
    _namer: Namer

    def __post_init__(self) -> None:
        self._found_any = False
        self._weights: dict[str, tuple[float, float]] = {}

    def after_step(self) -> None:
        self._schedule.note_counted(self.take())

    def take(self) -> bool:
        """Returns whether any variable holds several graphs."""
        steps, losses, _ = self._span(self._values.with_graphs())
        holders = []
        if max(len(steps), len(losses)) >= MIN_GRAPHS:
            groups: dict[str, list[variables.Found]] = {}
            for found in variables.search(reversed(self._namer.scopes())):
                value = self._values.known(found.item) if variables.is_tensor(found.item) else None
                if value is not None and value.first_node != NO_NODE:
                    groups.setdefault(found.holder, []).append(found)
            holders = [holder for name, group in groups.items() if (holder := self._holder(name, group))]
        if holders or self._found_any:
            self._outlet.report(RetainedGraphs(self._clock.step, holders))
        self._found_any |= bool(holders)
        return bool(holders)

    def _holder(self, name: str, group: list[variables.Found]) -> Holder | None:
        values = [value for found in group if (value := self._values.known(found.item))]
        steps, losses, complete = self._span(values)
        graphs = max(len(steps), len(losses))
        if graphs < MIN_GRAPHS:
            return None
        # A long chain is weighed once, and scaled from then on.
        if (complete and graphs <= MAX_WEIGHED) or name not in self._weights:
            nodes, size = self._weigh([found.item for found in group])
            self._weights[name] = nodes / graphs, size / graphs
        nodes, size = (round(each * graphs) for each in self._weights[name])
        collection = group[0].collection
        full = isinstance(collection, deque) and len(collection) == collection.maxlen
        newest = max(values, key=lambda value: value.serial)
        return Holder(
            name,
            newest,
            len(values),
            steps,
            losses,
            nodes,
            size,
            full,
            self._codes.documents,
            complete,
            self._latest(name, group),
        )

    def _latest(self, name: str, group: list[variables.Found]) -> tuple[tuple[Value, Holding], ...]:
        known = ((value, found) for found in group if (value := self._values.known(found.item)))
        calls = {(value.site, value.index): (value, found) for value, found in known}
        # How alike its items are is not looked into, so a fix has to allow for others beside tensors.
        marks = (MIXED,) if group[0].collection is not None else ()
        return tuple((value, Holding(name, found.nesting + marks, None)) for value, found in calls.values())

    def _span(self, held: Iterable[Value]) -> tuple[tuple[int, ...], tuple[Value, ...], bool]:
        """The steps whose graphs these keep alive, the results that await a backward, and if that is all."""
        lineage = list(held)
        awaiting = [value for value in lineage if value.evaluated]
        seen = set(lineage)
        for value in lineage:
            if value.op.is_loss:
                awaiting.append(value)
            for source in value.inputs if len(lineage) < MAX_LINEAGE else ():
                if source.first_node != NO_NODE and source not in seen:
                    seen.add(source)
                    lineage.append(source)
        steps = sorted({value.step for value in lineage if value.op is not operators.OUTSIDE})
        unspent = dict.fromkeys(value for value in awaiting if value.first_node >= self._clock.last_pass)
        return tuple(steps), tuple(unspent), len(lineage) < MAX_LINEAGE

    def _weigh(self, tensors: list[Tensor]) -> tuple[int, int]:
        """The nodes behind these tensors, and the bytes of the tensors and of all that those nodes saved."""
        walk = Walk(self._clock.time_of, map(root_of, tensors))
        sizes = {api.storage_id(tensor): tensor.numel() * tensor.element_size() for tensor in tensors}
        for node in walk.times:
            for saved in saved_by(node, self._values.leaves):
                if saved.leaf is None and saved.bytes:
                    sizes[saved.storage] = max(saved.bytes, sizes.get(saved.storage, 0))
        return len(walk.times), sum(sizes.values())
