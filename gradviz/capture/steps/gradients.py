"""Follows each leaf's gradient from the backward pass that makes it to its use or its clearing."""

from collections.abc import Iterable, Set
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

from torch import Tensor

from gradviz.capture.clock import Clock
from gradviz.capture.compat import api
from gradviz.capture.measure import numbers
from gradviz.capture.measure.numbers import Numbers
from gradviz.capture.measure.readings import Readings
from gradviz.capture.outlet import Outlet
from gradviz.capture.steps.summaries import Summaries
from gradviz.model.facts import GradientDropped, LeafUpdate
from gradviz.model.records import Leaf, Site
from gradviz.model.steps import Clearing

UNSEEN_UPDATE = (
    "Some parameters changed out of sight, as under a compiled optimizer. Those updates were not checked."
)
EARLY_STEPS = 2
_gradient_of = attrgetter("grad")
_NONE = frozenset[Leaf]()


@dataclass(slots=True)
class _Gradient:
    """`fresh` holds something that no update has used; `used_in` is the step that used the rest.

    `weight_version` is the leaf's own, at a pass since which no update was seen.
    """

    fresh: bool = False
    by_hand: bool = False
    used_in: int | None = None
    used_at: Site | None = None
    version: int | None = None
    norm: float | None = None
    lost_at: Site | None = None
    weight_version: int | None = None


