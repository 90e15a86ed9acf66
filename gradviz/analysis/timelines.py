"""The life of a saved tensor, version by version."""

from collections.abc import Iterable

from gradviz.analysis import lineage, naming
from gradviz.analysis.drawing import Drawing, saved_name, saved_value
from gradviz.model.facts import BackwardNode, BackwardPass, Saved
from gradviz.model.findings import Timeline, VersionEvent
from gradviz.model.operators import Trait
from gradviz.model.places import Place
from gradviz.model.records import Write
from gradviz.source import names, places

MAX_WRITES_SHOWN = 4
MAX_TIMELINES = 24


def writes_after(node: BackwardNode, saved: Saved) -> list[Write]:
    """The writes that made a saved tensor's version differ from the one that was saved."""
    expected = saved.expected
    if expected is None:
        return []
    # A call's own write begins before its nodes are made, but may follow one of them saving.
    begun = call.first_node if (call := lineage.traced(node.value)) else node.number
    return [w for w in saved.writes if not w.unversioned and (w.version or 0) > expected and w.clock >= begun]


def written_name(write: Write) -> str | None:
    """The variable through which a write was made."""
    if write.optimizer is not None or _initialises(write) or write.op.has(Trait.RENORMS_TABLE):
        return None
    return (target := names.written(write.site)) and target.text


def _initialises(write: Write) -> bool:
    return any(frame.code.co_name == "__init__" for frame in write.site.library)


def of_saved(
    name: str,
    backward: BackwardPass,
    node: BackwardNode,
    saved: Saved,
    culprit: Write | None,
    drawing: Drawing,
) -> Timeline:
    """`culprit` is the write that broke the tensor, if it was seen."""
    version = saved.version if saved.expected is None else saved.expected
    own = saved_value(saved, node.value) or (culprit and culprit.target)
    later = writes_after(node, saved) or ([culprit] if culprit else [])
    events = []
    origin = own and lineage.first_state(own)
    if (made := lineage.traced(origin)) and saved.leaf is None:
        place, box = naming.place_of(made), drawing.id_of(made)
        events.append(VersionEvent(action="created", version=0, step=made.step, place=place, node=box))
    # Earlier writes at this address may have been to a storage that has since been freed.
    before = [
        write
        for write in saved.writes
        if write not in later
        and write.clock <= node.number
        and (write.version or 0) <= (version or 0)
        and origin is not None
        and lineage.first_state(write.target) is origin
    ]
    events += [_written(write, name, False, drawing) for write in before[-MAX_WRITES_SHOWN:]]
    saver, box = lineage.traced(node.value), drawing.id_of(node)
    place, step = (naming.place_of(saver), saver.step) if saver else (Place(), None)
    events.append(VersionEvent(action="saved", version=version, step=step, place=place, node=box))
    events += [_written(write, name, write is culprit, drawing) for write in later[:MAX_WRITES_SHOWN]]
    needed = VersionEvent(
        action="needed",
        version=version,
        step=backward.step,
        place=places.of_site(backward.site),
        conflict=bool(later) or saved.expected is not None,
        node=box,
    )
    shape = tuple(own.shape) if own and saved.leaf else saved.shape
    return Timeline(name=name, shape=shape, events=(*events, needed))


def of_passes(passes: Iterable[BackwardPass], drawing: Drawing) -> tuple[Timeline, ...]:
    """The named tensors that an ordinary step used, those that were written to first."""
    found: dict[int, tuple[str, BackwardPass, BackwardNode, Saved]] = {}
    for backward, node in ((each, node) for each in passes for node in reversed(each.nodes)):
        for saved in node.saved:
            is_wanted = saved.storage and saved.storage not in found and len(found) < 8 * MAX_TIMELINES
            if is_wanted and (name := saved_name(saved, node.value)):
                found[saved.storage] = name, backward, node, saved
    chosen = sorted(found.values(), key=lambda each: not each[3].version)[:MAX_TIMELINES]
    return tuple(of_saved(*each, None, drawing) for each in chosen)


def _written(write: Write, name: str, conflict: bool, drawing: Drawing) -> VersionEvent:
    through = written_name(write)
    return VersionEvent(
        action="created" if _initialises(write) else "written",
        version=write.version,
        step=write.step,
        place=places.of_site(write.site),
        through=through if through != name else None,
        conflict=conflict,
        node=drawing.id_of(write.result),
    )
