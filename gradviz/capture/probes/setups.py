"""Describes each module and optimizer once, when it first takes part in a step."""

import math
import platform
import sys
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from gradviz.capture.compat import api
from gradviz.capture.measure import numbers
from gradviz.capture.measure.layout import dtype_name, shape_of
from gradviz.capture.measure.readings import Readings
from gradviz.capture.outlet import Outlet
from gradviz.capture.record import CallLog, Modules, describe_group, groups_of, spelled, tensors_of
from gradviz.model.records import Leaf, ModuleRecord, OptimizerRecord, Site, Value
from gradviz.model.setup import Described, Settings
from gradviz.source.documents import installed_as

MAX_LOOKS = 8
MAX_PARTS = 5_000
MAX_GROUPS = 8

_SWITCHES: dict[str, Callable[[], object]] = {
    "seed": torch.initial_seed,
    "threads": torch.get_num_threads,
    "default dtype": lambda: dtype_name(torch.get_default_dtype()),
    "float32 matmul precision": torch.get_float32_matmul_precision,
    "deterministic algorithms": torch.are_deterministic_algorithms_enabled,
    "cudnn.benchmark": lambda: torch.backends.cudnn.benchmark,
}

_Parts = dict[ModuleRecord | Leaf, tuple[Settings, list[Tensor]]]


@dataclass(eq=False)
class Setups:
    _outlet: Outlet
    _modules: Modules
    _log: CallLog
    _readings: Readings

    def __post_init__(self) -> None:
        self._sites: set[Site] = set()
        self._described: set[ModuleRecord | Leaf] = set()
        self._optimizers = 0

    def note_pass(self, site: Site, leaves: Collection[Leaf]) -> None:
        if site not in self._sites and len(self._sites) < MAX_LOOKS:
            self._sites.add(site)
            self._describe(site, leaves)

    def finish(self, may_allocate: bool) -> None:
        """A run may end before any backward does."""
        if not self._sites:
            self._describe(Site(), (), may_allocate)
            self._readings.settle()

    def note_optimizer(self, optimizer: Optimizer, record: OptimizerRecord, site: Site) -> None:
        self._optimizers += 1
        if self._optimizers > MAX_LOOKS:
            return
        groups, settings = groups_of(optimizer), {"type": record.kind}
        for number, group in enumerate(groups[:MAX_GROUPS]):
            own = describe_group(group) | {"number of parameters": str(len(group["params"]))}
            settings |= {f"{name} of group {number}" if number else name: text for name, text in own.items()}
        settings["number of groups"] = str(len(groups))
        self._outlet.report(Described(_versions([optimizer], site), {}, {}, {record: (settings, site)}))

    def _describe(self, site: Site, leaves: Collection[Leaf], may_allocate: bool = True) -> None:
        """Only what ran or got a gradient: a notebook holds other models too."""
        results = {value.module: value for value in self._log.recent if value.module}
        alive = {record: module for module, record in self._modules.alive()}
        used = dict.fromkeys([*results, *(leaf.module for leaf in leaves if leaf.module)])
        outermost: dict[int, Module] = {}
        for record in used:
            if record in alive and id(alive[record]) not in outermost:
                outermost |= {id(each): each for each in api.modules_in(alive[record])}
        parts: _Parts = {}
        for module in outermost.values():
            record = self._modules.record_of(module)
            parts[record] = _of_module(module, record, results.get(record))
        loose = tensors_of(leaf for leaf in leaves if leaf.module is None and leaf.name)
        parts |= {
            leaf: ({"type": "tensor"} | _of_tensors({"": each}), [each]) for leaf, each in loose.items()
        }
        fresh = ((key, part) for key, part in parts.items() if key not in self._described)
        parts = dict(islice(fresh, MAX_PARTS - len(self._described)))
        self._described |= parts.keys()
        fact = Described(_versions(outermost.values(), site), self._run(), {}, {})
        sizes = {key: (settings, len(tensors)) for key, (settings, tensors) in parts.items()}
        tensors = [tensor for _, own in parts.values() for tensor in own]
        norms = numbers.lazy_norms(tensors) if may_allocate else [None] * len(tensors)
        self._readings.ask(norms, partial(self._report, fact, sizes))

    def _report(
        self, fact: Described, parts: dict[ModuleRecord | Leaf, tuple[Settings, int]], norms: numbers.Numbers
    ) -> None:
        remaining = iter(norms)
        for key, (settings, count) in parts.items():
            own = [norm for norm in islice(remaining, count) if norm is not None and math.isfinite(norm)]
            fact.parts[key] = settings, math.hypot(*own) if own and len(own) == count else None
        self._outlet.report(fact)

    def _run(self) -> Settings:
        found = {}
        for name, read in _SWITCHES.items():
            with suppress(RuntimeError):  # torch refuses to sum up a mix of its old and new switches
                found[name] = str(read())
        given = (
            source
            for value in self._log.recent
            if value.module and not value.no_grad
            for source in value.inputs[:1]
            if source.leaf is None
        )
        if first := next(given, None):
            found["first batch"] = f"{list(first.shape)} of {dtype_name(first.dtype)}"
        return found


def _of_module(module: Module, record: ModuleRecord, result: Value | None) -> tuple[Settings, list[Tensor]]:
    parameters = {name: each for name, each in api.own_tensors(module)[0].items() if not is_lazy(each)}
    own = {name: spelled(item) for name, item in api.members(module).items() if not name.startswith("_")}
    settings = {"type": record.kind, "mode": "train" if record.training else "eval"}
    settings |= {name: text for name, text in own.items() if text is not None} | _of_tensors(parameters)
    if result is not None:
        settings["dtype of results"] = dtype_name(result.dtype)
    return settings, [*parameters.values()]


def _of_tensors(tensors: dict[str, Tensor]) -> Settings:
    if not tensors:
        return {}
    every = tensors.values()
    return {
        f"shape of {name}" if name else "shape": str(list(shape_of(each))) for name, each in tensors.items()
    } | {
        "dtype": _either(dtype_name(each.dtype) for each in every),
        "device": _either(each.device.type for each in every),
        "requires_grad": _either(str(each.requires_grad) for each in every),
    }


def _either(texts: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(texts))


def _versions(objects: Iterable[object], site: Site) -> Settings:
    """Of Python, and of the packages that these objects or this stack come from."""
    names = {str(type(each).__module__).partition(".")[0] for each in objects}
    names |= {part for frame in site.library for part in installed_as(frame.code.co_filename)[:1]}
    found: dict[str, Any] = {"Python": platform.python_version(), "CUDA": torch.version.cuda}
    for name in sorted(names - {"torch", "gradviz"}):
        found[name] = getattr(sys.modules.get(name), "__dict__", {}).get("__version__")
    return {name: text for name, text in found.items() if type(text) is str}
