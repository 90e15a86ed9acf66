"""Finds gradients that one optimizer's loss leaves on another's parameters, and that are then applied."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from gradviz.model.records import Leaf, OptimizerRecord
from gradviz.model.steps import Clearing, Descent, Stepping, StepSummary

MAX_PASSES = 64


class Leftover(NamedTuple):
    """`step` applies what the pass `left` put on `leaves` for `owner`, besides its `own` passes."""

    step: Stepping
    leaves: set[Leaf]
    left: Descent
    owner: Stepping
    own: list[Descent]


@dataclass(slots=True)
class _Pass:
    """Its gradient is still on the `waiting` leaves. `taken_by` are the steps that have applied the rest.

    It `is_over` once a new pass has followed one of those.
    """

    descent: Descent
    waiting: set[Leaf]
    taken_by: list[Stepping] = field(default_factory=list)
    is_over: bool = False


class Leftovers:
    def __init__(self) -> None:
        self._passes: deque[_Pass] = deque(maxlen=MAX_PASSES)
        self._only: OptimizerRecord | None = None
        self._has_several = False

    def follow(self, summary: StepSummary) -> list[Leftover]:
        found = []
        if summary.is_light:
            self._passes.clear()
            return []
        for event in summary.events if self._takes_turns(summary) else ():
            if isinstance(event, Descent):
                for each in self._passes:
                    each.is_over = bool(each.taken_by)
                self._passes.append(_Pass(event, set(event.leaves)))
                continue
            if isinstance(event, Stepping) and (leftover := self._judge(event)):
                found.append(leftover)
            self._remove(event)
        return found

    def _takes_turns(self, summary: StepSummary) -> bool:
        for event in () if self._has_several else summary.events:
            if type(event) is Stepping and event.optimizer is not self._only:
                self._has_several, self._only = self._only is not None, event.optimizer
        return self._has_several

    def _remove(self, event: Clearing | Stepping) -> None:
        for each in list(self._passes):
            if not each.waiting.isdisjoint(event.leaves):
                each.waiting.difference_update(event.leaves)
                each.taken_by += [event] if isinstance(event, Stepping) else []
                if not each.waiting:
                    self._passes.remove(each)

    def _judge(self, step: Stepping) -> Leftover | None:
        applied = [each for each in self._passes if not each.waiting.isdisjoint(step.leaves)]
        own = [each.descent for each in applied if not each.taken_by]
        for each in applied if own and step.optimizer else ():
            owners = {taker.optimizer for taker in each.taken_by} - {step.optimizer}
            # A trunk adds up the losses of several heads, and one loss may serve a slow and a fast optimizer.
            is_shared = any(leaf.optimizer not in {None, step.optimizer, *owners} for leaf in own[-1].leaves)
            if (
                each.is_over
                and owners
                and not is_shared
                and not any(each.descent.site.is_like(other.site) for other in own)
            ):
                return Leftover(
                    step, each.waiting.intersection(step.leaves), each.descent, each.taken_by[0], own
                )
        return None
