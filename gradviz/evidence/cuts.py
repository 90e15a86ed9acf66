"""Finds the calls at which values went on without their gradient path, and says how."""

import ast
from collections.abc import Iterable
from functools import lru_cache

from gradviz.evidence import lineage, naming
from gradviz.evidence.words import Reason
from gradviz.model import operators
from gradviz.model.facts import BackwardPass
from gradviz.model.records import NO_NODE, Leaf, Site, Value
from gradviz.source import flow, names
from gradviz.source.search import calls_of
from gradviz.source.syntax import Function, Span

UNSEEN_CONSTRUCTORS = frozenset({"Parameter", "Variable", "Tensor", "FloatTensor"})
_REENTRIES = operators.FROM_PYTHON | {"input", "full", "full_like", "new_full"}
_GRAD_SWITCHES = ("no_grad", "inference_mode", "set_grad_enabled")


def is_cut(value: Value) -> bool:
    return value.first_node == NO_NODE and any(source.tracked for source in value.inputs)


def site_of(cut: Value) -> Site:
    """All calls inside a custom Function run without gradients, so the line that applied it is to blame."""
    return cut.site.function_call or cut.site


def is_discrete(value: Value) -> bool:
    return "float" not in str(value.dtype) and "complex" not in str(value.dtype)


def behind(starts: Iterable[Value], backward: BackwardPass) -> list[Value]:
    """The cuts that these values depend on, following numbers through Python and NumPy too.

    The likeliest culprit comes first: one that kept the values, and of those the earliest.
    """
    found = lineage.ancestors(starts)
    seen = set(found)
    for value in found:
        if (
            value.op.family in _REENTRIES
            and not value.inputs
            and not (value.leaf and value.leaf.is_parameter)
        ):
            escapes = (e for e in backward.escapes if e.serial < value.serial and e not in seen)
            linked = lineage.ancestors(e for e in escapes if _feeds(e.site, value.site, _position(value)))
            found += [each for each in linked if each not in seen]
            seen.update(linked)
    all_cuts = sorted(filter(is_cut, found), key=lambda cut: cut.serial)
    # A cut whose surroundings still had a graph, as in a straight-through estimator, lost nothing.
    bypassed = set(lineage.ancestors(source for cut in all_cuts for source in cut.inputs if source.tracked))
    return sorted(all_cuts, key=lambda cut: ("bool" in str(cut.dtype), is_discrete(cut), cut in bypassed))


def behind_numbers(backward: BackwardPass) -> list[Value]:
    """The cuts behind plain numbers that went into any call of the graph, as in `x * math.exp(p)`."""
    latest = {value.site: value for value in reversed(lineage.ancestors(backward.roots)) if value.inputs}
    escapes = {escape.site: escape for escape in backward.escapes if behind([escape], backward)}
    used = (
        escape
        for escape in escapes.values()
        if any(
            value.serial > escape.serial and _feeds(escape.site, site, None) for site, value in latest.items()
        )
    )
    return behind(used, backward)


def _position(value: Value) -> int | None:
    return value.index if value.op is operators.OUTSIDE and not value.site.library else None


@lru_cache(maxsize=1024)
def _feeds(origin: Site, use: Site, position: int | None) -> bool:
    return bool(use.frames) and flow.feeds(
        origin, use, None if position is None else names.argument(use, position)
    )


def leaves_behind(cut: Value) -> list[Leaf]:
    """The leaves that would get gradients through this call, had it kept the graph."""
    sources = lineage.ancestors(cut.inputs, lambda value: value.first_node != NO_NODE)
    return [source.leaf for source in sources if source.leaf is not None]


def grad_switch(cut: Value) -> tuple[Span, Span] | None:
    """The `with` item or decorator that turned gradients off, and the user's call directly under it."""
    for span in naming.spans_of(cut.site) if cut.no_grad else ():
        for outer in span.ancestors():
            switches = [item.context_expr for item in outer.items] if isinstance(outer, ast.With) else []
            for switch in outer.decorator_list if isinstance(outer, Function) else switches:
                if any(word in span.at(switch).text for word in _GRAD_SWITCHES):
                    return span.at(switch), span
    return None


def left_switched_off(cut: Value) -> Span | None:
    """A `set_grad_enabled(False)` that is a statement by itself, and so has no end."""
    calls = (
        call
        for document in naming.documents_near(cut.site)
        for call in calls_of("set_grad_enabled", document)
    )
    return next(
        (call for call in calls if isinstance(call.parent.node, ast.Expr) and "True" not in call.text), None
    )