@dataclass(eq=False)
class Gradients:
    """They `are_spent` from an update until another gradient is made."""

    _clock: Clock
    _outlet: Outlet
    _readings: Readings
    _summaries: Summaries

    def __post_init__(self) -> None:
        self._states: dict[Leaf, _Gradient] = {}
        self._sweep_at = 64
        self.was_assigned = False
        self.are_spent = False

    def has_had_one(self, leaf: Leaf) -> bool:
        return leaf in self._states

    def is_fresh(self, leaf: Leaf) -> bool:
        return leaf in self._states and self._states[leaf].fresh

    def repeats_use(self, leaf: Leaf, site: Site) -> bool:
        """Whether a new gradient is about to be used at the same place as the last."""
        return self._states[leaf].used_at is site and self._states[leaf].fresh

    def before_backward(self, leaves: dict[Leaf, Tensor]) -> None:
        """Looks whether gradients that were used have been cleared, by whatever means."""
        doubtful, gradients, states = [], [], self._states
        for leaf, tensor in leaves.items():
            state = states.get(leaf)
            if state is not None and state.weight_version is not None:
                self._look_for_unseen_update(leaf, state, tensor)
            if state is not None and state.used_in is not None:
                if tensor.grad is None:
                    state.used_in = None
                else:
                    doubtful.append(state)
                    gradients.append(tensor.grad)
        if doubtful:
            self._readings.ask(numbers.lazy_norms(gradients), partial(_note_zeroed, doubtful))

    def _look_for_unseen_update(self, leaf: Leaf, state: _Gradient, tensor: Tensor) -> None:
        if not leaf.rewritten and api.version(tensor) != state.weight_version:
            leaf.rewritten = True
            self._outlet.cannot_see(UNSEEN_UPDATE)

    def after_backward(self, reached: Iterable[Leaf]) -> None:
        self.are_spent = False
        if len(self._states) > self._sweep_at:
            self._states = {leaf: state for leaf, state in self._states.items() if leaf.alive() is not None}
            self._sweep_at = 2 * len(self._states) + 64
        states = self._states
        for leaf in reached:
            state = states.get(leaf) or states.setdefault(leaf, _Gradient())
            is_unused = state.used_at is None or state.fresh or state.lost_at  # the last, if there was one
            if is_unused and isinstance(tensor := leaf.alive(), Tensor):
                state.weight_version = api.version(tensor)
            state.fresh, state.lost_at = True, None

    def forget(self) -> None:
        """The gradients have gone their way unwatched. Which leaves have had one still holds."""
        self._states, self.are_spent = {leaf: _Gradient() for leaf in self._states}, False

    def note_used(self, are_spent: bool) -> None:
        self.are_spent, self.was_assigned = are_spent, False

    def after_unseen_clearing(self, site: Site, leaves: Set[Leaf]) -> None:
        """These gradients, all of them used, were set to None."""
        for leaf in leaves:
            if (state := self._states.get(leaf)) is not None and getattr(leaf.alive(), "grad", None) is None:
                state.used_in = None
        self._summaries.add(Clearing(site, leaves, _NONE))

    def cleared(self, leaf: Leaf, site: Site, was_read: bool) -> None:
        if (state := self._states.get(leaf)) is None:
            return
        self._summaries.add_cleared(site, leaf, is_unused=state.fresh and not was_read)
        was_fresh = state.fresh
        state.fresh, state.by_hand, state.used_in = False, False, None
        if was_fresh:
            state.lost_at = site
            self._outlet.report(GradientDropped(leaf, site))

    def assigned(self, leaf: Leaf, is_reworked: bool) -> None:
        """`is_reworked` means that the new gradient was computed from the old."""
        state = self._states.setdefault(leaf, _Gradient())
        # Clipping what backward has added to does not take out the part that was used before.
        if not (is_reworked and (state.fresh or self._clock.backward_depth)):
            state.used_in = None
        state.fresh, state.by_hand, self.are_spent, self.was_assigned = True, True, False, True

    def use_fresh(self, leaves: Iterable[Leaf], tensors: list[Tensor], site: Site) -> bool:
        """Uses all these gradients if each comes straight from backward, and otherwise none."""
        states, gradients = [*map(self._states.get, leaves)], [*map(_gradient_of, tensors)]
        for state, gradient in zip(states, gradients, strict=True):
            if state is None or gradient is None or not state.fresh or state.used_in is not None:
                return False
        if self.was_assigned:
            return False
        step = self._clock.step
        for fresh, version in zip(filter(None, states), api.versions(gradients), strict=True):
            fresh.fresh, fresh.used_in, fresh.used_at, fresh.version = False, step, site, version
            fresh.weight_version = None
        self.are_spent = True
        return True

    def use(self, leaf: Leaf, tensor: Tensor, site: Site) -> LeafUpdate:
        """Notes that an update is about to use the leaf's gradient."""
        state, gradient = self._states.get(leaf), tensor.grad
        if state is None and self._was_made_unseen(leaf, gradient):
            state = self._states[leaf] = _Gradient(by_hand=True)
        if state is None:
            return LeafUpdate(leaf, gradient is not None, None, None, is_frozen=not tensor.requires_grad)
        reused = version = used_in = None
        if gradient is not None:
            reused, version, used_in = state.used_in, api.version(gradient), self._clock.step
            if reused is not None and not state.fresh and not _is_left_as_it_was(state, gradient):
                reused = None
            if state.lost_at is not None and numbers.norms([gradient])[0]:  # filled again after the clearing
                state.lost_at, state.by_hand = None, True
        update = LeafUpdate(leaf, gradient is not None, reused, state.lost_at, state.by_hand)
        update.is_frozen = not tensor.requires_grad
        state.fresh, state.lost_at, state.weight_version = False, None, None
        state.used_in, state.used_at, state.version = used_in, site, version
        return update

    def _was_made_unseen(self, leaf: Leaf, gradient: Tensor | None) -> bool:
        """As by a backward inside a hook. Reading it takes a wait, so only the first steps are asked."""
        is_early = leaf.optimizer is None or leaf.optimizer.steps < EARLY_STEPS
        if type(gradient) is not Tensor or self._clock.backward_depth or not is_early:
            return False
        return bool(numbers.norms([gradient])[0])


def _is_left_as_it_was(state: _Gradient, gradient: Tensor) -> bool:
    """It may have been filled again by hand, and through `.data` that shows only in its norm."""
    last, state.norm = state.norm, None
    if api.version(gradient) == state.version:
        (state.norm,) = numbers.norms([gradient])
    return bool(state.norm) and (state.norm == last or not state.by_hand)


def _note_zeroed(states: list[_Gradient], norms: Numbers) -> None:
    for state, norm in zip(states, norms, strict=True):
        if not norm:
            state.used_in = None
