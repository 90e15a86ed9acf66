import ast
from functools import partial

from msgspec.structs import replace

from gradviz.analysis import naming
from gradviz.analysis.rewrites.locate import argument, call_at, side_by_side
from gradviz.analysis.rewrites.offer import changing, need, offers, require
from gradviz.kinds.stale_gradient.leftovers import Leftover
from gradviz.model.facts import Update
from gradviz.model.places import Fix
from gradviz.model.records import Site
from gradviz.model.steps import Stepping
from gradviz.source.edits import Patch
from gradviz.source.search import called, parts, receiver, uncalled
from gradviz.source.syntax import span_of

Step = Update | Stepping


def for_leftover(leftover: Leftover) -> tuple[Fix, ...]:
    fix = _clear_first(leftover.step, [descent.site for descent in leftover.own])
    effect = "The step then follows its own loss alone."
    return (replace(fix, title="Clear the gradients before this optimizer's own backward", effect=effect),)


def for_reuse(update: Step, passes: list[Site]) -> tuple[Fix, ...]:
    """`passes` are the backward calls since the step before."""
    if any(map(naming.is_in_closure, passes)):
        return offers(partial(_clear_in_closure, update, passes))
    first, after = partial(_clear_first, update, passes), partial(_clear_after, update)
    return offers(partial(_add_brackets, update), first, after, most=1)


def _stepper(update: Step) -> str:
    call = call_at(update.site)
    require(update.optimizer and called(call) == "step")
    return argument(call).text if update.site.passes_through("GradScaler.step") else receiver(call)


def _cleared(patch: Patch) -> Fix:
    effect = "Each step then follows its own batch, not the sum of all the batches before it."
    return changing(patch, "Clear the gradients for every step", effect)


def _add_brackets(update: Step) -> Fix:
    patch = Patch()
    patch.wrap(need(uncalled(call_at(update.site).statement.block, "zero_grad")), "", "()")
    return _cleared(patch)


def _clear_in_closure(update: Step, passes: list[Site]) -> Fix:
    """An optimizer may call its closure many times in one step, and each call needs its own gradients."""
    depth = len(update.site.frames) + 1
    require(all(len(site.frames) >= depth for site in passes))
    first, patch = need(span_of(passes[0].frames[-depth])), Patch()
    require(first.function_name)
    patch.insert_before(first.statement.enclosing[-1], f"{_stepper(update)}.zero_grad()")
    return _cleared(patch)


def _clear_first(update: Step, passes: list[Site]) -> Fix:
    require(passes and len(set(passes)) == len(passes))
    patch, first = Patch(), call_at(passes[0]).statement
    if not naming.is_in_closure(passes[0]):
        first, step = side_by_side(passes[0], update.site)
        require(step == call_at(update.site).statement)
    patch.insert_before(first, f"{_stepper(update)}.zero_grad()")
    return _cleared(patch)


def _clear_after(update: Step) -> Fix:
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
