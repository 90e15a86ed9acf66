"""Reads the tensors that a backward node has saved, without running any hook."""

import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from gradviz.capture.compat import api
from gradviz.operators import table

_VERSIONS = re.compile(r"is at version (\d+); expected version (\d+)")
_OPERAND = re.compile(r"(self|other|input|target|weight|mat|tensor|batch|vec|x|exponent|query|key|value)\d?")
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])")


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


def is_result(slot: str) -> bool:
    return slot in ("result", "result0")


def is_operand(slot: str) -> bool:
    """One that is computed with, and not a mask, a running statistic or a kernel's scratch space."""
    return _OPERAND.fullmatch(slot) is not None


def factor_of(node: Node | None) -> Tensor | None:
    return _other(node, table.PRODUCT_NODE)


def divisor_of(node: Node | None) -> Tensor | None:
    return _other(node, table.QUOTIENT_NODE)


def is_square(node: Node) -> bool:
    return type(node).__name__ == table.POWER_NODE and getattr(node, "_saved_exponent", None) == 2


def _other(node: Node | None, kind: str) -> Tensor | None:
    return dict(saved_tensors(node)).get("other") if node and type(node).__name__ == kind else None


def computed_again(node: Node) -> Tensor | None:
    """The result of a node that works element by element, if it has saved all that it was given."""
    name = _WORD_START.sub("_", type(node).__name__.rpartition("Backward")[0]).lower()
    tensors = {slot: tensor for slot, tensor in saved_tensors(node) if tensor is not None}
    if not name or isinstance(node, api.CustomNode) or not tensors or len(tensors) != len(_slots(type(node))):
        return None
    keys = {key.removeprefix("_saved_") for key in dir(node) if key.startswith("_saved_")}
    wanted = {key: key in tensors for key in keys}
    packet = getattr(torch.ops.aten, name, None)
    for overload in (getattr(packet, each) for each in packet.overloads()) if packet else ():
        takes = {each.name: str(each.type) == "Tensor" for each in overload._schema.arguments}
        if takes == wanted and torch.Tag.pointwise in overload.tags:
            with torch.no_grad():
                found: Tensor = overload(*(tensors[k] if k in tensors else _unpack(node, k) for k in takes))
            return found
    return None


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
