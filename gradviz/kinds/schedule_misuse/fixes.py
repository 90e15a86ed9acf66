import ast

from gradviz.analysis.rewrites.locate import call_at
from gradviz.analysis.rewrites.offer import changing, need, require
from gradviz.kinds.schedule_misuse import causes
from gradviz.kinds.schedule_misuse.causes import Cause, Misuse
from gradviz.model.places import Fix
from gradviz.model.training import Scheduler
from gradviz.source import edits
from gradviz.source.edits import Patch
from gradviz.source.search import called, is_bare
from gradviz.source.syntax import Span


def for_misuse(misuse: Misuse) -> tuple[Fix, ...]:
    scheduler = need(misuse.scheduler)
    require(misuse.is_sure)
    if misuse.cause is Cause.WRONG_WAY:
        return (_other_mode(scheduler),)
    return (_per_batch(scheduler, misuse) if misuse.cause is Cause.UNDERRUN else _per_epoch(scheduler),)


def _other_mode(scheduler: Scheduler) -> Fix:
    call, patch = need(causes.construction(scheduler)), Patch()
    mode = '"max"' if scheduler.settings["mode"] == "min" else '"min"'
    if call.arguments[1:]:
        patch.replace(call.arguments[1], mode)
    else:
        patch.set_keyword(call, "mode", mode)
    return changing(patch, f"Set `mode={mode}`", "The rate is then cut only when the metric stops improving.")


def _per_epoch(scheduler: Scheduler) -> Fix:
    """A schedule of the user's own making may be meant for batches, and only be too short."""
    require(scheduler.kind in ("StepLR", "MultiStepLR", "ExponentialLR", "CosineAnnealingLR"))
    step, patch = _stepping(scheduler), Patch()
    batches = need(step.loop)
    require(step.parent == batches and batches.loop and causes.is_stepped_per_batch(scheduler))
    patch.delete(step)
    patch.insert_after(batches, edits.lines_of(step))
    return changing(
        patch, "Step the scheduler once for each epoch", "The rate then falls that much more slowly."
    )


def _per_batch(scheduler: Scheduler, misuse: Misuse) -> Fix:
    step, update, patch = _stepping(scheduler), call_at(misuse.objective.site).statement, Patch()
    require(need(update.loop) in step.block and scheduler.optimizer.steps == causes.planned_steps(scheduler))
    patch.delete(step)
    patch.insert_after(update, edits.lines_of(step))
    return changing(patch, "Step the scheduler with the optimizer", "The rate then runs its whole course.")


def _stepping(scheduler: Scheduler) -> Span:
    call = call_at(scheduler.site)
    require(called(call) == "step" and is_bare(call) and isinstance(call.parent.node, ast.Expr))
    return call.statement
