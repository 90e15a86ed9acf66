"""What differs in how two runs were set up."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any, NamedTuple, get_args, get_type_hints

from gradviz import operators
from gradviz.analysis import words
from gradviz.comparing.names import MAX_NAMES, Names
from gradviz.model.comparison import Change
from gradviz.model.graph import Graph
from gradviz.model.setup import OptimizerSetup, Settings, Setup
from gradviz.model.trace import TraceData

MAX_CHANGES = 40
MAX_OF_A_SETTING = 3
OPERATIONS = "operations"
_ORDER = get_args(get_type_hints(Change)["topic"])
_TOPICS = {
    "mode": "mode",
    "requires_grad": "mode",
    "dtype": "dtype",
    "dtype of results": "dtype",
    "default dtype": "dtype",
    "device": "run",
}

_Row = tuple[str, str, str | None, str | None, str | None]
"""The topic, the setting, its two values, and whose it is."""


class Member(NamedTuple):
    name: str
    settings: Settings
    norm: float | None


def between(a: TraceData, b: TraceData, names: tuple[Names, Names]) -> list[Change]:
    """Modules that differ in the same way make one change."""
    rows = [*_differing("version", {"torch": a.torch_version or ""}, {"torch": b.torch_version or ""})]
    rows += _differing("run", {"ranks": str(a.world_size or 1)}, {"ranks": str(b.world_size or 1)})
    if a.setup and b.setup:
        rows += _of_models(members(a.setup, names[0]), members(b.setup, names[1]))
        rows += _of_optimizers(a.setup.optimizers, b.setup.optimizers)
        rows += (row for row in _differing("run", a.setup.run, b.setup.run) if None not in row[2:4])
        rows += _differing("version", a.setup.versions, b.setup.versions)
    rows += _of_graphs(_calls(a.graph, names[0]), _calls(b.graph, names[1]))
    grouped: dict[Any, list[str]] = defaultdict(list)
    for *change, name in rows:
        grouped[tuple(change)] += [name] if name else []
    found = [
        Change(
            topic=topic, setting=setting, a=ours, b=theirs, names=tuple(whose[:MAX_NAMES]), count=len(whose)
        )
        for (topic, setting, ours, theirs), whose in grouped.items()
    ]
    return sorted(found, key=lambda change: _ORDER.index(change.topic))


def shortened(found: list[Change]) -> tuple[Change, ...]:
    """A setting may differ in another way in each block."""
    seen: Counter[tuple[str, str]] = Counter()
    kept = []
    for change in found:
        seen[key := (change.topic, change.setting)] += 1
        kept += [change] if seen[key] <= MAX_OF_A_SETTING else []
    return tuple(kept[:MAX_CHANGES])


def members(setup: Setup, names: Names) -> dict[str | None, Member]:
    """A wrapper and what it wraps have one path, which goes to the inner."""
    found = [
        Member(name, part.settings, norm)
        for part in setup.parts
        for name, norm in zip(part.names, part.norms, strict=False)
    ]
    inner = {names(each.name): each for each in sorted(found, key=lambda each: len(each.name))}
    return {names(each.name): inner[names(each.name)] for each in found}


def _of_models(ours: dict[str | None, Member], theirs: dict[str | None, Member]) -> Iterator[_Row]:
    # Under `torch.compile` a model's outer module is not seen to run, and a nameless one of torch's is.
    around = {_parent(path) for path in ours.keys() & theirs.keys()}
    for path in ours | theirs:
        a, b = ours.get(path), theirs.get(path)
        kinds = [each and each.settings.get("type") for each in (a, b)]
        if a and b and kinds[0] == kinds[1]:
            # Whether a module's results were seen depends on what ran before the first backward.
            unseen = (
                set() if all("dtype of results" in each.settings for each in (a, b)) else {"dtype of results"}
            )
            yield from (
                row for row in _differing("model", a.settings, b.settings, b.name) if row[1] not in unseen
            )
        elif a and b:
            yield "model", "type", kinds[0], kinds[1], b.name
        elif (whose := b or a) and path not in around and whose.name != whose.settings.get("type"):
            is_outermost = not _parent(path) or (_parent(path) in ours and _parent(path) in theirs)
            if is_outermost:
                yield "model", "type", kinds[0], kinds[1], whose.name


def _calls(graph: Graph | None, names: Names) -> dict[str | None, Counter[str]]:
    """What each module computed in an ordinary step, unless that was folded, compiled or cut down."""
    found: dict[str | None, Counter[str]] = defaultdict(Counter)
    if (
        graph
        and not graph.omitted
        and not any(node.folded or operators.is_compiled(node.op) for node in graph.nodes)
    ):
        for node in graph.nodes:
            if node.kind == "operation":
                found[names(node.module)][node.op.strip("_")] += node.repeats
    return found


def _of_graphs(
    ours: dict[str | None, Counter[str]], theirs: dict[str | None, Counter[str]]
) -> Iterator[_Row]:
    for module, first in ours.items():
        if first != (second := theirs.get(module, first)):
            only = (first - second, second - first)
            a, b = (words.listed(op if n == 1 else f"{op} ({n})" for op, n in each.items()) for each in only)
            yield "model", OPERATIONS, a or None, b or None, module


def _parent(path: str | None) -> str:
    text = path or ""
    return text[: max(text.rfind("."), text.rfind("["), 0)]


def _of_optimizers(ours: tuple[OptimizerSetup, ...], theirs: tuple[OptimizerSetup, ...]) -> Iterator[_Row]:
    for a, b in zip_longest(ours, theirs):
        first, second = (each.settings if each else {} for each in (a, b))
        if first.get("type") != second.get("type"):  # each type has settings of its own
            shared = first.keys() & second.keys() | {"type"}
            first, second = ({key: each[key] for key in each if key in shared} for each in (first, second))
        yield from _differing("optimizer", first, second, (b or a).name)


def _differing(topic: str, a: Settings, b: Settings, name: str | None = None) -> Iterator[_Row]:
    for setting in a | b:
        if a.get(setting) != b.get(setting):
            own = topic if topic == "optimizer" else _TOPICS.get(setting, topic)
            yield own, setting, a.get(setting), b.get(setting), name
