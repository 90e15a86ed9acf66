import ast
import textwrap
from dataclasses import replace
from functools import partial

from gradviz import operators
from gradviz.analysis import lineage, naming, words
from gradviz.analysis.drawing import Drawing
from gradviz.analysis.rewrites import out_of_place
from gradviz.analysis.rewrites.locate import call_at, own_call, torch_name
from gradviz.analysis.rewrites.offer import need, offers, require, safe
from gradviz.kinds.base import Rule
from gradviz.model.facts import Fact, FailedCall
from gradviz.model.findings import Finding
from gradviz.model.places import Fix, Related
from gradviz.model.records import Site, Value
from gradviz.report import raised
from gradviz.source import edits, names
from gradviz.source.edits import Patch
from gradviz.source.search import called, following, keyword, parts

_ABOUT_WRITING = ("in-place", "inplace", "out=", "single memory location", "cannot resize variables")
_VIEWS = {
    "MULTI_OUTPUT_NODE": "one of several views that a single call returned",
    "NO_GRAD_MODE": "a view made under `no_grad`",
    "IN_CUSTOM_FUNCTION": "a view returned by a custom Function or a backward hook",
    "INFERENCE_MODE": "a view made in inference mode",
}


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
        if not isinstance(fact, FailedCall) or not any(
            phrase in fact.error.lower() for phrase in _ABOUT_WRITING
        ):
            return
        refusal = fact if fact.observed else _from_message(fact)
        if (target := refusal.target) is not None:
            site = fact.call.site
            self.add(site, lambda: self._finding(refusal, target), explains=raised(site, fact.error))

    def _finding(self, refusal: FailedCall, target: Value) -> Finding:
        write = (
            refusal.last_write.result if refusal.last_write and refusal.last_write.result else refusal.call
        )
        written = names.written(write.site) if refusal.writes else None
        name = written.text if written else naming.text_of(target)
        base = refusal.base and naming.name_of(refusal.base)
        what, cure = _objection(refusal, words.code(name), base if base != name else None)
        made = [
            _made(
                target,
                "view" if refusal.base else "created",
                f"{'the view' if refusal.base else words.code(name)} was made here",
            )
        ]
        if (
            refusal.base is not None
            and refusal.is_leaf
            and not (refusal.base.leaf and refusal.base.leaf.is_parameter)
        ):
            made.append(_made(refusal.base, "created", "the leaf was made here"))
        used = (
            None
            if refusal.writes
            else naming.mention(refusal.call, "used", "fails when the view is next used")
        )
        drawing = Drawing(None, [write, target, *filter(None, [refusal.base])])
        return self.finding(
            "error",
            f"{words.code(naming.call_text(write.site, write.op.name))} writes in place to {what}",
            naming.place_of(write),
            label="written here",
            step=refusal.call.step,
            names=[
                name,
                base,
                naming.name_of(target),
                *target.names,
                *(refusal.base.names if refusal.base else ()),
            ],
            related=[*(each for each in made if each and each.line != naming.place_of(write).line), used],
            notes=[
                "writing through `.data` would hide the write from autograd, and with it any wrong gradient"
            ]
            if refusal.is_leaf
            else [],
            help=[cure],
            fixes=partial(for_refusal, refusal, write),
            graph=drawing.graph,
            culprit_node=drawing.id_of(write),
            focus=drawing.ids_of([refusal.base, target, write]),
        )


def _from_message(refusal: FailedCall) -> FailedCall:
    """With no trace, PyTorch's own words are all that tells what was written to."""
    error = refusal.error
    kind = (
        "MULTI_OUTPUT_NODE" if "multiple views" in error else "NO_GRAD_MODE" if "no_grad" in error else None
    )
    leaf, overlapping = "leaf Variable" in error, "single memory" in error
    return replace(
        refusal, writes=True, target=refusal.call, is_leaf=leaf, view_kind=kind, overlapping=overlapping
    )


def _made(value: Value, role: str, label: str) -> Related | None:
    if value.op is not operators.OUTSIDE:
        return naming.mention(value, role, label)
    origin = naming.origin_of(value)
    return origin and naming.mention_span(origin, role, label)


