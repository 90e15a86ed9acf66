from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from gradviz.analysis import naming, words
from gradviz.analysis.rewrites.offer import need, offers
from gradviz.kinds.base import Rule
from gradviz.kinds.optimizer_state_lost import fixes, setbacks
from gradviz.model.facts import Fact, Update
from gradviz.model.findings import Finding
from gradviz.model.records import Leaf, OptimizerRecord, Site
from gradviz.model.training import Review, StateLoaded
from gradviz.report import Report, Symptom
from gradviz.source import flow
from gradviz.source.search import called
from gradviz.source.syntax import Span, location

MIN_REMAKES = 3
SHORT_LIFE = 2
MAX_MODELS = 16


@dataclass(slots=True)
class _Line:
    """The latest of the optimizers that one line made for the same leaves, which first stepped in `step`."""

    optimizer: OptimizerRecord
    step: int
    since: int
    remakes: int = 0


class OptimizerStateLost(Rule):
    """An optimizer is made anew in mid-training, and its moments are lost.

    Adam, RMSprop and SGD with momentum keep running averages of the gradient. A new optimizer has none:
    Adam's first step moves every weight by the full rate, whatever the size of its gradient.

    It is a warning when one line makes an optimizer for the same parameters four times, once for each batch
    or each pass over the data; when moments are loaded from a checkpoint into an optimizer that is replaced
    before it takes a step; and when a new one goes on from where another stopped, and triples the loss at
    once. One for each longer stage is a note, unless the loss leaps after most of them. It is not reported
    when the parameters differ, as in staged unfreezing, or were written to in between, as in Reptile or
    federated rounds.

    The culprit is the line that makes the new optimizer.
    """

    kind = "optimizer-state-lost"
    order = 112
    facts = (Update, StateLoaded, Review)

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self._lines: dict[frozenset[Leaf], _Line] = {}
        self._loaded: dict[frozenset[Leaf], StateLoaded] = {}
        self._fresh: deque[Update] = deque(maxlen=MAX_MODELS)

    def observe(self, fact: Fact) -> None:
        if isinstance(fact, StateLoaded):
            self._loaded = {**dict(list(self._loaded.items())[-MAX_MODELS:]), frozenset(fact.leaves): fact}
        elif isinstance(fact, Review):
            self._review(fact)
        elif isinstance(fact, Update) and (new := fact.optimizer) and new.steps == 1 and new.made_at:
            leaves = frozenset(use.leaf for use in fact.leaves)
            loaded, line = self._loaded.pop(leaves, None), self._lines.pop(leaves, None)
            if not new.began_afresh:
                return
            if loaded and not loaded.optimizer.steps:
                self.add(
                    (StateLoaded, location(new.made_at)), partial(self._replaced, fact, new.made_at, loaded)
                )
            self._note_new(fact, new, leaves, line)
            self._fresh.append(fact)

    def _review(self, review: Review) -> None:
        by_site: dict[Site, list[Update]] = {}
        for update in self._fresh:
            by_site.setdefault(need(need(update.optimizer).made_at), []).append(update)
        for site, updates in by_site.items():
            cause = location(site)
            for update in updates:
                if self.has(cause):
                    if setbacks.is_sawtooth(updates, review.objectives):
                        self.amend(cause, _with_leaps)
                    break
                if setback := setbacks.of_takeover(update, review.objectives):
                    steps = Symptom.BAD_STEPS.of(use.leaf for use in update.leaves)
                    self.add(cause, partial(self._set_back, update, site, *setback), explains=steps)

    def _set_back(self, update: Update, site: Site, level: float, peak: float) -> Finding:
        optimizer = need(update.optimizer)
        return self.finding(
            "warning",
            f"a new {words.code(optimizer.kind)} takes over with no moments, and the loss leaps",
            site,
            label="forgets all earlier gradients",
            step=update.step,
            names=[optimizer.name, *_held(update)],
            notes=[
                f"at no higher a rate, it went from {words.rounded(level)} to {words.rounded(peak)} at once"
            ],
            help=["keep the old optimizer, or save its `state_dict()` with the weights and load that too"],
        )

    def _note_new(
        self, update: Update, new: OptimizerRecord, leaves: frozenset[Leaf], old: _Line | None
    ) -> None:
        site, line = need(new.made_at), _Line(new, update.step, update.step)
        cause: Hashable = location(site)
        is_same = old is not None and location(need(old.optimizer.made_at)) == cause
        if old and is_same and all(leaf.written_in <= old.step for leaf in leaves):
            line.since, line.remakes = old.since, old.remakes + 1
        if len(self._lines) >= MAX_MODELS:
            del self._lines[next(iter(self._lines))]
        self._lines[leaves] = line
        if old and line.remakes >= MIN_REMAKES:
            self.add(cause, partial(self._remade, update, site, line, old.optimizer.steps), line.remakes)
        elif is_same and not line.remakes:  # as in a search, which starts each model from the same weights
            self.retract(cause)

    def _remade(self, update: Update, site: Site, line: _Line, life: int) -> Finding:
        inner = flow.loops_around(update.site) - flow.loops_around(site)
        is_habit = life <= SHORT_LIFE or (len(inner) == 1 and _is_over_data(*inner))
        often = "for every step" if life == 1 else f"every {words.counted(life, 'step')}"
        return self.finding(
            "warning" if is_habit else "note",
            f"a new {words.code(line.optimizer.kind)} is made {often}, and starts with no moments",
            site,
            label="forgets all earlier gradients",
            step=line.since + life,
            names=[line.optimizer.name, *_held(update)],
            related=[naming.mention(update.site, "step", "starts from nothing each time")],
            notes=[f"each holds {naming.parameters(_held(update))}, as the one before did"],
            help=["make it once; to change the rate, use a scheduler or set it in `param_groups`"],
            fixes=partial(offers, partial(fixes.hoist, site)),
        )

    def _replaced(self, update: Update, site: Site, loaded: StateLoaded) -> Finding:
        return self.finding(
            "warning",
            f"a new {words.code(loaded.optimizer.kind)} replaces the one that was given the saved moments",
            site,
            label="starts with none",
            step=update.step,
            names=[update.optimizer and update.optimizer.name, *_held(update)],
            related=[naming.mention(loaded.site, "loaded", "this optimizer never takes a step")],
            help=["load the state after the last line that makes the optimizer"],
        )


def _with_leaps(finding: Finding) -> Finding:
    notes = dict.fromkeys(
        [*finding.notes, "most times, the loss then rises by half or more within three steps"]
    )
    return replace(finding, severity="warning", notes=tuple(notes))


def _held(update: Update) -> list[str]:
    return naming.one_per_layer(naming.leaf_names(use.leaf for use in update.leaves))


def _is_over_data(loop: Span) -> bool:
    """Whether it goes through batches, and does not just count steps."""
    source = loop.part("iter")
    return source is not None and (called(source) != "range" or len(source.arguments) == 3)
