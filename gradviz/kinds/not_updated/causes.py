"""Follows what becomes of each leaf's gradients, to find the leaves that never change."""

import math
from collections import Counter
from collections.abc import Container, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from gradviz.analysis import lineage
from gradviz.analysis.constructions import TORCH_OPTIMIZERS
from gradviz.analysis.rewrites import updates
from gradviz.model.facts import BackwardPass, GradientDropped, LeafUpdate, Update
from gradviz.model.operators import Trait
from gradviz.model.records import Leaf, OptimizerRecord, Site, Value
from gradviz.model.steps import Detail

STEPS_ROUNDED = 8
PASSES_AT_END = 3
PASSES_WHILE_RUNNING = 24
"""Updates can be delayed on purpose, as when a critic takes several steps for each generator step."""


@dataclass(slots=True)
class Usage:
    """What has become of one leaf's gradients. A variable is what `autograd.grad` differentiates by.

    A leaf is `replaced` when the next graph is built on a new tensor that was computed from it.
    `misstep` followed its backward, and applied only what an earlier step had. `rounded` is the last
    measured update that left a narrow leaf as it was.
    """

    first_step: int
    backward_site: Site
    passes: int = 0
    passes_in_training: int = 0
    used: int = 0
    unchanged: int = 0
    changed: bool = False
    is_variable: bool = False
    replaced: bool = False
    passed_over: int = 0
    passed_over_by: OptimizerRecord | None = None
    passed_over_at: Site | None = None
    dropped: int = 0
    dropped_at: Site | None = None
    rebound_at: Site | None = None
    stepped_at: Site | None = None
    alias: str | None = None
    misstep: Update | None = None
    rounded: LeafUpdate | None = None


Group = dict[Leaf, Usage]


class Gap(Enum):
    """Where a parameter's learning is lost."""

    MISSING = auto()
    RECREATED = auto()
    CLEARED = auto()
    NO_STEP = auto()
    WRONG_STEP = auto()
    NO_EFFECT = auto()
    ROUNDED = auto()
    REBOUND = auto()


class Cause(NamedTuple):
    gap: Gap
    site: Site | None = None
    optimizer: OptimizerRecord | None = None


