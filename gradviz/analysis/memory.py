"""Sums storages up by module and by line."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from gradviz.analysis import naming, words
from gradviz.model.census import Census, Exhaustion, Stored
from gradviz.model.facts import End, Fact
from gradviz.model.memory import DeviceMemory, Memory, MemoryRow
from gradviz.model.places import Place
from gradviz.model.records import Value
from gradviz.operators import OUTSIDE
from gradviz.source import packages
from gradviz.source.syntax import position

MAX_DEVICES = 16
MAX_MODULES = 200
"""Rows, over all devices. Alike modules take one between them."""
MAX_LINES = 24
MAX_OPERATIONS = 4
MAX_PLACES = 40

_PASSING = ("saved", "other")
_SEGMENT = re.compile(r"\[.*?\]|\.?[^.\[]+")
_NUMBER = re.compile(r"\d+")


class MemoryKeeper:
    """Joins the fullest start of a backward to the most that was seen of parameters, gradients and state."""

    facts = (Census, Exhaustion, End)

    def __init__(self) -> None:
        self._fullest: Census | None = None
        self._lasting: dict[str, list[Stored]] = {}
        self._failure: Exhaustion | None = None
        self._drawn: list[Memory | None] = []

    def observe(self, fact: Fact) -> None:
        if isinstance(fact, Exhaustion):
            self._failure = fact
        elif isinstance(fact, Census):
            if fact.is_whole and (self._fullest is None or _saved(fact) > _saved(self._fullest)):
                self._fullest = fact
            for use in ("parameters", "gradients", "optimizer"):
                self._lasting[use] = max(self._lasting.get(use, []), of_use(fact.stored, use), key=total)
        self._drawn = []  # names may have been found since

    def draw(self) -> Memory | None:
        """It is drawn only when someone looks."""
        if not (drawn := self._drawn):
            drawn.append(self._draw())
        return drawn[0]

    def _draw(self) -> Memory | None:
        if failure := self._failure:
            return replace(_memory(failure.census, failure.census.stored, failure.device), ran_out=True)
        if (census := self._fullest) is None:
            return None
        lasting = [each for group in list(self._lasting.values()) for each in group]
        return _memory(census, [*lasting, *of_use(census.stored, *_PASSING)], None)


def total(stored: Iterable[Stored]) -> int:
    return sum(each.bytes for each in stored)


def of_use(stored: Iterable[Stored], *uses: str) -> list[Stored]:
    return [each for each in stored if each.use in uses]


def _saved(census: Census) -> int:
    return total(of_use(census.stored, "saved"))


def grouped(stored: Iterable[Stored], key: Callable[[Stored], Hashable]) -> list[list[Stored]]:
    """The heaviest group first."""
    groups: dict[Hashable, list[Stored]] = {}
    for each in stored:
        groups.setdefault(key(each), []).append(each)
    return sorted(groups.values(), key=total, reverse=True)


def line_of(stored: Stored) -> Hashable:
    """The user's line, and the one beneath it in a package."""
    if stored.call is None or not stored.call.site.frames:
        return None
    frames = stored.call.site.frames[0], packages.opened(stored.call.site).frames[0]
    return tuple([(frame.document, position(frame)[0]) for frame in frames])


def heaviest_call(stored: Iterable[Stored]) -> Value | None:
    placed = grouped((each for each in stored if each.call and each.call.site.frames), line_of)
    return max(placed[0], key=lambda each: each.bytes).call if placed else None


def segments(path: str) -> list[str]:
    """`model.h[3].attn` as `model`, `.h`, `[3]` and `.attn`."""
    return _SEGMENT.findall(path) or [path]


def _path(stored: Stored) -> list[str]:
    if stored.module is None and stored.name and stored.use != "saved":
        return segments(stored.name)
    module = stored.module or (stored.call and stored.call.module)
    return segments(module.name or module.kind) if module else ["(outside any module)"]


@dataclass(eq=False)
class _Branch:
    """`stored` includes what is below it."""

    name: str
    stored: list[Stored]
    children: list["_Branch"] = field(default_factory=list)
    repeats: int = 1
    kind: str = ""

    def __post_init__(self) -> None:
        self.uses = Counter[str]()
        for each in self.stored:
            self.uses[each.use] += each.bytes
        self.bytes = self.uses.total()

    def form(self) -> Hashable:
        below = frozenset((each.name, each.form()) for each in self.children)
        return self.kind, frozenset(self.uses.items()), below

    def walk(self) -> Iterator["_Branch"]:
        yield self
        for child in self.children:
            yield from child.walk()


def _by_module(stored: list[Stored], paths: dict[Stored, list[str]], depth: int = 0) -> list[_Branch]:
    """Siblings that differ only in their number become one branch."""
    alike: dict[Hashable, list[_Branch]] = {}
    for group in grouped(stored, lambda each: "".join(paths[each][depth : depth + 1])):
        branch = _branch(group, paths, depth)
        alike.setdefault((_NUMBER.sub("#", branch.name, 1), branch.form()), []).append(branch)
    return sorted(map(_merged, alike.values()), key=lambda each: -each.bytes)


