"""Follows backward passes from step to step, to find those that were cleared on the way."""

import math
from collections import deque
from collections.abc import Set
from dataclasses import dataclass, field
from typing import NamedTuple

from gradviz.model.facts import BackwardPass
from gradviz.model.records import Leaf, Site
from gradviz.model.steps import Clearing, Descent, Detail, Stepping

MAX_PASSES = 256


class Drop(NamedTuple):
    """A `step` that got the `kept` pass and not the `lost` ones. The `openers` cleared before all of them.

    `passes` are the sites of all that were ever seen to reach the cleared leaves.
    """

    clearing: Clearing
    lost: list[Descent]
    kept: Descent
    step: Stepping
    openers: list[Clearing]
    passes: list[Site]

    @property
    def leaves(self) -> Set[Leaf]:
        return self.clearing.unused & self.step.leaves

    @property
    def is_accumulation(self) -> bool:
        return _repeats(self.lost[-1], self.kept)


@dataclass(slots=True)
class _Cleared:
    """Passes whose gradients were waiting together, and what cleared those."""

    passes: list[Descent]
    clearings: list[Clearing] = field(default_factory=list)


class Accumulation:
    """The passes of one step. Its openers are the clearings between the step before and the first of them."""

    def __init__(self) -> None:
        self._openers: list[Clearing] = []
        self._next_openers: deque[Clearing] = deque(maxlen=MAX_PASSES)
        self._waiting: deque[Descent] = deque(maxlen=MAX_PASSES)
        self._cleared: deque[_Cleared] = deque(maxlen=MAX_PASSES)
        self._has_stepped = False
        self._aside: set[Site] = set()
        self._reach: dict[Site, Set[Leaf]] = {}

    def note_pass(self, backward: BackwardPass) -> None:
        """A pass that is tapped, or that goes through a model in eval mode, was not run for the step."""
        if backward.detail >= Detail.GRAPH:
            modes = {node.value.evaluated for node in backward.nodes if node.value and node.value.module}
            if backward.may_be_tapped or modes == {True}:
                self._aside.add(backward.site)

    def descend(self, descent: Descent) -> None:
        self._reach[descent.site] = descent.leaves
        if self._has_stepped:
            self._has_stepped, self._openers = False, [*self._next_openers]
            self._next_openers.clear()
            self._forget()
        if not math.isfinite(descent.gradient_norm or 0.0):  # nothing that is there is worth keeping
            self._forget()
        elif descent.loss is not None and descent.gradient_norm:
            self._waiting.append(descent)

    def clear(self, clearing: Clearing) -> bool:
        """Returns whether it is the first to clear its gradients after a step."""
        if self._has_stepped:
            is_first = not any(clearing.leaves <= each.leaves for each in self._next_openers)
            self._next_openers.append(clearing)
            return is_first
        if clearing.unused:
            if self._waiting:
                self._cleared.append(_Cleared([*self._waiting]))
                self._waiting.clear()
            if self._cleared:
                self._cleared[-1].clearings.append(clearing)
        return False

    def step(self, stepping: Stepping) -> list[Drop]:
        """Several optimizers may step on the same passes, so those are forgotten only at the next."""
        self._has_stepped = True
        return self._drops(stepping) if self._cleared and self._waiting else []

    def _forget(self) -> None:
        self._waiting.clear()
        self._cleared.clear()

    def _drops(self, stepping: Stepping) -> list[Drop]:
        kept, drops = self._waiting[-1], dict[Site, Drop]()
        for cleared in self._cleared:
            unused = set[Leaf]().union(*(each.unused for each in cleared.clearings))
            meant = (each for each in cleared.passes if each.site not in self._aside)
            lost = [each for each in meant if _repeats(each, kept) or _serves_nothing(each, unused)]
            for clearing in cleared.clearings if lost else ():
                was_read = any(leaf.gradient_read and leaf not in unused for leaf in clearing.leaves)
                if not was_read and not clearing.unused.isdisjoint(stepping.leaves):
                    passes = [
                        site for site, leaves in self._reach.items() if not clearing.unused.isdisjoint(leaves)
                    ]
                    drop = Drop(clearing, [], kept, stepping, self._openers, passes)
                    drops.setdefault(clearing.site, drop).lost.extend(lost)
        return [*drops.values()]


def _repeats(descent: Descent, other: Descent) -> bool:
    return descent.site.is_like(other.site) and descent.leaves == other.leaves


def _serves_nothing(descent: Descent, unused: Set[Leaf]) -> bool:
    """A generator's pass, or an attack's, is run for the leaves that are not cleared."""
    left = (leaf for leaf in descent.leaves if leaf not in unused)
    return all(leaf.is_parameter and not leaf.optimizer and not leaf.gradient_read for leaf in left)
