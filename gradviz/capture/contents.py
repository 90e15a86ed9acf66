"""What each of a notebook's variables holds, as far as running a cell again depends on it."""

import io
import itertools
import math
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils.data import DataLoader, Dataset, Sampler

from gradviz.capture.compat import api
from gradviz.capture.measure import layout, numbers
from gradviz.capture.names import variables
from gradviz.capture.record import groups_of, parameters_in
from gradviz.model.contents import Contents

_DATA = (DataLoader, Dataset, Sampler, str, bytes, int, float, range, type(None))
_DATA_PACKAGES = ("numpy", "pandas", "pathlib")
_CHECKED_ITEMS = 32


def survey(namespace: Mapping[str, Any], *, with_values: bool) -> dict[str, Contents]:
    """It runs none of the user's code. Only `with_values` does it read tensors."""
    found = {}
    with api.without_functions():
        for name, item in list(namespace.items()):
            with suppress(Exception):  # any object may be lying about
                if variables.is_users_name(name):
                    found[name] = _contents(name, item, with_values)
    return found


def _contents(name: str, item: Any, with_values: bool) -> Contents:
    contents = Contents(is_data=_is_data(item), definitions=set(_definitions(item)))
    contents.is_used_up = _is_used_up(item)
    if type(item).__module__ == "numpy" and hasattr(item, "ctypes"):
        contents.memory.add(getattr(item.base, "ctypes", item.ctypes).data)
    for found in variables.search([{name: item}]):
        if issubclass(type(found.item), torch.optim.Optimizer):
            contents.stepped.update(map(id, parameters_in(groups_of(found.item))))
            contents.is_used_up |= _has_changed_rate(found.item)
            kept = (each for state in found.item.state.values() for each in state.values())
            contents.is_nonfinite |= with_values and _any_nonfinite([*filter(variables.is_tensor, kept)])
        elif variables.is_tensor(found.item):
            _note_tensor(found.path, found.item, contents, with_values)
        else:
            contents.definitions.update(_definitions(found.item))
            for member in api.members(found.item).values():
                contents.definitions.update(_definitions(member))
            buffers = [*api.own_tensors(found.item)[1].values()]
            contents.is_nonfinite |= with_values and any(
                math.isnan(each or 0) for each in numbers.norms(buffers)
            )
    return contents


def _note_tensor(path: str, tensor: Tensor, contents: Contents, with_values: bool) -> None:
    if torch.nn.parameter.is_lazy(tensor):
        return
    if not tensor.is_leaf:
        contents.graphs.append(path)
    elif tensor.requires_grad or isinstance(tensor, torch.nn.Parameter):
        contents.parameters.add(id(tensor))
        own = [tensor] if tensor.grad is None else [tensor, tensor.grad]
        contents.is_nonfinite |= with_values and _any_nonfinite(own)
    elif tensor.layout is torch.strided and layout.address_of(tensor):
        contents.memory.add(tensor.untyped_storage().data_ptr())


def _is_used_up(item: Any) -> bool:
    kind = type(item)
    if issubclass(kind, LRScheduler | ReduceLROnPlateau):
        return bool(vars(item).get("last_epoch", 1) > 0)
    if (
        "lightning" in kind.__module__ and kind.__name__ == "Trainer"
    ):  # it counts epochs across calls of `fit`
        return True
    return hasattr(kind, "__next__") and not issubclass(kind, itertools.cycle | io.IOBase)


def _has_changed_rate(optimizer: torch.optim.Optimizer) -> bool:
    """A new scheduler would start from the rate at which the last one ended."""
    groups = groups_of(optimizer)
    default = vars(optimizer).get("defaults", {}).get("lr") if len(groups) == 1 else None
    pairs = ((group.get("lr"), group.get("initial_lr", default)) for group in groups)
    return any(first is not None and bool(now != first) for now, first in pairs)


def _any_nonfinite(tensors: list[Tensor]) -> bool:
    return any(map(numbers.is_bad, numbers.norms(tensors)))


def _definitions(item: object) -> Iterator[tuple[str, str]]:
    """The file and top-level name of the code that an object runs."""
    kind = type(item)
    if kind is ModuleType:
        yield str(vars(item).get("__file__")), ""
    elif isinstance(item, partial | MethodType):
        yield from _definitions(item.func if isinstance(item, partial) else item.__func__)
    elif isinstance(item, FunctionType):
        yield _definition(vars(item).get("__wrapped__", item).__code__)
    else:
        for base in (item if isinstance(item, type) else kind).__mro__:
            methods = (each for each in vars(base).values() if type(each) is FunctionType)
            yield from {_definition(each.__code__) for each in methods}
            if file := getattr(sys.modules.get(base.__module__), "__dict__", {}).get("__file__"):
                yield file, base.__qualname__.partition(".")[0]


def _definition(code: CodeType) -> tuple[str, str]:
    return code.co_filename, code.co_qualname.partition(".")[0]


def _is_data(item: Any, depth: int = 3) -> bool:
    kind = type(item)
    if issubclass(kind, Tensor):
        return not item.requires_grad
    if issubclass(kind, torch.nn.Module):
        return kind.__module__ == "torch.nn.modules.loss"
    if kind in (list, tuple, set, dict):
        parts = zip(item.values() if kind is dict else item, range(_CHECKED_ITEMS), strict=False)
        return depth > 0 and all(_is_data(each, depth - 1) for each, _ in parts)
    return issubclass(kind, _DATA) or kind.__module__.partition(".")[0] in _DATA_PACKAGES
