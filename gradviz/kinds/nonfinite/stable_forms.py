"""Rewrites of an expression that compute the same thing without NaN or Inf."""

import ast
from itertools import chain, takewhile
from typing import NamedTuple

from gradviz import operators
from gradviz.analysis import lineage, naming
from gradviz.analysis.rewrites.locate import call_at, operand, own_call, torch_name
from gradviz.analysis.rewrites.offer import need, require, safe
from gradviz.model.facts import Damage
from gradviz.model.places import Fix
from gradviz.model.records import Taint, Value
from gradviz.source import edits, names
from gradviz.source.edits import Patch
from gradviz.source.search import called, keyword, parts
from gradviz.source.syntax import Span


class Scene(NamedTuple):
    stop: Taint
    trail: list[Taint]
    damage: Damage
    is_masked: bool

    @property
    def call(self) -> Value:
        return self.stop.value

    @property
    def is_half(self) -> bool:
        return "16" in str(self.call.dtype)


def in_float32(scene: Scene) -> Fix:
    later = [stop.value for stop in scene.trail[scene.trail.index(scene.stop) :] if stop.phase == "forward"]
    halves = takewhile(lambda value: "16" in str(value.dtype), later)
    require(
        scene.stop.phase == "forward" and not any(value.op.family in operators.MIXING for value in halves)
    )
    require(scene.call.op.family not in operators.CASTS)
    patch = Patch()
    own_call(scene.call)
    patch.append(operand(scene.call, 0), ".float()")
    return safe(
        patch, "Compute this in float32", "The result is the same but for rounding, and cannot overflow here."
    )


def log_abs_det(scene: Scene) -> Fix:
    patch = Patch()
    around = f"{torch_name(scene.call.site)}.linalg.slogdet(", ").logabsdet"
    patch.unwrap(own_call(scene.call), operand(scene.call, 0), around)
    return safe(
        patch, "Take the log of its absolute value", "Nothing changes while the determinant is positive."
    )


def log_of_squashed(scene: Scene) -> Fix:
    call, inner = own_call(scene.call), scene.call.inputs[0]
    require(scene.call.op.family == "log")
    made, patch = own_call(inner), Patch()
    require(made.scope is call.scope)
    scores = operand(inner, 0)
    if inner.op.family == "softmax":
        stable = (
            edits.source(made).replace("softmax(", "log_softmax(", 1)
            if edits.source(made).count("softmax(") == 1
            else None
        )
    else:
        stable = f"{torch_name(inner.site)}.nn.functional.logsigmoid({edits.source(scores)})"
    require(not any(target.text in scores.text for target in names.assigned_to(made)))
    patch.replace(call, need(stable))
    return safe(patch, "Use the stable form", "It is the same function, computed without the underflow.")


def stable_exp(scene: Scene) -> Fix:
    """`log(1 + exp(x))`, `log(sum(exp(x)))` and `1 / (1 + exp(-x))` have stable forms."""
    call, exponent, patch = own_call(scene.call), edits.source(operand(scene.call, 0)), Patch()
    torch, outer = torch_name(scene.call.site), call.parent
    if isinstance(outer.node, ast.Attribute):
        outer = outer.parent
    is_plus_one = (
        isinstance(outer.node, ast.BinOp)
        and isinstance(outer.node.op, ast.Add)
        and any(side.text in ("1", "1.0") for side in map(outer.at, (outer.node.left, outer.node.right)))
    )
    whole = outer.parent.parent if isinstance(outer.parent.node, ast.Attribute) else outer.parent
    if called(outer) == "log1p":
        patch.replace(outer, f"{torch}.nn.functional.softplus({exponent})")
    elif is_plus_one and called(whole) == "log":
        patch.replace(whole, f"{torch}.nn.functional.softplus({exponent})")
    elif is_plus_one and isinstance(whole.node, ast.BinOp) and whole.text.startswith(("1 /", "1.0 /", "1/")):
        patch.replace(whole, f"{torch}.sigmoid(-({exponent}))")
    else:
        require(called(outer) == "sum" and called(whole) == "log")
        given = [edits.source(each) for each in outer.arguments if each != call]
        given += [ast.unparse(each) for each in getattr(outer.node, "keywords", [])]
        require(given)
        patch.replace(whole, f"{torch}.logsumexp({exponent}, {', '.join(given)})")
    return safe(patch, "Use the stable form", "It is the same function, computed without the overflow.")


