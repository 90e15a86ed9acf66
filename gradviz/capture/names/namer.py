"""Gives live tensors, modules and optimizers the names under which the user keeps them."""

from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, FrameType, TracebackType

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from gradviz.capture.compat import api
from gradviz.capture.names import variables
from gradviz.capture.names.variables import Found, Variables
from gradviz.capture.record import Codes, Modules, Optimizers, Values, groups_of, parameters_in
from gradviz.model.records import Holding, ModuleRecord, Site, Value

MAX_NAMES = 6
FREE_LOOKS = 20_000
"""Searches that can wait may look at this many variables in all, and at one more for each operation."""


@dataclass(eq=False)
class Namer:
    _codes: Codes
    _values: Values
    _modules: Modules
    _optimizers: Optimizers

    def __post_init__(self) -> None:
        self._carriers: dict[tuple[Site, ModuleRecord | None, int, Site], tuple[Holding, ...]] = {}
        self._dead_frames: list[FrameType] = []
        self._misfits: set[str] = set()
        self._looks = 0
        self.is_behind = False

    def remember_frames(self, traceback: TracebackType | None) -> None:
        """Searches the frames of a traceback too, until called again with None."""
        self._dead_frames = []
        while traceback is not None:
            if self._codes.is_users(traceback.tb_frame):
                self._dead_frames.append(traceback.tb_frame)
            traceback = traceback.tb_next
        self._dead_frames.reverse()

    def scopes(self) -> list[Variables]:
        """The user's variables: those of each running function from the innermost out, then the globals."""
        return [scope for _, scope in self._scopes_by_code()]

    def glance(self) -> list[Variables]:
        """`scopes`, for a look at the variables themselves, which is too cheap to count as a search."""
        looks, found = self._looks, self.scopes()
        self._looks = looks
        return found

    def _scopes_by_code(self) -> list[tuple[CodeType | None, Variables]]:
        frames = [*self._dead_frames, *self._codes.user_frames()]
        found: list[tuple[CodeType | None, Variables]] = [
            (frame.f_code, variables.of_frame(frame))
            for frame in frames
            if frame.f_code.co_name != "<module>"
        ]
        shared = {id(each): each for each in (*self._codes.globals, *(frame.f_globals for frame in frames))}
        found += [(None, scope) for scope in reversed(shared.values())]
        self._looks += sum(len(scope) for _, scope in found)
        return found

    def _can_afford_search(self) -> bool:
        """In a long flat script every line is new, and each search would go through all the lines above."""
        return self._looks <= FREE_LOOKS + self._values.made

    def holdings(self, tensor: Tensor) -> tuple[Holding, ...]:
        found = ((code, each) for code, scope in self._scopes_by_code() for each in variables.search([scope]))
        held = (
            Holding(each.holder, variables.shape_of(each), code)
            for code, each in found
            if each.item is tensor
        )
        return tuple(dict.fromkeys(held))

    def names_of(self, matches: Callable[[Tensor], bool]) -> tuple[str, ...]:
        return variables.names_of(matches, self.scopes())[:MAX_NAMES]

    def names_of_storage(self, storage: int) -> tuple[str, ...]:
        return self.names_of(lambda tensor: api.storage_id(tensor) == storage) if storage else ()

    def name_carrier(self, value: Value, tensor: Tensor, used_at: Site) -> None:
        """Names a tensor from before the last backward now, as its variable is about to be rebound."""
        key = value.site, value.module, value.index, used_at
        if key not in self._carriers and self._can_afford_search():
            self._carriers[key] = self.holdings(tensor)
        value.holdings = self._carriers.get(key, ())
        value.names = value.names or tuple(dict.fromkeys(each.name for each in value.holdings))[:MAX_NAMES]

    def survey_if_affordable(self) -> None:
        self.is_behind = True
        if self._can_afford_search():
            self.survey()

    def survey(self) -> None:
        """Names every module, parameter and optimizer within reach. Outer and earlier variables win."""
        self.is_behind = False
        loose: list[Found] = []
        for found in variables.search(reversed(self.scopes())):
            if variables.is_tensor(found.item):
                loose.append(found)
            elif issubclass(type(found.item), torch.nn.Module):
                record = self._modules.record_of(found.item)
                record.name = record.name or found.path
                self._name_members(found.item, record.name, found.hidden_by)
                if issubclass(type(found.item), DistributedDataParallel):
                    self._note_replicas(found.item)
            else:
                self._enrol(found.item, found.path)
        for found in loose:
            self._name(found.item, found.path, found.hidden_by)
            if (value := self._values.known(found.item)) and found.path not in value.variables:
                value.variables = (*value.variables, found.path)[-MAX_NAMES:]
        for module, record in sorted(self._modules.alive(), key=lambda pair: not pair[1].training):
            if record.name is None:
                self._name_members(module, record.kind, None)

    def _note_replicas(self, wrapper: torch.nn.Module) -> None:
        ignored = vars(wrapper).get("parameters_to_ignore")
        for module in () if ignored else api.modules_in(wrapper):
            trained = (each for each in api.own_tensors(module)[0].values() if each.requires_grad)
            for leaf in self._values.leaves.leaves_of(trained):
                leaf.is_replicated = True

    def _name_members(self, module: torch.nn.Module, path: str, hidden_by: str | None) -> None:
        record, (parameters, buffers) = self._modules.record_of(module), api.own_tensors(module)
        self._misfits.update(f"{path}.{name}" for name in variables.misfits(module))
        if api.state_of(module).get("requires_grad") is False:
            inside = [each for part in api.modules_in(module) for each in api.own_tensors(part)[0].values()]
            if all(not is_lazy(each) and each.requires_grad for each in inside):
                for leaf in self._values.leaves.leaves_of(inside):
                    leaf.marked_frozen = leaf.marked_frozen or path
        for buffer in buffers.values():
            self._values.leaves.note_buffer(buffer)
        for name, tensor in (parameters | buffers).items():
            if not is_lazy(tensor):
                self._name(tensor, f"{path}[{name}]" if name.isdigit() else f"{path}.{name}", hidden_by)
                if tensor.requires_grad and tensor.is_leaf:
                    self._values.leaves.leaf_of(tensor).module = record

    def _name(self, tensor: Tensor, path: str, hidden_by: str | None) -> None:
        value = self._values.known(tensor)
        if value is not None and not value.names and not value.inputs:
            value.names = (path,)
        if value is not None and value.leaf is not None:
            leaf = value.leaf
        elif isinstance(tensor, torch.nn.Parameter) and not is_lazy(tensor):
            leaf = self._values.leaves.leaf_of(tensor)
        else:
            return
        if leaf.name is None:
            leaf.name, leaf.unregistered = path, hidden_by
            leaf.fits_container = hidden_by not in self._misfits

    def _enrol(self, optimizer: torch.optim.Optimizer, path: str) -> None:
        record = self._optimizers.with_settings(optimizer)
        self._optimizers.name(optimizer, path)
        record.documents = self._codes.documents
        for leaf in self._values.leaves.leaves_of(parameters_in(groups_of(optimizer))):
            if leaf.optimizer is None or not leaf.optimizer.steps:
                leaf.optimizer = record
