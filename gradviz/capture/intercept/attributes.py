"""Reads and assignments of `.grad`, and calls that take a tensor's values out of autograd's sight."""

import sys
import weakref
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from gradviz import operators
from gradviz.capture.clock import Clock
from gradviz.capture.intercept.calls import Calls
from gradviz.capture.intercept.engine import Engine
from gradviz.capture.intercept.guard import Guard
from gradviz.capture.nonfinite import DamageWatch
from gradviz.capture.probes import MutationWatch
from gradviz.capture.record import Call, CallLog, Codes, Sites, Values
from gradviz.capture.record.code import Role
from gradviz.capture.schedule import Schedule
from gradviz.capture.steps import ByHand, Gradients
from gradviz.model.operators import Operator, Trait


@dataclass(eq=False)
class Exports:
    _guard: Guard
    _sites: Sites
    _values: Values
    _log: CallLog
    _damage: DamageWatch
    _mutations: MutationWatch
    _calls: Calls

    def export(self, op: Operator, call: Call) -> Any:
        try:
            result = call.func(*call.args, **call.kwargs)
        except Exception as error:
            self._guard.run(self._calls.note_failure, op, call, error, [])
            raise
        self._guard.run(self._exported, op, call.args[0])
        return result

    def exchange(self, op: Operator, call: Call) -> Any:
        result = call.func(*call.args, **call.kwargs)
        self._guard.run(self._exchanged, op, call)
        return result

    def _exchanged(self, op: Operator, call: Call) -> None:
        filled = [each for each in call.written(op) if not each.requires_grad]
        sent = [each for each in call.tensors() if each.requires_grad]
        if filled and sent and torch.is_grad_enabled():
            where = self._sites.current()
            inputs = tuple([self._values.value_of(each, *where) for each in sent])
            for tensor in filled:
                self._values.add(op, where, inputs, tensor)
            self._calls.keep_in_bounds()

    def _exported(self, op: Operator, tensor: Tensor) -> None:
        if self._values.known(tensor) is None and not tensor.requires_grad:
            return
        where = self._sites.current()
        value = self._values.add_event(op, where, (self._values.value_of(tensor, *where),), tensor)
        self._log.add_escape(value)
        self._damage.read_out(value)
        if op.has(Trait.SHARES_WITH_NUMPY):
            self._mutations.note_export(value, tensor)
        self._calls.keep_in_bounds()


@dataclass(eq=False)
class GradientAccess:
    _guard: Guard
    _clock: Clock
    _schedule: Schedule
    _codes: Codes
    _sites: Sites
    _values: Values
    _gradients: Gradients
    _by_hand: ByHand
    _engine: Engine

    def read(self, op: Operator, call: Call) -> Any:
        gradient = call.func(*call.args)
        if gradient is not None and self._clock.backward_depth:
            self._guard.run(self._engine.note_gradient_read, call.args[0], gradient)
        if gradient is not None and self._schedule.is_close:
            self._guard.run(self._note_read, call.args[0], gradient, sys._getframe(1).f_back)
        return gradient

    def set(self, op: Operator, call: Call) -> None:
        tensor, gradient = (*call.args, None)[:2]
        if gradient is None:
            untaken = self._guard.run(self._before_clearing, tensor)
            call.func(*call.args)
            self._guard.run(self._note_cleared, tensor, untaken)
        else:
            is_reworked = self._guard.run(self._by_hand.is_reworked, tensor, gradient)
            call.func(*call.args)
            self._guard.run(self._note_assigned, tensor, bool(is_reworked))

    def _note_read(self, tensor: Tensor, gradient: Tensor, reader: FrameType | None) -> None:
        while reader is not None and self._codes.role_of(reader) is Role.OWN:  # a deep trace's mode
            reader = reader.f_back
        if reader is not None and self._codes.is_users(reader) and tensor.is_leaf:
            leaf = self._values.leaves.leaf_of(tensor)
            leaf.gradient_read = True
            value = self._values.value_of(gradient, self._sites.current()[0])
            if value.op is operators.OUTSIDE:
                value.op, value.names = operators.GRADIENT, (f"{leaf.name}.grad",) if leaf.name else ()

    def _before_clearing(self, tensor: Tensor) -> weakref.ref[Tensor] | None:
        """A gradient that no update has used and no call was given. The program may still hold it."""
        leaf = self._values.leaves.known(tensor)
        gradient = tensor.grad if leaf is not None and self._gradients.is_fresh(leaf) else None
        return None if gradient is None or self._by_hand.was_taken(gradient) else weakref.ref(gradient)

    def _note_cleared(self, tensor: Tensor, untaken: weakref.ref[Tensor] | None) -> None:
        if (leaf := self._values.leaves.known(tensor)) is not None and self._gradients.has_had_one(leaf):
            self._gradients.cleared(leaf, self._sites.current()[0], untaken is None or untaken() is not None)

    def _note_assigned(self, tensor: Tensor, is_reworked: bool) -> None:
        if (leaf := self._values.leaves.known(tensor)) is not None:
            self._gradients.assigned(leaf, is_reworked)
