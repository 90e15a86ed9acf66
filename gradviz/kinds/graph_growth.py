from collections import Counter
from contextlib import suppress
from functools import partial

from gradviz.analysis import keeping, lineage, naming, words
from gradviz.analysis.drawing import Drawing
from gradviz.analysis.rewrites import stores
from gradviz.analysis.rewrites.offer import need, require, safe
from gradviz.kinds.base import Rule
from gradviz.model.facts import BackwardPass, End, Fact, Holder, RetainedGraphs
from gradviz.model.findings import Finding
from gradviz.model.places import Fix
from gradviz.model.records import Site
from gradviz.report import Report, Symptom
from gradviz.source import names
from gradviz.source.edits import NoEdit, Patch
from gradviz.source.search import calls_in, following, reads
from gradviz.source.syntax import Span

GRAPHS_WHILE_RUNNING = 5
GRAPHS_AT_END = 4
MAX_SITES = 4096


class GraphGrowth(Rule):
    """Graphs are kept alive step after step, so memory grows for as long as the run goes on.

    A tensor that requires grad keeps its whole graph alive: the nodes always, and the saved
    activations too unless a backward has freed them. Appending the loss to a list, adding it to a
    running total or storing a state in a replay buffer keeps one graph per step. So does a validation
    loop that adds up losses without `no_grad`. A window of fixed length is not reported.

    The culprit is the line that keeps them.
    """

    kind = "graph-growth"
    order = 110
    facts = (RetainedGraphs, BackwardPass, End)

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self._last: dict[str, Holder] = {}
        self._awaiting: dict[str, Holder] = {}
        self._trained_on: set[Site] = set()
        self._bounded: set[str] = set()
        self._causes: dict[Site, str] = {}
        self._trained = False

    def observe(self, fact: Fact) -> None:
        if isinstance(fact, RetainedGraphs):
            for holder in fact.holders:
                self._count(holder)
            self._last = {holder.name: holder for holder in fact.holders}
        elif isinstance(fact, BackwardPass):
            if fact.accumulates and fact.nodes and len(self._trained_on) < MAX_SITES:
                self._trained_on.update(n.value.site for n in fact.nodes if n.value and n.value.op.is_loss)
            if fact.accumulates and not fact.nested and (self._awaiting or not self._trained):
                self._trained = True
                spent = set(lineage.walk(fact.roots if self._awaiting else (), lambda v: v.requires_grad))
                unspent = [each for each in self._awaiting.values() if spent.isdisjoint(each.losses)]
                self._settle(unspent, trained=True)
        elif isinstance(fact, End):
            # Losses that were being collected for the next backward are left over, and no leak.
            left = [each for each in self._awaiting.values() if each.losses[0].site not in self._trained_on]
            self._settle(left, self._trained)
            for holder in self._last.values():
                steps = holder.steps
                if len(steps) >= GRAPHS_AT_END and steps[0] <= 1 and steps[-1] >= fact.steps - 2:
                    self._report(holder, per_batch=False)

    def _count(self, holder: Holder) -> None:
        last = self._last.get(holder.name)
        if holder.full or (last is not None and holder.complete and _slides(last.steps, holder.steps)):
            self._bounded.add(holder.name)
            self.retract(holder.name)
        elif last and len(holder.steps) > len(last.steps) and len(holder.steps) >= GRAPHS_WHILE_RUNNING:
            self._report(holder, per_batch=False)
        if _repeats(holder) >= GRAPHS_AT_END:
            self._awaiting[holder.name] = holder

    def _settle(self, unspent: list[Holder], trained: bool) -> None:
        """Losses can be collected for one backward at the end; only those that miss it are a leak."""
        self._awaiting = {}
        for holder in unspent:
            evaluated = any(value.evaluated for value in lineage.nearest(16, holder.losses[:1]))
            if evaluated or (trained and holder.losses[0].op.is_loss):
                self._report(holder, per_batch=True)

    def _report(self, holder: Holder, per_batch: bool) -> None:
        site, graphs = holder.newest.site, _repeats(holder) if per_batch else len(holder.steps)
        if holder.name in self._bounded or self.is_explained(Symptom.OLD_GRAPH.of([site])):
            return
        if self._causes.setdefault(site, holder.name) == holder.name:
            self.amend(holder.name, lambda _: self._finding(holder, graphs, per_batch))
            self.add(holder.name, partial(self._finding, holder, graphs, per_batch), graphs)
            self.explain(holder.name, Symptom.KEPT_GRAPHS.of([holder.name]))
            self.yield_to(holder.name, Symptom.FULL_OF_GRAPHS.of([holder.name]))

    def _grows(self, holder: Holder) -> bool:
        return holder.name not in self._bounded and len(holder.steps) >= GRAPHS_AT_END and not holder.losses

    def _finding(self, holder: Holder, graphs: int, per_batch: bool) -> Finding:
        newest, store = holder.newest, _store(holder)
        kept, unit = naming.text_of(newest), "batch" if per_batch else "step"
        others = [each for each in self._last.values() if each.name != holder.name and self._grows(each)]
        chained = holder.tensors < graphs
        nodes = words.counted(round(holder.nodes / graphs), "node")
        each = f"{words.size_in_bytes(holder.bytes / graphs)} of tensors and {nodes}"
        made = naming.mention(newest, "created", f"{words.code(kept)} gets its graph here")
        return self.finding(
            "warning",
            f"{words.code(holder.name)} keeps the graph of every {unit} alive",
            store or newest,
            label="each new value links to the one before" if chained else "stored with its graph",
            step=holder.steps[0] if holder.steps else newest.step,
            names=[holder.name, kept],
            related=[] if chained else [made],
            notes=[f"when last counted it held {graphs} graphs, and it grows by about {each} per {unit}"],
            help=[
                "run the loop under `torch.no_grad()` if it only evaluates" if per_batch else None,
                "store `.item()` or `.detach()`; the numbers stay the same, and so does training",
            ],
            fixes=partial(_store_detached, holder, others),
            **Drawing(None, [newest]).showing([newest], lineage.nearest(5, [newest])),
        )


