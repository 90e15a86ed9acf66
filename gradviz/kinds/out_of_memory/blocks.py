"""Works out from the graph what checkpointing would save."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby

from gradviz.analysis.memory import segments, total
from gradviz.model.census import Exhaustion, Stored
from gradviz.model.records import Value
from gradviz.operators import OUTSIDE

MAX_PLANS = 64

Path = tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Checkpointing:
    """Checkpointing these `blocks` `frees` bytes until backward, which needs `recomputed` of them at a time.

    With `pieces`, the one block is a `Sequential` that is cut into so many. `first` is a call inside.
    """

    blocks: tuple[str, ...]
    kind: str
    frees: int
    recomputed: int
    first: Value
    has_buffers: bool
    pieces: int | None = None


def best(fact: Exhaustion, stored: list[Stored]) -> Checkpointing | None:
    """The plan that lowers the peak the most."""
    kinds = {tuple(segments(each.name)): each.kind for each in fact.modules if each.name}
    calls = [call for call in fact.calls if call.leaf is None]
    paths = {call: tuple(segments(call.module.name)) for call in calls if call.module and call.module.name}
    buffered = {tuple(segments(s.module.name or "")) for s in stored if s.module and s.use == "other"}

    found = []
    for kind, pieces, block_of in [*_plans(kinds, set(paths.values()))][:MAX_PLANS]:
        grouped = groupby(calls, lambda call: block_of(paths.get(call, ())))  # noqa: B023
        runs = [(block, list(run)) for block, run in grouped if block]
        runs = [(block, run) for block, run in runs if any(call.requires_grad for call in run)]
        if len(runs) > 1 and (sizes := _savings([run for _, run in runs], stored)):
            names = dict.fromkeys("".join(block[:-1] if pieces else block) for block, _ in runs)
            has_buffers = any(map(block_of, buffered))
            found.append(Checkpointing(tuple(names), kind, *sizes, runs[0][1][0], has_buffers, pieces))
    worthwhile = (each for each in found if each.frees > 1.5 * each.recomputed)
    return max(worthwhile, key=lambda each: each.frees - each.recomputed, default=None)


def _plans(
    kinds: dict[Path, str], ran: set[Path]
) -> Iterator[tuple[str, int | None, Callable[[Path], Path]]]:
    """Ways to cut the calls into blocks: by modules of one class and depth, or into a Sequential's pieces."""
    parents = {path[:end] for path in ran for end in range(1, len(path))} & kinds.keys()
    for depth, kind in sorted({(len(path), kinds[path]) for path in parents}):
        yield kind, None, lambda path, d=depth, k=kind: path[:d] if kinds.get(path[:d]) == k else ()  # type: ignore[misc]

    children = Counter(path[:-1] for path in kinds)
    for parent in sorted(parents):
        layers = [(*parent, f"[{index}]") for index in range(children[parent])]
        if kinds[parent] == "Sequential" and len(layers) >= 9 and all(each in kinds for each in layers):
            pieces = round(math.sqrt(len(layers)))
            size = len(layers) // pieces
            piece_of = {each: layers[at - at % size] for at, each in enumerate(layers[: size * (pieces - 1)])}
            depth = len(parent) + 1
            yield "Sequential", pieces, lambda path, d=depth, to=piece_of: to.get(path[:d], ())  # type: ignore[misc]


def _savings(runs: list[list[Value]], stored: list[Stored]) -> tuple[int, int] | None:
    """A block lets go of what only blocks have saved, and keeps its inputs instead.

    None if a block writes to its input, since it could then not be run again.
    """
    run_of = {call: index for index, run in enumerate(runs) for call in run}
    given = [(call, each) for call in run_of for each in call.inputs if run_of.get(each) != run_of[call]]
    if any(call.op.in_place and each is call.inputs[0] and each.requires_grad for call, each in given):
        return None
    inputs = {each for _, each in given}
    alive = {value for each in stored for value in each.values}
    kept = sum(_bytes(each) for each in inputs - alive if each.op is not OUTSIDE and each.leaf is None)

    inside = [
        each
        for each in stored
        if is_only_saved(each) and inputs.isdisjoint(each.values) and all(s in run_of for s in each.savers)
    ]
    by_run = Counter[int]()
    for each in inside:
        by_run[run_of[each.savers[0]]] += each.bytes  # type: ignore[index]
    return total(inside) - kept, max(by_run.values(), default=0)


def is_only_saved(stored: Stored) -> bool:
    """Whether nothing but the graph holds it. Autocast has a cache of the weights that it has cast."""
    if stored.use != "saved" or stored.name is not None:
        return False
    weights = (each for each in (stored.call.inputs if stored.call else ()) if each.leaf)
    return not any(e.dtype != stored.dtype and sorted(e.shape) == sorted(stored.shape) for e in weights)


def _bytes(value: Value) -> int:
    return math.prod(value.shape) * int(getattr(value.dtype, "itemsize", 4))
