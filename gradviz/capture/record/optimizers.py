"""The records of the optimizers that a trace has met."""

import inspect
import weakref
from types import FunctionType
from typing import Any

from torch import Tensor
from torch.nn.parameter import Parameter, is_lazy
from torch.optim import Optimizer

from gradviz.capture.record.calls import spelled
from gradviz.model.records import OptimizerRecord

_SETTINGS = ("lr", "eps", "centered", "fused", "maximize")


class Optimizers:
    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[Optimizer], OptimizerRecord]] = {}

    def record_of(self, optimizer: Optimizer) -> OptimizerRecord:
        known = self._known.get(key := id(optimizer))
        if known is None or known[0]() is not optimizer:
            known = self._known[key] = weakref.ref(optimizer), OptimizerRecord(type(optimizer).__name__)
        return known[1]

    def besides(self, optimizer: Optimizer) -> set[OptimizerRecord]:
        """The other optimizers that are alive."""
        if len(self._known) < 2:
            return set()
        self._known = {key: known for key, known in self._known.items() if known[0]() is not None}
        return {record for key, (_, record) in self._known.items() if key != id(optimizer)}

    def name(self, optimizer: Optimizer, path: str) -> None:
        for each in self._sharing_groups(optimizer):
            if each.name is None or ("._" in each.name and "._" not in path):
                each.name, each.needs_closure = path, _needs_closure(optimizer)
                each.is_torchs = is_torchs(optimizer)

    def _sharing_groups(self, optimizer: Optimizer) -> list[OptimizerRecord]:
        """Its record, and those of the optimizers that it wraps or is wrapped by."""
        first = [id(group) for group in groups_of(optimizer)[:1]]
        alive = ((other, record) for ref, record in self._known.values() if (other := ref()) is not None)
        return [
            record
            for other, record in alive
            if other is optimizer or (first and first == [id(group) for group in groups_of(other)[:1]])
        ]

    def with_settings(self, optimizer: Optimizer) -> OptimizerRecord:
        record, first = self.record_of(optimizer), next(iter(groups_of(optimizer)), {})
        record.settings = {key: first[key] for key in _SETTINGS if isinstance(first.get(key), float | int)}
        return record


def is_torchs(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim")


def _needs_closure(optimizer: Optimizer) -> bool:
    step = inspect.unwrap(type(optimizer).step)
    return type(step) is FunctionType and step.__code__.co_argcount - len(step.__defaults__ or ()) > 1


def groups_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    """None, for an optimizer that is half built. A wrapper has a property here, which may raise anything."""
    try:
        return [group for group in optimizer.param_groups if isinstance(group["params"], list | tuple)]
    except Exception:
        return []


def describe_group(group: dict[str, Any]) -> dict[str, str]:
    """A parameter group's settings. A rate that is kept on a device is not worth a wait."""
    plain = {
        name: item.item() if type(item) is Tensor and item.is_cpu and item.numel() == 1 else item
        for name, item in group.items()
        if name not in ("params", "param_names")
    }
    return {str(name): text for name, item in plain.items() if (text := spelled(item))}


def has_moments(optimizer: Optimizer) -> bool:
    """Whether it keeps, for some parameter, more than a count of its steps."""
    states = vars(optimizer).get("state")
    return isinstance(states, dict) and any(
        isinstance(kept, Tensor) and name != "step"
        for state in states.values()
        if isinstance(state, dict)
        for name, kept in state.items()
    )


def parameters_in(groups: list[dict[str, Any]]) -> list[Tensor]:
    return [
        tensor
        for group in groups
        for tensor in group["params"]
        if type(tensor) is Parameter or (isinstance(tensor, Tensor) and not is_lazy(tensor))
    ]
