from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from gradviz.analysis import lineage, naming, settings, words
from gradviz.analysis.drawing import Drawing
from gradviz.kinds.base import Rule
from gradviz.kinds.graph_cut import causes, cuts, dead_terms, samples
from gradviz.kinds.graph_cut.causes import Cut
from gradviz.kinds.graph_cut.fixes import for_cut
from gradviz.model.facts import BackwardPass, End, Fact, Update
from gradviz.model.findings import Finding
from gradviz.model.operators import Trait
from gradviz.model.places import Related
from gradviz.model.records import Leaf, OptimizerRecord, Site, Value
from gradviz.model.steps import Detail
from gradviz.report import Evidence, Report, Symptom, raised
from gradviz.source import names, packages, places
from gradviz.source.syntax import location

STEPS_WITHOUT_GRADIENT = 3
MAX_TAKERS = 16
_HIDING = "setting `requires_grad=True` on the loss would hide the error, and nothing would learn"
_REVIVED = (
    "`requires_grad=True` after the cut only hides the error: it starts a new graph, "
    "with no link to the old one"
)
_FREEZE = "if these parameters are meant to stay fixed, freeze them with `requires_grad_(False)`"


@dataclass(slots=True)
class _Starving:
    """Leaves whose only way to a loss is through one cut, which is behind the `passes` at these sites."""

    cut: Value
    backward: BackwardPass
    leaves: dict[Leaf, None] = field(default_factory=dict)
    passes: set[Site] = field(default_factory=set)
    steps: int = 0


class Harm(NamedTuple):
    """What a cut leaves without a gradient. `total` is the sum that a dead `term` goes into.

    It `is_partial` if the `starved` still get gradients from other terms.
    """

    starved: list[str]
    loss: str | None = None
    term: str | None = None
    total: Value | None = None
    are_parameters: bool = True
    is_partial: bool = False


