"""The short path for a step at rest that is like the last: one pass on the CPU, and one sound update."""

import math
from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import Any
from weakref import ref

from msgspec import Struct
from torch import Tensor
from torch.optim import Optimizer

from gradviz.capture.backward import PassLog
from gradviz.capture.clock import Clock
from gradviz.capture.compat.api import read_version
from gradviz.capture.light.gradients import GradientMarks
from gradviz.capture.light.habits import Habit
from gradviz.capture.measure import numbers
from gradviz.capture.nonfinite import ParameterCheck
from gradviz.capture.rests import Rests
from gradviz.capture.schedule import MAX_LOSS_GROWTH, Schedule, is_sampled_at_rest
from gradviz.capture.steps import Rounds, Summaries
from gradviz.model.records import Leaf, Site
from gradviz.model.steps import Descent, Stepping

MAX_NORM_GROWTH = 4


class _Model(Struct):
    """The step that is repeated. Its pass at `site` gave gradients to those parameters that are `reached`."""

    site: Site
    habit: Habit
    leaves: Set[Leaf]
    reached: list[Callable[[], Any]]
    idle: list[Callable[[], Any]]
    optimizer: int
    parameters: list[int]
    stepping: Stepping


@dataclass(eq=False)
class LightRepeats:
    """Each method that returns nothing has done nothing, and the long way goes on from there."""

    _clock: Clock
    _schedule: Schedule
    _rests: Rests
    _check: ParameterCheck
    _summaries: Summaries
    _rounds: Rounds
    _log: PassLog
    _marks: GradientMarks

    def __post_init__(self) -> None:
        self._model: _Model | None = None
        self._passes: list[tuple[Site, Habit, Set[Leaf]] | None] = []
        self._left: list[tuple[ref[Tensor], int]] | None = None
        self.stepping: Stepping | None = None

    def note_pass(self, site: Site, habit: Habit, leaves: Set[Leaf], is_plain: bool) -> None:
        self._model = None
        self._passes[1:] = [(site, habit, leaves) if is_plain and not self._passes else None]

    def note_step(self, optimizer: Optimizer, stepping: Stepping, is_plain: bool) -> None:
        passes = self._passes
        self.forget()
        if is_plain and len(passes) == 1 and passes[0] and self._schedule.takes.repeated_light_step:
            site, habit, leaves = passes[0]
            if stepping.leaves <= leaves:
                reached = [leaf.alive for leaf in leaves]
                idle = [leaf.alive for leaf in self._marks.watched if leaf not in leaves]
                ids = _parameters_of(optimizer)
                self._model = _Model(site, habit, leaves, reached, idle, id(optimizer), ids, stepping)

    def forget(self) -> None:
        self._model, self._passes, self._left, self.stepping = None, [], None, None

    def admit(self, outputs: Any, site: Site) -> tuple[Habit, float] | None:
        """The loss of a pass that begins as the model did."""
        if self._left is not None:
            self._left, self._passes = None, [None]
            self._marks.compare()
        elif (model := self._model) and site is model.site and len(outputs) == 1:
            root = outputs[0]
            if type(root) is not Tensor or root.dim() or is_sampled_at_rest(self._clock.step):
                return None
            for alive in model.reached:
                if (tensor := alive()) is None or tensor.grad is not None:
                    return None
            if abs(loss := root.item()) <= MAX_LOSS_GROWTH * model.habit.loss:
                self._marks.note_all_cleared()
                return model.habit, loss
        return None

    def confirm(self, loss: float | None) -> bool:
        if (model := self._model) is None or loss is None:
            return False
        for alive in model.idle:
            if (tensor := alive()) is not None and tensor.grad is not None:
                return False
        gradients = [alive().grad for alive in model.reached]
        norms = numbers.plain_norms(gradients)
        if not norms or (norm := math.hypot(*norms)) > MAX_NORM_GROWTH * model.habit.norm:
            return False
        self._left = [(ref(each), read_version(each)) for each in gradients]
        model.habit.note_sizes(step := self._clock.step, abs(loss), norm)
        self._rests.note_loss(loss, step)
        self._summaries.add(Descent(model.habit.site, loss, norm, model.leaves))
        self._log.end_light_pass()
        return True

    def admit_step(self, optimizer: Optimizer, site: Site, may_stop: bool) -> bool:
        model, left = self._model, self._left
        if model is None or left is None or id(optimizer) != model.optimizer:
            return False
        last, rates = model.stepping, self._check.harmless_rates(optimizer)
        if site is not last.site or rates is None or _parameters_of(optimizer) != model.parameters:
            return False
        gradients, is_same = [], not may_stop
        for alive, (old, version) in zip(model.reached, left, strict=True):
            if (tensor := alive()) is None or (gradient := tensor.grad) is None:
                return False
            gradients.append(gradient)
            is_same = is_same and old() is gradient and read_version(gradient) == version
        if not is_same and numbers.plain_norms(gradients) is None:
            return False
        is_steady = rates == last.learning_rates
        self.stepping = last if is_steady else Stepping(site, last.optimizer, last.leaves, rates)
        return True

    def end_step(self, stepping: Stepping) -> None:
        self._left = self.stepping = None
        if stepping.optimizer is not None:
            stepping.optimizer.steps += 1
        self._summaries.note_light()
        self._summaries.add(stepping)
        self._rounds.after_repeated_update()


def _parameters_of(optimizer: Optimizer) -> list[int]:
    return [id(each) for group in optimizer.param_groups for each in group["params"]]
