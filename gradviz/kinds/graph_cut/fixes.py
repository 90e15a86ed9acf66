"""Fixes that mend a cut in the graph."""

import ast
from collections.abc import Callable
from functools import partial

from gradviz import operators
from gradviz.analysis import lineage, words
from gradviz.analysis.rewrites.arguments import detach_for, not_reentrant
from gradviz.analysis.rewrites.locate import argument, call_at, operand, own_call, torch_name
from gradviz.analysis.rewrites.offer import changing, need, offers, require
from gradviz.kinds.graph_cut import causes, cuts
from gradviz.model.facts import BackwardPass
from gradviz.model.places import Fix
from gradviz.model.records import Value
from gradviz.source import edits, flow, names
from gradviz.source.edits import Patch
from gradviz.source.search import called, calls_in, following, parts, reads, receiver
from gradviz.source.syntax import Span

_FLOWS_AGAIN = "The values stay the same, and gradients reach what came before this line."
_MATH = ("exp", "log", "sqrt", "sin", "cos", "tan", "tanh", "log10", "log2", "log1p")
_COPYING = operators.FROM_PYTHON | (causes.UNSEEN_CONSTRUCTORS - {"Parameter"})


def for_cut(tag: str, cut: Value, backward: BackwardPass, revived: Value | None) -> tuple[Fix, ...]:
    if tag == "checkpoint":
        return offers(partial(not_reentrant, cuts.site_of(cut)))
    mend = _MENDS.get(tag)

    def attempt() -> Fix:
        patch = Patch()
        title = need(mend)(cut, backward, patch)
        if revived is not None and revived.op.family == "requires_grad":
            _drop_revival(call_at(revived.site), patch)
        return changing(patch, title, _FLOWS_AGAIN)

    return offers(attempt)


def _drop_revival(span: Span, patch: Patch) -> None:
    if isinstance(span.node, ast.Attribute) or isinstance(span.parent.node, ast.Expr):
        patch.delete(span.statement)
    else:
        patch.unwrap(span, need(names.operand(span, 0)))


def _undetach(cut: Value, backward: BackwardPass, patch: Patch) -> str:
    span = own_call(cut)
    exports = (escape for escape in backward.escapes if cut in lineage.ancestors([escape]))
    require(not any(_reaches_loss(escape, backward) for escape in exports))
    require(not cut.site.library and not isinstance(span.parent.node, ast.Expr))
    if called(span.parent) in _COPYING:
        patch.unwrap(span.parent, operand(cut, 0))
    else:
        patch.unwrap(span, operand(cut, 0))
    # As in a GAN, earlier losses on the same tensor still need it without its graph.
    for target in names.assigned_to(span):
        passes = [each for each in following(span.statement) if calls_in([each], "backward")]
        users = [each for each in passes if any(reads(part, target.text) for part in flow.sources(each))]
        for earlier in users[:-1]:
            detach_for(earlier, target, patch)
    return f"Drop the {words.code(cut.op.name)}"


def _keep_vars(cut: Value, backward: BackwardPass, patch: Patch) -> str:
    patch.set_keyword(call_at(cut.site), "keep_vars", "True")
    return "Keep the parameters themselves"


def _soften(cut: Value, backward: BackwardPass, patch: Patch) -> str:
    """A thresholded probability can keep its hard values and borrow the gradient of the soft ones."""
    test, soft = own_call(cut), operand(cut, 0)
    cast = test.parent.parent
    require(isinstance(test.node, ast.Compare) and isinstance(test.node.ops[0], ast.Gt | ast.GtE))
    require(called(cast) == "float" and isinstance(soft.node, ast.Name))
    patch.wrap(cast, "(", f" + ({soft.text} - {soft.text}.detach()))")
    return "Use a straight-through estimator"


def _reaches_loss(escape: Value, backward: BackwardPass) -> bool:
    return any(
        value.serial > escape.serial and flow.feeds(escape.site, value.site) for value in _reentries(backward)
    )


def _reentries(backward: BackwardPass) -> list[Value]:
    return [
        value
        for value in lineage.ancestors(backward.roots)
        if not value.inputs and not (value.leaf and value.leaf.is_parameter)
    ]


