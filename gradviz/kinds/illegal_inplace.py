from dataclasses import replace

from gradviz import operators
from gradviz.analysis import naming, words
from gradviz.analysis.drawing import Drawing
from gradviz.fixes.illegal_inplace import for_refusal
from gradviz.kinds.base import Rule
from gradviz.model.facts import Fact, FailedCall
from gradviz.model.findings import Finding
from gradviz.model.places import Related
from gradviz.model.records import Value
from gradviz.source import names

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
            self.report.explained_errors.add(fact.error)
            self.add(fact.call.site, lambda: self._finding(refusal, target))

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
            fixes=for_refusal(refusal, write),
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
