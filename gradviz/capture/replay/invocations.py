"""Keeps a call of the user's own code that the tape cannot see into, so that it can be made on copies."""

from collections.abc import Callable
from typing import Any
from weakref import ref

from torch import Tensor

from gradviz.capture.compat import api
from gradviz.capture.replay import modes
from gradviz.capture.replay.doubles import Doubles
from gradviz.capture.replay.slots import PLAIN_TYPES, Slots
from gradviz.capture.replay.tape import Invocation, Slot, Unplayable


def record(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], slots: Slots) -> Invocation:
    """Tensors get slots. Other objects are held weakly, or else not at all."""
    reads: list[Slot] = []

    def keep(item: Any) -> Any:
        if isinstance(item, Tensor):
            reads.append(slots.read(item))
            return reads[-1]
        if type(item) in PLAIN_TYPES:
            return item
        if type(item).__module__ == "numpy" and hasattr(item, "dtype") and not item.ndim:
            return item.copy()
        try:
            return ref(item)
        except TypeError:
            return ref(set[None]())  # dead at once

    target, args, kwargs = _mapped((target, args, kwargs), keep)
    return Invocation(
        target, args, kwargs, reads, modes.random_state(modes.device_of(reads)), modes.autocast(reads)
    )


def prepare(call: Invocation, doubles: Doubles, value_of: Callable[[Slot], Tensor]) -> Any:
    """The target, the arguments and the keywords, all copies. The random state is that of the real call."""

    def restore(item: Any) -> Any:
        if isinstance(item, Slot):
            return doubles.of(value_of(item))
        if type(item) is ref and item() is None:
            raise Unplayable("one of its arguments was not kept")
        return doubles.of(item() if type(item) is ref else item)

    found = _mapped((call.target, call.args, call.kwargs), restore)
    modes.set_random_state(call.random)
    return found


def _mapped(item: Any, change: Callable[[Any], Any]) -> Any:
    kind = type(item)
    if kind is dict:
        return {key: _mapped(each, change) for key, each in item.items()}
    if kind is list or kind is tuple:
        return kind([_mapped(each, change) for each in item])
    if api.is_named_tuple(kind):
        return tuple.__new__(kind, [_mapped(each, change) for each in item])
    return change(item)
