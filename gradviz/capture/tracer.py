"""Composes the parts of capture, each from those below it, and puts them into torch and takes them out."""

import os
import weakref
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from gradviz.capture.backward import Closing, Opening, PassLog, Repeats
from gradviz.capture.clock import Clock
from gradviz.capture.compat import api, compiler, layers, modes, patches, swaps
from gradviz.capture.fingerprints import Printer
from gradviz.capture.intercept import (
    Calls,
    Clipping,
    DeepMode,
    Engine,
    Exports,
    FastLayers,
    GradientAccess,
    Guard,
    Handler,
    Inside,
    Light,
    Methods,
    Mode,
    Route,
    StepHooks,
    WarningRelay,
    Workers,
    Writes,
    keep_no_registries,
)
from gradviz.capture.light import (
    Births,
    GradientMarks,
    Habits,
    LightPasses,
    LightRepeats,
    LightSteps,
    Spoilage,
)
from gradviz.capture.measure import failures as failed_looks
from gradviz.capture.measure.readings import Readings
from gradviz.capture.names import Namer
from gradviz.capture.nonfinite import (
    BackwardCheck,
    DamageWatch,
    Derivatives,
    ForwardCheck,
    LateCheck,
    OperandCheck,
    ParameterCheck,
    Taints,
    TransformWatch,
)
from gradviz.capture.outlet import Outlet
from gradviz.capture.probes import (
    Checkpoints,
    Failures,
    GraphCount,
    LossWatch,
    MemoryWatch,
    MutationWatch,
    Outliers,
    Setups,
    Steering,
    Tallier,
    Taps,
    Units,
    exhaustion_behind,
    refusals,
)
from gradviz.capture.record import CallLog, Codes, Modules, Optimizers, Sites, Values, WriteLog
from gradviz.capture.replay import Keeper, Recorder, Step
from gradviz.capture.rests import Rests
from gradviz.capture.schedule import Schedule
from gradviz.capture.steps import ByHand, Gradients, Rounds, StepWatch, Summaries
from gradviz.model.errors import Stopped
from gradviz.model.facts import End, Fact
from gradviz.model.findings import Finding
from gradviz.model.records import Leaf, Site
from gradviz.model.steps import Detail

TORCH_VERSION = str(torch.__version__)
_RESTED = (
    "This light trace followed {:,} of {:,} steps in full. Outside those it saw only losses, the sizes of "
    "gradients, and updates: no single operation, write, cut or clearing, and no code that ran without a "
    "backward, such as an evaluation."
)
_guards: weakref.WeakSet[Guard] = weakref.WeakSet()


class Counts(NamedTuple):
    steps: int
    operations: int
    backward_calls: int
    unseen_backward_calls: int


class _Deep(NamedTuple):
    mode: DeepMode
    recorder: Recorder
    keeper: Keeper
    printer: Printer


class _Light(NamedTuple):
    switch: Light
    rests: Rests
    spoilage: Spoilage


