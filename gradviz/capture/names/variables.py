"""Searches the user's variables for tensors, modules and optimizers, without running any of their code."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from inspect import CO_OPTIMIZED
from itertools import chain, islice
from types import FrameType, FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradviz.capture.compat import api
from gradviz.model.records import FIXED, MIXED

MAX_DEPTH = 7
MAX_ITEMS = 400
MAX_VISITS = 20_000
_SCALARS = frozenset({int, float, str, bool, bytes, complex, type(None)})
_SHELL_NAMES = frozenset({"In", "Out", "exit", "quit", "get_ipython", "_", "_ih", "_oh", "_dh"})
_OPAQUE_PACKAGES = frozenset(
    "builtins IPython ipykernel ipywidgets traitlets gradviz matplotlib pandas numpy logging threading "
    "_pytest tqdm pathlib typing".split()
)

Variables = Mapping[str, Any]


class Found(NamedTuple):
    """An object and the expression that reaches it.

    `holder` is the outermost collection on the way, or else the expression itself. `hidden_by` is
    the plain attribute of a module on the way, which `parameters()` does not look into. A holder
    `is_fixed` if it is a field that cannot be assigned.
    """

    path: str
    item: Any
    holder: str
    collection: Any = None
    hidden_by: str | None = None
    nesting: tuple[str, ...] = ()
    is_fixed: bool = False


def of_frame(frame: FrameType) -> dict[str, Any]:
    """A copy of a frame's variables."""
    live = frame.f_locals
    found = dict(live)
    # Before Python 3.13 the frame keeps this snapshot, which would keep the user's tensors alive.
    only_ours = sys.getrefcount(live) <= 3
    if (
        sys.version_info < (3, 13)
        and frame.f_code.co_flags & CO_OPTIMIZED
        and only_ours
        and not frame.f_trace
    ):
        live.clear()
    return found


_Pending = list[tuple[Found, int]]
"""Things to look into, each with its depth."""


def search(scopes: Iterable[Variables]) -> Iterator[Found]:
    """Every tensor, module and optimizer within reach, in the order that the variables were made.

    What lies behind a private attribute comes last in its scope, since a variable may have it too.
    """
    seen: set[int] = set()
    for scope in scopes:
        put_off: list[_Pending] = []
        for name, item in list(scope.items()):
            if is_users_name(name):
                put_off.append([])
                yield from _within([(Found(name, item, name), 0)], seen, put_off[-1])
        for pending in filter(None, put_off):
            yield from _within(pending[::-1], seen, None)


def names_of(matches: Callable[[Tensor], bool], scopes: Iterable[Variables]) -> tuple[str, ...]:
    """What each scope calls the matching tensors."""
    found = (
        each for scope in scopes for each in search([scope]) if is_tensor(each.item) and matches(each.item)
    )
    return tuple(dict.fromkeys(each.holder for each in found))


def shape_of(found: Found) -> tuple[str, ...]:
    """A tensor's `Holding.nesting`."""
    items = [found.collection]
    for kind in found.nesting if found.collection is not None else ():
        if not all(
            type(each).__name__ == kind and type(each) in (list, tuple, dict, deque) for each in items
        ):
            return *found.nesting, FIXED
        parts = (each.values() if type(each) is dict else each for each in items)
        items = [*islice(chain.from_iterable(parts), MAX_VISITS)]
    if found.is_fixed:
        return *found.nesting, FIXED
    return (
        found.nesting if found.collection is None or all(map(is_tensor, items)) else (*found.nesting, MIXED)
    )


def misfits(module: torch.nn.Module) -> Iterator[str]:
    """Its plain lists and dicts that hold more than layers alone or tensors alone, or have unfit keys."""
    for name, held in api.members(module).items():
        if type(held) in (list, dict):
            keys, items = (held, held.values()) if type(held) is dict else ((), held)
            kinds = {type(each) for each in islice(items, MAX_ITEMS) if each is not None}
            is_alike = any(
                all(issubclass(kind, base) for kind in kinds) for base in (torch.nn.Module, Tensor)
            )
            if not is_alike or not all(map(_is_fit_key, islice(keys, MAX_ITEMS))):
                yield name


def _is_fit_key(key: object) -> bool:
    return type(key) is str and bool(key) and "." not in key and not hasattr(torch.nn.ModuleDict, key)


def is_tensor(item: object) -> bool:
    return issubclass(type(item), Tensor)  # `isinstance` would ask a proxy for its `__class__`