def shifted_exp(scene: Scene) -> Fix:
    """A hand-written softmax is the same after subtracting the largest score."""
    recent = scene.damage.backward.recent if scene.damage.backward else []
    users = [value for value in recent if scene.call in value.inputs]
    total = need(next((value for value in users if value.op.family == "sum"), None))
    ratios = [
        value
        for value in recent
        if value.op.family == "div" and total in lineage.ancestors(value.inputs[1:])[:4]
    ]
    require(ratios and all(user is total or user in lineage.ancestors(ratios)[:6] for user in users))
    summed, exponent, patch = own_call(total), operand(scene.call, 0), Patch()
    numbers = [each for each in summed.arguments if isinstance(each.node, ast.Constant | ast.UnaryOp)]
    axis = keyword(summed, "dim") or next(iter(numbers), None)
    largest = f"amax({axis.text}, keepdim=True)" if axis else "max()"
    own_call(scene.call)
    patch.replace(exponent, f"({edits.atom(exponent)} - {edits.atom(exponent)}.{largest})")
    return safe(patch, "Subtract the largest score first", "The ratios stay the same, and nothing overflows.")


def mean_of_nothing(scene: Scene) -> Fix:
    call, selected, patch = own_call(scene.call), operand(scene.call, 0), Patch()
    if call.text.endswith(".mean()") or (called(call) == "mean" and call.text.endswith(f"({selected.text})")):
        patch.replace(call, f"({edits.atom(selected)}.sum() / max({edits.atom(selected)}.numel(), 1))")
    else:
        require(scene.call.op.family in operators.LOSSES)
        patch.set_keyword(call, "reduction", '"sum"')
        patch.wrap(call, "(", f" / max({edits.atom(operand(scene.call, 1))}.numel(), 1))")
    return safe(
        patch,
        "Count an empty selection as 0",
        "Such batches add nothing to this term, and the others are unchanged.",
    )


def mean_of_ignored(scene: Scene) -> Fix:
    call, patch = own_call(scene.call), Patch()
    require(len(scene.call.inputs) == 2 and not keyword(call, "reduction"))
    ignored = given.text if (given := keyword(call, "ignore_index")) else "-100"
    patch.set_keyword(call, "reduction", '"sum"')
    patch.wrap(call, "(", f" / ({edits.atom(operand(scene.call, 1))} != {ignored}).sum().clamp(min=1))")
    return safe(
        patch,
        "Count a batch with no targets as 0",
        "Such batches add no gradient, and the others are unchanged.",
    )


def finite_mask(scene: Scene) -> Fix:
    origin, patch = scene.trail[0].value, Patch()
    call = call_at(origin.site)
    nearby = list(naming.documents_near(origin.site))
    variables = [part.text for part in parts(call) if isinstance(part.node, ast.Name | ast.Attribute)]
    constants = (binding for name in variables for binding in names.bindings(name, nearby))
    infinite = (part for span in chain([call], constants) for part in parts(span) if _is_minus_infinity(part))
    patch.replace(need(next(infinite, None)), "-1e4" if str(origin.dtype) == "torch.float16" else "-1e9")
    effect = "Masked entries still get a weight of 0; a row that is all masked gets even weights."
    return safe(patch, "Mask with a large finite number", effect)


def _is_minus_infinity(span: Span) -> bool:
    text = span.text.replace("'", '"').lower()
    return text in ('float("-inf")', '-float("inf")') or (text.startswith("-") and text.endswith(".inf"))