def _branch(group: list[Stored], paths: dict[Stored, list[str]], depth: int) -> _Branch:
    if len(paths[group[0]]) <= depth:
        return _Branch("(its own)", group)
    name = paths[group[0]][depth]
    if all(len(paths[each]) == depth + 1 for each in group):
        module = group[0].module
        return _Branch(name, group, kind=module.kind if module and module.name else "")
    children = _by_module(group, paths, depth + 1)
    if len(children) == 1:  # `.h` and `[0-11]` read better as one
        children[0].name = name + children[0].name
        return children[0]
    return _Branch(name, group, children)


def _merged(twins: list[_Branch]) -> _Branch:
    if len(twins) == 1:
        return twins[0]
    name, repeats = twins[0].name, twins[0].repeats
    if len(numbers := {found[0] for each in twins if (found := _NUMBER.search(each.name))}) > 1:
        name, repeats = _NUMBER.sub(_ranges(map(int, numbers)), name, 1), repeats * len(twins)
    below = zip(*(sorted(each.children, key=lambda child: child.name) for each in twins), strict=True)
    children = sorted((_merged(list(each)) for each in below), key=lambda each: -each.bytes)
    return _Branch(name, [each for twin in twins for each in twin.stored], children, repeats, twins[0].kind)


def _ranges(numbers: Iterable[int]) -> str:
    texts = [*map(words.stretch, words.stretches(numbers))]
    return ", ".join(texts if len(texts) <= 4 else [*texts[:2], "…", texts[-1]])


def _by_line(stored: list[Stored]) -> list[_Branch]:
    lines = []
    for group in grouped(stored, line_of):
        kinds = [_Branch(_label(each[0]), each, repeats=_tensors(each)) for each in grouped(group, _label)]
        name = "" if line_of(group[0]) else "(not used by a traced line)"
        lines.append(_Branch(name, group, _cut(kinds, MAX_OPERATIONS)))
    return _cut(lines, MAX_LINES)


def _label(stored: Stored) -> str:
    if stored.use not in _PASSING:
        return "parameters"
    call = stored.call
    what = call.op.name if call and call.op is not OUTSIDE else None
    what = (stored.name or what) if stored.use == "other" and stored.module is None else what
    dtype = str(stored.dtype).removeprefix("torch.")
    return " ".join(filter(None, [what, words.shape(stored.shape), dtype]))


def _tensors(stored: list[Stored]) -> int:
    return len(stored) if stored[0].use in _PASSING else 1


def _cut(branches: list[_Branch], most: int) -> list[_Branch]:
    rest = branches[most:]
    if len(rest) < 2:
        return branches
    return [*branches[:most], _Branch(f"({len(rest):,} more)", [s for each in rest for s in each.stored])]


def _pruned(branches: list[_Branch], most: int) -> list[_Branch]:
    """The smallest are left in their parents' sums."""
    sizes = sorted((each.bytes for branch in branches for each in branch.walk()), reverse=True)
    floor = sizes[most] if len(sizes) > most else -1
    root = _Branch("", [], branches)
    for branch in root.walk():
        large = sum(child.bytes > floor for child in branch.children)
        branch.children = _cut(branch.children, large) if large or branch is root else []
    return root.children


class _Rows:
    def __init__(self) -> None:
        self.places: list[Place] = []
        self._indices: dict[Hashable, int] = {}

    def of(self, branches: list[_Branch], depth: int = 0) -> Iterator[MemoryRow]:
        for each in branches:
            place = None if each.name.endswith(" more)") else self._place(each.stored)
            name = each.name.removeprefix(".")
            yield MemoryRow(
                name=name, kind=each.kind, depth=depth, repeats=each.repeats, place=place, **each.uses
            )
            yield from self.of(each.children, depth + 1)

    def _place(self, stored: list[Stored]) -> int | None:
        """A module is better known by the line that runs it than by the one that made its parameters."""
        call = heaviest_call(each for each in stored if each.use == "saved") or heaviest_call(stored)
        if call is None:
            return None
        line = line_of(next(each for each in stored if each.call is call))
        if line not in self._indices and len(self.places) < MAX_PLACES:
            self._indices[line] = len(self.places)
            self.places.append(replace(naming.shown(call), library=(), module=None))
        return self._indices.get(line)


def _memory(census: Census, stored: list[Stored], first: str | None) -> Memory:
    groups = grouped((each for each in stored if each.bytes), lambda each: each.device)
    groups.sort(key=lambda group: (group[0].device != first, group[0].device == "cpu"))
    rows, devices = _Rows(), []
    for group in groups[:MAX_DEVICES]:
        lines = tuple(rows.of(_by_line(group)))
        tree = _by_module(group, {each: _path(each) for each in group})
        modules = tuple(rows.of(_pruned(tree, MAX_MODULES // len(groups[:MAX_DEVICES]))))
        whole = MemoryRow(**_Branch("", group).uses)  # type: ignore[arg-type]
        devices.append(DeviceMemory(device=group[0].device, total=whole, modules=modules, lines=lines))
    return Memory(
        step=census.step, devices=tuple(devices), places=tuple(rows.places), is_partial=census.is_partial
    )
