from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from functools import lru_cache, partial

from msgspec.structs import replace

from gradviz.analysis import naming, words
from gradviz.analysis.rewrites.offer import offers
from gradviz.kinds.base import Rule
from gradviz.kinds.dropped_gradient import clipping, fixes
from gradviz.kinds.dropped_gradient.causes import Accumulation, Drop
from gradviz.model.facts import BackwardPass, End, Fact
from gradviz.model.findings import Finding
from gradviz.model.steps import Clearing, Descent, Detail, Stepping, StepSummary
from gradviz.report import Report, Symptom
from gradviz.source.syntax import location

MIN_STEPS = 3
MIN_SHARE = 2 / 3
CONCLUSIVE_STEPS = 16
MIN_SCALE = 2


@dataclass(slots=True)
class _Habit:
    """How many steps lost something to one line, of those taken at the line `taker` from the `first` on."""

    drop: Drop
    step: int
    taker: Hashable
    first: int
    last: int = -1
    count: int = 0


class DroppedGradient(Rule):
    """Gradients are cleared on their way to a step, which then gets only part of them.

    To accumulate over several batches or losses, clear the gradients once for each step. A `zero_grad()`
    that runs between two backward passes throws the first away. Nothing is raised and the loss may still
    fall, but the model learns from the last pass alone. If the step gets nothing at all, the kind is
    `not-updated`.

    It is reported when it happens in at least three steps, and in two of three from the first on; or in
    both steps of a trace that has only two. A batch that is skipped now and then does not count. Nor does
    a pass that had another use: one whose gradients the program read or kept, that trains another model or
    an input, that has hooks, or that runs in eval mode.

    Under a `GradScaler`, gradients are tens of thousands of times too large until `unscale_`. Clipping them
    before that, and then unscaling, leaves next to nothing.

    The culprit is the line that clears or clips.
    """

    kind = "dropped-gradient"
    order = 85
    facts = (StepSummary, BackwardPass, End)

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self._accumulation = Accumulation()
        self._steps: Counter[Hashable] = Counter()
        self._habits: dict[Hashable, _Habit] = {}
        self._takers: set[Hashable] = set()
        self._openers: set[Hashable] = set()
        self._scaled: BackwardPass | None = None
        self._line_of = lru_cache(maxsize=256)(location)

    def needs(self) -> Detail:
        """So that a light trace does not rest before a habit is certain."""
        is_open = any(habit.count < CONCLUSIVE_STEPS for habit in self._habits.values())
        return Detail.GRADIENTS if is_open else Detail.SUMMARY

    def observe(self, fact: Fact) -> None:
        if isinstance(fact, StepSummary):
            for event in () if fact.is_light else fact.events:
                if isinstance(event, Descent):
                    self._accumulation.descend(event)
                    self._takers.clear()
                elif isinstance(event, Stepping):
                    self._note_step(event, fact.step)
                elif self._accumulation.clear(event):
                    self._note_opener(event)
        elif isinstance(fact, BackwardPass):
            self._accumulation.note_pass(fact)
            if self._scaled and (early := clipping.between(self._scaled, fact)):
                self.add(self._line_of(early.site), partial(self._clipped, early))
                self.explain(self._line_of(early.site), Symptom.NO_STEPS.of(fact.gradients))
            self._scaled = fact if fact.loss_scale > MIN_SCALE else None
        else:
            for cause, habit in self._habits.items():
                if 1 < habit.count == self._steps[habit.taker]:
                    self.add(cause, partial(self._finding, cause, habit), habit.count)

    def _note_opener(self, clearing: Clearing) -> None:
        """A line that has so far only done harm may turn out to be needed elsewhere."""
        if (cause := self._line_of(clearing.site)) not in self._openers:
            self._openers.add(cause)
            self.amend(cause, partial(replace, fixes=()))

    def _note_step(self, stepping: Stepping, step: int) -> None:
        taker = self._line_of(stepping.site)
        if taker not in self._takers:  # several optimizers on one line take one step
            self._takers.add(taker)
            self._steps[taker] += 1
        taken = self._steps[taker]
        for drop in self._accumulation.step(stepping):
            habit = self._habits.setdefault(
                self._line_of(drop.clearing.site), _Habit(drop, step, taker, taken)
            )
            if habit.taker == taker and habit.last < taken:
                habit.drop, habit.last, habit.count = drop, taken, habit.count + 1
        for cause, habit in list(self._habits.items()):
            if habit.taker != taker:
                continue
            if habit.count < min(MIN_SHARE * (taken - habit.first + 1), CONCLUSIVE_STEPS):
                del self._habits[cause]
                self.retract(cause)
            elif habit.count >= MIN_STEPS:
                self.add(cause, partial(self._finding, cause, habit), habit.count)

    def _clipped(self, early: clipping.EarlyClip) -> Finding:
        scale, leaves = early.scaled.loss_scale, naming.leaf_names(early.scaled.gradients)
        seen, true = words.rounded(early.norm), words.rounded(early.norm / scale)
        clip = naming.quoted_call(early.site, "this line")
        return self.finding(
            "warning",
            f"{clip} clips gradients that are still scaled by {scale:,.0f}",
            early.site,
            label="runs before `unscale_`",
            step=early.scaled.step,
            names=naming.one_per_layer(leaves),
            related=[naming.mention(early.step, "step", "gets what is left, divided by the scale")],
            notes=[f"it saw a norm of {seen}; the true one is {true}"],
            help=["call the scaler's `unscale_(optimizer)` first"],
            fixes=partial(offers, partial(clipping.unscale_first, early)),
        )

    def _finding(self, cause: Hashable, habit: _Habit) -> Finding:
        drop = habit.drop
        step, lost = naming.quoted_call(drop.step.site, "the step"), drop.lost[-1]
        leaves = naming.leaf_names(sorted(drop.leaves, key=lambda leaf: leaf.order))
        passes = words.counted(len(drop.lost), "backward pass")
        kept = None if drop.is_accumulation else drop.kept.site
        attempts = [fixes.move] if cause in self._openers else [fixes.remove, fixes.move]
        return self.finding(
            "warning",
            f"{naming.quoted_call(drop.clearing.site, 'this line')} throws away gradients "
            f"that {step} has not yet used",
            drop.clearing.site,
            label="runs between two backward passes of one step",
            step=habit.step,
            names=[drop.step.optimizer and drop.step.optimizer.name, *naming.one_per_layer(leaves)],
            related=[
                naming.mention(lost.site, "backward", "this one is lost" if kept else "only the last counts"),
                naming.mention(kept, "backward", "this one counts"),
                naming.mention(drop.step.site, "step", "applies what is left"),
            ],
            notes=[f"in one step, {naming.parameters(leaves)} lost the gradients of {passes}"],
            help=[
                f"clear once for each step: before the first {words.code('backward()')}, or after {step}; "
                "the step then follows the sum of all its passes"
            ],
            fixes=partial(offers, *(partial(attempt, drop) for attempt in attempts), most=1),
        )
