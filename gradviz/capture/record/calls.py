"""A call of a torch function, for as long as it is being recorded."""

import math
from typing import Any

from msgspec import Struct
from torch import Size, Tensor

from gradviz.model.operators import Operator, Trait

MAX_NESTED_ITEMS = 10_000
MAX_SPELLED = 40
_NUMBERS = (int, float, bool)
_SEQUENCES = (tuple, list, Size)


class Call(Struct):
    """It holds the arguments, and so must not be kept."""

    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def constants(self) -> list[float]:
        given = (*self.args, *self.kwargs.values())
        return [item for item in given if isinstance(item, float | int) and not isinstance(item, bool)]

    def spells_nonfinite(self) -> bool:
        for item in (*self.args, *self.kwargs.values()) if self.kwargs else self.args:
            if isinstance(item, float) and not math.isfinite(item):
                return True
        return False

    def tensors(self) -> list[Tensor]:
        return tensors_in(((), *self.args, *self.kwargs.values()))  # so as not to pass for a run of numbers

    def written(self, op: Operator) -> list[Tensor]:
        if self.kwargs.get("out") is not None:
            found = self.kwargs["out"]
        elif op.has(Trait.RENORMS_TABLE):
            found = self.args[1]
        else:
            found = self.args[0] if self.args else next(iter(self.kwargs.values()), None)
        items = found if isinstance(found, list | tuple) else [found]
        return [item for item in items if isinstance(item, Tensor)]


def spelled(item: object, depth: int = 2) -> str | None:
    """A short constant as Python writes it. None for anything else, whose `repr` may be anyone's code."""
    if type(item) is str:
        return repr(item) if len(item) <= MAX_SPELLED else None
    if item is None or item is ... or type(item) in _NUMBERS:
        return repr(item) if type(item) is not int or item.bit_length() <= 64 else None
    if isinstance(item, float):  # such as NumPy's
        return float.__repr__(item)
    if type(item) is slice:
        ends = (spelled(end) if end is not None else "" for end in (item.start, item.stop, item.step))
        return ":".join(end or "" for end in ends).removesuffix(":")
    if depth and isinstance(item, tuple | list) and type(item) in _SEQUENCES and len(item) <= 8:
        texts = [spelled(each, depth - 1) for each in item]
        return f"({', '.join(text or '…' for text in texts)})" if any(texts) else None
    return None


def asks_to_write(op: Operator, kwargs: dict[str, Any]) -> bool:
    if kwargs.get("out") is not None or kwargs.get("inplace") is True:
        return True
    return kwargs.get("max_norm") is not None and op.has(Trait.RENORMS_TABLE)


def tensors_in(item: object, depth: int = 32) -> list[Tensor]:
    """The tensors in nested lists and tuples. Long runs of plain numbers are not searched."""
    if not isinstance(item, list | tuple) or not depth or (len(item) > 8 and type(item[0]) in _NUMBERS):
        return []
    found = []
    for each in item[:MAX_NESTED_ITEMS]:
        if isinstance(each, Tensor):
            found.append(each)
        elif isinstance(each, list | tuple):
            found += tensors_in(each, depth - 1)
    return found
