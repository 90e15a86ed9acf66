"""Follows what each optimizer descends, from step to step."""

import math
from collections import deque
from collections.abc import Callable, Hashable, Set
from dataclasses import dataclass, field

from gradviz.analysis import lineage
from gradviz.model.facts import BackwardPass, End, Fact, LossCall, Update
from gradviz.model.operators import Trait
from gradviz.model.records import Leaf, Site, Value
from gradviz.model.steps import Clearing, Descent, Detail, Stepping, StepSummary
from gradviz.model.training import Objective, Outlier, Review, Spike

MAX_OBJECTIVES = 8
MAX_LOSSES = 512
MAX_WAITING = 256
MAX_SPIKES = 8
MAX_MOVES = 32
SPIKE = 5
REVIEW_EVERY = 256
MIN_PASSES = 8
"""Fewer need not be training."""
_BY_HAND = (
    "An optimizer got its gradients by hand, as with master weights. Its loss was followed, but not whether "
    "those gradients were stale or cut, or its updates reached the model."
)


@dataclass(slots=True, eq=False)
class _Waiting:
    """A pass whose gradients are still on its leaves, but for those that are `gone`."""

    descent: Descent
    gone: list[Set[Leaf]] = field(default_factory=list)


@dataclass(slots=True)
class _Following:
    objective: Objective
    stride: int = 1
    level: float = 0.0


