"""Says how a call cuts the graph, and which of the user's code is to blame for it."""

import ast

from gradviz import operators
from gradviz.analysis import naming
from gradviz.analysis.words import Reason
from gradviz.kinds.graph_cut.cuts import is_discrete
from gradviz.model.records import Value
from gradviz.source.search import calls_of
from gradviz.source.syntax import Function, Span

UNSEEN_CONSTRUCTORS = frozenset({"Parameter", "Variable", "Tensor", "FloatTensor"})
_GRAD_SWITCHES = ("no_grad", "inference_mode", "set_grad_enabled")


def of_cut(cut: Value) -> Reason:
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
    switch, tag = grad_switch(cut), of_cut(cut).tag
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
