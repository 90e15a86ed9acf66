from functools import partial

from gradviz import operators
from gradviz.analysis import lineage, naming, timelines, words
from gradviz.analysis.drawing import Drawing, saved_name
from gradviz.analysis.rewrites import overwritten
from gradviz.analysis.rewrites.offer import need, offers, safe
from gradviz.kinds.base import Rule
from gradviz.model.facts import Fact, Mutation
from gradviz.model.findings import Finding
from gradviz.model.places import Fix
from gradviz.model.records import Value
from gradviz.report import Report
from gradviz.source import names, places
from gradviz.source.edits import Patch
from gradviz.source.search import called, calls_of, parts
from gradviz.source.syntax import Span, location


class SilentMutation(Rule):
    """A saved tensor changed with no version bump, so the gradient is wrong and nothing is raised.

    PyTorch notices in-place writes by a version counter, and some writes go around it: those through
    `.data`, those of an optimizer with `fused=True`, and those that NumPy makes to memory it shares
    with a tensor. Backward then computes with the new values as if they were the old ones. Using
    `.data` to silence an `inplace-modified` error turns it into this fault.

    The culprit is the write or, where that happens outside torch, the line that made the alias.
    """

    kind = "silent-mutation"
    order = 50
    facts = (Mutation,)

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self._counted: set[object] = set()
        self._step = -1

    def observe(self, fact: Fact) -> None:
        if isinstance(fact, Mutation) and (
            origin := fact.write or (fact.alias and lineage.first_state(fact.alias))
        ):
            if any(frame.code.co_filename.endswith("gradcheck.py") for frame in origin.site.library):
                return  # torch's finite differences put every value back
            if fact.backward.step != self._step:
                self._step, self._counted = fact.backward.step, set()
            cause = location(origin.site)
            if cause not in self._counted:
                self._counted.add(cause)
                self.add(cause, lambda: self._finding(fact))

    def _finding(self, mutation: Mutation) -> Finding:
        backward, node, saved, write = mutation.backward, mutation.node, mutation.saved, mutation.write
        name = saved_name(saved, node.value) or (mutation.alias and naming.name_of(mutation.alias))
        through = write and timelines.written_name(write)
        tensor = words.code(name or through or "a saved tensor")
        if write is not None:
            writer = words.code(naming.call_text(write.site, write.op.name))
            title = f"{writer} changed {tensor} after it was saved, so backward used the wrong values"
            culprit, label = places.of_site(write.site), "written here, with no new version"
            how = (
                "a write through `.data` hides from PyTorch's version check; it removes the error, "
                "not the fault"
            )
            if write.optimizer is not None:
                how = (
                    f"this {write.optimizer.kind} step does not raise its parameters' versions, "
                    "so PyTorch's check cannot see it"
                )
            fixes = partial(overwritten.for_conflict, backward, node, saved, write)
            cure = f"write after the last backward that needs {tensor}, or write to a `clone()`"
        else:
            assert mutation.alias is not None
            title = (
                f"{tensor} was changed outside torch after it was saved, so backward used the wrong values"
            )
            span, label = _alias_span(mutation.alias), "shares its memory with a NumPy array"
            culprit = places.of_span(span) if span else naming.place_of(mutation.alias)
            fixes = partial(for_alias, span)
            how = "its contents differ from when it was saved, though no torch operation wrote to it"
            cure = (
                "copy the data here, with `.copy()` or `.clone()`, "
                "so that later changes to the array stay out of the graph"
            )
        own = (write and (write.result or write.target)) or mutation.alias
        drawing = Drawing(backward, filter(None, [own]))
        return self.finding(
            "error",
            title,
            culprit,
            label=label,
            step=backward.step,
            names=[name, through, *saved.names],
            related=[
                node.value and naming.mention(node.value, "saved", f"saved here, in step {node.value.step}"),
                naming.mention_site(backward.site, "backward", "uses the changed values"),
            ],
            notes=[how],
            help=[cure],
            fixes=fixes,
            graph=drawing.graph,
            culprit_node=drawing.first_id([own, node]),
            focus=drawing.ids_of([own, node, *backward.roots]),
            timelines=(timelines.of_saved(name or "tensor", backward, node, saved, write, drawing),),
        )


def _alias_span(alias: Value) -> Span | None:
    """`from_numpy` cannot be observed, so go from the tensor's first use back to its definition."""
    origin = lineage.first_state(alias)
    given = names.argument(origin.site, origin.index) if origin.op is operators.OUTSIDE else None
    if given is None or "numpy" in given.text:
        return given or next(iter(naming.spans_of(origin.site)), None)
    made = naming.origin_of(origin) or given
    if "numpy" in made.text:
        return made
    calls = [
        call for document in naming.documents_near(origin.site) for call in calls_of("from_numpy", document)
    ]
    called = [call for call in calls if f"{getattr(call.scope, 'name', '?')}(" in made.text]
    return called[0] if called else calls[0] if len(calls) == 1 else made


def for_alias(span: Span | None) -> tuple[Fix, ...]:
    """`span` makes a tensor and an array share their memory."""

    def copy() -> Fix:
        whole, patch = need(span), Patch()
        call = need(
            next(
                (p for p in parts(whole) if called(p) in ("from_numpy", "as_tensor", "asarray", "numpy")),
                None,
            )
        )
        patch.append(call, ".copy()" if called(call) == "numpy" else ".clone()")
        return safe(patch, "Copy the data", "Backward then sees the values that the forward pass saw.")

    return offers(copy)
