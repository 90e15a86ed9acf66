import ast
from collections import deque
from functools import partial

from gradviz.analysis import naming, words
from gradviz.analysis.drawing import Drawing
from gradviz.analysis.rewrites.locate import argument, call_at, side_by_side
from gradviz.analysis.rewrites.offer import changing, need, offers, require
from gradviz.kinds.base import Rule
from gradviz.model.facts import BackwardPass, Fact, LeafUpdate, Update
from gradviz.model.findings import Finding
from gradviz.model.places import Fix
from gradviz.model.records import Site
from gradviz.report import Report
from gradviz.source.edits import Patch
from gradviz.source.search import called, parts, receiver, uncalled


class StaleGradient(Rule):
    """A step uses gradients that an earlier step already used.

    Backward adds to `.grad`; it does not replace it. Unless the gradients are cleared between one step
    and the next backward, each step applies the sum of all the gradients so far. Adding up several
    backward passes before one step is gradient accumulation, and is healthy.

    The culprit is the step.
    """

    kind = "stale-gradient"
    order = 80
    facts = (BackwardPass, Update)

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self._backward: BackwardPass | None = None
        self._passes: deque[Site] = deque(maxlen=64)
        self._counted: tuple[object, int] | None = None

    def observe(self, fact: Fact) -> None:
        if isinstance(fact, BackwardPass) and fact.accumulates and not fact.nested:
            if self._backward is not None and self._backward.step != fact.step:  # by a step not reported
                self._passes.clear()
            self._backward = fact
            self._passes.append(fact.site)
        elif isinstance(fact, Update):
            stale = [use for use in fact.leaves if use.reused_from is not None]
            latest = self._backward.gradients if self._backward and self._passes else None
            if latest is not None and not any(use.leaf in latest for use in fact.leaves):
                stale = []  # it steps a model that is no longer in use, so the fault is in what it holds
            # A hand-written step updates one leaf at a time, and counts once.
            if stale and self._counted != (fact.optimizer, fact.step):
                self._counted = fact.optimizer, fact.step
                self.add(fact.optimizer, lambda: self._finding(fact, stale))
            self._passes.clear()

    def _finding(self, update: Update, stale: list[LeafUpdate]) -> Finding:
        backward = self._backward
        optimizer = update.optimizer and update.optimizer.name
        leaves = naming.leaf_names(use.leaf for use in stale)
        others = sum(use.has_gradient for use in update.leaves) - len(stale)
        clear = f"{optimizer or 'optimizer'}.zero_grad()" if update.optimizer else ".grad.zero_()"
        cleared = f"the gradients of {words.counted(others, 'other parameter')} were cleared"
        drawing, reused = Drawing(backward), {use.leaf for use in stale}
        values = [node for node in backward.nodes if node.leaf in reused] if backward else []
        adds = backward and naming.mention(backward.site, "backward", "adds to the old gradients")
        return self.finding(
            "error",
            f"{naming.quoted_call(update.site, 'the step')} uses gradients that step "
            f"{min(stale[0].reused_from or 0, update.step - 1)} already used",
            update.site,
            label="applies the old gradients again",
            step=update.step,
            names=[optimizer, *naming.one_per_layer(leaves)],
            related=[adds],
            notes=[
                f"nothing cleared the gradient of {naming.parameters(leaves)} since then, "
                "and backward adds to what is there",
                cleared if others else None,
            ],
            help=[
                f"call {words.code(clear)} once for each step; each step then follows its own batch, "
                "not the sum of all before it"
            ],
            fixes=partial(_fixes, update, list(self._passes)),
            **drawing.showing(values, [*values[:4], *(backward.roots if backward else ())]),
        )


def _fixes(update: Update, passes: list[Site]) -> tuple[Fix, ...]:
    """`passes` are the backward calls since the step before."""
    first, after = partial(_clear_first, update, passes), partial(_clear_after, update)
    return offers(partial(_add_brackets, update), first, after, most=1)


def _stepper(update: Update) -> str:
    call = call_at(update.site)
    require(update.optimizer and called(call) == "step")
    return argument(call).text if update.site.passes_through("GradScaler.step") else receiver(call)


def _cleared(patch: Patch) -> Fix:
    effect = "Each step then follows its own batch, not the sum of all the batches before it."
    return changing(patch, "Clear the gradients for every step", effect)


def _add_brackets(update: Update) -> Fix:
    patch = Patch()
    patch.wrap(need(uncalled(call_at(update.site).statement.block, "zero_grad")), "", "()")
    return _cleared(patch)


def _clear_first(update: Update, passes: list[Site]) -> Fix:
    require(passes and len(set(passes)) == len(passes))
    patch, first = Patch(), call_at(passes[0]).statement
    if not naming.is_in_closure(passes[0]):
        first, step = side_by_side(passes[0], update.site)
        require(step == call_at(update.site).statement)
    patch.insert_before(first, f"{_stepper(update)}.zero_grad()")
    return _cleared(patch)


def _clear_after(update: Update) -> Fix:
    statement, patch = call_at(update.site).statement, Patch()
    if update.optimizer is not None:
        patch.insert_after(statement, f"{_stepper(update)}.zero_grad()")
        return _cleared(patch)
    simple = [s for s in statement.block if isinstance(s.node, ast.AugAssign | ast.Expr | ast.Assign)]
    read = [(each, p.text) for each in simple for p in parts(each) if getattr(p.node, "attr", "") == "grad"]
    require(read)
    last = max(read[-1][0], statement, key=lambda span: span.node.lineno)
    patch.insert_after(last, "".join(dict.fromkeys(f"{gradient} = None\n" for _, gradient in read)))
    return _cleared(patch)
