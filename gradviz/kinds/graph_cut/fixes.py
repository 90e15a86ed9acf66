"""Fixes that mend a cut in the graph."""

import ast
from collections.abc import Callable, Sequence

from gradviz.analysis import lineage, naming, words
from gradviz.analysis.rewrites import updates
from gradviz.analysis.rewrites.arguments import detach_for, not_reentrant
from gradviz.analysis.rewrites.locate import argument, call_at, operand, own_call
from gradviz.analysis.rewrites.offer import changing, need, require
from gradviz.kinds.graph_cut import causes, cuts
from gradviz.kinds.graph_cut.causes import Cut
from gradviz.model.facts import BackwardPass
from gradviz.model.operators import Trait
from gradviz.model.places import Fix
from gradviz.model.records import Value
from gradviz.source import edits, flow, names, packages, uses
from gradviz.source.edits import Patch
from gradviz.source.search import applies, called, calls_in, following, is_argument, parts, prefix, receiver
from gradviz.source.syntax import Span, innermost

_Shown = ast.FormattedValue | ast.Compare
_TAKE_BOTH = ("print", "format", "len", "append", "clear", "backward", "item")
_FLOWS_AGAIN = "The values stay the same, and gradients reach what came before this line."


def for_cut(cause: Cut, cut: Value, backward: BackwardPass, revived: Value | None) -> tuple[Fix, ...]:
    if cause is Cut.CHECKPOINT:
        return (not_reentrant(cuts.site_of(cut)),)
    if cause is Cut.REBOUND:
        return (updates.in_place(cut.site),)
    require(cause in (Cut.NO_GRAD, Cut.LEFT_OFF) or not packages.is_beneath(cut.site))
    patch = Patch()
    title = need(_MENDS.get(cause))(cut, backward, patch)
    if revived is not None and revived.op.has(Trait.FLAG_ONLY):
        _drop_revival(call_at(revived.site), patch)
    return (changing(patch, title, _FLOWS_AGAIN),)


def _copies(call: Span) -> bool:
    return applies(call, Trait.FROM_PYTHON) or called(call) in causes.UNSEEN_CONSTRUCTORS - {"Parameter"}


def _drop_revival(span: Span, patch: Patch) -> None:
    if isinstance(span.node, ast.Attribute) or isinstance(span.parent.node, ast.Expr):
        patch.delete(span.statement)
    else:
        patch.unwrap(span, need(names.operand(span, 0)))


def _undetach(cut: Value, backward: BackwardPass, patch: Patch) -> str:
    span = own_call(cut)
    exports = (escape for escape in backward.escapes if cut in lineage.ancestors([escape]))
    require(not any(_reentries(escape, backward) for escape in exports))
    require(not cut.site.library and not isinstance(span.parent.node, ast.Expr))
    if [target.text for target in names.assigned_to(span)] == [operand(cut, 0).text]:
        patch.delete(span.statement)
    else:
        patch.unwrap(span.parent if _copies(span.parent) else span, operand(cut, 0))
    _keep_off_earlier_losses(span, span.statement, patch)
    return f"Drop the {words.code(cut.op.name)}"


def _keep_off_earlier_losses(value: Span, statement: Span, patch: Patch) -> None:
    """As in a GAN, all but the last loss on a tensor still need it without its graph."""
    for target in names.assigned_to(value):
        passes = [each for each in following(statement) if calls_in([each], "backward")]
        users = [each for each in passes if target.text in flow.variables(each)]
        for earlier in users[:-1]:
            detach_for(earlier, target, patch)


def _keep_vars(cut: Value, backward: BackwardPass, patch: Patch) -> str:
    patch.set_keyword(call_at(cut.site), "keep_vars", "True")
    return "Keep the parameters themselves"