def _keep_tensor(cut: Value, backward: BackwardPass, patch: Patch) -> str:
    span = call_at(cut.site)
    if receiver(span) == "math" and called(span) in _MATH:
        patch.replace(need(span.part("func", "value")), torch_name(cut.site))
        return "Compute it in torch"
    if called(span) in _COPYING:
        return _unwrap(cut, backward, patch)
    if called(span) == "tolist" and called(span.parent) in _COPYING:
        patch.unwrap(span.parent, need(names.operand(span, 0)))
        return "Keep it a tensor"
    require(called(span) in ("item", "float", "tolist"))
    patch.unwrap(span, need(names.operand(span, 0)))
    for value in {value.site: value for value in _reentries(backward)}.values():
        if (
            value.serial > cut.serial
            and value.op.family in operators.FROM_PYTHON
            and flow.feeds(cut.site, value.site)
        ):
            _stack_or_keep(own_call(value), not lineage.is_scalar(value) or bool(value.shape), value, patch)
    return "Keep it a tensor"


def _unwrap(cut: Value, backward: BackwardPass, patch: Patch) -> str:
    call = causes.blamed_span(cut) or own_call(cut)
    require(called(call) in _COPYING)
    several = (
        len(cut.inputs) > 1
        or tuple(cut.shape) != tuple(cut.inputs[0].shape)
        or cut.op.family in operators.TO_PYTHON
    )
    _stack_or_keep(call, several, cut, patch)
    return "Join the tensors with `torch.stack`" if several else "Use the tensor as it is"


def _stack_or_keep(call: Span, several: bool, made: Value, patch: Patch) -> None:
    data = argument(call)
    if not several:
        patch.unwrap(call, data)
        return
    torch = torch_name(made.site)
    items = (item for part in parts(data) for item in getattr(part.node, "elts", []))
    element = f"{torch}.as_tensor(item, dtype={made.dtype})"
    if not any(isinstance(item, ast.Constant | ast.List) for item in items):
        around = f"{torch}.stack(", ")"
    elif len(made.shape) == 1:
        around = f"{torch}.stack([{element} for item in ", "])"
    else:
        require(len(made.shape) == 2)
        around = f"{torch}.stack([{torch}.stack([{element} for item in row]) for row in ", "])"
    patch.unwrap(call, data, around)


def _differentiable_grad(cut: Value, backward: BackwardPass, patch: Patch) -> str:
    patch.set_keyword(call_at(cut.site), "create_graph", "True")
    return "Make this gradient differentiable"


def _reparameterise(cut: Value, backward: BackwardPass, patch: Patch) -> str:
    call = call_at(cut.site)
    drawn_by = {frame.code.co_qualname.partition(".")[0] for frame in cut.site.library}
    require(
        called(call) == "sample"
        and not cuts.is_discrete(cut)
        and drawn_by.isdisjoint({"Bernoulli", "Poisson", "Binomial"})
    )
    patch.rename(call, "rsample")
    return "Sample with `rsample`"


def _clone(cut: Value, backward: BackwardPass, patch: Patch) -> str:
    call, inside = call_at(cut.site), {frame.code.co_name for frame in cut.site.library}
    require(called(call) == "deepcopy" and "_reconstruct" not in inside)
    copied = argument(call)
    if "_deepcopy_dict" in inside:
        patch.replace(call, f"{{name: tensor.clone() for name, tensor in {edits.atom(copied)}.items()}}")
    elif "_deepcopy_list" in inside:
        patch.replace(call, f"[tensor.clone() for tensor in {edits.source(copied)}]")
    else:
        patch.replace(call, f"{edits.atom(copied)}.clone()")
    return "Copy with `clone`"


def _switch_on_again(cut: Value, backward: BackwardPass, patch: Patch) -> str:
    off = need(causes.left_switched_off(cut)).statement
    last, on = off.block[-1], off.text.partition("(")[0] + "(True)"
    require(last != off and not calls_in(following(off), "backward"))
    (patch.insert_before if isinstance(last.node, ast.Return) else patch.insert_after)(last, on)
    return "Switch gradients on again"


def _switch_on(cut: Value, backward: BackwardPass, patch: Patch) -> str:
    switch, under = need(causes.grad_switch(cut))
    holder = switch.statement
    if isinstance(holder.node, ast.With):
        require(len(holder.node.items) == 1)
        body = [holder.at(each) for each in holder.node.body]
        # Updates under the same `no_grad` need it.
        require(not any(called(part).endswith("_") for each in body for part in parts(each)))
        patch.replace_lines(holder, holder, "".join(map(edits.lines_of, body)))
    else:
        patch.delete_line(switch)
    return f"Run {words.code(under.text)} with gradients on"


_MENDS: dict[str, Callable[[Value, BackwardPass, Patch], str]] = {
    "detach": _undetach,
    "state_dict": _keep_vars,
    "discrete": _soften,
    "item": _keep_tensor,
    "rewrap": _unwrap,
    "grad": _differentiable_grad,
    "sample": _reparameterise,
    "deepcopy": _clone,
    "no_grad": _switch_on,
    "left-off": _switch_on_again,
}
