"""Fixes for in-place writes that autograd forbids."""

import ast
import textwrap
from functools import partial

from gradviz import operators
from gradviz.analysis import lineage, naming, words
from gradviz.fixes import out_of_place
from gradviz.fixes.locate import call_at, own_call, torch_name
from gradviz.fixes.offer import SAME_NUMBERS, fix, need, offers, require
from gradviz.model.facts import FailedCall
from gradviz.model.places import Fix
from gradviz.model.records import Site, Value
from gradviz.source import edits, names
from gradviz.source.edits import Patch
from gradviz.source.search import called, following, keyword, parts


def for_refusal(refusal: FailedCall, write: Value) -> tuple[Fix, ...]:
    owner = need(refusal.base or refusal.target)
    elsewhere, copy = partial(_refused_elsewhere, write), partial(_copy_first, write)
    if not refusal.is_leaf or "out=" in refusal.error:
        return offers(elsewhere, copy, most=1)
    leaf = owner.leaf
    updates = any(value.op is operators.GRADIENT for value in lineage.ancestors(write.inputs)[:16])
    if updates or (leaf and (leaf.is_parameter or leaf.optimizer)):
        in_forward = write.module is not None
        return offers(
            *(
                [elsewhere, copy]
                if in_forward and not _targets_attribute(write)
                else [partial(_untracked, write.site)]
            ),
            most=1,
        )
    collects = any(source.requires_grad for source in write.inputs[1:])
    return offers(*([partial(_plain_accumulator, owner)] if collects else []), elsewhere, copy, most=1)


def _targets_attribute(write: Value) -> bool:
    target = names.written(write.site)
    return target is not None and isinstance(target.node, ast.Attribute)


def _refused_elsewhere(write: Value) -> Fix:
    patch = Patch()
    out_of_place.rewrite(write, patch)
    return fix("Make a new tensor in place of the write", "safe", SAME_NUMBERS, patch)


def _copy_first(write: Value) -> Fix:
    target, patch = need(names.written(write.site)), Patch()
    require(isinstance(target.node, ast.Name) and not target.loop)
    patch.insert_before(own_call(write).statement, f"{target.text} = {target.text}.clone()")
    return fix(f"Write to a copy of {words.code(target.text)}", "safe", SAME_NUMBERS, patch)


def _untracked(site: Site) -> Fix:
    """Takes in the neighbouring writes as well, which would fail next."""
    statement, patch = call_at(site).statement, Patch()
    run = [statement]
    for later in following(statement):
        in_place = isinstance(later.node, ast.Expr) and called(later.at(later.node.value)).endswith("_")
        if not (in_place or (type(later.node) is type(statement.node) is ast.AugAssign)):
            break
        run.append(later)
    body = textwrap.indent("".join(map(edits.lines_of, run)), edits.indent_unit(statement.document))
    patch.replace_lines(statement, run[-1], f"with {torch_name(site)}.no_grad():\n{body}")
    return fix(
        "Write under `no_grad`",
        "safe",
        "The values change, and the tensor goes on being trained from them.",
        patch,
    )


def _plain_accumulator(owner: Value) -> Fix:
    made = naming.origin_of(owner) if owner.op is operators.OUTSIDE else call_at(owner.site)
    call, patch = (
        need(next((part for part in parts(need(made)) if keyword(part, "requires_grad")), None)),
        Patch(),
    )
    patch.drop_keyword(call, "requires_grad")
    return fix(
        "Create it without `requires_grad`", "safe", "It gets its graph from what is put into it.", patch
    )
