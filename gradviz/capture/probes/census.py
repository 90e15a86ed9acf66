"""Lists the storages that are alive, each once, with its use and with what keeps it. It reads no element."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from traceback import walk_tb
from types import FrameType
from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from gradviz.capture.clock import Clock
from gradviz.capture.compat import api, storages
from gradviz.capture.compat.chains import root_of
from gradviz.capture.measure import layout
from gradviz.capture.names import Namer, variables
from gradviz.capture.record import CallLog, Modules, Node, Values, Walk, groups_of, parameters_in, tensor_of
from gradviz.capture.record.graph import calls_by_time
from gradviz.model.census import LAST_ERROR, RUNNING, Census, Stored, Use
from gradviz.model.records import ModuleRecord

MAX_HOLDERS = 8

Held = list[tuple[str, Any]]
"""Tensors, modules and optimizers, each with the variable that holds it."""
Holders = frozenset[str]


class _Tally:
    """The first use that is claimed for a storage stands."""

    def __init__(self, values: Values) -> None:
        self._values = values
        self.found: dict[int, Stored] = {}

    def add(
        self, tensor: Tensor, use: Use, module: ModuleRecord | None = None, like: Stored | None = None
    ) -> list[Stored]:
        """A gradient or a moment is `like` its parameter: it has the same place."""
        added, value = [], self._values.known(tensor)
        for key, size, device in storages.storages_of(tensor):
            if (stored := self.found.get(key)) is None:
                stored = self.found[key] = Stored(device, size, use, layout.shape_of(tensor), tensor.dtype)
                stored.module, stored.call = (like.module, like.call) if like else (module, value)
                stored.name = like.name if like else None
            if value is not None and value not in stored.values[-4:]:
                stored.values.append(value)
            added.append(stored)
        return added


@dataclass(eq=False)
class Tallier:
    _clock: Clock
    _values: Values
    _modules: Modules
    _namer: Namer
    _log: CallLog

    def lasting(self, optimizers: Iterable[Optimizer]) -> Census:
        """Only what outlives a step, which takes no search and no walk."""
        tally = _Tally(self._values)
        self._count_lasting(tally, [(RUNNING, each) for each in optimizers])
        return Census(self._clock.step, [*tally.found.values()], is_whole=False)

    def whole(self, operands: list[Tensor], frames: Iterable[FrameType] = (), error: object = None) -> Census:
        """`operands` are those of the call in progress, and `frames` those of libraries that it runs in."""
        held = [*self._search(frames, error), *((RUNNING, each) for each in operands)]
        tensors = [(name, item) for name, item in held if variables.is_tensor(item)]
        recorded = [tensor for value in self._values.alive() if (tensor := tensor_of(value)) is not None]

        tally = _Tally(self._values)
        self._count_lasting(tally, held, error is not None)
        for module, record in self._modules.alive():
            for buffer in api.own_tensors(module)[1].values():
                tally.add(buffer, "other", record)
        is_partial = self._count_saved(tally, tensors, recorded)

        census = Census(self._clock.step, [], is_partial=is_partial)
        for name, tensor in tensors:
            for stored in tally.add(tensor, "other"):
                stored.holders, stored.name = _joined(stored.holders, frozenset([name])), stored.name or name
            if (value := self._values.known(tensor)) and value.serial >= census.held.get(name, value).serial:
                census.held[name] = value
        for tensor in recorded:
            tally.add(tensor, "other")
        census.stored = [*tally.found.values()]
        return census

    def _search(self, frames: Iterable[FrameType], error: object) -> Iterator[tuple[str, Any]]:
        """One search, so that a collection goes by the first variable that has it, which is the user's."""
        earlier = getattr(sys, "last_value", None) if error else None
        traceback = None if earlier is error else getattr(earlier, "__traceback__", None)
        dead = [frame for frame, _ in walk_tb(traceback)]
        holder: str | None = None

        def scopes() -> Iterator[variables.Variables]:
            nonlocal holder
            yield from reversed(self._namer.glance())
            for holder, group in ((RUNNING, frames), (LAST_ERROR, dead)):  # noqa: B007
                yield from (variables.of_frame(each) for each in group if each.f_code.co_name != "<module>")

        for found in variables.search(scopes()):
            yield found.holder if holder is None else holder, found.item

    def _count_lasting(self, tally: _Tally, held: Held, has_failed: bool = False) -> None:
        names = {id(item): name for name, item in reversed(held)}
        optimizers = {id(item): item for _, item in held if issubclass(type(item), Optimizer)}.values()
        modules = [(m, self._modules.record_of(m)) for _, m in held if issubclass(type(m), Module)]

        owners: dict[int, tuple[Tensor, ModuleRecord | None]] = {}
        for module, record in (*modules, *self._modules.alive()):
            for tensor in api.own_tensors(module)[0].values():
                owners.setdefault(id(tensor), (tensor, record))
        loose: list[Any] = [
            *(tensor for each in optimizers for tensor in parameters_in(groups_of(each))),
            *(leaf.alive() for leaf in self._values.leaves.all()),
            *(item for _, item in held if type(item) is Parameter),
        ]
        for tensor in filter(variables.is_tensor, loose):
            owners.setdefault(id(tensor), (tensor, None))

        firsts: dict[int, Stored] = {}
        for key, (tensor, owner) in owners.items():
            for stored in tally.add(tensor, "parameters", owner):
                leaf = self._values.leaves.known(tensor)
                stored.name = stored.name or (leaf and leaf.name) or names.get(key)
                firsts.setdefault(key, stored)

        for key, (tensor, _) in owners.items():
            # Another thread may be training the others, and reading a `.grad` as it is freed can crash.
            is_ours = has_failed or self._values.leaves.known(tensor) is not None
            if is_ours and tensor.is_leaf and tensor.grad is not None:
                for stored in tally.add(tensor.grad, "gradients", like=firsts.get(key)):
                    stored.holders = frozenset([names.get(key, RUNNING)])
        for optimizer in optimizers:
            states = vars(optimizer).get("state")
            for parameter, state in list(states.items()) if isinstance(states, dict) else ():
                for tensor in storages.tensors_within(state):
                    for stored in tally.add(tensor, "optimizer", like=firsts.get(id(parameter))):
                        stored.holders = frozenset([names[id(optimizer)]])

    def _count_saved(self, tally: _Tally, held: Held, recorded: list[Tensor]) -> bool:
        """Returns whether the walk was cut short. It begins with the last of the tensors."""
        tensors = [*recorded, *(tensor for _, tensor in held)]
        walk = Walk(self._clock.time_of, map(root_of, tensors))
        calls = calls_by_time(walk, filter(None, map(self._values.known, tensors)), self._log)
        order, holders = walk.in_running_order(), _holders_of_nodes(walk, held)

        # A batch that is a slice of the data set does not make all of that an activation.
        plain = (tensor for _, tensor in held if not tensor.requires_grad)
        data = {key: size for tensor in plain for key, size, _ in storages.storages_of(tensor)}
        began = self._clock.start_of_step(1)
        for node in reversed(order):
            time, call = walk.times[node], calls.get(walk.times[node])
            for tensor in storages.kept_by(node):
                is_slice = tensor.numel() * tensor.element_size() < data.get(api.storage_id(tensor), 0)
                for stored in tally.add(tensor, "other" if is_slice else "saved"):
                    if stored.use == "saved":
                        if not stored.savers:
                            stored.call, stored.module = call, call and call.module
                        stored.savers.append(call)
                        stored.is_old = time < began
                        stored.holders = _joined(stored.holders, holders.get(node, frozenset()))
        return walk.is_partial


def _holders_of_nodes(walk: Walk, held: Held) -> dict[Node, Holders]:
    found: dict[Node, Holders] = {}
    for name, tensor in held:
        if (node := root_of(tensor)) is not None:
            found[node] = _joined(found.get(node, frozenset()), frozenset([name]))
    for node in walk.in_running_order():
        for child, _ in node.next_functions if node in found else ():
            found[child] = _joined(found.get(child, frozenset()), found[node])
    return found


def _joined(ours: Holders, theirs: Holders) -> Holders:
    """What very many variables hold is as good as in use."""
    if not ours or theirs <= ours:
        return ours or theirs
    return ours | theirs if len(ours | theirs) <= MAX_HOLDERS else frozenset([RUNNING])
