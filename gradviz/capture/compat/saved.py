"""Reads the tensors that a backward node has saved, without running any hook."""

import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from gradviz.capture.compat import api

_VERSIONS = re.compile(r"is at version (\d+); expected version (\d+)")


@cache
def _slots(node_type: type) -> tuple[str, ...]:
    return tuple(
        name.removeprefix("_raw_saved_") for name in dir(node_type) if name.startswith("_raw_saved_")
    )


def saves(node: Node) -> bool:
    return bool(_slots(type(node)))


class Unpacking:
    """Where torch does not show saved tensors, they can be unpacked instead, as long as that runs no hook.

    A node is known to be safe only if a running trace saw it made, and has seen no hooks in use.
    """

    first_safe = sys.maxsize

    @classmethod
    def allow_from_now(cls) -> None:
        cls.first_safe = api.next_node_number()

    @classmethod
    def forbid(cls) -> None:
        cls.first_safe = sys.maxsize

    @classmethod
    def forbid_under_hooks(cls) -> bool:
        if found := not api.SHOWS_SAVED and bool(api.saved_tensor_hooks(True)):
            cls.forbid()
        return found


def saved_tensors(node: Node) -> Iterator[tuple[str, Tensor | None]]:
    """Each saved tensor by slot, or None where there is none now. It never runs an unpack hook."""
    if not api.SHOWS_SAVED:
        yield from _unpacked(node) if api.node_number(node) >= Unpacking.first_safe else ()
        return
    for slot in _slots(type(node)):
        try:
            raw = getattr(node, "_raw_saved_" + slot)
        except RuntimeError:  # lists of tensors raise once they are freed
            yield slot, None
            continue
        for each in raw if isinstance(raw, tuple) else (raw,):
            if each is not None and each.unpack_hook is None:
                yield slot, each.data


def packed_tensors(node: Node) -> Iterator[tuple[Any, Any]]:
    """What each pack hook left in a tensor's place, with the hook that would unpack it."""
    for slot in _slots(type(node)) if api.SHOWS_SAVED else ():
        with suppress(RuntimeError):
            raw = getattr(node, "_raw_saved_" + slot)
            for each in raw if isinstance(raw, tuple) else (raw,):
                if each is not None and each.unpack_hook is not None:
                    yield each.data, each.unpack_hook


def _unpack(node: Node, slot: str) -> Any:
    return getattr(node, ("saved_" if isinstance(node, api.CustomNode) else "_saved_") + slot)


def _unpacked(node: Node) -> Iterator[tuple[str, Tensor | None]]:
    for slot in _slots(type(node)):
        try:
            found = _unpack(node, slot)
        except RuntimeError:  # freed, or changed since it was saved
            found = None
        for each in found if isinstance(found, tuple) else (found,):
            yield slot, each


def unpack_problem(node: Node, slot: str) -> tuple[int, int] | str | None:
    """Why backward cannot use a slot: its (current, expected) versions, or "freed"."""
    try:
        # A slot may be a list, such as an index with gaps, and is unpacked as a whole.
        raw = getattr(node, "_raw_saved_" + slot) if api.SHOWS_SAVED else ()
        parts = raw if isinstance(raw, tuple) else (raw,)
        if all(each is None or each.unpack_hook is None for each in parts):
            _unpack(node, slot)
    except RuntimeError as error:
        return versions_in(str(error)) or ("freed" if "freed" in str(error) else None)
    return None


def versions_in(message: str) -> tuple[int, int] | None:
    found = _VERSIONS.search(message)
    return (int(found[1]), int(found[2])) if found else None