class UsageLog:
    """`passes` counts the backward passes that gave finite gradients, and `sample` is one in full detail."""

    def __init__(self) -> None:
        self.passes = 0
        self.sample: BackwardPass | None = None
        self._usages: Group = {}
        self._discarded: Counter[Site] = Counter()
        self._last_discarded: dict[Site, Group] = {}
        self._optimizer: OptimizerRecord | None = None
        self._trains_modules = False
        self._may_inspect = False
        self._unowned: list[Leaf] = []

    def note_pass(self, backward: BackwardPass) -> None:
        for target in backward.targets if not backward.accumulates else ():
            if target.leaf is not None and not target.leaf.is_parameter:
                self._usages.setdefault(target.leaf, Usage(backward.step, backward.site)).is_variable = True
        if not backward.gradients or not math.isfinite(sum(backward.gradients.values())):
            return
        for leaf, norm in backward.gradients.items():
            if leaf not in self._usages:
                self._usages[leaf] = Usage(backward.step, backward.site)
            usage = self._usages[leaf]
            usage.passes += norm > 0
            usage.passes_in_training += leaf.module is None or leaf.module.training
        self._unowned = [leaf for leaf in backward.gradients if not (leaf.optimizer and leaf.optimizer.steps)]
        if backward.detail >= Detail.GRAPH:
            self.sample = backward
            self._may_inspect |= backward.may_be_tapped or not all(e.is_parameter for e in backward.gradients)
            self._note_detail(backward)
        self.passes += 1

    def note_dropped(self, dropped: GradientDropped) -> None:
        if usage := self._usages.get(dropped.leaf):
            usage.dropped, usage.dropped_at = usage.dropped + 1, dropped.site

    def note_update(self, update: Update) -> None:
        if update.optimizer is not None and update.optimizer is not self._optimizer:
            self._optimizer = update.optimizer
            trained = [use.leaf for use in update.leaves if use.has_gradient]
            self._trains_modules |= not trained or any(leaf.is_parameter and leaf.module for leaf in trained)
        if update.optimizer is not None and self._unowned:
            self._pass_over(update)
        for use in update.leaves:
            if (usage := self._usages.get(use.leaf)) is not None and use.has_gradient and use.lost_at is None:
                usage.used, usage.stepped_at = usage.used + 1, update.site
                usage.changed |= use.changed is True
                usage.unchanged += use.changed is False
                usage.rounded = use if use.precision and use.rate else usage.rounded

    def _pass_over(self, update: Update) -> None:
        is_astray = not any(use.has_gradient and use.reused_from is None for use in update.leaves)
        for leaf in self._unowned:
            if (usage := self._usages.get(leaf)) is not None:
                usage.misstep = update if is_astray else None
                if leaf.optimizer is None:
                    usage.passed_over, usage.passed_over_by = usage.passed_over + 1, update.optimizer
                    usage.passed_over_at = update.site
        self._unowned = []

    def neglected(self, needed: int) -> dict[Cause, Group]:
        """The leaves that `needed` passes have not changed. Leaves that have died are let go."""
        groups: dict[Cause, Group] = {}
        working = {leaf.optimizer for leaf, usage in self._usages.items() if usage.changed}
        for leaf, usage in list(self._usages.items()):
            untouched = not usage.changed and not leaf.rewritten and usage.passes > 0
            cause = self._cause(leaf, usage, leaf.optimizer not in working) if untouched else None
            if cause is not None and (usage.passes >= needed or usage.replaced):
                groups.setdefault(cause, {})[leaf] = usage
            elif leaf.alive() is None and (cause is None or usage.passes < PASSES_AT_END):
                del self._usages[leaf]
                unused = untouched and not usage.used and not leaf.gradient_read
                if unused and leaf.is_parameter and leaf.site and usage.passes < PASSES_AT_END:
                    self._note_discarded(leaf, usage, leaf.site)
        return groups

    def recreated(self, needed: int) -> dict[Cause, Group]:
        """The parameters that one line has made anew for about `needed` passes."""
        repeated = (site for site, count in self._discarded.items() if count >= needed - 1)
        return {Cause(Gap.RECREATED, site): self._last_discarded[site] for site in repeated}

    def count(self, cause: Cause, group: Group) -> int:
        if cause.gap is Gap.RECREATED and cause.site:
            return self._discarded[cause.site]
        return max(usage.passes for usage in group.values())

    def trained_modules(self) -> set[str]:
        return {leaf.module.name or "" for leaf in self._usages if leaf.module and leaf.optimizer}

    def _note_detail(self, backward: BackwardPass) -> None:
        for node in backward.nodes:  # a parameter behind `.to()` goes by the name of the result
            held = node.value.names if node.value else ()
            for child in node.children if held else ():
                if child and child.leaf and (usage := self._usages.get(child.leaf)):
                    usage.alias = min(held, key=lambda name: name.startswith("self."))
        if any(leaf.gradient_read for leaf in self._usages):
            self.note_rebinding(backward.recent, {node.value for node in backward.nodes})

    def note_rebinding(self, calls: Iterable[Value], taken_up: Container[Value | None]) -> None:
        """The results that are `taken_up` have come to stand for their leaves."""
        for value in filter(updates.is_by_rebinding, calls):
            if (leaf := lineage.producer(value.inputs[0]).leaf) and (usage := self._usages.get(leaf)):
                usage.rebound_at = value.site
                usage.replaced |= value in taken_up

    def _note_discarded(self, leaf: Leaf, usage: Usage, site: Site) -> None:
        site = next((known for known in self._discarded if known.is_like(site)), site)
        group = self._last_discarded.setdefault(site, {})
        if all(other.first_step != usage.first_step for other in group.values()):
            self._discarded[site] += 1
        if len(group) > 16:
            group.pop(list(group)[-1])
        group[leaf] = usage

    def _cause(self, leaf: Leaf, usage: Usage, optimizer_is_idle: bool) -> Cause | None:
        own, other = leaf.optimizer, self._optimizer
        if own is not None and own.steps:
            # Other optimizers may keep what rounding drops, and apply it later.
            if usage.rounded and usage.unchanged >= STEPS_ROUNDED and own.kind in TORCH_OPTIMIZERS:
                return Cause(Gap.ROUNDED, usage.stepped_at, own)
            if not optimizer_is_idle:  # single parameters can be held still on purpose
                return None
            if not usage.used and usage.dropped_at:
                return Cause(Gap.CLEARED, usage.dropped_at, own)
            return Cause(Gap.NO_EFFECT, usage.stepped_at, own) if usage.unchanged >= PASSES_AT_END else None
        if usage.rebound_at is not None and other is None:
            return Cause(Gap.REBOUND, usage.rebound_at)
        # A model can be loaded in eval mode, and then put through a training loop.
        is_prepared = usage.dropped_at is not None and usage.dropped_at.passes_through("Optimizer.zero_grad")
        is_meant_to_train = is_prepared and other is None and not self._may_inspect
        if usage.passes_in_training < min(usage.passes, PASSES_AT_END) and not is_meant_to_train:
            return None
        if own is not None:
            is_overdue = usage.passes >= PASSES_WHILE_RUNNING or (other and other.steps >= PASSES_AT_END)
            is_forgotten = (usage.dropped >= 2 or is_overdue) and not (leaf.gradient_read and other is None)
            if is_forgotten and usage.misstep and any(use.has_gradient for use in usage.misstep.leaves):
                return Cause(Gap.WRONG_STEP, usage.misstep.site, own)
            return Cause(Gap.NO_STEP, usage.dropped_at or usage.backward_site, own) if is_forgotten else None
        is_fixed = leaf.module is not None and leaf.is_parameter and not self._trains_modules
        if usage.is_variable or usage.passed_over < 2 or is_fixed or leaf.is_buffer or _is_data(leaf):
            return None
        return Cause(Gap.MISSING, None, usage.passed_over_by)


def _is_data(leaf: Leaf) -> bool:
    """Inputs get gradients for saliency, attacks and differential equations, and are not meant to move."""
    if leaf.is_parameter:
        return False
    if leaf.first_use is None:
        return leaf.site is not None
    op, position = leaf.first_use
    if leaf.unregistered:  # a module's own tensor is a weight, unless a layer takes it as its input
        return op.has(Trait.LAYER) and position == 0
    is_input = position == 0 and op.has(Trait.LAYER, Trait.MATRIX_PRODUCT)
    return leaf.size > 1 and (is_input or op.has(Trait.LOSS, Trait.COPY, Trait.VIEW))
