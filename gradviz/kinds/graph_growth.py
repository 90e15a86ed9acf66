import ast
from collections import Counter
from functools import partial

from gradviz import operators
from gradviz.analysis import lineage, naming, words
from gradviz.analysis.drawing import Drawing
from gradviz.analysis.rewrites.locate import stored_items
from gradviz.analysis.rewrites.offer import need, offers, require, safe
from gradviz.kinds.base import Rule
from gradviz.model.facts import BackwardPass, End, Fact, Holder, RetainedGraphs
from gradviz.model.findings import Finding
from gradviz.model.places import Fix
from gradviz.model.records import Site
from gradviz.report import Report, Symptom
from gradviz.source import names, places
from gradviz.source.edits import Patch
from gradviz.source.search import called, calls_in, calls_of, following, parts, reads, receiver
from gradviz.source.syntax import Span

GRAPHS_WHILE_RUNNING = 5
GRAPHS_AT_END = 4
_STRIPPING = frozenset({"item", "detach", "tolist"})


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
        self._bounded: set[str] = set()
        self._causes: dict[Site, str] = {}
        self._trained = False

    def observe(self, fact: Fact) -> None:
        if isinstance(fact, RetainedGraphs):
            for holder in fact.holders:
                self._count(holder)
            self._last = {holder.name: holder for holder in fact.holders}
        elif isinstance(fact, BackwardPass):
            if fact.accumulates and not fact.nested and (self._awaiting or not self._trained):
                self._trained = True
                spent = (
                    set(lineage.ancestors(fact.roots, lambda value: value.requires_grad))
                    if self._awaiting
                    else set()
                )
                self._settle(
                    [holder for holder in self._awaiting.values() if spent.isdisjoint(holder.losses)], True
                )
        elif isinstance(fact, End):
            self._settle(list(self._awaiting.values()), self._trained)
            for holder in self._last.values():
                if (
                    len(holder.steps) >= GRAPHS_AT_END
                    and holder.steps[0] <= 1
                    and holder.steps[-1] >= fact.steps - 2
                ):
                    self._report(holder, len(holder.steps), "step")

    def _count(self, holder: Holder) -> None:
        last = self._last.get(holder.name)
        if holder.full or (last is not None and holder.complete and _slides(last.steps, holder.steps)):
            self._bounded.add(holder.name)
            self.retract(holder.name)
        elif last and len(holder.steps) > len(last.steps) and len(holder.steps) >= GRAPHS_WHILE_RUNNING:
            self._report(holder, len(holder.steps), "step")
        if _repeats(holder) >= GRAPHS_AT_END:
            self._awaiting[holder.name] = holder

    def _settle(self, unspent: list[Holder], trained: bool) -> None:
        """Losses can be collected for one backward at the end; only those that miss it are a leak."""
        self._awaiting = {}
        for holder in unspent:
            evaluated = any(value.evaluated for value in lineage.ancestors(holder.losses[:1])[:16])
            if evaluated or (trained and holder.losses[0].op.family in operators.LOSSES):
                self._report(holder, _repeats(holder), "batch")

    def _report(self, holder: Holder, graphs: int, unit: str) -> None:
        site = holder.newest.site
        if holder.name in self._bounded or self.is_explained(Symptom.OLD_GRAPH.of([site])):
            return
        if self._causes.setdefault(site, holder.name) == holder.name:
            self.amend(holder.name, lambda _: self._finding(holder, graphs, unit))
            self.add(holder.name, partial(self._finding, holder, graphs, unit), graphs)

    def _finding(self, holder: Holder, graphs: int, unit: str) -> Finding:
        newest, store = holder.newest, _store(holder)
        kept = naming.text_of(newest)
        chained = holder.tensors < graphs
        drawing = Drawing(None, [newest])
        each = (
            f"{words.size_in_bytes(holder.bytes / graphs)} of tensors and "
            f"{words.counted(round(holder.nodes / graphs), 'node')}"
        )
        cure = "store `.item()` or `.detach()`; the numbers stay the same, and so does training"
        return self.finding(
            "warning",
            f"{words.code(holder.name)} keeps the graph of every {unit} alive",
            places.of_span(store) if store else naming.place_of(newest),
            label="each new value links to the one before" if chained else "stored with its graph",
            step=holder.steps[0] if holder.steps else newest.step,
            names=[holder.name, kept],
            related=[
                None
                if chained
                else naming.mention(newest, "created", f"{words.code(kept)} gets its graph here")
            ],
            notes=[f"when last counted it held {graphs} graphs, and it grows by about {each} per {unit}"],
            help=[
                "run the loop under `torch.no_grad()` if it only evaluates" if unit == "batch" else None,
                cure,
            ],
            fixes=partial(for_growth, holder, store),
            graph=drawing.graph,
            culprit_node=drawing.id_of(newest),
            focus=drawing.ids_of(lineage.ancestors([newest])[:5]),
        )


def _slides(before: tuple[int, ...], now: tuple[int, ...]) -> bool:
    """Whether old steps are let go as fast as new ones come."""
    return bool(before and now) and before[0] < now[0] <= before[-1] and len(now) <= len(before)


def _repeats(holder: Holder) -> int:
    """How many results of one line await a backward."""
    return max(Counter(value.site for value in holder.losses).values(), default=0)


def _store(holder: Holder) -> Span | None:
    """The statement that puts the tensors into the holder."""
    word = names.last_word(holder.name)
    for span in naming.spans_of(holder.newest.site):
        if any(names.last_word(target.text) == word for target in names.stored_in(span.statement)):
            return span.statement
    nearby = list(naming.documents_near(holder.newest.site, holder.documents))
    in_lambdas = (
        call
        for document in nearby
        for call in calls_of("append", document)
        if isinstance(call.scope, ast.Lambda) and names.last_word(receiver(call)) == word
    )
    found = [*names.bindings(holder.name, nearby), *in_lambdas]
    made = naming.spans_of(holder.newest.site)
    kept = [target.text for span in made for target in names.targets(span.statement)]
    return min(
        found,
        key=lambda store: (names.is_fresh_start(store), store.loop is None, not _keeps_graph(store, kept)),
        default=None,
    )


def _keeps_graph(store: Span, variables: list[str]) -> bool:
    """Whether a statement reads one of these tensors other than to take its numbers."""
    strips = [part for part in parts(store) if called(part) in _STRIPPING or part.text.startswith("float(")]
    stripped = {part.node for strip in strips for part in parts(strip)}
    return any(read.node not in stripped for name in variables for read in reads(store, name))


def for_growth(holder: Holder, store: Span | None) -> tuple[Fix, ...]:
    return offers(partial(_store_detached, holder, store))


def _store_detached(holder: Holder, store: Span | None) -> Fix:
    statement, patch = need(store), Patch()
    name = names.stored_in(statement)[0].text
    # A variable that backward is called on later needs its graph.
    later = following(statement.statement)
    require(not any(reads(each, name) for each in later if calls_in([each], "backward")))
    for tensor in stored_items(statement, holder.newest):
        patch.append(tensor, ".detach()")
    effect = "The numbers and the training stay the same, and each graph is freed."
    return safe(patch, "Store it without its graph", effect)
