import ast

from gradviz.analysis import lineage
from gradviz.analysis.rewrites.locate import call_at
from gradviz.analysis.rewrites.offer import changing, need, require
from gradviz.kinds.unused_parameter.causes import Unused, Why, merged
from gradviz.model.places import Fix
from gradviz.source import edits, names
from gradviz.source.edits import Patch
from gradviz.source.search import following, reads


def keep_result(unused: Unused) -> Fix:
    """For a call that is written as if it worked in place."""
    end = need(unused.end)
    call = call_at(end.site)
    given = need(names.argument(end.site, 0))
    require(unused.why is Why.THROWN_AWAY and isinstance(call.parent.node, ast.Expr) and not end.op.in_place)
    require(
        isinstance(given.node, ast.Name)
        and lineage.traced(end.inputs[0])
        and end.inputs[0].shape == end.shape
    )
    require(any(reads(later, given.text) for later in following(call.statement)))
    patch = Patch()
    patch.replace_lines(call.statement, call.statement, f"{given.text} = {edits.lines_of(call.statement)}")
    return changing(patch, f"Assign the result to `{given.text}`", "What follows then computes with it.")


def freeze(unused: list[Unused]) -> Fix:
    require(all(each.why is Why.NEVER_MENTIONED for each in unused))
    patch = Patch()
    for each in merged(unused):
        built = need(each.built)
        require(isinstance(built.node, ast.Assign))
        require(isinstance(need(built.part("value")).node, ast.Call))
        patch.append(need(built.part("value")), ".requires_grad_(False)")
    effect = "The ranks no longer wait for it. If it was meant to be used, call it in `forward` instead."
    return changing(patch, "Freeze what is not used", effect)
