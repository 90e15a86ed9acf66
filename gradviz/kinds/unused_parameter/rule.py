from collections.abc import Callable, Hashable, Set
from functools import partial

from gradviz.analysis import naming, words
from gradviz.analysis.rewrites.offer import offers
from gradviz.kinds.base import Rule
from gradviz.kinds.unused_parameter import causes, fixes
from gradviz.kinds.unused_parameter.causes import Unused, Why
from gradviz.model.facts import BackwardPass, Fact, Update
from gradviz.model.findings import Finding
from gradviz.model.records import Leaf, OptimizerRecord
from gradviz.model.steps import Glance
from gradviz.model.training import ReductionUnfinished, Review
from gradviz.report import Report, Symptom, raised

MIN_STEPS = 3
MIN_ABSENCE = 24
MAX_OPTIMIZERS = 8
MAX_EXPLAINED = 16

_LABELS = {
    Why.THROWN_AWAY: "this result is thrown away",
    Why.NEVER_MENTIONED: "built here, and never called",
    Why.CUT: "only its values go on from here",
}


class UnusedParameter(Rule):
    """A trainable parameter of the model in training never reaches a loss.

    It is a warning when the source shows why: the layer is built and nothing calls it, or its result is
    thrown away. The culprit is its construction, or that call. With `DistributedDataParallel` the second
    step raises, and the finding gives the names that the message leaves out.

    Anything else that an optimizer holds and no loss has reached gets one note when the trace ends: an
    expert or a task's head may be waiting its turn, and a library's model may have spare parts. So does a
    layer that got gradients, and then none for the last 24 steps or more.
    """

    kind = "unused-parameter"
    order = 111
    facts = (BackwardPass, Glance, Update, Review, ReductionUnfinished)
    error_texts = ("Expected to have finished reduction in the prior iteration before starting a new one",)

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self._reached: set[Leaf] = set()
        self._present: Set[Leaf] = set()
        self._gone: dict[Leaf, BackwardPass] = {}
        self._returned: set[Leaf] = set()
        self._updates: dict[OptimizerRecord, tuple[Update, BackwardPass]] = {}
        self._backward: BackwardPass | None = None

    def observe(self, fact: Fact) -> None:
        if isinstance(fact, BackwardPass):
            self._note_pass(fact)
        elif isinstance(fact, Glance):
            self._reached.update(fact.gradients)
            self._returned.update([leaf for leaf in fact.gradients if self._gone.pop(leaf, None)])
        elif isinstance(fact, Update) and fact.optimizer and self._backward:
            self._updates.pop(fact.optimizer, None)
            self._updates[fact.optimizer] = fact, self._backward
            if len(self._updates) > MAX_OPTIMIZERS:
                del self._updates[next(iter(self._updates))]
        elif isinstance(fact, ReductionUnfinished):
            self._updates.clear()
            self.add(fact.site, partial(self._unfinished, fact), explains=raised(fact.site, fact.error))
        elif isinstance(fact, Review) and (fact.is_final or fact.steps <= 64):
            self._review(fact)

    def _note_pass(self, backward: BackwardPass) -> None:
        """A pass that is not reported reaches the same leaves as the last that was."""
        leaves = backward.gradients.keys()
        if leaves and not backward.nested:
            self._backward = backward
        if leaves and leaves != self._present:
            if len(self._reached) > 4 * len(leaves) + 1024:
                self._reached = {leaf for leaf in self._reached if leaf.alive() is not None}
                self._gone = {leaf: at for leaf, at in self._gone.items() if leaf in self._reached}
                self._returned &= self._reached
            self._reached.update(leaves)
            self._returned.update([leaf for leaf in leaves if self._gone.pop(leaf, None)])
            self._gone |= {
                leaf: backward for leaf in self._present - leaves - self._returned if leaf.optimizer
            }
            self._present = leaves

    def _review(self, review: Review) -> None:
        found: dict[Hashable, Callable[[], Finding]] = {}
        leaves_of: dict[Hashable, list[Leaf]] = {}
        for optimizer, (update, backward) in self._updates.items():
            held = [use for use in update.leaves if not use.is_frozen]
            if optimizer.steps < MIN_STEPS or not any(use.leaf in self._reached for use in held):
                continue
            idle = [use.leaf for use in held if not use.has_gradient and use.leaf not in self._reached]
            groups = self._explained([leaf for leaf in idle if not leaf.rewritten], backward, optimizer)
            sure = [each for each in groups if each.why in (Why.THROWN_AWAY, Why.NEVER_MENTIONED)]
            for each in causes.merged(sure):
                found[each.path], leaves_of[each.path] = partial(self._unused, each, update), each.leaves
            if review.is_final and (rest := [each for each in groups if each not in sure]):
                found[Why], leaves_of[Why] = partial(self._waiting, rest, update), idle
            if review.is_final and (lost := self._lost(update, review.steps)):
                since = self._gone[lost[0]]
                if groups := self._explained(lost, since, optimizer):
                    found[optimizer], leaves_of[optimizer] = partial(self._cut_off, groups, since), lost
        self.restate(found)
        for cause, leaves in leaves_of.items():
            self.yield_to(cause, Symptom.NO_GRADIENT.of(leaves) | Symptom.NO_STEPS.of(leaves))

    def _lost(self, update: Update, steps: int) -> list[Leaf]:
        """The leaves that have long been left out, while their optimizer went on."""
        gone = ((use.leaf, self._gone.get(use.leaf)) for use in update.leaves if not use.is_frozen)
        return [leaf for leaf, at in gone if at and at.step <= min(update.step, steps - MIN_ABSENCE)]

    def _explained(
        self, leaves: list[Leaf], backward: BackwardPass, optimizer: OptimizerRecord
    ) -> list[Unused]:
        groups = list(causes.by_attribute(leaves, self._reached - set(leaves)).items()) if leaves else []
        nearby = naming.documents_near(backward.site, optimizer.documents) if groups else []
        return [causes.explain(path, own, backward, nearby) for path, own in groups[:MAX_EXPLAINED]]

    def _unused(self, unused: Unused, update: Update) -> Finding:
        is_thrown, size = unused.why is Why.THROWN_AWAY, sum(leaf.size for leaf in unused.leaves)
        return self.finding(
            "warning",
            f"{words.code(unused.path)} is trainable, and never reaches the loss",
            (unused.end if is_thrown else unused.built) or update.site,
            label=_LABELS[unused.why],
            names=[unused.path, *naming.leaf_names(unused.leaves)],
            related=[naming.mention(unused.built if is_thrown else None, "created", "built here")],
            notes=[f"its {words.counted(size, 'value')} got no gradient in any step"],
            help=[
                "use the result: the call changes nothing in place"
                if is_thrown
                else "call it in `forward`, or remove it"
            ],
            fixes=partial(offers, partial(fixes.keep_result, unused)),
        )

    def _waiting(self, groups: list[Unused], update: Update) -> Finding:
        paths, first = [each.path for each in groups], groups[0]
        return self.finding(
            "note",
            f"{words.listed_code(paths)} got no gradient in this trace",
            first.end or first.built or update.site,
            label="reaches no loss" if first.end else "built here" if first.built else "has nothing for it",
            names=paths,
            help=["that is fine for a part that waits its turn, or that this task does not need"],
        )

    def _cut_off(self, groups: list[Unused], since: BackwardPass) -> Finding:
        paths, first = [each.path for each in groups], groups[0]
        return self.finding(
            "note",
            f"{words.listed_code(paths)} stopped getting gradients in step {since.step}",
            first.end or since.site,
            label=_LABELS.get(first.why, "no longer reaches it"),
            step=since.step,
            names=paths,
            help=["if that is meant, `requires_grad_(False)` says so and saves the work"],
        )

    def _unfinished(self, fact: ReductionUnfinished) -> Finding:
        nearby, waiting = naming.documents_near(fact.site, fact.documents), set(fact.leaves)
        groups = causes.by_attribute(fact.leaves, (leaf for leaf in fact.trained if leaf not in waiting))
        unused = [
            causes.explain(*each, self._backward, nearby) for each in list(groups.items())[:MAX_EXPLAINED]
        ]
        first = unused[0] if unused else None
        culprit = first and ((first.why is not Why.UNKNOWN and first.end) or first.built)
        return self.finding(
            "error",
            f"`DistributedDataParallel` waits for {words.listed_code(groups) or 'a parameter'}, "
            "which the loss does not reach",
            culprit or fact.site,
            label=_LABELS.get(first.why, "built here") if first and culprit else "raised",
            step=self._backward.step if self._backward else 0,
            names=[*groups, *naming.leaf_names(fact.leaves)],
            related=[naming.mention(fact.site if culprit else None, "raised", "raised, in the next step")],
            help=[
                "use it or freeze it; pass `find_unused_parameters=True` only if it takes part in some steps"
            ],
            fixes=partial(
                offers, *([partial(fixes.keep_result, first), partial(fixes.freeze, unused)] if first else [])
            ),
        )