class Objectives:
    """`on_step` is told of each objective's step, and `on_review` how training has gone."""

    facts = (StepSummary, BackwardPass, Outlier, Update, LossCall, End)

    def __init__(
        self, on_step: Callable[[Objective, Stepping, int], None], on_review: Callable[[Review], None]
    ) -> None:
        self._on_step, self._on_review = on_step, on_review
        self._following: dict[Hashable, _Following] = {}
        self._waiting: deque[_Waiting] = deque(maxlen=MAX_WAITING)
        self._roots: dict[Site, Value] = {}
        self._classes: dict[Site, int] = {}
        self._outlier: Outlier | None = None
        self._moves: dict[Hashable, float] = {}
        self._next_review = 32
        self._asked: Descent | None = None
        self._passes = 0

    def all(self) -> list[Objective]:
        """In the order first seen."""
        return [each.objective for each in list(self._following.values())]

    @property
    def is_unlinked(self) -> bool:
        """Whether many losses went backward, and no update could be linked to any."""
        return self._passes >= MIN_PASSES and not self._following

    def blind_spots(self) -> list[str]:
        return [_BY_HAND] if any(each.is_by_hand for each in self.all()) else []

    def observe(self, fact: Fact) -> None:
        if type(fact) is StepSummary:
            self._follow(fact)
        elif isinstance(fact, BackwardPass):
            self._outlier = fact.outlier or self._outlier
            if is_asked := fact.trains and not fact.accumulates:
                self._asked = Descent(fact.site, fact.loss, None, frozenset())
            # One that leaves no gradient, as when hooks take them, is in no summary.
            self._passes += fact.trains and not fact.gradients and fact.loss is not None
            if fact.detail >= Detail.GRAPH and (fact.accumulates or is_asked) and fact.loss is not None:
                if len(self._roots) >= MAX_WAITING:
                    self._roots.clear()
                self._roots.setdefault(fact.site, fact.roots[0])
        elif isinstance(fact, Outlier):
            self._outlier = fact
        elif isinstance(fact, Update):
            measured = [use for use in fact.leaves if use.ratio is not None and use.has_gradient]
            if measured:
                self._moves[fact.optimizer] = max(measured, key=lambda use: use.leaf.size).ratio or 0
        elif isinstance(fact, LossCall) and fact.reduction == "mean" and len(self._classes) < MAX_WAITING:
            op, shape = fact.value.op, fact.prediction.value.shape
            if op.has(Trait.BINARY_LOSS) or (op.has(Trait.CLASS_LOSS) and shape):
                self._classes[fact.value.site] = 2 if op.has(Trait.BINARY_LOSS) else shape[fact.class_axis]
        elif isinstance(fact, End):
            self._on_review(Review(self.all(), fact.steps, is_final=True))

    def _follow(self, summary: StepSummary) -> None:
        waiting = self._waiting
        for event in summary.events:
            if type(event) is Descent:
                waiting.append(_Waiting(event))
                if self._passes < MIN_PASSES and event.loss is not None:
                    self._passes += any(leaf.is_parameter for leaf in event.leaves)
            elif waiting or self._asked:
                if type(event) is Stepping and event.leaves:
                    self._apply(event, summary.step)
                self._remove(event)
        self._outlier = None
        if self._moves:
            self._moves.clear()
        if summary.step + 1 >= self._next_review:
            self._next_review += min(self._next_review, REVIEW_EVERY * (1 + summary.step // 8192))
            self._on_review(Review(self.all(), summary.step + 1, is_final=False))

    def _remove(self, event: Clearing | Stepping | Descent) -> None:
        left = [each for each in self._waiting if not each.descent.leaves <= event.leaves]
        self._waiting.clear()
        for each in left:
            if not each.descent.leaves.isdisjoint(event.leaves):
                each.gone.append(event.leaves)
            if len(each.gone) < 4 and sum(map(len, each.gone)) < len(each.descent.leaves):
                self._waiting.append(each)

    def _apply(self, stepping: Stepping, step: int) -> None:
        loss, last = 0.0, None
        for each in self._waiting:
            descent = each.descent
            shared = next((leaf for leaf in stepping.leaves if leaf in descent.leaves), None)
            if descent.loss is not None and shared and not any(shared in gone for gone in each.gone):
                loss, last = loss + descent.loss, descent
        is_by_hand = last is None and stepping.optimizer is not None
        if is_by_hand and (handed := self._take_unclaimed()):
            loss, last = sum(each.loss or 0.0 for each in handed), handed[-1]
        self._asked = None
        if last is not None:
            following = self._following.get(stepping.optimizer) or self._begin(stepping, last)
            following.objective.is_by_hand |= is_by_hand
            self._add(following, stepping, step, loss)
            self._on_step(following.objective, stepping, step)

    def _take_unclaimed(self) -> list[Descent]:
        """The passes for parameters that no optimizer has, as when it has master copies of them."""
        unclaimed = [each for each in self._waiting if _is_unclaimed(each.descent)]
        for each in unclaimed:
            self._waiting.remove(each)
        return [each.descent for each in unclaimed] or [*filter(None, [self._asked])]

    def _begin(self, stepping: Stepping, descent: Descent) -> _Following:
        """An optimizer that replaces another at the same line carries its objective on."""
        for key, known in self._following.items():
            objective = known.objective
            if objective.site.is_like(stepping.site) and objective.leaves == stepping.leaves:
                objective.optimizer = stepping.optimizer
                self._following = {
                    stepping.optimizer if k is key else k: v for k, v in self._following.items()
                }
                return known
        if len(self._following) >= MAX_OBJECTIVES:  # as in a search over many models: keep both ends
            del self._following[list(self._following)[MAX_OBJECTIVES // 2]]
        objective = Objective(stepping.optimizer, stepping.site, descent.site, stepping.leaves)
        if root := self._roots.get(descent.site):
            objective.root = root = _unscaled(root)
            objective.chance = self._classes.get(root.site) if root.op.is_loss else _classes_behind(root)
        self._following[stepping.optimizer] = following = _Following(objective)
        return following

    def _add(self, following: _Following, stepping: Stepping, step: int, loss: float) -> None:
        objective = following.objective
        objective.latest, objective.is_finite, objective.leaves = loss, math.isfinite(loss), stepping.leaves
        if self._moves and (move := self._moves.get(stepping.optimizer)) is not None:
            if len(objective.moves) >= MAX_MOVES:
                del objective.moves[min(list(objective.moves)[4:-4], key=objective.moves.__getitem__)]
            objective.moves[step] = move
        if not objective.is_finite:
            return
        objective.zero_since = (
            None if loss else step if objective.zero_since is None else objective.zero_since
        )
        if objective.losses and (loss > objective.losses[0] > 0 or objective.spikes):
            self._note_spike(following, step, loss)
        following.level = 0.7 * following.level + 0.3 * abs(loss) if objective.losses else abs(loss)
        if objective.count % following.stride == 0:
            objective.sampled.append(step)
            objective.losses.append(loss)
            objective.rates.append(stepping.highest_rate)
            if len(objective.losses) >= MAX_LOSSES:
                following.stride *= 2
                objective.sampled, objective.losses = objective.sampled[::2], objective.losses[::2]
                objective.rates = objective.rates[::2]
        objective.count += 1

    def _note_spike(self, following: _Following, step: int, loss: float) -> None:
        spikes, first = following.objective.spikes, following.objective.losses[0]
        if spikes and not spikes[-1].is_over:
            if loss > spikes[-1].peak:
                spikes[-1].peak, spikes[-1].peak_step = loss, step
            spikes[-1].is_over = loss < max(2 * spikes[-1].level, first / 4)
        elif loss > SPIKE * following.level > 0 and loss > 2 * first:
            if len(spikes) >= MAX_SPIKES:
                spikes.remove(min(spikes, key=lambda each: each.peak))
            spikes.append(Spike(step, following.level, loss, self._outlier, peak_step=step))


def _is_unclaimed(descent: Descent) -> bool:
    parameters = [leaf for leaf in descent.leaves if leaf.is_parameter]
    return descent.loss is not None and bool(parameters) and not any(leaf.optimizer for leaf in parameters)


def _classes_behind(root: Value) -> int | None:
    """Of a loss that is written out, such as one with smoothed labels."""
    near = lineage.nearest(16, [root])
    return next(
        (each.shape[1] for each in near if each.op.has(Trait.LOG_SOFTMAX) and len(each.shape) == 2), None
    )


def _unscaled(root: Value) -> Value:
    """The loss before it was divided among micro-batches, or scaled for half precision."""
    for _ in range(2):
        sources = [each for each in root.inputs if each.requires_grad]
        if root.op.has(Trait.PRODUCT) and len(sources) == 1 and lineage.is_scalar(sources[0]):
            root = sources[0]
    return root
