"""Follows what becomes of each leaf's gradients, to find the leaves that never change."""

import ast
import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from gradviz import operators
from gradviz.analysis import lineage
from gradviz.model.facts import BackwardPass, GradientDropped, Update
from gradviz.model.records import Leaf, OptimizerRecord, Site, Value
from gradviz.model.steps import Detail
from gradviz.source import names

PASSES_AT_END = 3
PASSES_WHILE_RUNNING = 24
"""Updates can be delayed on purpose, as when a critic takes several steps for each generator step."""


@dataclass(slots=True)
class Life:
    """What has become of one leaf's gradients. A variable is what `autograd.grad` differentiates by.

    A leaf is `replaced` when the next graph is built on a new tensor that was computed from it.
    """

    first_step: int
    backward_site: Site
    passes: int = 0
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


Group = dict[Leaf, Life]


class Cause(NamedTuple):
    tag: str
    site: Site | None = None
    optimizer: OptimizerRecord | None = None


class Lives:
    """`passes` counts the backward passes that gave finite gradients, and `sample` is one in full detail."""

    def __init__(self) -> None:
        self.passes = 0
        self.sample: BackwardPass | None = None
        self._lives: Group = {}
        self._discarded: Counter[Site] = Counter()
        self._last_discarded: dict[Site, Group] = {}
        self._optimizer: OptimizerRecord | None = None
        self._trains_modules = False
        self._unowned: list[Leaf] = []

    def note_pass(self, backward: BackwardPass) -> None:
        for target in backward.targets if not backward.accumulates else ():
            if target.leaf is not None and not target.leaf.is_parameter:
                self._lives.setdefault(target.leaf, Life(backward.step, backward.site)).is_variable = True
        if not backward.gradients or not math.isfinite(sum(backward.gradients.values())):
            return
        for leaf, norm in backward.gradients.items():
            if leaf not in self._lives:
                self._lives[leaf] = Life(backward.step, backward.site)
            self._lives[leaf].passes += norm > 0
        self._unowned = [leaf for leaf in backward.gradients if leaf.optimizer is None]
        if backward.detail >= Detail.GRAPH:
            self.sample = backward
            self._note_detail(backward)
        self.passes += 1

    def note_dropped(self, dropped: GradientDropped) -> None:
        if life := self._lives.get(dropped.leaf):
            life.dropped, life.dropped_at = life.dropped + 1, dropped.site

    def note_update(self, update: Update) -> None:
        if update.optimizer is not None and update.optimizer is not self._optimizer:
            self._optimizer = update.optimizer
            trained = [use.leaf for use in update.leaves if use.has_gradient]
            self._trains_modules |= not trained or any(leaf.is_parameter and leaf.module for leaf in trained)
        while update.optimizer is not None and self._unowned:
            if (life := self._lives.get(self._unowned.pop())) is not None:
                life.passed_over, life.passed_over_by = life.passed_over + 1, update.optimizer
                life.passed_over_at = update.site
        for use in update.leaves:
            if (life := self._lives.get(use.leaf)) is not None and use.has_gradient and use.lost_at is None:
                life.used, life.stepped_at = life.used + 1, update.site
                life.changed |= use.changed is True
                life.unchanged += use.changed is False

    def neglected(self, needed: int) -> dict[Cause, Group]:
        """The leaves that `needed` passes have not changed. Leaves that have died are let go."""
        groups: dict[Cause, Group] = {}
        working = {leaf.optimizer for leaf, life in self._lives.items() if life.changed}
        for leaf, life in list(self._lives.items()):
            untouched = not life.changed and not leaf.rewritten and life.passes > 0
            cause = self._cause(leaf, life, leaf.optimizer not in working) if untouched else None
            if cause is not None and (life.passes >= needed or life.replaced):
                groups.setdefault(cause, {})[leaf] = life
            elif leaf.alive() is None and (cause is None or life.passes < PASSES_AT_END):
                del self._lives[leaf]
                unused = untouched and not life.used and not leaf.gradient_read
                if unused and leaf.is_parameter and leaf.site and life.passes < PASSES_AT_END:
                    self._note_discarded(leaf, life, leaf.site)
        return groups

    def recreated(self, needed: int) -> dict[Cause, Group]:
        """The parameters that one line has made anew for about `needed` passes."""
        repeated = (site for site, count in self._discarded.items() if count >= needed - 1)
        return {Cause("recreated", site): self._last_discarded[site] for site in repeated}

    def count(self, cause: Cause, group: Group) -> int:
        if cause.tag == "recreated" and cause.site:
            return self._discarded[cause.site]
        return max(life.passes for life in group.values())

    def trained_modules(self) -> set[str]:
        return {leaf.module.name or "" for leaf in self._lives if leaf.module and leaf.optimizer}

    def _note_detail(self, backward: BackwardPass) -> None:
        for node in backward.nodes:  # a parameter behind `.to()` goes by the name of the result
            for child in node.children:
                if child and child.leaf in self._lives and child.leaf and node.value and node.value.names:
                    self._lives[child.leaf].alias = min(
                        node.value.names, key=lambda name: name.startswith("self.")
                    )
        for value in filter(_is_update_by_rebinding, backward.recent):
            if (leaf := lineage.producer(value.inputs[0]).leaf) and (life := self._lives.get(leaf)):
                life.rebound_at = value.site
                life.replaced |= any(node.value is value for node in backward.nodes)

    def _note_discarded(self, leaf: Leaf, life: Life, site: Site) -> None:
        site = next((known for known in self._discarded if known.frames == site.frames), site)
        group = self._last_discarded.setdefault(site, {})
        if all(other.first_step != life.first_step for other in group.values()):
            self._discarded[site] += 1
        if len(group) > 16:
            group.pop(list(group)[-1])
        group[leaf] = life

    def _cause(self, leaf: Leaf, life: Life, optimizer_is_idle: bool) -> Cause | None:
        own, other = leaf.optimizer, self._optimizer
        if own is not None and own.steps:
            if not optimizer_is_idle:  # single parameters can be held still on purpose
                return None
            if not life.used and life.dropped_at:
                return Cause("cleared", life.dropped_at, own)
            return Cause("no-effect", life.stepped_at, own) if life.unchanged >= PASSES_AT_END else None
        if life.rebound_at is not None and other is None:
            return Cause("rebound", life.rebound_at)
        if (leaf.module is not None and not leaf.module.training) or (
            own is None and (life.is_variable or _is_data(leaf))
        ):
            return None
        if own is not None:
            forgotten = (
                life.dropped >= 2
                or life.passes >= PASSES_WHILE_RUNNING
                or (other and other.steps >= PASSES_AT_END)
            )
            measured = leaf.gradient_read and other is None
            return (
                Cause("no-step", life.dropped_at or life.backward_site, own)
                if forgotten and not measured
                else None
            )
        if life.passed_over < 2 or (
            leaf.module is not None and leaf.is_parameter and not self._trains_modules
        ):
            return None
        return Cause("missing", None, life.passed_over_by)


def _is_update_by_rebinding(value: Value) -> bool:
    """Whether this is `p = p - lr * p.grad`, or the same with its result dropped."""
    if value.op.family not in ("add", "sub") or value.op.in_place or len(value.inputs) != 2:
        return False
    if not any(source.op is operators.GRADIENT for source in lineage.ancestors(value.inputs[1:])[:8]):
        return False
    old = names.argument(value.site, 0)
    dropped = old is not None and isinstance(old.statement.node, ast.Expr)
    return dropped or any(old and old.text.startswith(new.text) for new in names.receivers(value.site))


def _is_data(leaf: Leaf) -> bool:
    """Inputs get gradients for saliency, attacks and differential equations, and are not meant to move."""
    if leaf.is_parameter:
        return False
    if leaf.first_use is None:
        return leaf.site is not None
    op, position = leaf.first_use
    if leaf.unregistered:  # a module's own tensor is a weight, unless a layer takes it as its input
        return op.family in operators.LAYERS and position == 0
    fed = op.family in operators.LAYERS | operators.LOSSES | operators.COPIES or op.view
    return leaf.size > 1 and (
        (fed and (position == 0 or op.family not in operators.LAYERS))
        or (op.family == "matmul" and position == 0)
    )
