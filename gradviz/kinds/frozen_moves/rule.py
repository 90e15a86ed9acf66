from collections.abc import Hashable
from functools import partial
from typing import Any

from gradviz.analysis import naming, words
from gradviz.analysis.rewrites.offer import need, offers
from gradviz.kinds.base import Rule
from gradviz.kinds.frozen_moves import fixes, marks
from gradviz.kinds.frozen_moves.statistics import Drift, Statistics
from gradviz.model.facts import BackwardPass, Fact, LeafUpdate, Update
from gradviz.model.findings import Finding
from gradviz.model.records import Leaf, ModuleRecord
from gradviz.model.steps import Detail
from gradviz.model.training import ModeSwitch, Scaled
from gradviz.report import Report
from gradviz.source.syntax import Span, location


class FrozenMoves(Rule):
    """A parameter or buffer that the program froze still changes.

    An optimizer goes by `.grad`, not by `requires_grad`. A frozen parameter whose gradient is zeros, and not
    None, is still moved by momentum and weight decay. The culprit is the step.

    `module.requires_grad = False` freezes nothing: it only sets an attribute. The culprit is that line.

    Batch normalisation updates its running statistics whenever it runs in training mode, and `train()` on a
    model undoes an `eval()` on any part of it. The culprit is that `train()`. Where only the weights were
    frozen and the layer was never put in eval mode, it is a note, since statistics are often left to adapt.

    Weight decay by hand is reported if it scales frozen and trained parameters alike. Other writes by the
    program, such as a moving average or a merged adapter, are not.
    """

    kind = "frozen-moves"
    order = 103
    facts = (BackwardPass, Update, ModeSwitch, Scaled)
    spoils_weights = True

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self._statistics = Statistics()
        self._passes: list[BackwardPass] = []
        self._adapting: set[ModuleRecord | None] = set()
        self._scaled: dict[Hashable, tuple[list[Leaf], list[Leaf]]] = {}
        self._scaled_in = -1
        self._marked: set[Leaf] = set()

    def needs(self) -> Detail:
        return Detail.GRADIENTS if self._statistics.wants_pass else Detail.SUMMARY

    def observe(self, fact: Fact) -> None:
        if isinstance(fact, ModeSwitch):
            self._statistics.note_switch(fact)
        elif isinstance(fact, Scaled):
            self._note_scaled(fact)
        elif isinstance(fact, BackwardPass):
            self._passes = [*(each for each in self._passes[-8:] if each.turn == fact.turn), fact]
            self._note_drifts(list(self._statistics.drifts(fact)))
        elif isinstance(fact, Update):
            moved = [use for use in fact.leaves if use.is_frozen and self._is_moved_unasked(use)]
            if moved:
                self.add(location(fact.site), partial(self._stepped, fact, moved))
            self._note_marks(fact)

    def _note_marks(self, update: Update) -> None:
        moved = [use.leaf for use in update.leaves if use.leaf.marked_frozen and use.changed]
        for module in dict.fromkeys(need(leaf.marked_frozen) for leaf in moved if leaf not in self._marked):
            if statement := marks.assignment(module, update):
                self.add(statement, partial(self._only_marked, update, statement, module), count=1)
        self._marked.update(moved)

    def _only_marked(self, update: Update, statement: Span, module: str) -> Finding:
        held = naming.leaf_names(use.leaf for use in update.leaves if use.leaf.marked_frozen == module)
        return self.finding(
            "warning",
            f"{words.code(module)} is still trained: on a module, `requires_grad` is only an attribute",
            statement,
            label="freezes nothing",
            step=update.step,
            names=naming.one_per_layer(held),
            related=[naming.mention(update.site, "step", f"changes {naming.parameters(held)}")],
            help=["call `requires_grad_(False)`, which reaches its parameters"],
            fixes=partial(offers, partial(fixes.call_instead, statement, update)),
        )

    def _is_moved_unasked(self, use: LeafUpdate) -> bool:
        """One that was frozen between its backward and the step is meant to move."""
        is_users = use.by_hand or any(use.leaf in each.gradients for each in self._passes)
        return bool(
            use.changed and use.has_gradient and (use.leaf.frozen_at or use.leaf.module) and not is_users
        )

    def _note_drifts(self, drifts: list[Drift]) -> None:
        groups: dict[Hashable, list[Drift]] = {}
        for drift in drifts:
            groups.setdefault(location(drift.undone.site) if drift.undone else Drift, []).append(drift)
        for cause, group in groups.items():
            self.add(cause, partial(self._drifted, group), count=1)
        self._adapting |= {each.call.module for each in groups.get(Drift, ())}
        if not self._adapting.isdisjoint(self._statistics.trained):  # it is frozen by turns, as in a GAN
            self.retract(Drift)

    def _note_scaled(self, fact: Scaled) -> None:
        """A line that shrinks trained and frozen parameters alike was meant for the trained ones."""
        line = location(fact.site)
        if fact.step != self._scaled_in:
            self._scaled_in, self._scaled = fact.step, {}
        frozen, trained = self._scaled.setdefault(line, ([], []))
        (frozen if fact.is_frozen else trained).append(fact.leaf)
        if frozen and trained:
            self.add(line, partial(self._decayed, fact, frozen), count=1)

    def _decayed(self, fact: Scaled, frozen: list[Leaf]) -> Finding:
        return self._changed(
            fact,
            "a write",
            frozen,
            label="scales frozen and trained parameters alike",
            help=["skip the parameters whose `requires_grad` is False"],
        )

    def _stepped(self, update: Update, moved: list[LeafUpdate]) -> Finding:
        ratio = max(use.ratio or 0.0 for use in moved)
        return self._changed(
            update,
            "the step",
            [use.leaf for use in moved],
            label="moves whatever has a `.grad`",
            notes=[
                "backward no longer reaches them, but their `.grad` is not None",
                f"this step changed them by up to {words.rounded(ratio)} of their size" if ratio else None,
            ],
            help=["set `.grad` to None when you freeze them; the optimizer then skips them"],
            fixes=partial(offers, partial(fixes.clear_to_none, update)),
        )

    def _changed(self, fact: Scaled | Update, what: str, frozen: list[Leaf], **rest: Any) -> Finding:
        held = naming.leaf_names(frozen)
        return self.finding(
            "warning",
            f"{naming.quoted_call(fact.site, what)} changes {naming.parameters(held)}, though frozen",
            fact.site,
            step=fact.step,
            names=naming.one_per_layer(held),
            related=[naming.mention(frozen[0].frozen_at, "frozen", "frozen here")],
            **rest,
        )

    def _drifted(self, drifts: list[Drift]) -> Finding:
        call, undone, held, part = drifts[0]
        buffers = [f"{naming.module_of(each.call)}.running_mean" for each in drifts]
        layers = words.listed_code((naming.module_of(each.call) or "" for each in drifts), 2)
        moving = f"the running statistics of {layers}"
        if undone is None:
            return self.finding(
                "note",
                f"{moving} still change, though the weights are frozen",
                naming.model_call(call.site) or call,
                label="runs it in training mode",
                step=call.step,
                names=buffers,
                help=[
                    "if the frozen part is to give the same features, call its `eval()` after each `train()`"
                ],
            )
        return self.finding(
            "warning",
            f"{naming.quoted_call(undone.site, 'train()')} lets {moving} change again",
            undone.site,
            label="puts every part in training mode",
            step=call.step,
            names=buffers,
            related=[naming.mention(held, "frozen", "is undone")],
            help=[f"call `eval()` on {words.code(part) if part else 'that part'} after each `train()`"],
            fixes=partial(offers, partial(fixes.hold_again, drifts)),
        )
