"""Says how a call cuts the graph, and which of the user's code is to blame for it."""

import ast
from enum import unique

from gradviz import operators
from gradviz.analysis import naming
from gradviz.analysis.rewrites import updates
from gradviz.analysis.words import Cause
from gradviz.kinds.graph_cut.cuts import is_discrete
from gradviz.model.operators import Trait
from gradviz.model.records import Site, Value
from gradviz.source.search import calls_of, is_constant, parts, words_in
from gradviz.source.syntax import Function, Span, statements

UNSEEN_CONSTRUCTORS = frozenset({"Parameter", "Variable", "Tensor", "FloatTensor"})
_GRAD_SWITCHES = ("no_grad", "inference_mode", "set_grad_enabled")


@unique
class Cut(Cause):
    CHECKPOINT = (
        "is a reentrant checkpoint, and none of its inputs requires grad",
        "checkpoint with `use_reentrant=False`, or make an input require grad",
    )
    CUSTOM_FUNCTION = (
        "applies a custom Function, which tracks only its own tensor arguments",
        "pass each tensor that needs a gradient to `apply` directly",
    )
    SAMPLE = "draws samples that have no gradient", "use `rsample()`, or weight `log_prob` by the reward"
    EXCHANGE = (
        "fills tensors that have no graph",
        "put this rank's own tensor back among them, or call the same from `torch.distributed.nn.functional`",
    )
    DEEP_COPY = "makes new leaves with no link to the originals", "copy with `clone()`, which keeps the link"
    ASSIGNMENT = (
        "copies the numbers and leaves their graph behind",
        "pass the tensor itself to the functional form of the layer, or use `torch.func.functional_call`",
    )
    GRAD = "returns gradients that are constants", "pass `create_graph=True` to differentiate through them"
    NEW_LEAF = "makes a new leaf with no history", "use the computed tensor as it is, without wrapping it"
    NUMBERS = "turns the tensor into plain numbers", "keep it a tensor, and compute with torch functions"
    NEW_TENSOR = (
        "copies the numbers into a new tensor with no history",
        "use the tensor as it is, or join several with `torch.stack` or `torch.cat`",
    )
    STATE_DICT = "gives the values without their graph", "use `named_parameters()`"
    DETACH = "gives the values without their graph", "remove it, and stay in torch up to the loss"
    LEFT_OFF = "switches gradients off for good", "use `with torch.no_grad():`, which ends"
    REBOUND = (
        "makes a new tensor, which does not require grad, in place of the one that is trained",
        "update it in place, with `-=` under `torch.no_grad()`, and clear its gradient after each step",
    )
    NO_GRAD = "runs while gradients are switched off", "run it with gradients on"
    INDICES = (
        "gives indices, which have no gradient",
        "give the scores themselves to the loss, or use a soft choice such as a softmax-weighted sum",
    )
    TRUTH = "gives true or false, which has no gradient", "use a smooth stand-in, such as a sigmoid"
    INTEGERS = (
        "gives integers, which have no gradient",
        "stay in floating point, and interpolate if you need a value between two integers",
    )
    OTHER = "has no derivative", "replace it with a differentiable operation"


def of_cut(cut: Value) -> Cut:
    op, inside = cut.op, [frame.code.co_name for frame in cut.site.library]
    if (function := cut.site.function_call) is not None:
        return Cut.CHECKPOINT if function.passes_through("checkpoint") else Cut.CUSTOM_FUNCTION
    likeliest_first = {
        Cut.SAMPLE: "sample" in inside,
        Cut.EXCHANGE: op.has(Trait.COLLECTIVE),
        Cut.DEEP_COPY: "deepcopy" in inside or op.has(Trait.DEEP_COPY),
        Cut.ASSIGNMENT: "load_state_dict" in inside
        or op is operators.SET_DATA
        or (op.in_place and cut.no_grad),
        Cut.GRAD: op is operators.AUTOGRAD_GRAD,
        Cut.NEW_LEAF: op is operators.REWRAPPED,
        Cut.NUMBERS: op.has(Trait.TO_PYTHON),
        Cut.NEW_TENSOR: op.has(Trait.FROM_PYTHON),
        Cut.STATE_DICT: "state_dict" in inside,
        Cut.DETACH: op.has(Trait.DETACHES),
        Cut.REBOUND: cut.no_grad and updates.is_by_rebinding(cut),
        Cut.LEFT_OFF: cut.no_grad and not grad_switch(cut) and left_switched_off(cut),
        Cut.NO_GRAD: cut.no_grad,
        Cut.INDICES: op.has(Trait.GIVES_INDICES),
        Cut.TRUTH: "bool" in str(cut.dtype),
        Cut.INTEGERS: is_discrete(cut),
    }
    return next((cause for cause, fits in likeliest_first.items() if fits), Cut.OTHER)


def grad_switch(cut: Value) -> tuple[Span, Span] | None:
    """The `with` item or decorator that turned gradients off, and the user's call directly under it."""
    for span in naming.spans_of(cut.site) if cut.no_grad else ():
        for outer in span.ancestors():
            switches = [item.context_expr for item in outer.items] if isinstance(outer, ast.With) else []
            for switch in outer.decorator_list if isinstance(outer, Function) else switches:
                if not words_in(span.at(switch)).isdisjoint(_GRAD_SWITCHES):
                    return span.at(switch), span
    return None


def left_switched_off(cut: Value) -> Span | None:
    """A `set_grad_enabled(False)` that is a statement by itself, and so has no end."""
    calls = naming.calls_near("set_grad_enabled", cut.site)
    alone = (call for call in calls if isinstance(call.parent.node, ast.Expr))
    return next((call for call in alone if not any(is_constant(part, True) for part in parts(call))), None)


def blamed_span(cut: Value) -> Span | None:
    """The code to blame where that is not simply the cut's own call."""
    if cut.op is operators.REWRAPPED:
        return _wrapping(cut)
    switch, cause = grad_switch(cut), of_cut(cut)
    if cause is Cut.LEFT_OFF:
        return left_switched_off(cut)
    return switch[1] if switch and cause is Cut.NO_GRAD else None


def _wrapping(cut: Value) -> Span | None:
    """`Parameter(x)` and `Variable(x)` cannot be observed, so look between the making of `x` and its use."""
    for span in (*naming.spans_of(cut.inputs[0].site), *naming.spans_of(cut.site)):
        calls = [call for name in UNSEEN_CONSTRUCTORS for call in calls_of(name, span.document)]
        line = span.node.lineno
        later = [call for call in calls if call.scope is span.scope and (call.node.end_lineno or 0) >= line]
        if later:
            return min(later, key=lambda call: (call.node.lineno, call.node.col_offset))
    return None


def last_freeze(site: Site) -> Span | None:
    """The last statement that sets `requires_grad` to False."""
    for document in naming.documents_near(site):
        for statement in reversed(statements(document)):
            for part in parts(statement) if isinstance(statement.node, ast.Assign | ast.Expr) else ():
                is_flag = operators.operator(getattr(part.node, "attr", "")).has(Trait.FLAG_ONLY)
                given = [part.parent.part("value"), *part.parent.arguments]
                if is_flag and any(is_constant(each, False) for each in given):
                    return statement
    return None