def _objection(refusal: FailedCall, name: str, base: str | None) -> tuple[str, str]:
    """What was written to, and what to do."""
    new_tensor = (
        "compute a new tensor in place of the write, or `clone()` first; gradients then flow through it"
    )
    if "out=" in refusal.error:
        return f"{name} through `out=`, which has no derivative", "drop `out=` and assign the result"
    if refusal.is_leaf:
        owner = refusal.base or refusal.target
        what = f"{name}, {'a view of ' if 'a view of' in refusal.error else ''}a leaf that requires grad"
        if refusal.base is not None and base:
            what = f"{name}, a view of the leaf {words.code(base)}"
        leaf = owner and owner.leaf
        if not leaf or leaf.is_parameter or leaf.optimizer or leaf.gradient_read:
            return (
                what,
                "to set or update its values, do this under `with torch.no_grad():`; "
                "to use changed values in the graph, compute a new tensor",
            )
        return (
            what,
            f"if {name} only collects results, create it without `requires_grad=True`; "
            "it gets a graph from what is put into it",
        )
    if refusal.inference:
        return f"{name}, which was made in inference mode", "`clone()` it first, or make it under `no_grad`"
    if refusal.overlapping:
        return (
            f"{name}, an expanded view whose elements share memory",
            "`clone()` it after expanding, or use `repeat`",
        )
    return f"{name}, {_VIEWS.get(refusal.view_kind or '', 'a view that autograd cannot follow')}", new_tensor


def for_refusal(refusal: FailedCall, write: Value) -> tuple[Fix, ...]:
    owner = need(refusal.base or refusal.target)
    elsewhere, copy = partial(_refused_elsewhere, write), partial(_copy_first, write)
    if not refusal.is_leaf or "out=" in refusal.error:
        return offers(elsewhere, copy, most=1)
    leaf = owner.leaf
    updates = any(value.op is operators.GRADIENT for value in lineage.ancestors(write.inputs)[:16])
    if updates or (leaf and (leaf.is_parameter or leaf.optimizer)):
        in_forward = write.module is not None
        return offers(
            *(
                [elsewhere, copy]
                if in_forward and not _targets_attribute(write)
                else [partial(_untracked, write.site)]
            ),
            most=1,
        )
    collects = any(source.requires_grad for source in write.inputs[1:])
    return offers(*([partial(_plain_accumulator, owner)] if collects else []), elsewhere, copy, most=1)


def _targets_attribute(write: Value) -> bool:
    target = names.written(write.site)
    return target is not None and isinstance(target.node, ast.Attribute)


def _refused_elsewhere(write: Value) -> Fix:
    patch = Patch()
    out_of_place.rewrite(write, patch)
    return safe(patch, "Make a new tensor in place of the write")


def _copy_first(write: Value) -> Fix:
    target, patch = need(names.written(write.site)), Patch()
    require(isinstance(target.node, ast.Name) and not target.loop)
    patch.insert_before(own_call(write).statement, f"{target.text} = {target.text}.clone()")
    return safe(patch, f"Write to a copy of {words.code(target.text)}")


def _untracked(site: Site) -> Fix:
    """Takes in the neighbouring writes as well, which would fail next."""
    statement, patch = call_at(site).statement, Patch()
    run = [statement]
    for later in following(statement):
        in_place = isinstance(later.node, ast.Expr) and called(later.at(later.node.value)).endswith("_")
        if not (in_place or (type(later.node) is type(statement.node) is ast.AugAssign)):
            break
        run.append(later)
    body = textwrap.indent("".join(map(edits.lines_of, run)), edits.indent_unit(statement.document))
    patch.replace_lines(statement, run[-1], f"with {torch_name(site)}.no_grad():\n{body}")
    return safe(
        patch, "Write under `no_grad`", "The values change, and the tensor goes on being trained from them."
    )


def _plain_accumulator(owner: Value) -> Fix:
    made = naming.origin_of(owner) if owner.op is operators.OUTSIDE else call_at(owner.site)
    call, patch = (
        need(next((part for part in parts(need(made)) if keyword(part, "requires_grad")), None)),
        Patch(),
    )
    patch.drop_keyword(call, "requires_grad")
    return safe(patch, "Create it without `requires_grad`", "It gets its graph from what is put into it.")
