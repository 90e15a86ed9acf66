import math
from dataclasses import dataclass
from functools import partial

from gradviz.analysis import naming, rates, words
from gradviz.analysis.drawing import Drawing
from gradviz.analysis.health import subject
from gradviz.kinds.base import Rule
from gradviz.kinds.zero_gradient import causes
from gradviz.kinds.zero_gradient.fixes import for_source
from gradviz.model.facts import BackwardPass, End, Fact
from gradviz.model.findings import Finding
from gradviz.model.operators import Trait
from gradviz.model.records import Leaf, Site, Value
from gradviz.model.steps import Detail, Glance
from gradviz.model.training import Objective, Review
from gradviz.report import Report, Symptom

# Steps in a row, while running and at the end. Zero-initialised layers take a few steps to wake up.
FROM_THE_START = (6, 3)
AFTER_LEARNING = (24, 5)
CONVERGED = 1e-4
MIN_ZERO_STEPS = 8


@dataclass(slots=True)
class _Streak:
    """A run of steps in which a leaf's gradient was zero throughout."""

    first_step: int
    last_step: int
    from_the_start: bool
    steps: int = 1
    examined: bool = False
    source: Value | None = None
    backward: BackwardPass | None = None


class ZeroGradient(Rule):
    """One operation turns the whole gradient to zero, so the parameters before it never learn.

    The graph is intact, but a derivative on it is 0 for every element, step after step: `round` and
    `sign`, a ReLU or clamp whose inputs all lie in the flat part, a saturated `tanh`, a softmax over an
    axis of size 1, a mask of zeros. Zeros that go away, as with zero-initialised adapters, and terms of
    the loss that are satisfied, are not reported.

    The culprit is that operation. A loss that becomes exactly 0 and stays so gets a note.
    """

    kind = "zero-gradient"
    order = 90
    facts = (BackwardPass, Glance, Review, End)

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self._streaks: dict[Leaf, _Streak] = {}
        self._drowned: dict[Leaf, Value] = {}
        self._learned: set[Leaf] = set()
        self._reported: set[Site] = set()

    def needs(self) -> Detail:
        is_due = any(streak.steps >= 2 and not streak.examined for streak in self._streaks.values())
        return Detail.GRAPH if is_due else Detail.SUMMARY

    def observe(self, fact: Fact) -> None:
        if isinstance(fact, Review):
            idle = (
                each for each in fact.objectives if each.is_finite and each.leaves <= self._streaks.keys()
            )
            spent = (each for each in idle if _has_ended_at_zero(each) and not self._reported)
            self.restate({each: partial(self._zero_loss, each) for each in spent})
            return
        if isinstance(fact, Glance):
            for leaf in [
                leaf for leaf in self._streaks if fact.gradients.get(leaf) and leaf not in self._drowned
            ]:
                del self._streaks[leaf]
        elif isinstance(fact, BackwardPass):
            if not fact.gradients or not math.isfinite(sum(fact.gradients.values())):
                return
            self._follow(fact)
            if fact.detail >= Detail.GRAPH and self._streaks:
                self._examine(fact)
        if self._streaks or self._reported:
            self._review(isinstance(fact, End))

    def _follow(self, backward: BackwardPass) -> None:
        if backward.detail >= Detail.GRAPH:
            self._learned = {leaf for leaf in self._learned if leaf.alive() is not None}
            self._streaks = {leaf: run for leaf, run in self._streaks.items() if leaf.alive() is not None}
        if backward.nodes:
            self._drowned = causes.behind_constants(backward)
        for leaf, norm in backward.gradients.items():
            if norm and leaf not in self._drowned:
                self._learned.add(leaf)
                self._streaks.pop(leaf, None)
            elif (streak := self._streaks.get(leaf)) is None:
                self._streaks[leaf] = _Streak(backward.step, backward.step, leaf not in self._learned)
            elif streak.last_step != backward.step:
                streak.steps, streak.last_step = streak.steps + 1, backward.step

    def _examine(self, backward: BackwardPass) -> None:
        found = causes.zero_sources(backward)
        for node in backward.nodes:
            if node.leaf is not None and (streak := self._streaks.get(node.leaf)) is not None:
                streak.examined = streak.steps >= 2
                source = self._drowned.get(node.leaf) or found.get(node)
                converged = not streak.from_the_start and abs(backward.loss or 0.0) < CONVERGED
                streak.source, streak.backward = (None, None) if converged else (source, backward)

    def _review(self, at_end: bool) -> None:
        groups: dict[Site, dict[Leaf, _Streak]] = {}
        for leaf, streak in self._streaks.items():
            if streak.source is not None and (leaf.is_parameter or leaf.optimizer or not self._learned):
                needed = (FROM_THE_START if streak.from_the_start else AFTER_LEARNING)[at_end]
                if streak.steps >= needed or (at_end and streak.source.op.has(Trait.STEP)):
                    groups.setdefault(streak.source.site, {})[leaf] = streak
        for site in self._reported - groups.keys():
            self.retract(site)
        self._reported = set(groups)
        for site, group in groups.items():
            count, harm = max(each.steps for each in group.values()), Symptom.NO_GRADIENT.of(group)
            self.add(site, partial(self._finding, group), count, harm)
            learned = [leaf for leaf, streak in group.items() if not streak.from_the_start]
            ruined = Symptom.BAD_STEPS.of(learned) | Symptom.BLOWN_UP.of(learned)
            self.yield_to(site, Symptom.WRONG_LOSS.of(group) | ruined)

    def _zero_loss(self, objective: Objective) -> Finding:
        return self.finding(
            "note",
            f"{subject(objective)} has been exactly 0 since step {objective.zero_since}",
            objective.root or objective.descent,
            label="leaves nothing to learn from",
            step=objective.zero_since,
            help=["unless the task is solved, check that the target is not the prediction, or masked out"],
        )

    def _finding(self, group: dict[Leaf, _Streak]) -> Finding:
        streak = next(iter(group.values()))
        source, backward = streak.source, streak.backward
        assert source is not None and backward is not None
        starved = naming.leaf_names(sorted(group, key=lambda leaf: leaf.order))
        cause, op = causes.flatness(source), words.code(source.op.name)
        why = cause.why.format(op=op, shape=words.shape(source.inputs[0].shape if source.inputs else ()))
        since = "every step" if streak.from_the_start else f"every step since step {streak.first_step}"
        rate = rates.in_use(group)
        drawing = Drawing(backward, [source])
        leaves = [node for node in backward.nodes if node.leaf in group]
        return self.finding(
            "warning",
            f"{naming.quoted(source)} turns the whole gradient of {naming.parameters(starved)} to zero",
            source,
            label=f"a gradient arrives at {op}, and none leaves",
            step=streak.first_step,
            names=[*naming.one_per_layer(starved)[:6], naming.name_of(source), *starved],
            notes=[why, f"the gradient was 0 in {since}", None if streak.from_the_start else rate],
            help=[cause.advice],
            fixes=partial(for_source, cause, source, starved),
            **drawing.showing([source], [*leaves[:2], *source.inputs[:1], source, *backward.roots]),
        )


def _has_ended_at_zero(objective: Objective) -> bool:
    return objective.zero_since is not None and objective.sampled[-1] - objective.zero_since >= MIN_ZERO_STEPS
