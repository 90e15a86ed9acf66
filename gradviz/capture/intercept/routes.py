"""Sorts torch's functions by what has to be done about a call."""

from enum import IntEnum, auto
from typing import Any

import torch

from gradviz import operators
from gradviz.capture.compat import shards
from gradviz.model.operators import Operator, Trait
from gradviz.operators import operator

MAX_ROUTES = 10_000


class Route(IntEnum):
    BACKWARD = auto()
    WRITE = auto()
    EXPORT = auto()
    """It turns a tensor into Python or NumPy data."""
    EXCHANGE = auto()
    """It fills its first argument with what the ranks send, out of autograd's sight."""
    READ_GRADIENT = auto()
    SET_GRADIENT = auto()
    ASSIGN = auto()
    """It sets `.data` or `.requires_grad`."""
    REGISTER_HOOK = auto()
    ASSERTING = auto()
    """An ordinary call, except that its kernel asserts on NaN, after which a device cannot be read."""


Routing = tuple[Operator | None, Route | None]
"""With no operator a call is of no interest, and with no route it is an ordinary one."""

known: dict[Any, Routing] = {}


def find(func: Any) -> Routing:
    routing = _choose(func)
    if len(known) < MAX_ROUTES and getattr(type(func), "__hash__", None) is not None:
        known[func] = routing
    return routing


def _choose(func: Any) -> Routing:
    name = str(getattr(func, "__name__", "call")).partition(".")[0]
    if name in ("__get__", "__set__", "__delete__"):
        return _of_attribute(func.__self__, is_read=name == "__get__")
    if func is torch.Tensor.backward or func is torch.autograd.backward:
        return operator(name), Route.BACKWARD
    if func is torch.autograd.grad:
        return operators.AUTOGRAD_GRAD, Route.BACKWARD
    op = operator(name)
    if op.has(Trait.QUERY):
        return None, None
    if op.has(Trait.COLLECTIVE) and shards.is_plain_collective(func):
        return op, Route.EXCHANGE
    if op.has(Trait.REGISTERS_HOOK):
        return op, Route.REGISTER_HOOK
    if op.has(Trait.ASSERTS_ON_NAN):
        return op, Route.ASSERTING
    if op.in_place:
        return op, Route.ASSIGN if op.has(Trait.SETS_REQUIRES_GRAD) else Route.WRITE
    return op, Route.EXPORT if op.has(Trait.TO_PYTHON) else None


def _of_attribute(attribute: object, is_read: bool) -> Routing:
    op = operator(getattr(attribute, "__name__", ""))
    if attribute is torch.Tensor.grad:
        return operators.GRADIENT, Route.READ_GRADIENT if is_read else Route.SET_GRADIENT
    if is_read:
        return op if op.has(Trait.TENSOR_ATTRIBUTE) else None, None
    if attribute is torch.Tensor.data:
        return operators.SET_DATA, Route.ASSIGN
    return (op, Route.ASSIGN) if op.has(Trait.SETS_REQUIRES_GRAD) else (None, None)
