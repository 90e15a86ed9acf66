from collections import Counter, deque
from collections.abc import Hashable
from functools import partial

from gradviz.analysis import naming, words
from gradviz.analysis.drawing import Drawing
from gradviz.kinds.base import Rule
from gradviz.kinds.stale_gradient import fixes
from gradviz.kinds.stale_gradient.leftovers import Leftover, Leftovers
from gradviz.model.facts import BackwardPass, End, Fact, LeafUpdate, Update
from gradviz.model.findings import Finding
from gradviz.model.records import Site
from gradviz.model.steps import StepSummary
from gradviz.report import Report, Symptom

MIN_LEFTOVERS = 2


class StaleGradient(Rule):
    """A step uses gradients that an earlier step already used, or that another optimizer's loss left.

    Backward adds to `.grad`; it does not replace it. Unless the gradients are cleared between one step
    and the next backward, each step applies the sum of all the gradients so far. Adding up several
    backward passes before one step is gradient accumulation, and is healthy.

    Where optimizers take turns, one's loss also leaves gradients on the other's parameters, as a
    generator's does on the discriminator. They must be cleared before that optimizer's own backward;
    clearing them right after its step is too early.

    The culprit is the step.
    """

    kind = "stale-gradient"
    order = 105
    facts = (BackwardPass, Update, StepSummary, End)

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self._backward: BackwardPass | None = None
        self._passes: deque[Site] = deque(maxlen=64)
        self._counted: tuple[object, int] | None = None
        self._leftovers = Leftovers()
        self._left: Counter[Hashable] = Counter()
        self._first: dict[Hashable, int] = {}
        self._first_at: dict[Site, Hashable] = {}
        self._blamed: dict[Hashable, Site] = {}

    def observe(self, fact: Fact) -> None:
        if isinstance(fact, StepSummary):
            for leftover in self._leftovers.follow(fact):
                self._note_leftover(leftover, fact.step)
        elif isinstance(fact, End):
            for cause in list(self._blamed):
                self._is_symptom(cause)
        elif isinstance(fact, BackwardPass) and fact.accumulates and not fact.nested:
            if self._backward is not None and self._backward.turn != fact.turn:  # by a step not reported
                self._passes.clear()
            self._backward = fact
            self._passes.append(fact.site)
        elif isinstance(fact, Update):
            stale = [use for use in fact.leaves if use.reused_from is not None]
            latest = self._backward.gradients if self._backward and self._passes else None
            if latest is not None and not any(use.leaf in latest for use in fact.leaves):
                stale = []  # it steps a model that is no longer in use, so the fault is in what it holds
            if stale:
                self._note_stale(fact, stale)
            self._passes.clear()

    def _note_stale(self, update: Update, stale: list[LeafUpdate]) -> None:
        """A step that goes leaf by leaf, by hand or with an optimizer for each, counts once."""
        cause = self._first_at.setdefault(update.site, update.optimizer)
        self._blamed.setdefault(update.optimizer, update.site)
        if self._counted != (cause, update.step):
            self._counted = cause, update.step
            if not self._is_symptom(cause):
                harm = None if self.has(cause) else Symptom.BAD_STEPS.of(use.leaf for use in stale)
                self.add(cause, lambda: self._finding(update, stale), explains=harm)

    def _is_symptom(self, cause: Hashable) -> bool:
        """A step of the wrong optimizer finds old gradients, before the right one is seen to be idle."""
        if is_symptom := self.is_explained(Symptom.WRONG_STEP.of([self._blamed[cause]])):
            self.retract(cause)
        return is_symptom

    def _note_leftover(self, leftover: Leftover, step: int) -> None:
        """An optimizer whose gradients are never cleared has that as its one cause."""
        cause = Leftover, leftover.step.site
        self._left[cause] += 1
        self._first.setdefault(cause, step)
        if leftover.step.optimizer in self._blamed:
            self.retract(cause)
        elif self._left[cause] >= MIN_LEFTOVERS:
            self.add(cause, partial(self._leftover, leftover, self._first[cause]), self._left[cause])

    def _leftover(self, leftover: Leftover, first_step: int) -> Finding:
        step, owner = (naming.quoted_call(each.site, "the step") for each in (leftover.step, leftover.owner))
        leaves = naming.leaf_names(sorted(leftover.leaves, key=lambda leaf: leaf.order))
        return self.finding(
            "warning",
            f"{step} also applies gradients that the loss for {owner} left behind",
            leftover.step.site,
            label="applies both",
            step=first_step,
            names=[leftover.step.optimizer and leftover.step.optimizer.name, *naming.one_per_layer(leaves)],
            related=[
                naming.mention(
                    leftover.left.site, "left", f"is for {owner}, and reaches these parameters too"
                ),
                naming.mention(leftover.own[0].site, "backward", "adds to what was left"),
            ],
            notes=[f"nothing cleared the gradient of {naming.parameters(leaves)} between the two"],
            help=[
                "clear them just before this optimizer's own backward; each then descends its own loss alone"
            ],
            fixes=partial(fixes.for_leftover, leftover),
        )

    def _finding(self, update: Update, stale: list[LeafUpdate]) -> Finding:
        backward = self._backward
        optimizer = update.optimizer and update.optimizer.name
        leaves = naming.leaf_names(use.leaf for use in stale)
        others = sum(use.has_gradient for use in update.leaves) - len(stale)
        clear = f"{optimizer or 'optimizer'}.zero_grad()" if update.optimizer else ".grad.zero_()"
        cleared = f"the gradients of {words.counted(others, 'other parameter')} were cleared"
        drawing, reused = Drawing(backward), {use.leaf for use in stale}
        values = [node for node in backward.nodes if node.leaf in reused] if backward else []
        adds = backward and naming.mention(backward.site, "backward", "adds to the old gradients")
        return self.finding(
            "error",
            f"{naming.quoted_call(update.site, 'the step')} uses gradients that step "
            f"{min(stale[0].reused_from or 0, update.step - 1)} already used",
            update.site,
            label="applies the old gradients again",
            step=update.step,
            names=[optimizer, *naming.one_per_layer(leaves)],
            related=[adds],
            notes=[
                f"nothing cleared the gradient of {naming.parameters(leaves)} since then, "
                "and backward adds to what is there",
                cleared if others else None,
            ],
            help=[
                f"call {words.code(clear)} once for each step; each step then follows its own batch, "
                "not the sum of all before it"
            ],
            fixes=partial(fixes.for_reuse, update, list(self._passes)),
            **drawing.showing(values, [*values[:4], *(backward.roots if backward else ())]),
        )