class Tracer:
    """`report` is given each fact as it is observed, and `on_fault` any exception of gradviz's own.

    `needs` gives the detail that the rules want next. `must_stop` is asked at the points where it is safe
    to raise, and returns the reason if so. A trace is deep if it is given `first_alarm`, which gives the
    error or warning of the earliest step. One that `is_light` rests between looks.
    """

    def __init__(
        self,
        report: Callable[[Fact], None],
        needs: Callable[[], Detail],
        on_fault: Callable[[Exception], None],
        must_stop: Callable[[], str | None] | None,
        first_alarm: Callable[[], Finding | None] | None = None,
        is_light: bool = False,
    ) -> None:
        rests = Rests()
        habits = Habits(rests)
        outlet = Outlet(partial(_tell_both, habits.observe, report) if is_light else report)
        clock, readings = Clock(), Readings()
        schedule = Schedule(clock, needs, is_light)

        codes, modules, optimizers, log = Codes(outlet), Modules(), Optimizers(), CallLog(schedule)
        self._log = log
        sites = Sites(codes, modules, schedule)
        values = Values(clock, schedule, outlet, sites, log)
        writes = WriteLog(clock, values)
        namer = Namer(codes, values, modules, optimizers)

        taints, derivatives = Taints(), Derivatives(clock, log)
        operands = OperandCheck(clock, values, taints)
        late = LateCheck(clock, schedule, readings, taints, operands)
        forward = ForwardCheck(clock, schedule, values, readings, taints, operands, late)
        transforms = TransformWatch(clock, outlet, sites, values, readings, taints, forward)
        backward = BackwardCheck(values, readings, taints, transforms, derivatives)
        damage = DamageWatch(clock, outlet, values, modules, readings, taints, namer)
        self._parameters = parameters = ParameterCheck(clock, values, optimizers, readings, taints, damage)

        graphs = GraphCount(clock, schedule, outlet, codes, values, namer)
        losses = LossWatch(schedule, values, graphs)
        mutations = MutationWatch(clock, schedule, writes)
        failures = Failures(clock, values, writes, namer)

        tallier = Tallier(clock, values, modules, namer, log)
        self._memory = memory = MemoryWatch(clock, outlet, codes, values, modules, log, readings, tallier)
        summaries = Summaries(outlet)
        gradients = Gradients(clock, outlet, readings, summaries)
        by_hand = ByHand(clock, schedule, outlet, namer, values, log, gradients, summaries)
        keepers = [each.end_round for each in (writes, taints, transforms, mutations)]
        rounds = Rounds(clock, schedule, outlet, log, values, keepers, summaries, graphs, sites, optimizers)
        setups = self._setups = Setups(outlet, modules, log, readings)
        steps = StepWatch(
            clock, schedule, outlet, values.leaves, log, optimizers, writes, namer, parameters, gradients,
            summaries, rounds, setups, memory,
        )  # fmt: skip

        passes = PassLog(clock, schedule, log, gradients, by_hand, steps, summaries, rounds, setups)
        opening = Opening(
            clock, schedule, outlet, values, log, writes, readings, operands, backward, mutations, passes
        )
        outliers = Outliers(schedule)
        closing = Closing(
            clock, schedule, outlet, values, readings, namer, backward, damage, losses, failures, passes,
            outliers,
        )  # fmt: skip
        repeats = Repeats(clock, schedule, outlet, values, log, writes, readings, taints, losses, passes)

        guard = Guard(clock, on_fault, must_stop)
        steering = Steering(clock, schedule, outlet, sites, values.leaves, modules, optimizers)
        units = Units(clock, schedule, outlet, readings)
        calls = Calls(
            clock, schedule, sites, values, log, namer, forward, damage, losses, mutations, failures, rounds,
            steering, units, memory,
        )  # fmt: skip
        self._deep: _Deep | None = None
        if first_alarm is None:
            mode = Mode(guard, clock, schedule, outlet, calls, transforms)
        else:
            keeper = Keeper(outlet, modules, first_alarm)
            recorder = Recorder(clock, sites, values.leaves, namer.glance, keeper.take)
            printer = Printer(clock, outlet, sites, values, partial(guard.run, may_stop=False))
            mode = DeepMode(guard, clock, schedule, outlet, calls, transforms, recorder, printer)
            self._deep = _Deep(mode, recorder, keeper, printer)
            outliers.batch_of = recorder.batch_of
        self._light: _Light | None = None
        light = None
        if is_light:
            marks = GradientMarks(values.leaves)
            births = Births(clock, values, namer, habits)
            spoilage = Spoilage(clock, outlet, values, taints, damage, births, habits, modules)
            alike = LightRepeats(clock, schedule, rests, parameters, summaries, rounds, passes, marks)
            light_passes = LightPasses(
                clock, outlet, sites, values, readings, taints, summaries, passes, habits, marks, spoilage,
                births, outliers, alike, guard.may_stop,
            )  # fmt: skip
            light_steps = LightSteps(
                clock, rests, values.leaves, optimizers, readings, parameters, damage, gradients, summaries,
                rounds, marks, spoilage, alike,
            )  # fmt: skip
            light = Light(
                guard, mode, clock, schedule, rests, gradients, rounds, steps, passes, marks, alike,
                light_passes, spoilage, light_steps,
            )  # fmt: skip
            self._light = _Light(light, rests, spoilage)
        inside = Inside(
            guard, mode, clock, outlet, sites, values, backward, by_hand, Taps(clock, modules), derivatives
        )
        engine = Engine(guard, clock, sites, opening, closing, repeats, inside, memory, light)
        in_place = Writes(guard, clock, sites, values, writes, forward, damage, by_hand, calls)
        access = GradientAccess(guard, clock, schedule, codes, sites, values, gradients, by_hand, engine)
        exports = Exports(guard, sites, values, log, damage, mutations, calls)
        handlers: dict[Route, Handler] = {
            Route.BACKWARD: engine.backward,
            Route.REGISTER_HOOK: engine.register_hook,
            Route.WRITE: in_place.write,
            Route.ASSIGN: in_place.assign,
            Route.EXPORT: exports.export,
            Route.EXCHANGE: exports.exchange,
            Route.READ_GRADIENT: access.read,
            Route.SET_GRADIENT: access.set,
        }
        mode.connect(handlers)
        self._workers = Workers(guard, mode, clock, sites, modules, values, calls, handlers)
        self._step_hooks = StepHooks(guard, mode, clock, outlet, sites, engine, steps, light)
        self._clipping = Clipping(guard, mode, clock, steps)
        self._fast_layers = FastLayers(guard, mode, clock, outlet, calls)
        self._methods = Methods(
            guard, clock, steering, Checkpoints(clock, schedule, outlet, sites, values, log), light
        )
        self._relay = WarningRelay()

        # Only what starting and finishing need.
        self._clock, self._schedule, self._outlet, self._readings = clock, schedule, outlet, readings
        self._sites, self._values, self._namer, self._damage = sites, values, namer, damage
        self._graphs, self._losses, self._failures, self._rounds = graphs, losses, failures, rounds
        self._passes, self._guard, self._mode, self._engine, self._codes = passes, guard, mode, engine, codes

    @property
    def counts(self) -> Counts:
        return Counts(self._rounds.steps, self._values.made, self._passes.calls, self._engine.unseen_calls)

    @property
    def leaves(self) -> list[Leaf]:
        return self._values.leaves.all()

    @property
    def blind_spots(self) -> tuple[str, ...]:
        if self._light is None or not self._light.rests.has_rested:
            return self._outlet.blind_spots
        return _RESTED.format(self._light.rests.full_steps, self._rounds.steps), *self._outlet.blind_spots

    @property
    def is_resting(self) -> bool:
        return self._light is not None and self._light.rests.is_resting

    @property
    def recorded(self) -> Step | None:
        return self._deep.keeper.step if self._deep else None

    def start(self) -> None:
        for sentence in api.missing:
            self._outlet.cannot_see(sentence)
        swaps.allow()
        self._clock.settle_here()
        self._schedule.resume()
        self._sites.begin()
        if self._light:
            self._light.switch.restart()
        if self._deep:
            self._deep.keeper.resume()
            self._deep.mode.install()
        else:
            self._clipping.install()
        self._step_hooks.install()
        self._methods.install()
        self._workers.install()
        failed_looks.tell(self._outlet.cannot_see)
        layers.install(self._fast_layers.run)
        patches.ENGINE.install(self._engine.note_started)
        patches.WARNING.install(self._relay.relay)
        for patch in modes.HAND_OVERS:
            patch.install(self)
        compiler.install(self)
        self._mode.push()
        _guards.add(self._guard)
        self._guard.switch(True)

    def catch_up(self) -> None:
        """Reports what was postponed, if this is the thread that may."""
        if self._clock.is_home:
            self._outlet.catch_up()

    def halt(self) -> None:
        """Stops watching. What is installed stays until `finish`, and passes everything on."""
        self._guard.switch(False)

    def finish(self, error: BaseException | None) -> None:
        try:
            self._workers.remove()
            self._mode.remove()
            self._guard.run(self._conclude, error, may_stop=False)
        finally:
            self.halt()
            if self._deep:
                self._deep.mode.uninstall()
                self._deep.printer.unhook()
            self._step_hooks.remove()
            self._clipping.remove()
            self._methods.remove()
            failed_looks.stop_telling(self._outlet.cannot_see)
            self._workers.remove()
            layers.uninstall(self._fast_layers.run)
            patches.ENGINE.uninstall(self._engine.note_started)
            patches.WARNING.uninstall(self._relay.relay)
            for patch in modes.HAND_OVERS:
                patch.uninstall(self)
            compiler.uninstall(self)
            self._engine.unwind()
            self._namer.remember_frames(None)
            self._sites.end()

    def _conclude(self, error: BaseException | None) -> None:
        self._namer.remember_frames(error.__traceback__ if error else None)
        if exhausted := exhaustion_behind(error):
            failure = self._memory.take_failure(exhausted, self._sites.of_error(exhausted))
            failure.is_deep = self._deep is not None
            self._namer.survey()
            self._outlet.report(failure)
        else:
            self._memory.finish()
        self._readings.settle()
        site = self._sites.of_error(error) if error else Site()
        if self._losses.waiting or not self._passes.calls or self._namer.is_behind:
            self._namer.survey()
        for loss in self._losses.take():
            self._outlet.report(loss)
        if self._light and self.is_resting and not exhausted and not isinstance(error, Stopped):
            self._light.spoilage.at_end(error, site)
            self._light.spoilage.audit_statistics()
        elif not exhausted and not self.is_resting:
            self._parameters.finish()
        failed_call = self._failures.take_failed_call(error)
        if isinstance(error, Exception) and not isinstance(error, Stopped):
            self._damage.failed(error, site)
            for fact in refusals.explain(error, site, self._codes, self._values, self._namer):
                self._outlet.report(fact)
            if failed_call is not None:
                self._outlet.report(failed_call)
        self._damage.finish(site)
        self._graphs.take()
        self._rounds.finish()
        self._setups.finish(may_allocate=not exhausted)
        if self._deep:
            self._deep.printer.finish()
        is_on_none = type(error) in (AttributeError, TypeError) and "'NoneType'" in str(error)
        self._outlet.report(End(self._clock.step, site, tuple(self._log.recent) if is_on_none else ()))
        if self._deep:
            if isinstance(error, KeyboardInterrupt) or exhausted:
                self._deep.keeper.hold_back()
            self._deep.recorder.finish()
            self._deep.keeper.finish()


def _tell_both(first: Callable[[Fact], None], second: Callable[[Fact], None], fact: Fact) -> None:
    first(fact)
    second(fact)


def _halt_in_child() -> None:
    """A forked DataLoader worker inherits the mode, but nothing that it records could come back."""
    for guard in _guards:
        guard.switch(False)


keep_no_registries()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_halt_in_child)