class GraphCut(Rule):
    """The loss, one of its terms, or a parameter that took part has lost its gradient path.

    `detach()`, `.data`, `.item()`, NumPy, `torch.tensor(...)`, `no_grad`, integer casts, `argmax` and
    `dist.all_gather` all pass values on without their graph. Most are deliberate, so gradviz reports one only
    when backward fails for it, when a term added to the loss can give no gradient, or when it is the
    only path to a parameter that an optimizer is trying to train. Setting `requires_grad=True` after
    a cut starts a new graph: the error goes away, and nothing before the cut learns.

    `sample()` is a cut too. It is reported where the loss depends on the draw and trains the network that
    made the distribution, unless its `log_prob` is weighted as in REINFORCE.

    The culprit is the cutting line. Where optimizers take turns, it is the cut behind the loss that should
    have trained the parameters; a `detach` that keeps the other loss off them is healthy.
    """

    kind = "graph-cut"
    order = 70
    facts = (BackwardPass, Update, End)
    error_texts = (
        "element 0 of tensors does not require grad and does not have a grad_fn",
        "One of the differentiated Tensors appears to not have been used in the graph",
    )

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self._reached: set[Leaf] = set()
        self._starving: dict[Hashable, _Starving] = {}
        self._updated = False
        self._objective: set[Site] = set()
        self._foreign: dict[Hashable, dead_terms.ForeignTerm] = {}
        self._is_applied = False
        self._takers: dict[Site, set[OptimizerRecord | None]] = {}

    def observe(self, fact: Fact) -> None:
        if isinstance(fact, BackwardPass) and fact.error is not None:
            self._explain_error(fact, fact.error)
        elif isinstance(fact, BackwardPass):
            self._reached.update(fact.gradients)
            if self._is_applied:
                self._objective, self._is_applied = set(), False
            self._objective.add(fact.site)
            if fact.detail >= Detail.GRAPH and fact.accumulates and not fact.nested:
                self._reached = {leaf for leaf in self._reached if leaf.alive() is not None}
                self._find_dead_terms(fact)
                self._find_starving(fact)
                self._find_samples(fact)
        else:
            if isinstance(fact, Update):
                self._updated = self._is_applied = True
                if self._starving or self._foreign:
                    self._note_taker(fact)
                if self._starving:  # gradients can also be assigned by hand
                    self._reached.update(use.leaf for use in fact.leaves if use.has_gradient and use.by_hand)
            for cause, starving in list(self._starving.items()):
                self._review(cause, starving, fact)
            for cause, foreign in self._foreign.items():
                self._review_term(cause, foreign)

    def _note_taker(self, update: Update) -> None:
        """An optimizer that finds no gradients counts as the taker of the passes that no other has taken."""
        has_gradients = any(use.has_gradient for use in update.leaves)
        has_own_loss = any(map(lineage.may_be_loss, update.latest))  # for which no backward ran
        for site in self._objective:
            takers = self._takers.setdefault(site, set())
            if len(takers) < MAX_TAKERS and (has_gradients or not takers or not has_own_loss):
                takers.add(update.optimizer)

    def _is_for_another(self, starving: _Starving, optimizer: OptimizerRecord | None) -> bool:
        """A cut that keeps another optimizer's loss off these leaves is how a GAN is meant to be written."""
        return all(optimizer not in self._takers.get(site, (optimizer,)) for site in starving.passes)

    def _explain_error(self, backward: BackwardPass, error: str) -> None:
        has_no_graph = "does not require grad and does not have a grad_fn" in error
        if not has_no_graph and "not have been used in the graph" not in error:
            return
        evidence = raised(backward.site, error)
        if not backward.observed:
            build = partial(self._unseen_cut, backward, has_no_graph)
        elif found := _behind_the_loss(backward) if has_no_graph else _before_the_targets(backward):
            build = partial(self._finding, *found, backward)
            evidence |= _new_leaves(found[0], backward)
        elif dead := next((root for root in backward.roots if not root.requires_grad), None):
            build = partial(self._nothing_trainable, backward, dead)
        else:
            return
        self.add(backward.site, build, explains=evidence)

    def _find_dead_terms(self, backward: BackwardPass) -> None:
        for term in dead_terms.find(backward):
            starved = (leaf for leaf in cuts.leaves_behind(term.cut) if leaf not in self._reached)
            harm = Harm(naming.leaf_names(starved), term=term.name, total=term.total)
            build = partial(self._finding, term.cut, harm, backward)
            evidence = _new_leaves(term.cut, backward) | Symptom.NO_GRADIENT.of(cuts.leaves_behind(term.cut))
            self.add(_cause(term.cut), build, explains=evidence)

        for foreign in dead_terms.of_other_optimizers(backward):
            self._foreign.setdefault((dead_terms.ForeignTerm, _cause(foreign.term.cut)), foreign)

    def _review_term(self, cause: Hashable, foreign: dead_terms.ForeignTerm) -> None:
        term, takers = foreign.term, self._takers.get(foreign.backward.site, set())
        steps = max((each.steps for each in foreign.denied if each in takers), default=0)
        works_elsewhere = all(each.steps for each in foreign.served) and takers.isdisjoint(foreign.served)
        if steps >= STEPS_WITHOUT_GRADIENT and works_elsewhere:
            harm = Harm([], term=term.name, total=term.total)
            self.add(cause, partial(self._finding, term.cut, harm, foreign.backward), steps)
        else:
            self.retract(cause)

    def _find_starving(self, backward: BackwardPass) -> None:
        used = {source.leaf for value in backward.recent for source in value.inputs if source.leaf}
        for starving in self._starving.values():  # a later loss may use the same forward pass
            used.update(starving.leaves if starving.passes <= self._takers.keys() else ())
        waiting = {leaf for leaf in used - self._reached if leaf.optimizer or not self._updated}
        for search in (partial(cuts.behind, backward.roots), cuts.behind_numbers):
            for cut in search(backward) if waiting else ():
                leaves = [leaf for leaf in cuts.leaves_behind(cut) if leaf in waiting]
                waiting.difference_update(leaves)
                if leaves and not cuts.is_set_up(cut, backward):
                    starving = self._starving.setdefault(_cause(cut), _Starving(cut, backward))
                    starving.leaves.update(dict.fromkeys(leaves))
                    if backward.site not in starving.passes:
                        starving.cut, starving.backward = cut, backward
                        starving.passes.add(backward.site)
                if not waiting:
                    break

    def _find_samples(self, backward: BackwardPass) -> None:
        for cut in samples.find(backward):
            harm = Harm(naming.leaf_names(cuts.leaves_behind(cut)), is_partial=True)
            self.add(_cause(cut), partial(self._finding, cut, harm, backward))

    def _review(self, cause: Hashable, starving: _Starving, fact: Fact) -> None:
        """A leaf that gets a gradient later, or is kept up to date by other means, was cut off on purpose."""
        leaves = [leaf for leaf in starving.leaves if leaf not in self._reached and not leaf.rewritten]
        if not leaves:
            if starving.steps >= STEPS_WITHOUT_GRADIENT:
                self.retract(cause)
            del self._starving[cause]
            return
        trained = [leaf for leaf in leaves if leaf.optimizer and leaf.optimizer.steps]
        if isinstance(fact, Update) and not self._is_for_another(starving, fact.optimizer):
            starving.steps += any(leaf.optimizer is fact.optimizer for leaf in trained)
        hidden = not self._updated and any(root.leaf for root in starving.backward.roots)
        if starving.steps >= STEPS_WITHOUT_GRADIENT or (isinstance(fact, End) and (starving.steps or hidden)):
            harm = Harm(naming.one_per_layer(naming.leaf_names(trained or leaves)))
            build = partial(self._finding, starving.cut, harm, starving.backward)
            evidence = None
            if not self.has(cause):
                evidence = _new_leaves(starving.cut, starving.backward) | Symptom.NO_GRADIENT.of(leaves)
            self.add(cause, build, max(starving.steps, 1), evidence)

    def _finding(self, cut: Value, harm: Harm, backward: BackwardPass) -> Finding:
        cause, switch, span = causes.of_cut(cut), causes.grad_switch(cut), causes.blamed_span(cut)
        source = next(source for source in cut.inputs if source.requires_grad)
        revived, site = cuts.revival(cut, backward), cuts.site_of(cut)
        written = names.abbreviate(span) if span else naming.call_text(packages.opened(site), cut.op.name)
        hiding = _REVIVED if revived else _HIDING if backward.error and not backward.targets else None
        harmed = [*filter(None, [harm.loss, harm.term]), *harm.starved]
        involved = [naming.operand_text(cut, source), naming.name_of(cut), naming.name_of(source)]
        return self.finding(
            "warning" if backward.error is None else "error",
            f"{words.code(written)} {cause.why}, so {_consequence(harm)}",
            span or naming.shown(places.of_site(site, naming.module_of(cut)), site),
            label="the graph ends here",
            step=backward.step,
            names=[*harmed[:1], *involved, *harmed[1:]],
            related=[
                *_settings(cause, cut),
                switch and naming.mention(switch[0], "disabled", "gradients are switched off here"),
                naming.mention(cut, "cut", "runs without gradients") if cause is Cut.LEFT_OFF else None,
                naming.mention(None if revived is cut else revived, "revived", "a new graph starts here"),
                naming.mention(harm.total, "loss", "added to the loss as a constant"),
                naming.mention(backward.site, "backward", "backward starts here"),
            ],
            notes=[hiding],
            help=[cause.advice, None if backward.error or harm.total or harm.is_partial else _FREEZE],
            fixes=partial(for_cut, cause, cut, backward, revived),
            **Drawing(backward, [cut, revived]).showing([cut], [source, cut, revived, *backward.roots]),
        )

    def _unseen_cut(self, backward: BackwardPass, has_no_graph: bool) -> Finding:
        loss = naming.text_of(backward.roots[0])
        lack = "has no graph" if has_no_graph else "has no path to a tensor that it is differentiated by"
        return self.finding(
            "error",
            f"{words.code(loss)} {lack}: something on the way to it dropped the gradient",
            backward.site,
            label="fails here",
            names=[loss],
            notes=[
                "a cut leaves nothing behind to inspect; `detach`, `.item()`, NumPy, "
                "`argmax` and `no_grad` all make one",
                _HIDING,
            ],
            help=["run the cell under `%%gradtrace` to see the cutting line"],
        )

    def _nothing_trainable(self, backward: BackwardPass, root: Value) -> Finding:
        sources = [value for value in lineage.ancestors([root]) if not value.inputs]
        frozen = [value for value in sources if value.op.has(Trait.FLAG_ONLY)]
        span = None if frozen else causes.last_freeze(backward.site)
        weights = [value.names[0] for value in sources if value.names and (value.module or value in frozen)]
        loss = naming.text_of(root)
        return self.finding(
            "error",
            f"nothing that {words.code(loss)} was computed from requires grad",
            span or (frozen[-1] if frozen else root),
            label="frozen here" if frozen or span else "has no graph",
            step=backward.step,
            names=[loss, *naming.one_per_layer(weights)],
            related=[naming.mention(backward.site, "backward", "backward starts here")],
            notes=[_HIDING],
            help=["call `requires_grad_(True)` on what should be trained, before the forward pass"],
            **Drawing(backward, frozen).showing([root], [*frozen[:3], root]),
        )


