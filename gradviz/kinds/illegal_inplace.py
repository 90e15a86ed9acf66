import ast
import textwrap
from dataclasses import replace
from enum import unique
from functools import partial
from itertools import takewhile

from gradviz import operators
from gradviz.analysis import lineage, naming, words
from gradviz.analysis.drawing import Drawing
from gradviz.analysis.rewrites import out_of_place, updates
from gradviz.analysis.rewrites.locate import call_at, own_call
from gradviz.analysis.rewrites.offer import changing, first_of, need, offers, require, safe
from gradviz.analysis.words import Cause
from gradviz.kinds.base import Rule
from gradviz.model.facts import Fact, FailedCall
from gradviz.model.findings import Finding
from gradviz.model.operators import Trait
from gradviz.model.places import Fix, Related
from gradviz.model.records import Site, Value
from gradviz.report import raised
from gradviz.source import edits, names, packages, scopes
from gradviz.source.edits import Patch
from gradviz.source.search import called, calls_in, following, involves, keyword, parts, words_in
from gradviz.source.syntax import Span, statements

_Repeated = ast.For | ast.While | ast.FunctionDef
_PASS_A_COPY = "the library writes to what it is given, so pass it a `.clone()` of {name}"
_ABOUT_WRITING = ("in-place", "inplace", "out=", "single memory location", "cannot resize variables")
_COPY = "compute a new tensor in place of the write, or `clone()` first; gradients then flow through it"


@unique
class Objection(Cause):
    OUT_ARGUMENT = "{name} through `out=`, which has no derivative", "drop `out=` and assign the result"
    TRAINED_LEAF = (
        "{name}, {leaf}",
        "to set or update its values, do this under `with torch.no_grad():`; "
        "to use changed values in the graph, compute a new tensor",
    )
    COLLECTING_LEAF = (
        "{name}, {leaf}",
        "if {name} only collects results, create it without `requires_grad=True`; "
        "it gets a graph from what is put into it",
    )
    INFERENCE = "{name}, which was made in inference mode", "`clone()` it first, or make it under `no_grad`"
    OVERLAP = (
        "{name}, an expanded view whose elements share memory",
        "`clone()` it after expanding, or use `repeat`",
    )
    # These go by torch's own names for the kinds of view.
    MULTI_OUTPUT_NODE = "{name}, one of several views that a single call returned", _COPY
    NO_GRAD_MODE = "{name}, a view made under `no_grad`", _COPY
    IN_CUSTOM_FUNCTION = "{name}, a view returned by a custom Function or a backward hook", _COPY
    INFERENCE_MODE = "{name}, a view made in inference mode", _COPY
    OTHER_VIEW = "{name}, a view that autograd cannot follow", _COPY


class IllegalInplace(Rule):
    """An in-place operation on a leaf, or on a view that autograd cannot follow.

    A leaf that requires grad, such as a parameter, has no history that a write could be added to, and
    the same holds for its views. Autograd also refuses writes to the results of `split`, `chunk` and
    `unbind`, to views made under `no_grad` or returned by a custom Function, and to expanded tensors.

    The culprit is the write. The line that made the view or the leaf is shown with it.
    """

    kind = "illegal-inplace"
    order = 30
    facts = (FailedCall,)
    error_texts = (
        "a leaf Variable that requires grad is being used in an in-place operation",
        "a view of a leaf Variable that requires grad is being used in an in-place operation",
        "Output 0 of SplitBackward0 is a view and is being modified inplace",
        "A view was created in no_grad mode and is being modified inplace with grad mode enabled",
        "functions with out=... arguments don't support automatic differentiation",
        "more than one element of the written-to tensor refers to a single memory location",
    )

    def observe(self, fact: Fact) -> None:
        if isinstance(fact, FailedCall) and any(phrase in fact.error.lower() for phrase in _ABOUT_WRITING):
            failure, site = fact if fact.observed else _from_message(fact), fact.call.site
            if (target := failure.target) is not None:
                self.add(site, lambda: self._finding(failure, target), explains=raised(site, fact.error))

    def _finding(self, failure: FailedCall, target: Value) -> Finding:
        write, base = (failure.last_write and failure.last_write.result) or failure.call, failure.base
        written = names.written(write.site) if failure.writes else None
        name, base_name = written.text if written else naming.text_of(target), base and naming.name_of(base)
        objection, culprit, shown = _objection(failure), naming.shown(write), words.code(name)
        leaf = f"{'a view of ' if 'a view of' in failure.error else ''}a leaf that requires grad"
        if base_name and base_name != name:
            leaf = f"a view of the leaf {words.code(base_name)}"
        role, subject = ("view", "the view") if base else ("created", shown)
        made = [_made(target, role, f"{subject} was made here")]
        if base is not None and failure.is_leaf and not lineage.is_parameter(base):
            made.append(_made(base, "created", "the leaf was made here"))
        used = (
            None
            if failure.writes
            else naming.mention(failure.call, "used", "fails when the view is next used")
        )
        is_foreign = failure.writes and packages.is_beneath(write.site) and not lineage.is_parameter(target)
        what = objection.why.format(name=shown, leaf=leaf)
        hiding = "writing through `.data` would hide the write from autograd, and with it any wrong gradient"
        return self.finding(
            "error",
            f"{naming.quoted(write)} writes in place to {what}",
            culprit,
            label="written here",
            step=failure.call.step,
            names=[name, base_name, naming.name_of(target), *target.names, *(base.names if base else ())],
            related=[*(each for each in made if each and each.line != culprit.line), used],
            notes=[hiding] if failure.is_leaf else [],
            help=[(_PASS_A_COPY if is_foreign else objection.advice).format(name=shown)],
            fixes=partial(_fixes, objection, write, base or target),
            **Drawing(None, [write, target, base]).showing([write], [base, target, write]),
        )