def _soften(cut: Value, backward: BackwardPass, patch: Patch) -> str:
    """A thresholded probability can keep its hard values and borrow the gradient of the soft ones."""
    test, soft = own_call(cut), operand(cut, 0)
    cast = test.parent.parent
    require(isinstance(test.node, ast.Compare) and isinstance(test.node.ops[0], ast.Gt | ast.GtE))
    require(applies(cast, Trait.TO_FLOAT) and isinstance(soft.node, ast.Name))
    patch.wrap(cast, "(", f" + ({soft.text} - {soft.text}.detach()))")
    return "Use a straight-through estimator"


def _reentries(escape: Value, backward: BackwardPass) -> list[Value]:
    """The tensors behind the loss that were made from numbers which left torch here."""
    sources = (v for v in lineage.walk(backward.roots) if not v.inputs and not lineage.is_parameter(v))
    later = {value.site: value for value in sources if value.serial > escape.serial}
    return [value for value in later.values() if flow.feeds(escape.site, value.site)]


def _keep_tensor(cut: Value, backward: BackwardPass, patch: Patch) -> str:
    span = call_at(cut.site)
    if receiver(span) == "math" and applies(span, Trait.ALSO_IN_MATH):
        patch.replace(need(span.part("func", "value")), "torch")
        return "Compute it in torch"
    if _copies(span):
        return _unwrap(cut, backward, patch)
    if applies(span, Trait.TO_LIST) and _copies(span.parent):
        patch.unwrap(span.parent, need(names.operand(span, 0)))
        return "Keep it a tensor"
    require(applies(span, Trait.GIVES_NUMBERS))
    patch.unwrap(span, need(names.operand(span, 0)))
    _keep_numbers_elsewhere(span, cut, backward, patch)
    for value in _reentries(cut, backward):
        if value.op.has(Trait.FROM_PYTHON):
            numbers = [each for each in backward.escapes if each.site is cut.site]
            _stack_or_keep(
                own_call(value), bool(value.shape), value, [each.inputs[0] for each in numbers], patch
            )
    return "Keep it a tensor"


def _keep_numbers_elsewhere(number: Span, cut: Value, backward: BackwardPass, patch: Patch) -> None:
    """A tensor can stand in for the number on its way into torch. Other uses get the number."""
    stack = naming.spans_of(cut.site)
    taken = {innermost(value.site) for value in backward.recent if not value.op.has(Trait.TO_PYTHON)}

    def passes_on(span: Span) -> bool:
        is_sum = applies(span, Trait.TOTAL) and not receiver(span)
        return span not in taken and (
            is_sum or isinstance(span.node, ast.BinOp | ast.UnaryOp | ast.Subscript)
        )

    onward = uses.Onward(stack, naming.documents_near(backward.site, [number.document]), passes_on, taken)

    def is_sound(start: Span) -> bool:
        """Whether it is only shown or given to torch, and kept only for torch."""
        spans = onward.all([start])
        kept = (each for each in spans if onward.is_added(each))
        is_used = all(any(uses.applied_to(end) in taken for end in onward.ends([each])) for each in kept)
        ends = (uses.applied_to(end) for end in onward.ends([start]))
        return is_used and all(
            end in taken or isinstance(end.node, _Shown) or called(end) in _TAKE_BOTH for end in ends
        )

    for read in (onward.next(number) or []) if names.assigned_to(number) else [number]:
        if not is_sound(read):
            require(isinstance(read.node, ast.Name) and uses.is_only_from(number.statement, read))
            # Past other functions too, as the cut would only move to one such as `math.sqrt`.
            anyhow = uses.Onward(
                stack, [number.document], lambda span: isinstance(span.node, ast.expr), taken
            )
            require(not any(uses.applied_to(end) in taken for end in anyhow.ends([read])))
            patch.append(read, ".tolist()" if applies(number, Trait.TO_LIST) else ".item()")


