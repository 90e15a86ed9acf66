"""The records of the modules that a trace has met."""

import weakref
from collections.abc import Iterator

from torch import Tensor
from torch.nn import Module

from gradviz.capture.compat import api
from gradviz.model.records import ModuleRecord


class Modules:
    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[Module], ModuleRecord]] = {}
        self._replicas: dict[int, tuple[weakref.ref[Module], ModuleRecord]] = {}

    def record_of(self, module: Module) -> ModuleRecord:
        known = self._known.get(id(module))
        if known is None or known[0]() is not module:
            known = self._replicas.get(id(module))
            if known is None or known[0]() is not module:
                known = self._known[id(module)] = weakref.ref(module), ModuleRecord(type(module).__name__)
        try:
            known[1].training = module.training
        except Exception:  # a frozen module has no mode, and nor has one that is half built
            known[1].training = False
        return known[1]

    def note_replica(self, replica: Module, original: Module) -> None:
        """`nn.DataParallel` makes new ones for each forward pass, and they count as their original."""
        replicas, key = self._replicas, id(replica)
        replicas[key] = weakref.ref(replica, lambda _: replicas.pop(key, None)), self.record_of(original)

    def alive(self) -> list[tuple[Module, ModuleRecord]]:
        self._known = {key: known for key, known in self._known.items() if known[0]() is not None}
        return [(module, record) for ref, record in self._known.values() if (module := ref()) is not None]

    def buffers(self) -> Iterator[tuple[str, Tensor]]:
        for module, record in self.alive():
            for name, buffer in api.own_tensors(module)[1].items():
                yield f"{record.name or record.kind}.{name}", buffer
