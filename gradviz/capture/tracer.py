"""Joins the watchers into one tracer, and owns every hook that it puts into torch."""

import os
import weakref
from collections import deque
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

import torch

from gradviz import operators
from gradviz.capture import fastpath, optimizers, private, sampling, shortcut
from gradviz.capture.attributes import AttributeWatch
from gradviz.capture.autopsy import Autopsy
from gradviz.capture.backward import BackwardWatch
from gradviz.capture.census import GraphCensus
from gradviz.capture.damage import DamageWatch
from gradviz.capture.finite import Call, ForwardCheck, is_mask
from gradviz.capture.leaves import LeafWatch
from gradviz.capture.ledger import MAX_CALLS, Ledger
from gradviz.capture.losses import LossWatch
from gradviz.capture.mode import Mode
from gradviz.capture.mutations import MutationWatch
from gradviz.capture.naming import Namer
from gradviz.capture.parameters import ParameterCheck
from gradviz.capture.private import dispatch_depth, without_functions
from gradviz.capture.recorder import Recorder
from gradviz.capture.routine import Routine
from gradviz.capture.stepping import StepHooks
from gradviz.capture.tensor_hooks import TensorHooks
from gradviz.capture.transforms import TransformWatch
from gradviz.capture.writes import Target, WriteLog
from gradviz.model.errors import Stopped
from gradviz.model.facts import BackwardPass, End, Fact, FailedCall
from gradviz.model.operators import Operator
from gradviz.model.records import Leaf, Site, Value
from gradviz.model.steps import Detail
from gradviz.operators import operator

T = TypeVar("T")
TORCH_VERSION = str(torch.__version__)
MAX_ESCAPES = 256
MAX_PASSES_PER_ROUND = 32
_running: "weakref.WeakSet[Tracer]" = weakref.WeakSet()


