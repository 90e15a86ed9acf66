from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from gradviz.analysis import carriers, lineage, naming, timelines, words
from gradviz.analysis.carriers import Carrier
from gradviz.analysis.drawing import Drawing, saved_name, saved_value
from gradviz.analysis.rewrites import old_graphs, out_of_place, overwritten
from gradviz.analysis.rewrites.offer import require
from gradviz.kinds.base import Rule
from gradviz.kinds.inplace_modified import unseen
from gradviz.model.facts import BackwardNode, BackwardPass, Fact, Saved
from gradviz.model.findings import Finding
from gradviz.model.operators import Trait
from gradviz.model.places import Fix
from gradviz.model.records import Write
from gradviz.report import Symptom, raised
from gradviz.source import packages, places
from gradviz.source.names import abbreviate, last_word
from gradviz.source.syntax import Span

_STILL_NEEDED = "while an earlier graph still needed it"


class Conflict(NamedTuple):
    """`write` is None if it was not seen. With `carried`, the node belongs to an earlier step.

    The `suspects` are then the writes in the source that fit what the graph shows.
    """

    backward: BackwardPass
    node: BackwardNode
    saved: Saved
    write: Write | None
    carried: list[Carrier]
    suspects: list[Span]


class InplaceModified(Rule):
    """A tensor that was saved for backward was changed in place.

    Many operations keep an operand or their result, because their derivative needs it. Every tensor
    has a version, which each in-place write raises, and which views and `detach()` share. Backward
    stops when a version is no longer the one that was saved.

    The write can be `+=`, an assignment to a slice, `out=`, a layer with `inplace=True`, or
    `optimizer.step()`. A step is the cause when a graph built before it is used after it: state
    carried from one batch to the next, or two losses with a step between their backward calls.
    `retain_graph=True` turns a `graph-reused` error into this one and cures neither.

    The culprit is the write. The line that saved the tensor is shown with it.
    """

    kind = "inplace-modified"
    order = 10
    facts = (BackwardPass,)
    error_texts = (
        "one of the variables needed for gradient computation has been modified by an inplace operation",
    )

    def observe(self, fact: Fact) -> None:
        if not isinstance(fact, BackwardPass) or fact.error is None or (node := fact.failed_node) is None:
            return
        if (saved := next((each for each in node.saved if each.expected is not None), None)) is not None:
            write = next(iter(timelines.writes_after(node, saved)), None)
            carried = _carried(fact, node)
            evidence = raised(fact.site, fact.error) | Symptom.OLD_GRAPH.of(carriers.sites(carried))
            suspects = [] if write or carried or saved.leaf else unseen.likely_writes(fact, node, saved)
            build = partial(self._finding, Conflict(fact, node, saved, write, carried, suspects))
            self.add(write.site if write else fact.site, build, explains=evidence)

    def _finding(self, conflict: Conflict) -> Finding:
        backward, node, saved, write, carried, suspects = conflict
        suspected = unseen.target_of(suspects[0]) if len(suspects) == 1 else None
        through = (write and timelines.written_name(write)) or (suspected and suspected.text)
        own = saved_value(saved, node.value) or (write and write.target)
        first = own and lineage.first_state(own)
        is_foreign = (
            first and write and packages.is_beneath(first.site) and not packages.is_beneath(write.site)
        )
        origin = naming.name_of(first) if first and not (is_foreign and through) else None
        name = saved_name(saved, node.value) or origin or through
        tensor = words.code(name) if name else f"a tensor of shape {words.shape(saved.shape or ())}"
        saver = lineage.traced(node.value)
        version = f"version {saved.expected}"
        saved_at = saver and naming.mention(saver, "saved", f"saved at {version}, in step {saver.step}")
        culprit: naming.Where
        if write is None and (step := unseen.likely_step(saved, backward, bool(carried))):
            title = f"{tensor} was changed {_STILL_NEEDED}, most likely by {words.code(step.text)}"
            culprit, label = step, f"updates it; it is now at version {saved.version}"
        elif suspected:
            writer = words.code(abbreviate(suspects[0]))
            title = f"{tensor} was changed after it was saved for backward, most likely by {writer}"
            culprit, label = suspects[0], f"writes in place; it is now at version {saved.version}"
        elif write is None:
            title = f"{tensor} was changed in place after it was saved for backward"
            culprit = carried[0].place if carried else saver or backward.site
            label = f"its graph needs version {saved.expected}; the tensor is now at version {saved.version}"
        else:
            writer = (
                naming.quoted(write.result) if write.result else naming.quoted_call(write.site, write.op.name)
            )
            stepped = write.optimizer is not None or (carried and saved.leaf is not None)
            still = _STILL_NEEDED if stepped else "after it was saved for backward"
            title = f"{writer} changed {tensor} {still}"
            culprit = write.result or write.site
            label = f"written here, now version {write.version}{_companions(backward, saved, write)}"
        values = [saver, own, write and write.result, *(carrier.value for carrier in carried)]
        drawing = Drawing(backward, values, {carrier.value: carrier.name for carrier in carried})
        focus = [node, *values, *(user for carrier in carried for user in carrier.users[:1]), *backward.roots]
        carrier_names = [carrier.name for carrier in carried]
        aliases = [alias for carrier in carried for alias in carrier.aliases]
        return self.finding(
            "error",
            title,
            culprit,
            label=label,
            step=backward.step,
            names=[name, *carrier_names, through, origin, *saved.names[:2], *aliases, *saved.names],
            related=[
                saved_at,
                *(naming.mention(each, "written", "may be the write") for each in suspects if not suspected),
                *(
                    carriers.mentions(carried, f"takes {carriers.age(carried[0], backward)}")
                    if carried
                    else ()
                ),
                naming.mention(backward.site, "backward", f"needs {version}"),
            ],
            notes=[*_notes(conflict, name, tensor), *carriers.idle_detaches(backward, carried)],
            help=carriers.advice(carried, backward) if carried else _help(conflict, tensor),
            fixes=partial(_fixes, conflict),
            timelines=(timelines.of_saved(name or "tensor", backward, node, saved, write, drawing),),
            **drawing.showing([write and write.result, own, node], focus),
        )


