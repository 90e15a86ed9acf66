"""Counts, now and then, the graphs that the user's variables keep alive."""

from collections import deque
from collections.abc import Iterable

from torch import Tensor

from gradviz import operators
from gradviz.capture import namespace, private
from gradviz.capture.chains import grad_fn
from gradviz.capture.ledger import Ledger
from gradviz.capture.naming import Namer
from gradviz.capture.nodes import Walk, saved_by
from gradviz.model.facts import Holder, RetainedGraphs
from gradviz.model.records import NO_NODE, Value

MIN_GRAPHS = 3
MAX_LINEAGE = 20_000
MAX_WEIGHED = 64
FOLLOW_UP = 2


class GraphCensus:
    def __init__(self, ledger: Ledger, namer: Namer) -> None:
        self._ledger = ledger
        self._namer = namer
        self._due = 4
        self._is_follow_up = False
        self._found_any = False
        self._weights: dict[str, tuple[float, float]] = {}

    def after_step(self) -> None:
        """Counts at ever longer intervals. A count that finds something is repeated, to show the trend."""
        step = self._ledger.step
        if step >= self._due:
            self._is_follow_up = self.take() and not self._is_follow_up
            self._due = step + (FOLLOW_UP if self._is_follow_up else min(step * 3 // 4, 1021))

    def take(self) -> bool:
        ledger = self._ledger
        alive = [v for v in list(ledger.values.values()) if v.first_node != NO_NODE and v.ref() is not None]
        steps, losses, _ = self._span(alive)
        holders = []
        if max(len(steps), len(losses)) >= MIN_GRAPHS:
            groups: dict[str, list[namespace.Found]] = {}
            for found in namespace.search(reversed(self._namer.scopes())):
                value = ledger.known(found.item) if namespace.is_tensor(found.item) else None
                if value is not None and value.first_node != NO_NODE:
                    groups.setdefault(found.holder, []).append(found)
            holders = [holder for name, group in groups.items() if (holder := self._holder(name, group))]
        if holders or self._found_any:
            ledger.report(RetainedGraphs(ledger.step, holders))
        self._found_any |= bool(holders)
        return bool(holders)

    def _holder(self, name: str, group: list[namespace.Found]) -> Holder | None:
        values = [value for found in group if (value := self._ledger.known(found.item))]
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
            self._ledger.sites.documents,
            complete,
        )

    def _span(self, held: Iterable[Value]) -> tuple[tuple[int, ...], tuple[Value, ...], bool]:
        """The steps whose graphs these keep alive, the results that await a backward, and if that is all."""
        lineage = list(held)
        awaiting = [value for value in lineage if value.evaluated]
        seen = set(lineage)
        for value in lineage:
            if value.op.family in operators.LOSSES:
                awaiting.append(value)
            for source in value.inputs if len(lineage) < MAX_LINEAGE else ():
                if source.first_node != NO_NODE and source not in seen:
                    seen.add(source)
                    lineage.append(source)
        steps = sorted({value.step for value in lineage if value.op is not operators.OUTSIDE})
        unspent = dict.fromkeys(value for value in awaiting if value.first_node >= self._ledger.boundary)
        return tuple(steps), tuple(unspent), len(lineage) < MAX_LINEAGE

    def _weigh(self, tensors: list[Tensor]) -> tuple[int, int]:
        """The nodes behind these tensors, and the bytes of the tensors and of all that those nodes saved."""
        walk = Walk(map(grad_fn, tensors))
        sizes = {private.storage_id(tensor): tensor.numel() * tensor.element_size() for tensor in tensors}
        for node in walk.numbers:
            for saved in saved_by(node, self._ledger):
                if saved.leaf is None and saved.bytes:
                    sizes[saved.storage] = max(saved.bytes, sizes.get(saved.storage, 0))
        return len(walk.numbers), sum(sizes.values())
