import ast

from gradviz.analysis.rewrites.locate import call_at
from gradviz.analysis.rewrites.offer import changing, require
from gradviz.kinds.dropped_gradient.causes import Drop
from gradviz.model.places import Fix
from gradviz.model.records import Leaf
from gradviz.source import edits
from gradviz.source.edits import Patch
from gradviz.source.search import called, calls_of, following
from gradviz.source.syntax import Span

_EFFECT = "The step then follows the sum of all its backward passes."


def remove(drop: Drop) -> Fix:
    """For a clearing that no step relies on, as another line clears the same gradients in time."""
    require(drop.clearing.leaves <= set[Leaf]().union(*(each.leaves for each in drop.openers)))
    patch = Patch()
    patch.delete(_clearing(drop))
    return changing(patch, "Do not clear the gradients here", _EFFECT)


def move(drop: Drop) -> Fix:
    clearing, call, patch = _clearing(drop), call_at(drop.step.site), Patch()
    step = call.statement
    require(drop.step.optimizer and called(call) == "step" and isinstance(step.node, ast.Expr))
    require(
        step in clearing.block
        or (step.parent in clearing.block and _is_plain_if(step.parent))
        or _follows_loop(step, clearing)
    )
    # A pass that runs after the step, or for another model, relies on the clearing where it is.
    own = [each.site for each in (drop.kept, *drop.lost)]
    require(all(any(map(site.is_like, own)) and site.order < drop.step.site.order for site in drop.passes))
    # After the step, nothing else may want these gradients, and no other step may be left without clearing.
    require(not any(leaf.gradient_read for leaf in drop.clearing.leaves))
    require(all(leaf.optimizer in (None, drop.step.optimizer) for leaf in drop.clearing.leaves))
    alike = [each for each in calls_of("step", call.document) if each.text == call.text]
    require([each for each in alike if each.scope is call.scope] == [call])
    patch.delete(clearing)
    patch.insert_after(step, edits.lines_of(clearing))
    return changing(patch, "Clear the gradients after the step", _EFFECT)


def _clearing(drop: Drop) -> Span:
    call = call_at(drop.clearing.site)
    require(called(call) == "zero_grad" and isinstance(call.parent.node, ast.Expr))
    return call.statement


def _follows_loop(step: Span, clearing: Span) -> bool:
    loop = clearing.parent
    return isinstance(loop.node, ast.For | ast.While) and loop in step.block and step in following(loop)


def _is_plain_if(statement: Span) -> bool:
    return isinstance(statement.node, ast.If) and not statement.node.orelse