def _from_message(failure: FailedCall) -> FailedCall:
    """With no trace, PyTorch's own words are all that tells what was written to."""
    error = failure.error
    views = {"multiple views": Objection.MULTI_OUTPUT_NODE, "no_grad": Objection.NO_GRAD_MODE}
    kind = next((view.name for phrase, view in views.items() if phrase in error), None)
    failure = replace(failure, writes=True, target=failure.target or failure.call, view_kind=kind)
    return replace(failure, is_leaf="leaf Variable" in error, overlapping="single memory" in error)


def _made(value: Value, role: str, label: str) -> Related | None:
    return naming.mention(lineage.traced(value) or naming.origin_of(value), role, label)


def _objection(failure: FailedCall) -> Objection:
    if "out=" in failure.error:
        return Objection.OUT_ARGUMENT
    if failure.is_leaf:
        leaf = (owner := failure.base or failure.target) and owner.leaf
        is_trained = not leaf or leaf.is_parameter or leaf.optimizer or leaf.gradient_read
        return Objection.TRAINED_LEAF if is_trained else Objection.COLLECTING_LEAF
    if failure.inference or failure.overlapping:
        return Objection.INFERENCE if failure.inference else Objection.OVERLAP
    return Objection.__members__.get(failure.view_kind or "", Objection.OTHER_VIEW)


def _fixes(objection: Objection, write: Value, owner: Value) -> tuple[Fix, ...]:
    anew = partial(out_of_place.for_writes, [write]), partial(_copy_first, write)
    if objection not in (Objection.TRAINED_LEAF, Objection.COLLECTING_LEAF):
        return offers(*anew, most=1)
    leaf = owner.leaf
    if write.op is operators.OUTSIDE and leaf is None:  # nothing is known of it but the line
        return (_under_no_grad(write.site),) if "grad" in words_in(call_at(write.site).statement) else ()
    if _is_update(write):
        require(not updates.may_differentiate(call_at(write.site).statement))
        return (_under_no_grad(write.site),)
    target = names.written(write.site)
    if leaf and (leaf.is_parameter or leaf.optimizer or leaf.gradient_read or _is_asked_for_gradient(target)):
        if not _is_in_forward(write):
            return (_under_no_grad(write.site, is_meant=_follows_backward(write) or _initialises(write)),)
        # Bound to a new tensor, the only name of a leaf would lose it.
        is_local = target and isinstance(target.node, ast.Name) and target.function_name
        may_rebind = is_local and not _is_asked_for_gradient(target)
        return offers(*(anew if may_rebind else ()), partial(_advise_new_tensor, write), most=1)
    collects = any(source.requires_grad for source in write.inputs[1:])
    return offers(*([partial(_plain_accumulator, owner)] if collects else []), *anew, most=1)


def _is_asked_for_gradient(leaf: Span | None) -> bool:
    """The run may have failed before it came to the line that reads `.grad`."""
    if leaf is None:
        return False
    within = statements(leaf.document, leaf.scope)
    return any(part.text == f"{leaf.text}.grad" for each in within for part in parts(each))


def _is_update(write: Value) -> bool:
    """A step along gradients that have a graph of their own is there to be differentiated."""
    near = lineage.nearest(16, write.inputs)
    gradients = [each for each in near if each.op in (operators.GRADIENT, operators.AUTOGRAD_GRAD)]
    return bool(gradients) and not any(each.requires_grad for each in gradients)


