"""Rewrites of an expression that compute the same thing without NaN or Inf."""

import ast
from itertools import chain, takewhile
from typing import NamedTuple

from gradviz.analysis import lineage, naming
from gradviz.analysis.rewrites.locate import call_at, operand, own_call, own_operand
from gradviz.analysis.rewrites.offer import first_of, need, require, safe
from gradviz.model.facts import Damage
from gradviz.model.operators import Trait
from gradviz.model.places import Fix
from gradviz.model.records import Taint, Value
from gradviz.operators import table
from gradviz.source import edits, names
from gradviz.source.edits import Patch
from gradviz.source.search import applies, called, keyword, numbers_in, parts, reads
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

    @property
    def epsilon(self) -> str:
        return "1e-4" if self.is_half else "1e-8"


def in_float32(scene: Scene) -> Fix:
    later = [stop.value for stop in scene.trail[scene.trail.index(scene.stop) :] if stop.phase == "forward"]
    halves = takewhile(lambda value: "16" in str(value.dtype), later)
    require(scene.stop.phase == "forward" and not scene.call.op.has(Trait.CAST))
    require(not any(value.op.has(Trait.MIXING) for value in halves))
    patch = Patch()
    patch.append(own_operand(scene.call), ".float()")
    effect = "The result is the same but for rounding, and cannot overflow here."
    return safe(patch, "Compute this in float32", effect)


def log_abs_det(scene: Scene) -> Fix:
    patch = Patch()
    around = "torch.linalg.slogdet(", ").logabsdet"
    patch.unwrap(own_call(scene.call), operand(scene.call, 0), around)
    effect = "Nothing changes while the determinant is positive."
    return safe(patch, "Take the log of its absolute value", effect)


def log_of_squashed(scene: Scene) -> Fix:
    call, inner = own_call(scene.call), scene.call.inputs[0]
    require(scene.call.op.has(Trait.NATURAL_LOG))
    made, patch = own_call(inner), Patch()
    require(made.scope is call.scope)
    scores = operand(inner, 0)
    if inner.op.has(Trait.PLAIN_SOFTMAX):
        owner = need(made.part("func", "value"))  # or else the new name might not be imported
        given = edits.source(made).removeprefix(edits.source(need(made.part("func"))))
        stable = f"{edits.atom(owner)}.{need(table.LOG_FORMS.get(called(made)))}{given}"
    else:
        stable = f"torch.nn.functional.logsigmoid({edits.source(scores)})"
    require(not any(reads(scores, target.text) for target in names.assigned_to(made)))
    patch.replace(call, stable)
    return safe(patch, "Use the stable form", "It is the same function, computed without the underflow.")


def stable_exp(scene: Scene) -> Fix:
    """`log(1 + exp(x))`, `log(sum(exp(x)))` and `1 / (1 + exp(-x))` have stable forms."""
    call, exponent, patch = own_call(scene.call), edits.source(operand(scene.call, 0)), Patch()
    outer = call.parent
    if isinstance(outer.node, ast.Attribute):
        outer = outer.parent
    is_plus_one = _has_one(outer, ast.Add, "left", "right")
    whole = outer.parent.parent if isinstance(outer.parent.node, ast.Attribute) else outer.parent
    if applies(outer, Trait.LOG_OF_ONE_PLUS):
        patch.replace(outer, f"torch.nn.functional.softplus({exponent})")
    elif is_plus_one and applies(whole, Trait.NATURAL_LOG):
        patch.replace(whole, f"torch.nn.functional.softplus({exponent})")
    elif is_plus_one and _has_one(whole, ast.Div, "left"):
        patch.replace(whole, f"torch.sigmoid(-({exponent}))")
    else:
        require(applies(outer, Trait.TOTAL) and applies(whole, Trait.NATURAL_LOG))
        given = [edits.source(each) for each in outer.arguments if each != call]
        given += [ast.unparse(each) for each in getattr(outer.node, "keywords", [])]
        require(given)
        patch.replace(whole, f"torch.logsumexp({exponent}, {', '.join(given)})")
    return safe(patch, "Use the stable form", "It is the same function, computed without the overflow.")


