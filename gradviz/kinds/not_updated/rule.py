from functools import partial

from gradviz.analysis import naming, words
from gradviz.analysis.constructions import optimizer_candidates
from gradviz.analysis.drawing import Drawing
from gradviz.kinds.base import Rule
from gradviz.kinds.not_updated import models, wording
from gradviz.kinds.not_updated.causes import (
    PASSES_AT_END,
    PASSES_WHILE_RUNNING,
    Cause,
    Gap,
    Group,
    Usage,
    UsageLog,
)
from gradviz.kinds.not_updated.fixes import Neglect, for_idle, for_neglect
from gradviz.kinds.not_updated.idle import Idle, IdleOptimizers, Lack
from gradviz.kinds.not_updated.stalls import Stall, Stalls
from gradviz.model.facts import BackwardPass, End, Fact, GradientDropped, Update
from gradviz.model.findings import Finding
from gradviz.model.records import Leaf
from gradviz.model.steps import Detail
from gradviz.report import Report, Symptom
from gradviz.source import names
from gradviz.source.search import calls_in, words_in
from gradviz.source.syntax import Span, innermost

PASSES_BETWEEN_REVIEWS = 8
_FREEZE = (
    "if they are meant to stay fixed, freeze them with `requires_grad_(False)`, which also saves the work"
)