def blamed_span(cut: Value) -> Span | None:
    """The code to blame where that is not simply the cut's own call."""
    if cut.op is operators.REWRAPPED:
        return _wrapping(cut)
    switch, tag = grad_switch(cut), manner(cut).tag
    return left_switched_off(cut) if tag == "left-off" else switch[1] if switch and tag == "no_grad" else None


def _wrapping(cut: Value) -> Span | None:
    """`Parameter(x)` and `Variable(x)` cannot be observed, so look between the making of `x` and its use."""
    for span in (*naming.spans_of(cut.inputs[0].site), *naming.spans_of(cut.site)):
        calls = [call for name in UNSEEN_CONSTRUCTORS for call in calls_of(name, span.document)]
        later = [
            call
            for call in calls
            if call.scope is span.scope and (call.node.end_lineno or 0) >= span.node.lineno
        ]
        if later:
            return min(later, key=lambda call: (call.node.lineno, call.node.col_offset))
    return None


def manner(cut: Value) -> Reason:
    """How a call cuts the graph."""
    family, inside = cut.op.family, [frame.code.co_name for frame in cut.site.library]
    if cut.site.function_call is not None:
        if cut.site.function_call.passes_through("checkpoint"):
            effect = "is reentrant and has no input that requires grad"
            return Reason("checkpoint", effect, "pass `use_reentrant=False`")
        effect = "applies a custom Function, which tracks only its own tensor arguments"
        return Reason("other", effect, "pass each tensor that needs a gradient to `apply` directly")
    if "sample" in inside:
        return Reason(
            "sample",
            "draws samples that have no gradient",
            "use `rsample()`, or weight `log_prob` by the reward",
        )
    if "deepcopy" in inside or family == "deepcopy":
        return Reason(
            "deepcopy",
            "makes new leaves with no link to the originals",
            "copy with `clone()`, which keeps the link",
        )
    if "load_state_dict" in inside or cut.op is operators.SET_DATA or (cut.op.in_place and cut.no_grad):
        cure = (
            "pass the tensor itself to the functional form of the layer, or use `torch.func.functional_call`"
        )
        return Reason("assign", "copies the numbers and leaves their graph behind", cure)
    if cut.op is operators.AUTOGRAD_GRAD:
        return Reason(
            "grad",
            "returns gradients that are constants",
            "pass `create_graph=True` to differentiate through them",
        )
    if cut.op is operators.REWRAPPED:
        return Reason(
            "rewrap",
            "makes a new leaf with no history",
            "use the computed tensor as it is, without wrapping it",
        )
    if family in operators.TO_PYTHON:
        return Reason(
            "item",
            "turns the tensor into plain numbers",
            "keep it a tensor, and compute with torch functions",
        )
    if family in operators.FROM_PYTHON:
        cure = "use the tensor as it is, or join several with `torch.stack` or `torch.cat`"
        return Reason("rewrap", "copies the numbers into a new tensor with no history", cure)
    if "state_dict" in inside:
        return Reason("state_dict", "gives the values without their graph", "use `named_parameters()`")
    if family in ("detach", "data"):
        return Reason(
            "detach", "gives the values without their graph", "remove it, and stay in torch up to the loss"
        )
    if cut.no_grad and not grad_switch(cut) and left_switched_off(cut):
        return Reason(
            "left-off", "switches gradients off for good", "use `with torch.no_grad():`, which ends"
        )
    if cut.no_grad:
        return Reason("no_grad", "runs while gradients are switched off", "run it with gradients on")
    if family in ("argmax", "argmin", "argsort", "max", "min", "topk", "sort", "multinomial"):
        cure = "give the scores themselves to the loss, or use a soft choice such as a softmax-weighted sum"
        return Reason("discrete", "gives indices, which have no gradient", cure)
    if "bool" in str(cut.dtype):
        return Reason(
            "discrete",
            "gives true or false, which has no gradient",
            "use a smooth stand-in, such as a sigmoid",
        )
    if is_discrete(cut):
        cure = "stay in floating point, and interpolate if you need a value between two integers"
        return Reason("discrete", "gives integers, which have no gradient", cure)
    return Reason("other", "has no derivative", "replace it with a differentiable operation")