class Tracer:
    """`report` is given each fact as it is observed, and `on_fault` any exception of gradviz's own.

    `must_stop` is asked at the points where it is safe to raise, and returns the reason if so.
    """

    def __init__(
        self,
        report: Callable[[Fact], None],
        on_fault: Callable[[Exception], None],
        must_stop: Callable[[], str | None],
        needs: Callable[[], Detail],
    ) -> None:
        self._on_fault = on_fault
        self._must_stop = must_stop
        self._needs = needs
        self.active = False
        self.may_stop = False
        self.escapes: deque[Value] = deque(maxlen=MAX_ESCAPES)
        self.ledger = Ledger(report)
        self.namer = Namer(self.ledger)
        self.finite = ForwardCheck(self.ledger)
        self.transforms = TransformWatch(self.ledger, self.finite)
        self.writes = WriteLog(self.ledger, self.finite)
        self.leaves = LeafWatch(self.ledger)
        self.losses = LossWatch(self.ledger)
        self.mutations = MutationWatch(self.ledger, self.writes)
        self.damage = DamageWatch(self.ledger, self.finite, self.namer)
        self.autopsy = Autopsy(self.ledger, self.namer, self.writes)
        self.census = GraphCensus(self.ledger, self.namer)
        parameters = ParameterCheck(self.ledger, self.finite, self.namer, self.damage)
        self.steps = optimizers.StepWatch(self.ledger, self.namer, self.writes, self.leaves, parameters)
        self.recorder = Recorder(self)
        self.attributes = AttributeWatch(self)
        self.backward = BackwardWatch(self)
        self.tensor_hooks = TensorHooks(self)
        self.routine = Routine(self)
        self.mode = Mode(self)
        self.rounds = 0
        self._hooks = StepHooks(self)
        self._passes_in_round = 0
        self._rounds_at_step = 0
        self._is_step_counted = False
        self._refusal: tuple[int, FailedCall] | None = None

    def start(self) -> None:
        for sentence in private.missing:
            self.ledger.cannot_see(sentence)
        if not private.CAN_TRACE:
            return
        self.ledger.sites.begin()
        self.ledger.sampled = True
        _running.add(self)
        self._hooks.install()
        fastpath.install(self._run_unseen)
        for patch in shortcut.PATCHES:
            patch.install(self)
        private.push_mode(self.mode)
        self.active = True

    def finish(self, error: BaseException | None) -> None:
        try:
            if private.CAN_TRACE:
                private.remove_mode(self.mode)
            self.guarded(self._conclude, error, may_stop=False)
        finally:
            self.active = False
            self._hooks.remove()
            private.Unpacking.forbid()
            fastpath.uninstall(self._run_unseen)
            for patch in shortcut.PATCHES:
                patch.uninstall(self)
            self.backward.release_all()
            self.steps.forget()
            self.namer.remember_frames(None)
            self.ledger.sites.release_globals()
            _running.discard(self)

    def guarded(self, action: Callable[..., T], *args: Any, may_stop: bool = True) -> T | None:
        """Runs gradviz's own code unseen by modes and subclasses. If it fails, tracing stops."""
        if not self.active:
            return None
        try:
            with without_functions():
                if dispatch_depth():
                    with private.without_dispatch():
                        result = action(*args)
                else:
                    result = action(*args)
        except Exception as fault:
            self.fail(fault)
            return None
        except BaseException:  # an interrupt, which the user's code may catch
            self.backward.release_all()
            raise
        if self.may_stop and may_stop and not self.ledger.backward_depth and (reason := self._must_stop()):
            raise Stopped(reason)
        return result

    def fail(self, fault: Exception) -> None:
        self.active = False
        self.backward.release_all()
        self._on_fault(fault)

    def must_step_aside(self) -> bool:
        if private.in_jit_trace() or private.in_graph_capture():
            self.ledger.cannot_see("What runs while torch itself traces or compiles a function was not seen.")
            return True
        return private.in_functorch() and not private.CAN_UNWRAP

    def prepare_write(self, op: Operator, call: Call) -> tuple[list[Target], tuple[Value, ...]]:
        site, module = self.ledger.sites.current()
        self.leaves.before_write()
        targets = self.writes.prepare(op, call, site, module)
        inputs = self.recorder.operands(op, call, site, module)
        if self.may_stop and any(self.leaves.owner_of(target.tensor) for target in targets):
            self.foresee_damage(op, inputs, site)
        return targets, inputs

    def foresee_damage(self, op: Operator, inputs: tuple[Value, ...], site: Site) -> None:
        """Reports a write to a leaf that is about to spoil it, so that the trace can stop first."""
        self.ledger.readings.settle()
        for source in inputs:
            taint = source.taint
            if taint and not is_mask(taint) and (taint.has_nan or not _absorbs_infinity(op)):
                self.damage.report(taint, "gradient", site)
                return

    def note_write_to_leaf(self, leaf: Leaf, result: Value) -> None:
        if not self.ledger.updating:
            self.leaves.written(leaf, result)
        self.damage.written_to_leaf(leaf, result)

    def note_loss(self, value: Value, call: Call) -> None:
        self.losses.note(value, call)
        unspent = self.losses.unspent
        if value.requires_grad and unspent in (5, 17, 65, 257, 1025):
            evaluating = any(source.evaluated for source in value.inputs)
            if evaluating or self.ledger.sampled or unspent > 65:
                self.census.take()

    def note_refusal(self, op: Operator, call: Call, error: Exception, targets: list[Target]) -> None:
        """Keeps the evidence, to be reported if the error ends the trace: libraries catch many."""
        if isinstance(error, RuntimeError) and call.args and isinstance(call.args[0], torch.Tensor):
            inputs = self.recorder.operands(op, call, *self.ledger.sites.current())
            value = self.recorder.event(op, call.args[0], inputs)
            self.finite.note_use(value)
            self._refusal = id(error), self.autopsy.refusal(value, error, targets)

    def after_backward(self, backward: BackwardPass) -> None:
        """A backward ends its round. Calls of `autograd.grad` do only if no backward follows for long."""
        self._passes_in_round += 1
        if backward.accumulates or self._passes_in_round >= MAX_PASSES_PER_ROUND:
            self.end_round()
        self._is_step_counted = (
            not self.steps.has_stepped
            and bool(backward.gradients)
            and not self.steps.in_progress
            and not any(leaf.optimizer for leaf in backward.gradients)
        )
        if self._is_step_counted:
            self.ledger.end_step()
            self.census.after_step()

    def begin_step(self, optimizer: torch.optim.Optimizer, frame: FrameType) -> bool:
        """With no optimizer in sight, the last backward was counted as a whole step. This reopens it."""
        if self._is_step_counted:
            self._is_step_counted = False
            self.ledger.reopen_step()
        return self.steps.begin(optimizer, frame)

    def end_step(self, optimizer: torch.optim.Optimizer, frame: FrameType) -> None:
        if not self.steps.end(optimizer, frame):
            return
        if self._passes_in_round and self.rounds == self._rounds_at_step:  # the gradients were set by hand
            self.end_round()
        self._rounds_at_step = self.rounds
        self.ledger.end_step()
        self.census.after_step()

    def overflow(self) -> None:
        self.ledger.cannot_see(
            f"Of over {MAX_CALLS:,} operations without a backward, only the latest were kept."
        )
        self.ledger.sampled = False
        self.finite.end_round()
        self.ledger.end_round()

    def enter_node(self) -> None:
        if self.active:
            private.push_mode(self.mode)

    def leave_node(self) -> None:
        private.remove_mode(self.mode)

    def end_round(self) -> None:
        self.start_round()
        self.finite.end_round()
        self.transforms.end_round()
        self.mutations.end_round()
        self.writes.end_round()

    def start_round(self) -> None:
        """All that a routine round needs at its end, as it leaves the watchers nothing to forget."""
        self.rounds += 1
        self._passes_in_round = 0
        self.ledger.sampled = sampling.is_sampled_round(self.rounds) or self._needs() >= Detail.GRAPH
        self.escapes.clear()
        self.ledger.end_round()

    def _run_unseen(self, module: torch.nn.Module, run: Callable[..., T], args: Any, kwargs: Any) -> T:
        below = private.remove_mode(self.mode)
        if below is None:
            return run(*args, **kwargs)
        first_node = private.next_node_number()
        try:
            result = run(*args, **kwargs)
        finally:
            private.insert_mode(self.mode, below)
        self.ledger.cannot_see("Transformer layers in inference mode count as one operation each.")
        call = Call(None, (*args, list(module.parameters())), kwargs)
        self.guarded(self.recorder.record, operator(type(module).__name__), call, result, first_node)
        return result

    def _conclude(self, error: BaseException | None) -> None:
        ledger = self.ledger
        if error is None:
            self.steps.abandon()
        self.namer.remember_frames(error.__traceback__ if error else None)
        ledger.readings.settle()
        site = ledger.sites.of_error(error) if error else Site()
        if self.losses.waiting or not self.backward.calls:
            self.namer.survey()
        for loss in self.losses.take():
            ledger.report(loss)
        if isinstance(error, Exception) and not isinstance(error, Stopped):
            self.damage.failed(error, site)
            if self._refusal is not None and self._refusal[0] in (id(error), id(error.__cause__)):
                ledger.report(self._refusal[1])
        self._refusal = None
        self.damage.finish(site)
        self.census.take()
        ledger.report(End(ledger.step))


def _absorbs_infinity(op: Operator) -> bool:
    return op.family in operators.BOUNDED or "div" in op.family


def _stop_in_child() -> None:
    """A forked DataLoader worker inherits the mode, but nothing that it records could come back."""
    for tracer in _running:
        tracer.active = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_in_child)
