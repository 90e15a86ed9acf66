from collections.abc import Hashable
from functools import partial

from gradviz import operators
from gradviz.analysis import lineage, naming, timelines, words
from gradviz.analysis.drawing import Drawing, saved_name
from gradviz.analysis.rewrites import overwritten
from gradviz.analysis.rewrites.offer import first_of, need, safe
from gradviz.kinds.base import Rule
from gradviz.model.facts import Fact, Mutation
from gradviz.model.findings import Finding
from gradviz.model.operators import Trait
from gradviz.model.places import Fix
from gradviz.model.records import Value, Write
from gradviz.operators import table
from gradviz.report import Report
from gradviz.source import names
from gradviz.source.edits import Patch
from gradviz.source.search import applies, parts, receiver, words_in
from gradviz.source.syntax import Span, location

_THROUGH_DATA = (
    "a write through `.data` hides from PyTorch's version check; it removes the error, not the fault"
)
_UNVERSIONED_STEP = "this {} step does not raise its parameters' versions, so PyTorch's check cannot see it"
_UNVERSIONED_CALL = "here `{}` did not raise the versions of what it wrote, so PyTorch's check cannot see it"
_COPY = (
    "copy the data here, with `.copy()` or `.clone()`, "
    "so that later changes to the array stay out of the graph"
)


class SilentMutation(Rule):
    """A saved tensor changed with no version bump, so the gradient is wrong and nothing is raised.

    PyTorch notices in-place writes by a version counter, and some writes go around it: those through
    `.data`, those of an optimizer with `fused=True`, some `torch._foreach_` calls, and those that NumPy
    makes to memory it shares with a tensor. Backward then computes with the new values as if they were
    the old ones. Using `.data` to silence an `inplace-modified` error turns it into this fault.

    The culprit is the write or, where that happens outside torch, the line that made the alias.
    """

    kind = "silent-mutation"
    order = 50
    facts = (Mutation,)

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self._counted_in: dict[Hashable, int] = {}

    def observe(self, fact: Fact) -> None:
        if not isinstance(fact, Mutation):
            return
        if (origin := fact.write or (fact.alias and lineage.first_state(fact.alias))) is None:
            return
        if any(frame.code.co_filename.endswith("gradcheck.py") for frame in origin.site.library):
            return  # torch's finite differences put every value back
        cause = location(origin.site)
        if self._counted_in.get(cause) != fact.backward.step:
            self.add(cause, lambda: self._finding(fact))
            self._counted_in[cause] = fact.backward.step

    def _finding(self, mutation: Mutation) -> Finding:
        backward, node, saved, write = mutation.backward, mutation.node, mutation.saved, mutation.write
        name = saved_name(saved, node.value) or (mutation.alias and naming.name_of(mutation.alias))
        through = write and timelines.written_name(write)
        tensor = words.code(name or through or "a saved tensor")
        culprit: naming.Where
        if write is not None:
            change = f"{naming.quoted_call(write.site, write.op.name)} changed {tensor}"
            culprit, label = write.site, "written here, with no new version"
            how = _why_unnoticed(write)
            fixes = partial(overwritten.for_conflict, backward, node, saved, write)
            advice = f"write after the last backward that needs {tensor}, or write to a `clone()`"
        else:
            assert mutation.alias is not None
            change, label = f"{tensor} was changed outside torch", "shares its memory with a NumPy array"
            span = _alias_span(mutation.alias)
            culprit = span or mutation.alias
            how = "its contents differ from when it was saved, though no torch operation wrote to it"
            fixes, advice = partial(_copy_data, span), _COPY
        own = (write and (write.result or write.target)) or mutation.alias
        drawing = Drawing(backward, [own])
        return self.finding(
            "error",
            f"{change} after it was saved, so backward used the wrong values",
            culprit,
            label=label,
            step=backward.step,
            names=[name, through, *saved.names],
            related=[
                node.value and naming.mention(node.value, "saved", f"saved here, in step {node.value.step}"),
                naming.mention(backward.site, "backward", "uses the changed values"),
            ],
            notes=[how],
            help=[advice],
            fixes=fixes,
            timelines=(timelines.of_saved(name or "tensor", backward, node, saved, write, drawing),),
            **drawing.showing([own, node], [own, node, *backward.roots]),
        )


def _why_unnoticed(write: Write) -> str:
    if write.optimizer is not None:
        return _UNVERSIONED_STEP.format(write.optimizer.kind)
    is_own_doing = write.op.has(Trait.ON_LISTS) and not write.target.unversioned
    return _UNVERSIONED_CALL.format(write.op.name) if is_own_doing else _THROUGH_DATA


def _alias_span(alias: Value) -> Span | None:
    """`from_numpy` cannot be observed, so go from the tensor's first use back to its definition."""
    origin = lineage.first_state(alias)
    given = names.argument(origin.site, origin.index) if origin.op is operators.OUTSIDE else None
    if given is None or _names_numpy(given):
        return given or next(iter(naming.spans_of(origin.site)), None)
    made = naming.origin_of(origin) or given
    if _names_numpy(made):
        return made
    calls = naming.calls_near(table.FROM_NUMPY, origin.site)
    called = [call for call in calls if call.function_name in words_in(made)]
    return called[0] if called else calls[0] if len(calls) == 1 else made


def _names_numpy(span: Span) -> bool:
    return not words_in(span).isdisjoint(("numpy", table.FROM_NUMPY))


def _copy_data(span: Span | None) -> tuple[Fix, ...]:
    """`span` makes a tensor and an array share their memory."""
    calls = (part for part in parts(need(span)) if receiver(part) not in ("np", "numpy"))
    call = first_of(each for each in calls if applies(each, Trait.ADOPTS_ARRAY, Trait.SHARES_WITH_NUMPY))
    patch = Patch()
    patch.append(call, ".clone()" if applies(call, Trait.ADOPTS_ARRAY) else ".copy()")
    return (safe(patch, "Copy the data", "Backward then sees the values that the forward pass saw."),)
