"""Finds the calls at which values went on without their gradient path."""

from collections.abc import Iterable, Iterator
from functools import lru_cache

from gradviz import operators
from gradviz.analysis import lineage
from gradviz.model.facts import BackwardPass
from gradviz.model.operators import Trait
from gradviz.model.records import NO_NODE, Leaf, Site, Value
from gradviz.source import flow, names


def is_cut(value: Value) -> bool:
    return value.first_node == NO_NODE and any(source.requires_grad for source in value.inputs)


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
        is_entry = value.op is operators.OUTSIDE or value.op.has(Trait.FROM_PYTHON, Trait.REPEATS_NUMBER)
        if is_entry and not value.inputs and not lineage.is_parameter(value):
            escapes = (e for e in backward.escapes if e.serial < value.serial and e not in seen)
            linked = lineage.ancestors(e for e in escapes if _feeds(e.site, value.site, _position(value)))
            found += [each for each in linked if each not in seen]
            seen.update(linked)
    all_cuts = sorted(
        (each for each in found if is_cut(each) and not _is_sharding(each)), key=lambda cut: cut.serial
    )
    # A cut whose surroundings still had a graph, as in a straight-through estimator, lost nothing.
    bypassed = set(lineage.walk(source for cut in all_cuts for source in cut.inputs if source.requires_grad))
    return sorted(all_cuts, key=lambda cut: ("bool" in str(cut.dtype), is_discrete(cut), cut in bypassed))


def _is_sharding(cut: Value) -> bool:
    """FSDP2 copies parameters without their graph, and hands the gradients back itself."""
    return any("_fully_shard" in frame.code.co_filename for frame in cut.site.library)


def behind_numbers(backward: BackwardPass) -> list[Value]:
    """The cuts behind plain numbers that went into any call of the graph, as in `x * math.exp(p)`."""
    latest = {value.site: value for value in reversed(lineage.ancestors(backward.roots)) if value.inputs}
    escapes = {escape.site: escape for escape in backward.escapes if behind([escape], backward)}

    def is_used(escape: Value) -> bool:
        return any(v.serial > escape.serial and _feeds(escape.site, site, None) for site, v in latest.items())

    return behind(filter(is_used, escapes.values()), backward)


def _position(value: Value) -> int | None:
    return value.index if value.op is operators.OUTSIDE and not value.site.library else None


@lru_cache(maxsize=1024)
def _feeds(origin: Site, use: Site, position: int | None) -> bool:
    expression = None if position is None else names.argument(use, position)
    return bool(use.frames) and flow.feeds(origin, use, expression)


def leaves_behind(cut: Value) -> list[Leaf]:
    """The leaves that would get gradients through this call, had it kept the graph."""
    sources = lineage.ancestors(cut.inputs, lambda value: value.first_node != NO_NODE)
    return [source.leaf for source in sources if source.leaf is not None]


def is_set_up(cut: Value, backward: BackwardPass) -> bool:
    """Parameters that are made from others once, before training, are a new model and not a cut."""
    if cut.step and cut in backward.recent:
        return False
    direct = lineage.walk(backward.roots, lambda value: not lineage.is_parameter(value))
    return lineage.is_parameter(cut) or (cut not in direct and cut in lineage.walk(backward.roots))


def restarts(cut: Value, backward: BackwardPass) -> Iterator[Value]:
    """The leaves of the graph that were made from the values after a cut."""
    values = filter(None, (*backward.roots, *(node.value for node in backward.nodes)))
    later = (value for value in values if value.leaf and value.serial >= cut.serial)
    return (value for value in later if cut in behind([value], backward))


def revival(cut: Value, backward: BackwardPass) -> Value | None:
    """The call after a cut that made the result require grad again."""
    return next((each for each in restarts(cut, backward) if not lineage.is_parameter(each)), None)