class NotUpdated(Rule):
    """A parameter gets gradients and never changes.

    It may be missing from the optimizer: kept in a plain list, replaced after the optimizer was made,
    or hidden behind `.to(...)`. It may be made anew in every forward pass. Or its gradient is lost:
    cleared between backward and the step, or never used, because the step is not called. Buffers, modules
    in eval mode during backward, and models whose input is being optimised count as fixed on purpose.
    Eval mode is no excuse in a loop that clears an optimizer, takes no step and reads no gradient.

    The step itself may do nothing. It may be that of the wrong optimizer, or never have a gradient to
    apply; that is only a note where another optimizer takes the same loss. In bfloat16 or float16, updates
    that are small beside a weight round away, which is reported for torch's own optimizers.

    Training that stops in mid-run is reported when the trace ends, if the training loop's gradients were
    cleared unused at least 24 times since any parameter was last updated.

    The culprit is the line that lost the parameter or its gradient, or the optimizer's construction
    where the parameter is missing from it. If several lines could have made the optimizer, they are
    listed, and the finding is placed at backward.
    """

    kind = "not-updated"
    order = 100
    facts = (BackwardPass, Update, GradientDropped, End)

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self._log = UsageLog()
        self._stalls = Stalls()
        self._reported: set[Cause] = set()
        self._idle = IdleOptimizers()
        self._reported_idle: set[Idle] = set()

    def observe(self, fact: Fact) -> None:
        log = self._log
        if isinstance(fact, BackwardPass):
            before = log.passes
            log.note_pass(fact)
            self._stalls.note_pass(fact)
            self._idle.note_pass(fact)
            if log.passes > before and log.passes % PASSES_BETWEEN_REVIEWS == 0:
                self._review(PASSES_WHILE_RUNNING)
        elif isinstance(fact, GradientDropped):
            log.note_dropped(fact)
            self._stalls.note_dropped(fact)
        elif isinstance(fact, Update):
            log.note_update(fact)
            self._stalls.note_update(fact)
            self._idle.note_update(fact)
            if (
                idle := fact.optimizer and self._idle.idle.get(fact.optimizer)
            ) and idle.steps == PASSES_WHILE_RUNNING + 1:
                self._review(PASSES_WHILE_RUNNING)
        elif isinstance(fact, End):
            # The tensor that replaces a leaf has no `.grad`, which ends the run before a second pass.
            if fact.site and (failed := innermost(fact.site)) and "grad" in words_in(failed.statement):
                log.note_rebinding(fact.last_calls, fact.last_calls)
            self._review(PASSES_AT_END)
            if stall := self._stalls.lasting():
                self.add(Stall, partial(self._stalled, stall), stall.length)

    def needs(self) -> Detail:
        return Detail.GRAPH if self._stalls.wants_sample() else Detail.SUMMARY

    def _review(self, needed: int) -> None:
        groups = self._log.neglected(needed)
        for cause, group in self._log.recreated(needed).items():
            if not self.is_explained(Symptom.NEW_LEAVES.of([cause.site])):
                groups[cause] = group
        for cause in self._reported - groups.keys():
            self.retract(cause)
        self._reported = set(groups)
        for cause, group in groups.items():
            missteps = (usage.misstep.site for usage in group.values() if usage.misstep)
            evidence = (
                None if self.has(cause) else Symptom.WRONG_STEP.of(missteps) | Symptom.NO_STEPS.of(group)
            )
            self.add(cause, partial(self._finding, cause, group), self._log.count(cause, group), evidence)
        self._review_idle(needed, groups)

    def _review_idle(self, needed: int, groups: dict[Cause, Group]) -> None:
        """Parameters that are made anew, or that an optimizer lacks, are why it has nothing to apply."""
        explained = {cause.optimizer for cause in groups}
        found = {
            idle: None
            for optimizer, idle in self._idle.idle.items()
            if idle.steps >= needed
            and (idle.loss or self._log.passes)  # or it is stepped only to plot a schedule
            and explained.isdisjoint([optimizer, None])
            and not any(leaf.rewritten for leaf in idle.leaves)
        }
        for idle in self._reported_idle - found.keys():
            self.retract(idle)
        self._reported_idle = set(found)
        for idle in found:
            self.add(
                idle, partial(self._nothing_to_apply, idle), idle.steps, Symptom.NO_STEPS.of(idle.leaves)
            )
            self.yield_to(idle, Symptom.NO_GRADIENT.of(idle.leaves))

    def _nothing_to_apply(self, idle: Idle) -> Finding:
        """Beside an optimizer that works, one for a frozen or unused part may be waiting its turn."""
        step, lack, (why, advice) = idle.update, idle.lack, wording.of_idle(idle)
        may_wait = self._idle.any_works and lack is not Lack.NO_BACKWARD and idle.before is None
        frozen_at = next((leaf.frozen_at for leaf in idle.leaves if lack is Lack.FROZEN), None)
        held = naming.one_per_layer(naming.leaf_names(idle.leaves))
        return self.finding(
            "note" if may_wait else "warning",
            f"{naming.quoted_call(step.site, 'the step')} has no gradients to apply{why}",
            frozen_at or step.site,
            label="frozen here" if frozen_at else "changes nothing",
            step=idle.first_step,
            names=[idle.loss and naming.text_of(idle.loss), step.optimizer and step.optimizer.name, *held],
            related=[
                naming.mention(idle.loss, "loss", "backward is never called on this"),
                naming.mention(frozen_at and step.site, "step", "changes nothing"),
                naming.mention(
                    idle.before and idle.before.site, "backward", "reaches none of its parameters"
                ),
            ],
            notes=[f"it holds {naming.parameters(held)}" if held else None],
            help=[advice],
            fixes=partial(for_idle, idle),
        )

    def _stalled(self, stall: Stall) -> Finding:
        step = stall.idle_step or self._stalls.last_update(stall)
        optimizer = step.optimizer and (step.optimizer.name or step.optimizer.kind)
        named = words.code(optimizer or "the optimizer")
        lost = naming.leaf_names(sorted(stall.lost, key=lambda leaf: leaf.order))
        if stall.idle_step:
            title, label, advice = wording.of_gap(Gap.CLEARED, lost, optimizer)
            title = f"from step {stall.first_step} on, {title}"
            culprit = next(use.lost_at for use in step.leaves if use.lost_at)
            other = naming.mention(step.site, "step", "finds no gradients")
        else:
            title = f"from step {stall.first_step} on, backward still runs but {named} takes no more steps"
            label, advice = "no longer runs", "check the condition under which the step is taken"
            culprit = step.site
            other = naming.mention(stall.cleared_at, "cleared", "throws the gradients away")
        return self.finding(
            "warning",
            title,
            culprit,
            label=label,
            step=stall.first_step,
            names=[*naming.one_per_layer(lost)[:6], optimizer, *lost],
            related=[naming.mention(stall.backward.site, "backward", "computes the gradients"), other],
            notes=[
                f"gradients were cleared unused {stall.length:,} times, and none was applied up to the end"
            ],
            help=[advice],
        )

    def _finding(self, cause: Cause, group: Group) -> Finding:
        leaves = sorted(group, key=lambda leaf: leaf.order)
        usage = group[leaves[0]]
        backward = usage.backward_site
        lost = list(dict.fromkeys(name for leaf in leaves if (name := leaf.name or group[leaf].alias)))
        if cause.gap is Gap.RECREATED and cause.site:
            lost = [span.text for span in names.receivers(cause.site)] + lost
        optimizer = cause.optimizer and (cause.optimizer.name or cause.optimizer.kind)
        in_use = usage.passed_over_at or backward
        makers = optimizer_candidates(cause.optimizer, in_use) if cause.optimizer else []
        built = makers[0] if len(makers) == 1 else None
        title, label, advice = wording.of_gap(cause.gap, lost, optimizer)
        is_unplaced = cause.gap is Gap.MISSING and built is None
        if is_unplaced:
            label = "computes gradients that no step applies"
        wrapping = _wrapping(cause, leaves[0])
        if wrapping is not None:
            label = "a new parameter each time, which the optimizer does not hold"
            advice = (
                "compute with the tensor as it is, or `copy_` it into the parameter under `torch.no_grad()`"
            )
        hidden, why = _hiding(leaves, usage)
        nearby = naming.documents_near(backward, cause.optimizer.documents if cause.optimizer else ())
        binding = next(names.bindings(hidden, nearby), None) if hidden else None
        notes, helps = [why], [f"register {words.code(hidden)} with its module" if hidden else advice]
        if cause.gap is Gap.NO_EFFECT and cause.optimizer and "lr" in cause.optimizer.settings:
            notes.append(f"the learning rate is {words.number(cause.optimizer.settings['lr'])}")
        if cause.gap is Gap.ROUNDED:
            notes += wording.rounding(usage)
        both = models.mixed_up(leaves, usage, nearby) if cause.gap is Gap.MISSING else None
        if both is not None:
            title, label, note, advice = wording.of_models(*both, lost, optimizer)
            notes, helps = [note], [advice]
        elif cause.gap is Gap.MISSING:
            helps.append(_FREEZE)
        computed = naming.mention(backward, "backward", "computes the gradients")
        unregistered = naming.mention(binding, "created", "not registered as a parameter or submodule")
        unsure = makers if is_unplaced else []
        maybe = [naming.mention(each, "created", "the optimizer may have been made here") for each in unsure]
        trained = self._log.trained_modules()
        neglect = Neglect(
            leaves,
            cause.site,
            backward,
            cause.optimizer,
            built,
            binding,
            trained,
            nearby,
            both and both[0].path,
            usage.dropped_at,
        )
        sample = self._log.sample
        blamed = wrapping if cause.site else built
        nodes = [node for node in sample.nodes if node.leaf in group] if sample else []
        return self.finding(
            "warning",
            title,
            blamed or cause.site or backward,
            label=label,
            step=usage.first_step,
            names=[*naming.one_per_layer(lost)[:6], optimizer, *lost],
            related=[
                unregistered,
                both and naming.mention(both[0].made_at, "created", "this model gets the gradients"),
                both and naming.mention(both[1].made_at, "created", "this model is stepped"),
                None if cause.site is backward or is_unplaced else computed,
                *maybe,
            ],
            notes=notes,
            help=helps,
            fixes=partial(for_neglect, cause.gap, neglect),
            **Drawing(sample).showing(nodes, [*nodes[:4], *(sample.roots if sample else ())]),
        )


def _wrapping(cause: Cause, leaf: Leaf) -> Span | None:
    """`Parameter(x)` cannot be observed, so a leaf that it makes is first seen where it is used."""
    use = innermost(cause.site) if cause.gap is Gap.RECREATED and cause.site else None
    if use is None or not leaf.name:
        return None
    bound = (each for each in names.bindings(leaf.name, [use.document]) if each.scope is use.scope)
    calls = calls_in((each for each in bound if not each.contains(use)), "Parameter")
    return next(iter(calls), None)


def _hiding(leaves: list[Leaf], usage: Usage) -> tuple[str | None, str | None]:
    """The attribute that hides these leaves from `parameters()`, and how it does."""
    if hidden := next((leaf.unregistered for leaf in leaves if leaf.unregistered and leaf.name), None):
        return hidden, f"{words.code(hidden)} is a plain attribute, so `parameters()` does not look into it"
    if leaves[0].name is None and usage.alias:
        how = "is computed from a parameter, by `.to()` or the like, and so is not a parameter itself"
        return usage.alias, f"{words.code(usage.alias)} {how}"
    return None, None