def _has_one(span: Span, sign: type[ast.operator], *sides: str) -> bool:
    """Whether this is arithmetic with that sign, and a 1 on one of those sides."""
    found = span.node if isinstance(span.node, ast.BinOp) and isinstance(span.node.op, sign) else None
    return found is not None and any(getattr(getattr(found, side), "value", None) == 1 for side in sides)


def shifted_exp(scene: Scene) -> Fix:
    """A hand-written softmax is the same after subtracting the largest score."""
    recent = scene.damage.backward.recent if scene.damage.backward else []
    users = [value for value in recent if scene.call in value.inputs]
    total = first_of(value for value in users if value.op.has(Trait.TOTAL))
    ratios = [v for v in recent if v.op.has(Trait.DIVISION) and total in lineage.nearest(4, v.inputs[1:])]
    require(ratios and all(user is total or user in lineage.nearest(6, ratios) for user in users))
    summed, exponent, patch = own_call(total), own_operand(scene.call), Patch()
    axis = keyword(summed, "dim") or next(iter(numbers_in(summed)), None)
    largest = f"amax({axis.text}, keepdim=True)" if axis else "max()"
    patch.replace(exponent, f"({edits.atom(exponent)} - {edits.atom(exponent)}.{largest})")
    return safe(patch, "Subtract the largest score first", "The ratios stay the same, and nothing overflows.")


def mean_of_nothing(scene: Scene) -> Fix:
    call, selected, patch = own_call(scene.call), operand(scene.call, 0), Patch()
    if (
        applies(call, Trait.MEAN)
        and call.arguments in ([], [selected])
        and not getattr(call.node, "keywords", ())
    ):
        patch.replace(call, f"({edits.atom(selected)}.sum() / max({edits.atom(selected)}.numel(), 1))")
    else:
        require(scene.call.op.is_loss)
        patch.set_keyword(call, "reduction", '"sum"')
        patch.wrap(call, "(", f" / max({edits.atom(operand(scene.call, 1))}.numel(), 1))")
    effect = "Such batches add nothing to this term, and the others are unchanged."
    return safe(patch, "Count an empty selection as 0", effect)


def mean_of_ignored(scene: Scene) -> Fix:
    call, patch = own_call(scene.call), Patch()
    require(len(scene.call.inputs) == 2 and not keyword(call, "reduction"))
    ignored = given.text if (given := keyword(call, "ignore_index")) else "-100"
    patch.set_keyword(call, "reduction", '"sum"')
    patch.wrap(call, "(", f" / ({edits.atom(operand(scene.call, 1))} != {ignored}).sum().clamp(min=1))")
    effect = "Such batches add no gradient, and the others are unchanged."
    return safe(patch, "Count a batch with no targets as 0", effect)


def finite_mask(scene: Scene) -> Fix:
    origin, patch = scene.trail[0].value, Patch()
    call = call_at(origin.site)
    nearby = naming.documents_near(origin.site)
    variables = [part.text for part in parts(call) if isinstance(part.node, ast.Name | ast.Attribute)]
    constants = (binding for name in variables for binding in names.bindings(name, nearby))
    infinite = (part for span in chain([call], constants) for part in parts(span) if _is_minus_infinity(part))
    patch.replace(first_of(infinite), "-1e4" if str(origin.dtype) == "torch.float16" else "-1e9")
    effect = "Masked entries still get a weight of 0; a row that is all masked gets even weights."
    return safe(patch, "Mask with a large finite number", effect)


def _is_minus_infinity(span: Span) -> bool:
    match span.node:
        case ast.UnaryOp(ast.USub(), ast.Attribute(attr=name) | ast.Call(args=[ast.Constant(str(name))])):
            return name.lower() == "inf"
        case ast.Call(args=[ast.Constant(str(number))]):
            return number.lower() == "-inf"
    return False
