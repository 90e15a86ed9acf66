"""A call of a torch function, for as long as it is being recorded."""

import math
from typing import Any

from msgspec import Struct
from torch import Tensor

from gradviz.model.operators import Operator, Trait

MAX_NESTED_ITEMS = 10_000
_NUMBERS = (int, float, bool)


class Call(Struct):
    """It holds the arguments, and so must not be kept."""

    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def constants(self) -> list[float]:
        given = (*self.args, *self.kwargs.values())
        return [item for item in given if isinstance(item, float | int) and not isinstance(item, bool)]

    def spells_nonfinite(self) -> bool:
        given = (*self.args, *self.kwargs.values())
        return any(isinstance(item, float) and not math.isfinite(item) for item in given)

    def written(self, op: Operator) -> list[Tensor]:
        if self.kwargs.get("out") is not None:
            found = self.kwargs["out"]
        elif op.has(Trait.RENORMS_TABLE):
            found = self.args[1]
        else:
            found = self.args[0] if self.args else next(iter(self.kwargs.values()), None)
        items = found if isinstance(found, list | tuple) else [found]
        return [item for item in items if isinstance(item, Tensor)]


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