def _unwrap(cut: Value, backward: BackwardPass, patch: Patch) -> str:
    call = causes.blamed_span(cut) or call_at(cut.site)
    require(_copies(call))
    reshaped = tuple(cut.shape) != tuple(cut.inputs[0].shape)
    several = len(cut.inputs) > 1 or reshaped or cut.op.has(Trait.TO_PYTHON)
    _stack_or_keep(call, several, cut, cut.inputs, patch)
    return "Join the tensors with `torch.stack`" if several else "Use the tensor as it is"


def _stack_or_keep(call: Span, several: bool, made: Value, tensors: Sequence[Value], patch: Patch) -> None:
    """`tensors` are those that were seen to go into it. Its other items are plain numbers."""
    data = argument(call)
    if not several:
        patch.unwrap(call, data)
        return
    are_tensors = bool(made.shape) and [each.shape for each in tensors] == [made.shape[1:]] * made.shape[0]
    element = f"torch.as_tensor(item, dtype={made.dtype})" + ".reshape(())" * any(
        each.shape for each in tensors
    )
    if are_tensors and not is_argument(data):  # other callers may give numbers
        around = "torch.stack(", ")"
    elif len(made.shape) == 1:
        around = f"torch.stack([{element} for item in ", "])"
    else:
        require(len(made.shape) == 2 and all(map(lineage.is_scalar, tensors)))
        around = f"torch.stack([torch.stack([{element} for item in row]) for row in ", "])"
    patch.unwrap(call, data, around)


def _differentiable_grad(cut: Value, backward: BackwardPass, patch: Patch) -> str:
    patch.set_keyword(call_at(cut.site), "create_graph", "True")
    return "Make this gradient differentiable"


def _reparameterise(cut: Value, backward: BackwardPass, patch: Patch) -> str:
    call = call_at(cut.site)
    drawn_by = {frame.code.co_qualname.partition(".")[0] for frame in cut.site.library}
    require(called(call) == "sample" and not cuts.is_discrete(cut))
    require(drawn_by.isdisjoint({"Bernoulli", "Poisson", "Binomial"}))
    patch.rename(call, "rsample")
    return "Sample with `rsample`"


def _clone(cut: Value, backward: BackwardPass, patch: Patch) -> str:
    call, inside = call_at(cut.site), {frame.code.co_name for frame in cut.site.library}
    require(applies(call, Trait.DEEP_COPY) and "_reconstruct" not in inside)
    copied = argument(call)
    if "_deepcopy_dict" in inside:
        patch.replace(call, f"{{name: tensor.clone() for name, tensor in {edits.atom(copied)}.items()}}")
    elif "_deepcopy_list" in inside:
        patch.replace(call, f"[tensor.clone() for tensor in {edits.source(copied)}]")
    else:
        patch.replace(call, f"{edits.atom(copied)}.clone()")
    return "Copy with `clone`"


def _switch_on_again(cut: Value, backward: BackwardPass, patch: Patch) -> str:
    call = need(causes.left_switched_off(cut))
    off, last, on = call.statement, call.statement.block[-1], f"{prefix(call)}{called(call)}(True)"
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
        require(not any(getattr(part.node, "attr", "") == "grad" for part in parts(holder)))
        patch.replace_lines(holder, holder, "".join(map(edits.lines_of, body)))
        _keep_off_earlier_losses(under, holder, patch)
    else:
        patch.delete_line(switch)
    return f"Run {words.code(under.text)} with gradients on"


_MENDS: dict[Cut, Callable[[Value, BackwardPass, Patch], str]] = {
    Cut.DETACH: _undetach,
    Cut.STATE_DICT: _keep_vars,
    Cut.TRUTH: _soften,
    Cut.NUMBERS: _keep_tensor,
    Cut.NEW_LEAF: _unwrap,
    Cut.NEW_TENSOR: _unwrap,
    Cut.GRAD: _differentiable_grad,
    Cut.SAMPLE: _reparameterise,
    Cut.DEEP_COPY: _clone,
    Cut.NO_GRAD: _switch_on,
    Cut.LEFT_OFF: _switch_on_again,
}
