"""Finds the code that a fix is to edit, and gives the fix up if it is not there."""

import ast

from gradviz import operators
from gradviz.analysis import naming
from gradviz.analysis.constructions import constructions
from gradviz.analysis.rewrites.offer import need, require
from gradviz.model.operators import Trait
from gradviz.model.records import Site, Value
from gradviz.source import flow, names, packages
from gradviz.source.edits import NoEdit
from gradviz.source.search import called, calls_in, following, words_in
from gradviz.source.syntax import Span, innermost, span_of


def call_at(site: Site) -> Span:
    """The user's innermost expression at a site."""
    return need(innermost(site))


def own_call(value: Value) -> Span:
    """The user's expression, if it is the very operator that ran, and not something that called it."""
    call = call_at(value.site)
    require(packages.is_direct(value.site) and not _calls_several(call))
    # With no frame between them, the callee may be a builtin such as `sum`.
    require(
        operators.is_called(value.op, called(call))
        or value.site.library
        or not isinstance(call.node, ast.Call)
    )
    return call


def _calls_several(call: Span) -> bool:
    """As `layer(x)` does in a loop over layers. An edit of it would change them all."""
    function = call.part("func")
    if function is None or isinstance(function.node, ast.Attribute):
        return False
    loops = (each for outer in call.ancestors() for each in (outer, *getattr(outer, "generators", ())))
    targets = (call.at(each.target) for each in loops if isinstance(each, ast.For | ast.comprehension))
    return any(not words_in(function).isdisjoint(words_in(target)) for target in targets)


def operand(value: Value, position: int) -> Span:
    """The expression for a tensor given to an operator, or to the layer that passed it straight on."""
    if naming.in_library_module(value):
        require(not packages.is_beneath(value.site) and position < len(value.inputs))
        require(not _calls_several(call_at(value.site)))
        source = value.inputs[position]
        require(source.op is operators.OUTSIDE or not source.site.is_like(value.site) or not source.module)
        return need(names.argument(value.site, position))
    call = own_call(value)
    is_alias = isinstance(call.node, ast.Call) and not operators.is_called(value.op, called(call))
    given = argument(call, position) if is_alias else need(names.operand(call, position))
    require(not isinstance(given.node, ast.Constant | ast.Starred))
    if isinstance(call.node, ast.BinOp) and len(value.inputs) == 1:
        other = need(names.operand(call, 1 - position))
        require(isinstance(other.node, ast.Constant) or position == value.op.has(Trait.REFLECTED))
    return given


def own_operand(value: Value, position: int = 0) -> Span:
    own_call(value)
    return operand(value, position)


def argument(call: Span, position: int = 0) -> Span:
    """A call's positional argument as written."""
    require(0 <= position < len(call.arguments))
    return call.arguments[position]


def step_after(statement: Span) -> Span | None:
    """The statement that steps an optimizer, if one follows a backward in its block."""
    return next((later for later in following(statement) if calls_in([later], "step")), None)


def side_by_side(first: Site, second: Site) -> tuple[Span, Span]:
    """The statements, in one block, from which two calls were made."""
    depth = flow.shared_depth(first, second)
    require(depth)
    one, other = (need(span_of(site.frames[-depth])).statement for site in (first, second))
    for ours in one.enclosing:
        for theirs in other.enclosing:
            if ours != theirs and theirs in ours.block:
                return ours, theirs
    raise NoEdit


def layer_constructions(value: Value) -> list[Span]:
    """Where the layer that made a call was built; all of its class if its name does not tell."""
    require(not packages.is_beneath(value.site))
    module = need(value.module)
    calls = constructions(module.kind, value.site)
    named = [call for call in calls if names.stored_as(module.name or "", call.statement)]
    require(calls)
    return named or calls


def definitions(value: Value) -> list[Span]:
    """The calls that decide what an operation does: its layer's construction, or the call itself."""
    return layer_constructions(value) if naming.in_library_module(value) else [own_call(value)]