def _slides(before: tuple[int, ...], now: tuple[int, ...]) -> bool:
    """Whether old steps are let go as fast as new ones come."""
    return bool(before and now) and before[0] < now[0] <= before[-1] and len(now) <= len(before)


def _repeats(holder: Holder) -> int:
    """How many results of one line await a backward."""
    return max(Counter(value.site for value in holder.losses).values(), default=0)


def _store(holder: Holder) -> Span | None:
    return keeping.statement_that_stores(holder.newest, holder.name, holder.documents)


def _store_detached(holder: Holder, others: list[Holder]) -> tuple[Fix, ...]:
    """The graphs live on while any of the `others` has them."""
    patch = Patch()
    items = _stored_items(holder)
    for other in others:
        with suppress(NoEdit):
            items |= _stored_items(other)
    for item, nesting in items.items():
        stores.detach(item, nesting, patch)
    effect = "The numbers and the training stay the same, and each graph is freed."
    return (safe(patch, "Store it without its graph", effect),)


def _stored_items(holder: Holder) -> dict[Span, stores.Nesting]:
    """Where each of the holder's tensors goes into it."""
    first, found = need(_store(holder)), dict[Span, stores.Nesting]()
    name = names.stored_as(holder.name, first)[0].text
    beside = (each for each in names.bindings(name, [first.document]) if each.scope is first.scope)
    others = [each for each in beside if each != first and not names.is_fresh_start(each)]
    for value, holding in holder.latest:
        items = [stores.item_of(each, value, holding, each == first) for each in (first, *others)]
        require(any(items))
        found.update(filter(None, items))
    # A variable that backward is called on later needs its graph.
    later = (each for item in found for each in following(item.statement))
    require(not any(reads(each, name) for each in later if calls_in([each], "backward")))
    return found