def is_users_name(name: object) -> bool:
    if not isinstance(name, str) or not name.isidentifier() or name in _SHELL_NAMES:
        return False
    return not name.startswith("__") and not (name[0] == "_" and name[1:].lstrip("i").isdigit())


def _within(pending: _Pending, seen: set[int], put_off: _Pending | None) -> Iterator[Found]:
    for _ in range(MAX_VISITS):
        if not pending:
            return
        found, depth = pending.pop()
        if put_off is not None and "._" in found.path:
            put_off.append((found, depth))
            continue
        # Any object may be lying about: half built, a proxy, or being changed by another thread.
        with suppress(Exception):
            kind = type(found.item)
            if issubclass(kind, Tensor):
                _ = found.item.requires_grad, found.item.is_leaf, found.item.dtype  # a subclass may raise
                yield found
            elif issubclass(kind, torch.optim.Optimizer):
                yield found
            elif kind not in _SCALARS and id(found.item) not in seen and depth < MAX_DEPTH:
                seen.add(id(found.item))
                is_module = issubclass(kind, torch.nn.Module)
                pending += [(child, depth + (not is_module)) for child in _children(found)][::-1]
                if is_module:
                    yield found


def _children(parent: Found) -> Iterator[Found]:
    item, kind = parent.item, type(parent.item)

    def child(suffix: str, value: Any, collected: bool = False, hidden: bool = False) -> Found:
        path = parent.path + suffix
        hidden_by = parent.hidden_by or (path if hidden else None)
        nesting = (*parent.nesting, kind.__name__)
        if parent.collection is not None:
            return Found(path, value, parent.holder, parent.collection, hidden_by, nesting, parent.is_fixed)
        if collected:
            return Found(path, value, parent.path, item, hidden_by, nesting, parent.is_fixed)
        is_frozen = getattr(vars(kind).get("__dataclass_params__"), "frozen", False)
        return Found(path, value, path, None, hidden_by, is_fixed=is_frozen or issubclass(kind, tuple))

    if issubclass(kind, torch.nn.Module):
        for name, value in api.members(item).items():
            if type(value) not in _SCALARS:
                yield child(_member(name), value, hidden=name in api.state_of(item))
    elif issubclass(kind, dict):
        many = dict.__len__(item) > 8
        for key, value in islice(dict.items(item), MAX_ITEMS):
            if type(value) not in _SCALARS:
                text = repr(key) if type(key) in _SCALARS else "…"
                yield child(f"[{text}]", value, collected=many or type(key) is not str)
    elif sequence := next((base for base in (list, tuple, deque) if issubclass(kind, base)), None):
        fields = vars(kind).get("_fields")
        for index, value in _ends(item, sequence):
            if type(value) not in _SCALARS:
                yield child(f".{fields[index]}" if fields else f"[{index}]", value, collected=not fields)
    elif kind is FunctionType:
        for name, cell in zip(item.__code__.co_freevars, item.__closure__ or (), strict=True):
            with suppress(ValueError):  # not bound yet
                if is_tensor(value := cell.cell_contents) or type(value) is list:
                    yield Found(name, value, name)
    else:
        for name, value in _attributes(item):
            if type(value) not in _SCALARS:
                yield child(f".{name}", value)


def _member(name: str) -> str:
    if name.isdigit():
        return f"[{name}]"
    return f".{name}" if name.isidentifier() else f"[{name!r}]"


def _ends(items: Any, sequence: Any) -> Iterable[tuple[int, Any]]:
    """A sequence's items with their indices; of a long one, those at both ends."""
    size, half = sequence.__len__(items), MAX_ITEMS // 2
    if size <= MAX_ITEMS:
        return enumerate(sequence.__iter__(items))
    last = ((index, sequence.__getitem__(items, index)) for index in range(size - half, size))
    return chain(enumerate(islice(sequence.__iter__(items), half)), last)


def _attributes(item: object) -> list[tuple[str, Any]]:
    kind = type(item)
    if issubclass(kind, ModuleType | type) or str(kind.__module__).partition(".")[0] in _OPAQUE_PACKAGES:
        return []
    found = []
    for base in kind.__mro__:  # a class may have put a property in the way of `__dict__`
        if type(slot := vars(base).get("__dict__")) in (GetSetDescriptorType, MemberDescriptorType):
            found += slot.__get__(item).items()  # type: ignore[union-attr]
            break
    for name, slot in vars(kind).items():
        if type(slot) is MemberDescriptorType:
            with suppress(AttributeError):
                found.append((name, slot.__get__(item)))
    return [(name, value) for name, value in found if type(name) is str and not name.startswith("__")]
