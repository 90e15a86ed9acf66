"""Looks at the calls that steer training. A look comes before its call, and may return one for after."""

import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from gradviz.capture.clock import Clock
from gradviz.capture.compat import api, methods
from gradviz.capture.measure import numbers
from gradviz.capture.outlet import Outlet
from gradviz.capture.record import (
    Call,
    Leaves,
    Modules,
    Optimizers,
    Sites,
    groups_of,
    has_moments,
    parameters_in,
)
from gradviz.capture.schedule import Schedule
from gradviz.model.records import Leaf, Site, Value
from gradviz.model.training import DropoutSkipped, Inference, Layer, ModeSwitch, Scheduler, StateLoaded

Sequel = Callable[[], None] | None
MAX_METRICS = 256
MAX_SITES = 4096
_SETTINGS = ("mode", "patience", "T_max", "total_steps", "step_size", "gamma", "total_iters")


@dataclass(eq=False)
class Steering:
    _clock: Clock
    _schedule: Schedule
    _outlet: Outlet
    _sites: Sites
    _leaves: Leaves
    _modules: Modules
    _optimizers: Optimizers

    def __post_init__(self) -> None:
        self._schedulers: dict[int, tuple[weakref.ref[Any], Scheduler]] = {}
        self._seen: Counter[Site] = Counter()

    def before_switch(self, module: Module, arguments: tuple[Any, ...]) -> Sequel:
        """A line that keeps setting the mode that is already set is looked at ever more rarely."""
        training, site = bool(arguments[0]) if arguments else True, self._sites.current()[0]
        if api.state_of(module).get("training") == training and not self._is_due(site):
            return None
        members = api.modules_in(module)
        records = {self._modules.record_of(each): each for each in members}
        layers = [
            Layer(record, isinstance(each, methods.BATCH_NORM), record.training)
            for record, each in records.items()
            if _depends_on_mode(each)
        ]
        leaves = set[Leaf]() if training else self._trainable(members)
        own = self._modules.record_of(module)
        return partial(
            self._switched, ModeSwitch(site, self._clock.step, own, training, layers, records.keys(), leaves)
        )

    def note_inference(self, value: Value) -> None:
        if self._is_due(value.site):
            self._schedule.report_this_round()
            self._outlet.report(Inference(value))

    def note_idle_dropout(self, call: Call) -> None:
        module = self._sites.current()[1] if call.kwargs.get("p") and call.args[0].requires_grad else None
        if module is not None and not module.training:
            self._outlet.report(DropoutSkipped(module))

    def before_making(self, optimizer: Optimizer, _: object) -> Sequel:
        self._optimizers.record_of(optimizer).made_at = self._sites.current()[0]
        return None

    def before_loading(self, optimizer: Optimizer, _: object) -> Sequel:
        return partial(self._loaded, optimizer, self._sites.current()[0])

    def before_scheduling(self, scheduler: Any, arguments: tuple[Any, ...]) -> Sequel:
        known = self._schedulers.get(id(scheduler))
        record = known[1] if known and known[0]() is scheduler else self._enrol(scheduler)
        if record is not None:
            record.steps += 1
            if arguments and "mode" in record.settings and len(record.metrics) < MAX_METRICS:
                given = numbers.total(arguments[0]) if isinstance(arguments[0], Tensor) else arguments[0]
                record.metrics += [float(given)] if isinstance(given, Real) else []
        return None

    def _is_due(self, site: Site) -> bool:
        if len(self._seen) >= MAX_SITES:
            self._seen.clear()
        self._seen[site] = count = self._seen[site] + 1
        return count & (count - 1) == 0

    def _trainable(self, members: list[Module]) -> set[Leaf]:
        own = (each for module in members for each in api.own_tensors(module)[0].values())
        return set(self._leaves.leaves_of(each for each in own if not is_lazy(each) and each.requires_grad))

    def _switched(self, switch: ModeSwitch) -> None:
        if not switch.training:
            self._schedule.report_this_round()
        self._outlet.report(switch)

    def _loaded(self, optimizer: Optimizer, site: Site) -> None:
        if has_moments(optimizer):
            leaves = self._leaves.leaves_of(parameters_in(groups_of(optimizer))).keys()
            self._outlet.report(StateLoaded(site, self._optimizers.record_of(optimizer), set(leaves)))

    def _enrol(self, scheduler: Any) -> Scheduler | None:
        state, site = getattr(scheduler, "__dict__", {}), self._sites.current()[0]
        is_being_made = any(frame.code.co_name == "_initial_step" for frame in site.library)
        if is_being_made or not isinstance(state.get("optimizer"), Optimizer):
            return None
        settings = {key: state[key] for key in _SETTINGS if type(state.get(key)) in (int, float, str)}
        optimizer = self._optimizers.record_of(state["optimizer"])
        record = Scheduler(type(scheduler).__name__, site, optimizer, settings, optimizer.steps)
        self._schedulers = {key: known for key, known in self._schedulers.items() if known[0]() is not None}
        self._schedulers[id(scheduler)] = weakref.ref(scheduler), record
        self._outlet.report(record)
        return record


def _depends_on_mode(module: Module) -> bool:
    state = api.state_of(module)
    if issubclass(type(module), methods.DROPOUT):
        return isinstance(state.get("p"), float) and state["p"] > 0
    return issubclass(type(module), methods.BATCH_NORM) and state.get("track_running_stats") is True