def _passes_around(write: Value) -> tuple[bool, bool]:
    """Whether the innermost loop or function that calls backward does so before the write, and after it."""
    for span in naming.spans_of(write.site):
        for outer in (span.at(node) for node in span.ancestors() if isinstance(node, _Repeated)):
            if passes := [call for call in calls_in([outer], "backward") if call.scope is span.scope]:
                before = any(call.node.lineno < span.node.lineno for call in passes)
                # Weights may be set anew for each run of an inner loop.
                is_set_up = all(call.loop and not call.loop.contains(span) for call in passes)
                return before, not before and not (is_set_up and (_fills(write) or span.loop is None))
    return False, False


def _is_in_forward(write: Value) -> bool:
    is_in_module = write.module is not None or call_at(write.site).function_name == "forward"
    return is_in_module or _passes_around(write)[1]


def _follows_backward(write: Value) -> bool:
    return _passes_around(write)[0]


def _fills(write: Value) -> bool:
    return write.op.has(Trait.CONSTANT, Trait.FILL, Trait.OVERWRITES)


def _initialises(write: Value) -> bool:
    """Whether it only gives a parameter its values, and no gradient could have been meant to pass it."""
    is_weight = lineage.is_parameter(lineage.first_state(write.inputs[0])) if write.inputs else True
    is_computed = any(each.requires_grad and not each.leaf for each in write.inputs[1:])
    is_once = any(span.function_name == "__init__" for span in naming.spans_of(write.site))
    return is_weight and (is_once or _fills(write)) and not is_computed


def _advise_new_tensor(write: Value) -> Fix:
    title = (
        f"Compute a new tensor from {words.code(need(names.written(write.site)).text)}, under another name"
    )
    effect = (
        "The write is part of the forward pass: under `no_grad` it would change the leaf itself each time, "
        "and no gradient would pass through it."
    )
    return Fix(title=title, safety="advice", effect=effect)


def _copy_first(write: Value) -> Fix:
    target, patch = need(names.written(write.site)), Patch()
    require(isinstance(target.node, ast.Name) and not target.loop)
    call = call_at(write.site) if write.op is operators.OUTSIDE else own_call(write)
    require(out_of_place.is_read_again(target) or not _is_for_its_effect(call))
    patch.insert_before(call.statement, f"{target.text} = {target.text}.clone()")
    title = f"Write to a copy of {words.code(target.text)}"
    return out_of_place.judged(patch, title, out_of_place.other_readers(target, write.site, is_rebound=True))


def _is_for_its_effect(write: Span) -> bool:
    return not isinstance(write.node, ast.Call) or isinstance(write.parent.node, ast.Expr)


def _under_no_grad(site: Site, is_meant: bool = True) -> Fix:
    """Takes in the neighbouring writes to leaves as well, which would fail next."""
    statement, patch = call_at(site).statement, Patch()
    run = [statement, *takewhile(_writes_to_leaf, following(statement))]
    body = textwrap.indent("".join(map(edits.lines_of, run)), edits.indent_unit(statement.document))
    patch.replace_lines(statement, run[-1], f"with torch.no_grad():\n{body}")
    effect = "The values change, and the tensor goes on being trained from them."
    if is_meant:
        return safe(patch, "Write under `no_grad`", effect)
    effect = "The tensor itself changes each time that this runs, and no gradient passes through the write."
    return changing(patch, "Write under `no_grad`", effect)


def _writes_to_leaf(statement: Span) -> bool:
    value = statement.part("value")
    if value and isinstance(statement.node, ast.Expr) and called(value).endswith("_"):
        written = names.operand(value, 0)
    else:
        written = next(
            (each for each in names.targets(statement) if isinstance(each.node, ast.Subscript)), None
        )
        written = statement.part("target") if isinstance(statement.node, ast.AugAssign) else written
    if written is None or updates.may_differentiate(statement):
        return False
    made = names.bindings(names.without_index(written).text, scopes.sharing_globals(statement.document))
    is_leaf = any(involves(each, Trait.FLAG_ONLY) or "Parameter" in words_in(each) for each in made)
    return is_leaf or "grad" in words_in(statement) or not words_in(written).isdisjoint(("weight", "bias"))


def _plain_accumulator(owner: Value) -> Fix:
    made = naming.origin_of(owner) if owner.op is operators.OUTSIDE else call_at(owner.site)
    call, patch = first_of(part for part in parts(need(made)) if keyword(part, "requires_grad")), Patch()
    patch.drop_keyword(call, "requires_grad")
    return safe(patch, "Create it without `requires_grad`", "It gets its graph from what is put into it.")