def _settings(cause: Cut, cut: Value) -> list[Related | None]:
    if cause is not Cut.CHECKPOINT or not packages.is_beneath(cuts.site_of(cut)):
        return settings.behind(cut)
    chosen = settings.choosing_reentrant(cut.site)
    return [naming.mention(each, "set", "makes the checkpoints reentrant") for each in chosen]


def _cause(cut: Value) -> Hashable:
    """Every layer under one `no_grad` is a cut of its own, but they have one cause."""
    switch = causes.grad_switch(cut)
    return switch[0] if switch else location(cuts.site_of(cut))


def _new_leaves(cut: Value, backward: BackwardPass) -> Evidence:
    """Parameters that are made from the values after a cut are new in every step because of it."""
    return Symptom.NEW_LEAVES.of(value.leaf.site for value in cuts.restarts(cut, backward) if value.leaf)


def _behind_the_loss(backward: BackwardPass) -> tuple[Value, Harm] | None:
    dead = [root for root in backward.roots if not root.requires_grad]
    found = cuts.behind(dead, backward) or cuts.behind(backward.escapes[-1:], backward)
    if not dead or not found:
        return None
    cut = min(found, key=lambda cut: not any(leaf.optimizer for leaf in cuts.leaves_behind(cut)))
    return cut, Harm(naming.leaf_names(cuts.leaves_behind(cut)), loss=naming.text_of(dead[0]))


def _before_the_targets(backward: BackwardPass) -> tuple[Value, Harm] | None:
    """The cut that keeps `autograd.grad` from the tensors that it was asked about."""
    reached = {node.value for node in backward.nodes}
    lost = [target for target in backward.targets if target not in reached]
    for cut in cuts.behind(backward.roots, backward):
        if not set(lost).isdisjoint(lineage.ancestors(cut.inputs)):
            return cut, Harm([naming.text_of(target) for target in lost], are_parameters=False)
    return None


def _consequence(harm: Harm) -> str:
    if harm.loss:
        return f"{words.code(harm.loss)} has no gradient"
    if harm.term:
        return f"the term {words.code(harm.term)} adds to the loss and trains nothing"
    named = naming.parameters(harm.starved) if harm.are_parameters else words.listed_code(harm.starved, 1)
    if harm.is_partial:
        return (
            f"{named} {words.agreeing(harm.starved, 'learns', 'learn')} nothing from what is done with them"
        )
    return f"no gradient reaches {named}"
