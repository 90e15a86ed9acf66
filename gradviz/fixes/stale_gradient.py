"""Fixes that clear the gradients for every step."""

import ast
from functools import partial

from gradviz.analysis import naming
from gradviz.fixes.locate import argument, call_at, side_by_side
from gradviz.fixes.offer import fix, need, offers, require
from gradviz.model.facts import Update
from gradviz.model.places import Fix
from gradviz.model.records import Site
from gradviz.source.edits import Patch
from gradviz.source.search import called, parts, receiver, uncalled


def for_stale(update: Update, passes: list[Site]) -> tuple[Fix, ...]:
    """`passes` are the backward calls since the step before."""
    attempts = (
        partial(_add_brackets, update),
        partial(_clear_first, update, passes),
        partial(_clear_after, update),
    )
    return offers(*attempts, most=1)


def _stepper(update: Update) -> str:
    call = call_at(update.site)
    require(update.optimizer and called(call) == "step")
    return argument(call).text if update.site.passes_through("GradScaler.step") else receiver(call)


def _cleared(patch: Patch) -> Fix:
    effect = "Each step then follows its own batch, not the sum of all the batches before it."
    return fix("Clear the gradients for every step", "changes-gradients", effect, patch)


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
    updates = [
        each for each in statement.block if isinstance(each.node, ast.AugAssign | ast.Expr | ast.Assign)
    ]
    read = [
        (each, part.text)
        for each in updates
        for part in parts(each)
        if getattr(part.node, "attr", "") == "grad"
    ]
    require(read)
    last = max(read[-1][0], statement, key=lambda span: span.node.lineno)
    patch.insert_after(last, "".join(dict.fromkeys(f"{gradient} = None\n" for _, gradient in read)))
    return _cleared(patch)