def _carried(backward: BackwardPass, node: BackwardNode) -> list[Carrier]:
    """The tensors that lead to the node, if it belongs to an earlier step."""
    earlier = carriers.first_pass_after(backward, node)
    is_old = node.number < backward.trace_clock or (earlier and earlier.site.is_like(backward.site))
    return carriers.across_steps(backward, earlier) if is_old else []


def _fixes(conflict: Conflict) -> tuple[Fix, ...]:
    backward, node, saved, write, carried, suspects = conflict
    if carried:
        return old_graphs.for_carriers(backward, carried)
    if write is not None:
        return overwritten.for_conflict(backward, node, saved, write)
    require(len(suspects) == 1)
    return (out_of_place.for_spans(suspects),)


def _companions(backward: BackwardPass, saved: Saved, write: Write) -> str:
    broken = {each.leaf for node in backward.nodes for each in node.saved if each.expected is not None}
    others = len(broken - {saved.leaf, None})
    if write.optimizer is None or not others:
        return ""
    return f" (with {words.counted(others, 'more parameter')} that the graph saved)"


def _notes(conflict: Conflict, name: str | None, tensor: str) -> Iterator[str]:
    backward, node, saved, write, _, suspects = conflict
    saver = naming.operation(call) if (call := lineage.traced(node.value)) else words.code(node.name)
    then, now = f"version {saved.expected}", f"version {saved.version}"
    yield f"the derivative of {saver} needs {tensor} as it was at {then}; it is at {now} now"
    through = write and timelines.written_name(write)
    if through and name and last_word(through) != last_word(name) and saved.leaf is None:
        yield f"{words.code(through)} shares its memory with {tensor}, so writing to one changes both"
    if write is not None and write.op.has(Trait.RENORMS_TABLE):
        yield "an embedding with `max_norm` rescales its own weight each time that it is called"
    if suspects:
        yield "the write was not traced; this is inferred from the graph that survives, and from the source"
    elif write is None and backward.observed:
        yield "the write was not seen: it ran before the trace, or inside a hook or compiled code"
    retained = [each.site for each in backward.earlier if each.retained and node.number in each.numbers]
    if retained or backward.retained:
        flag = "`retain_graph=True` on " + places.describe(places.of_site([*retained, backward.site][0]))
        yield f"{flag} keeps the old graph, but not the old values; it does not cure this"


def _help(conflict: Conflict, tensor: str) -> list[str]:
    saved, write = conflict.saved, conflict.write
    if write is None and saved.leaf is None and len(conflict.suspects) != 1:
        return ["to see the line that writes to it, trace that cell too; `%gradtrace on` traces them all"]
    if saved.leaf is not None or (write and write.optimizer):
        if write and write.op.has(Trait.RENORMS_TABLE):
            return [f"use a `clone()` of {tensor} where it is saved; the gradients stay the same"]
        return [
            "move this update after the last backward that uses the graph; "
            "all gradients then refer to the same weights",
            "or run the forward pass again after the update, so that the second loss sees the new weights",
        ]
    return [
        f"make a new tensor in place of the write, or `clone()` {tensor} before it; "
        "values and gradients stay the same"
    ]
