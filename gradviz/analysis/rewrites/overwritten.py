"""Fixes for a write to a saved tensor, whether backward objects to it or misses it."""

import ast
from functools import partial

from gradviz.analysis import lineage, naming, timelines, words
from gradviz.analysis.drawing import saved_value
from gradviz.analysis.rewrites import out_of_place
from gradviz.analysis.rewrites.locate import call_at, side_by_side
from gradviz.analysis.rewrites.offer import changing, need, offers, require, safe
from gradviz.model.facts import BackwardNode, BackwardPass, Saved
from gradviz.model.operators import Trait
from gradviz.model.places import Fix
from gradviz.model.records import Value, Write
from gradviz.source import edits, names
from gradviz.source.edits import NoEdit, Patch
from gradviz.source.search import calls_in, following, keyword, receiver
from gradviz.source.syntax import Span

Conflict = tuple[BackwardNode, Saved, Write]


def for_conflict(backward: BackwardPass, node: BackwardNode, saved: Saved, write: Write) -> tuple[Fix, ...]:
    """Mends every such conflict in the graph at once, so that the next run does not fail on the next one."""
    conflicts = [(node, saved, write)] + [
        (other, each, later[0])
        for other in backward.nodes
        for each in other.saved
        if each is not saved and (later := timelines.writes_after(other, each))
    ]
    move, copy = partial(_write_later, backward, saved, write), partial(_save_copies, conflicts)
    if write.optimizer is not None:
        return offers(move)
    if saved.leaf is not None:
        return offers(copy) if write.op.has(Trait.RENORMS_TABLE) else offers(move, copy)
    if write.unversioned:
        return offers(copy, move, most=1)
    found = offers(partial(_write_elsewhere, backward, conflicts), copy, move)
    return tuple(sorted(found, key=lambda fix: fix.safety != "safe"))


def _write_elsewhere(backward: BackwardPass, conflicts: list[Conflict]) -> Fix:
    results = {write.site: need(write.result) for *_, write in conflicts}
    for value in lineage.walk(backward.roots):
        # When the tensor that it is a view of goes on to be used, the write is meant to reach it.
        result = results.get(value.site)
        require(not (result and value.serial == result.serial + 1 and result in value.inputs[1:]))
    return out_of_place.for_writes(results.values())


def _save_copies(conflicts: list[Conflict]) -> Fix:
    patch, storage = Patch(), conflicts[0][1].storage
    for node, saved, _ in conflicts:
        try:
            patch.append(_saved_expression(need(node.value), saved), ".clone()")
        except NoEdit:
            if saved.storage == storage:
                raise
    return safe(
        patch,
        "Give backward a copy of its own",
        "Values and gradients are right, for one more copy in memory.",
    )


def _saved_expression(saver: Value, saved: Saved) -> Span:
    """The expression to copy so that what a call saves is not what is written later."""
    own, call = saved_value(saved, saver), call_at(saver.site)
    if own is saver or saved.slot.startswith("result"):
        require(isinstance(call.node, ast.Call | ast.BinOp) and not isinstance(call.parent.node, ast.Expr))
        return call
    known = {names.last_word(name) for name in (*saved.names, saved.leaf and saved.leaf.name) if name}
    operands = [each for position in range(4) if (each := names.argument(saver.site, position))]
    operands = [each for each in operands if not isinstance(each.node, ast.Constant)]
    if named := next((each for each in operands if names.last_word(each.text) in known), None):
        return named
    if own is not None and own in saver.inputs and own.leaf is None and len(saver.inputs) <= len(operands):
        return operands[saver.inputs.index(own)]
    require(own is saver.inputs[0] and operands)
    return operands[0]


def _write_later(backward: BackwardPass, saved: Saved, write: Write) -> Fix:
    update, needing = side_by_side(write.site, backward.site)
    require(needing in following(update) and not calls_in([update], "backward"))
    require(isinstance(update.node, ast.Expr | ast.For | ast.With | ast.AugAssign))
    savers = (span for node in backward.nodes if node.value for span in naming.spans_of(node.value.site))
    require(not any(update.contains(span) for span in savers))
    later, patch = following(update), Patch()
    between = later[: later.index(needing)]
    stepper = next((receiver(call) for call in calls_in([update], "step")), None)
    owner = (saved.leaf and saved.leaf.name) or ""
    clearing = calls_in(between, "zero_grad")
    cleared = [c for c in clearing if receiver(c) == stepper or owner.startswith(receiver(c) + ".")]
    patch.delete(update)
    if any(receiver(call) == stepper for call in calls_in(following(needing), "step")):
        for call in cleared:
            patch.delete(call.statement)
        effect = "Both losses then go into one step, computed at the same weights."
        return changing(patch, "Step once, after the last backward", effect)
    require(not cleared)
    patch.insert_after(needing, edits.lines_of(update))
    call = call_at(backward.site)
    from_gradients = write.optimizer or lineage.is_from_gradient(filter(None, [write.result]))
    reached = any(node.leaf is saved.leaf for node in backward.nodes)
    if from_gradients and reached and not keyword(call, "inputs"):
        patch.set_keyword(call, "inputs", _other_parameters(backward, needing, owner))
    effect = "All gradients then refer to the weights that made them, and each update uses only its own loss."
    return safe(patch, f"Move {words.code(update.text)} after the last backward", effect)


def _other_parameters(backward: BackwardPass, needing: Span, written: str) -> str:
    """Code for the parameters that the later loss is meant to train."""
    if steps := calls_in(following(needing), "step"):
        return f'[p for group in {receiver(steps[0])}.param_groups for p in group["params"]]'
    paths = naming.leaf_names(node.leaf for node in backward.nodes if node.leaf and node.leaf.is_parameter)
    roots = {names.first_word(path) for path in paths} - {names.first_word(written)}
    require(len(roots) == 1)
    return f"list({roots.pop()}.parameters())"
