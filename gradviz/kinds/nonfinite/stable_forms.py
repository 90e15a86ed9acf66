"""Rewrites of an expression that compute the same thing without NaN or Inf."""

import ast
from itertools import chain, takewhile
from typing import NamedTuple

from gradviz.analysis import lineage, naming
from gradviz.analysis.rewrites.locate import call_at, operand, own_call, own_operand
from gradviz.analysis.rewrites.offer import first_of, need, require, safe
from gradviz.model.facts import BackwardPass, Damage
from gradviz.model.operators import Trait
from gradviz.model.places import Fix
from gradviz.model.records import Taint, Value
from gradviz.operators import table
from gradviz.source import edits, names, scopes, uses
from gradviz.source.edits import Patch
from gradviz.source.search import applies, called, keyword, numbers_in, parts, receiver
from gradviz.source.syntax import Span

_PLAIN = (Trait.VIEW, Trait.CAST, Trait.ARITHMETIC, Trait.MAGNITUDE, Trait.ROOT, Trait.QUERY)
_KEEPS_A_FACTOR = (Trait.VIEW, Trait.CAST, Trait.TOTAL, Trait.MULTIPLICATION, Trait.MATRIX_PRODUCT)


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
    """The log is taken where the scores are, since they may differ by the time of the old one."""
    call, inner = own_call(scene.call), scene.call.inputs[0]
    require(scene.call.op.has(Trait.NATURAL_LOG))
    made, patch = own_call(inner), Patch()
    if inner.op.has(Trait.PLAIN_SOFTMAX):
        owner = need(made.part("func", "value"))  # or else the new name might not be imported
        given = edits.source(made).removeprefix(edits.source(need(made.part("func"))))
        stable = f"{edits.atom(owner)}.{need(table.LOG_FORMS.get(called(made)))}{given}"
    else:
        require(not naming.in_library_module(inner) or len(made.arguments) == 1)
        stable = f"torch.nn.functional.logsigmoid({edits.source(operand(inner, 0))})"
    if (probability := operand(scene.call, 0)) == made:
        patch.replace(call, stable)
    else:
        require(isinstance(probability.node, ast.Name) and made.statement.part("value") == made)
        _log_first(made, probability.text, stable, call, patch)
    return safe(patch, "Use the stable form", "It is the same function, computed without the underflow.")


def _log_first(made: Span, variable: str, stable: str, failed: Span, patch: Patch) -> None:
    name, statement = scopes.unused_name(f"log_{variable}", made.document), made.statement
    logs = []
    for read in uses.reads_after(statement, variable):
        around = (read.at(node) for node in read.ancestors() if isinstance(node, ast.Call))
        if (log := next((each for each in around if applies(each, Trait.LOG)), None)) is not None:
            # Another log, such as that of `1 - p`, would fail next.
            require(log == uses.applied_to(read) and applies(log, Trait.NATURAL_LOG))
            require(uses.is_only_from(statement, read) and receiver(log) not in ("math", "np", "numpy"))
            logs.append(log)
    require(failed in logs)
    patch.insert_before(statement, f"{name} = {stable}")
    patch.replace(made, f"{name}.exp()")
    for log in logs:
        patch.replace(log, name)


def _twice(span: Span, name: str) -> tuple[str, str]:
    """Code for an expression, and for its value again. Only what cannot differ is evaluated a second time."""
    calls = (part for part in parts(span) if isinstance(part.node, ast.Call | ast.NamedExpr))
    if all(applies(call, *_PLAIN) and not called(call).endswith("_") for call in calls):
        return edits.atom(span), edits.atom(span)
    name = scopes.unused_name(name, span.document)
    return f"({name} := {edits.source(span)})", name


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
    totals = map(own_call, _totals_in_ratios(scene.call, need(scene.damage.backward)))
    axes = (
        keyword(each, "dim") or keyword(each, "axis") or next(iter(numbers_in(each)), None) for each in totals
    )
    largest = {f"amax({axis.text}, keepdim=True)" if axis else "max()" for axis in axes}
    require(len(largest) == 1)
    exponent, patch = own_operand(scene.call), Patch()
    scores, again = _twice(exponent, "scores")
    patch.replace(exponent, f"{scores} - {again}.{largest.pop()}")
    return safe(patch, "Subtract the largest score first", "The ratios stay the same, and nothing overflows.")


def _totals_in_ratios(power: Value, backward: BackwardPass) -> list[Value]:
    """The sums over a tensor, provided that a factor on it cancels out of all that is computed from it."""
    scaled, has_ratio = {power: None}, False
    for value in backward.recent:
        if not (given := [each in scaled for each in value.inputs]).count(True):
            continue
        if value.op.has(Trait.DIVISION) and given == [True, True]:
            # With a mask on the sum, the largest score may not be in it, and all the rest underflow.
            require(not any(each.op.has(Trait.MULTIPLICATION) for each in _since(power, value.inputs[1])))
            has_ratio = True
            continue
        is_divided = value.op.has(Trait.DIVISION) and given[0] and not value.op.has(Trait.REFLECTED)
        require(
            given.count(True) == 1 and (value.op.has(*_KEEPS_A_FACTOR) or is_divided or _adds_epsilon(value))
        )
        scaled[value] = None
    require(has_ratio and not any(root in scaled for root in backward.roots))
    return [value for value in scaled if value.op.has(Trait.TOTAL)]


def _since(start: Value, end: Value) -> list[Value]:
    behind = lineage.walk([end], lambda value: value.serial > start.serial)
    return [value for value in behind if value.serial > start.serial]


def _adds_epsilon(value: Value) -> bool:
    added = (
        getattr(getattr(call_at(value.site).node, side, None), "value", None) for side in ("left", "right")
    )
    return value.op.has(Trait.ADDITION) and any(isinstance(each, float) and each <= 1e-5 for each in added)


def mean_of_nothing(scene: Scene) -> Fix:
    call, selected, patch = own_call(scene.call), operand(scene.call, 0), Patch()
    if (
        applies(call, Trait.MEAN)
        and call.arguments in ([], [selected])
        and not getattr(call.node, "keywords", ())
    ):
        first, again = _twice(selected, "selected")
        patch.replace(call, f"({first}.sum() / max({again}.numel(), 1))")
    else:
        require(scene.call.op.is_loss)
        _sum_over(scene.call, "max({}.numel(), 1)", patch)
    effect = "Such batches add nothing to this term, and the others are unchanged."
    return safe(patch, "Count an empty selection as 0", effect)


def mean_of_ignored(scene: Scene) -> Fix:
    given, patch = keyword(own_call(scene.call), "ignore_index"), Patch()
    _sum_over(scene.call, f"({{}} != {given.text if given else -100}).sum().clamp(min=1)", patch)
    effect = "Such batches add no gradient, and the others are unchanged."
    return safe(patch, "Count a batch with no targets as 0", effect)


def _sum_over(loss: Value, count: str, patch: Patch) -> None:
    """Turns a plain mean into a sum over a `count` of the targets."""
    call, target = own_call(loss), operand(loss, 1)
    require(len(loss.inputs) == 2 and not keyword(call, "reduction"))
    first, again = _twice(target, "targets")
    if first != again:
        patch.replace(target, first)
    patch.set_keyword(call, "reduction", '"sum"')
    patch.wrap(call, "(", f" / {count.replace('{}', again, 1)})")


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
