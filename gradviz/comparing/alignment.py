"""Finds each entry's counterpart in the other run, though a line may run more often there, or elsewhere."""

from bisect import bisect
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable
from functools import lru_cache

from gradviz.comparing.steps import Plan
from gradviz.model.fingerprints import Role

MAX_ROUNDS = 8
"""Each round settles one more depth of nested loops. The last takes all that is left."""

_Keys = dict[int, Hashable]
"""Of some entries, in their order."""


@lru_cache(maxsize=4)
def aligned(a: Plan, b: Plan) -> dict[int, int]:
    """B's entry for each of A's that has one. Those that share the most are paired first."""
    pairs: dict[int, int] = {}
    for level in range(3):
        (named_a, *sequences_a), (named_b, *sequences_b) = _parts(a, level), _parts(b, level)
        for ours, theirs in _alike(*_unpaired(named_a, named_b, pairs)):
            pairs.update(zip(ours, theirs, strict=False))
        for keys_a, keys_b in zip(sequences_a, sequences_b, strict=True):
            _pair_in_order(keys_a, keys_b, pairs)
            _pair_moved(a, b, keys_a, keys_b, pairs)
    return dict(sorted(pairs.items()))


def _parts(plan: Plan, level: int) -> tuple[_Keys, _Keys, _Keys]:
    """Parameters and losses, which go by name or number; the calls of training; and the other calls."""
    parts: tuple[_Keys, _Keys, _Keys] = {}, {}, {}
    for index, (entry, keys) in enumerate(zip(plan.entries, plan.keys, strict=True)):
        is_call = entry.role in (Role.INPUT, Role.RESULT)
        parts[0 if not is_call else 1 if plan.stages[index] else 2][index] = keys[level]
    return parts


def _pair_in_order(a: _Keys, b: _Keys, pairs: dict[int, int]) -> None:
    """Rare calls mark off stretches, so that a loop's extra turns are not set against a later loop's."""
    for rounds_left in reversed(range(MAX_ROUNDS)):
        marks = _in_order((i, pairs[i]) for i in a if i in pairs)
        marks_a, marks_b = [i for i, _ in marks], [j for _, j in marks]
        left_a, left_b = _unpaired(a, b, pairs)
        stretches = defaultdict[int, list[tuple[list[int], list[int]]]](list)
        for ours, theirs in _alike(
            {i: (bisect(marks_a, i), key) for i, key in left_a.items()},
            {j: (bisect(marks_b, j), key) for j, key in left_b.items()},
        ):
            stretches[bisect(marks_a, ours[0])].append((ours, theirs))
        if not stretches:
            return
        for groups in stretches.values():
            least = min(map(_doubt, groups))
            for ours, theirs in groups:
                if not rounds_left or _doubt((ours, theirs)) == least:
                    pairs.update(zip(ours, theirs, strict=False))


def _doubt(group: tuple[list[int], list[int]]) -> tuple[bool, int]:
    """That the n-th goes with the n-th is surest for a rare call that both runs make equally often."""
    ours, theirs = map(len, group)
    return ours != theirs, min(ours, theirs)


def _pair_moved(a: Plan, b: Plan, keys_a: _Keys, keys_b: _Keys, pairs: dict[int, int]) -> None:
    """Out of order, a call is the same only if it is given the counterparts of the same operands."""
    left_a, left_b = _unpaired(keys_a, keys_b, pairs)
    waiting = defaultdict[Hashable, deque[int]](deque)
    for j, key in left_b.items():
        waiting[key, *b.operands(j)].append(j)
    for i, key in left_a.items():
        if alike := waiting.get((key, *map(pairs.get, a.operands(i)))):
            pairs[i] = alike.popleft()


def _unpaired(a: _Keys, b: _Keys, pairs: dict[int, int]) -> tuple[_Keys, _Keys]:
    taken = set(pairs.values())
    return {i: a[i] for i in a if i not in pairs}, {j: b[j] for j in b if j not in taken}


def _alike(a: _Keys, b: _Keys) -> list[tuple[list[int], list[int]]]:
    """The entries of each run, for each key that both have."""
    groups = defaultdict[Hashable, tuple[list[int], list[int]]](lambda: ([], []))
    for side, keys in enumerate((a, b)):
        for index, key in keys.items():
            groups[key][side].append(index)
    return [group for group in groups.values() if all(group)]


def _in_order(pairs: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """The most of these that come in the same order in B as in A: a longest increasing subsequence."""
    ends: list[tuple[int, int]] = []
    before: dict[tuple[int, int], tuple[int, int] | None] = {}
    for pair in pairs:
        length = bisect(ends, pair[1], key=lambda end: end[1])
        before[pair] = ends[length - 1] if length else None
        ends[length : length + 1] = [pair]
    chain = ends[-1:]
    while chain and (earlier := before[chain[-1]]):
        chain.append(earlier)
    return chain[::-1]
