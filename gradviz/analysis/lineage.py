"""Walks from a value back to those it was computed from."""

import math
from collections.abc import Callable, Iterable

from gradviz import operators
from gradviz.model.records import Value

_REARRANGING = operators.VIEWS | operators.COPIES | operators.CASTS
_LINEAR = operators.SUMS | operators.PRODUCTS | _REARRANGING | {"setitem"}


def ancestors(starts: Iterable[Value], through: Callable[[Value], bool] = lambda _: True) -> list[Value]:
    """The starts and all behind them, nearest first. The walk goes past only what it may go `through`."""
    found = list(dict.fromkeys(starts))
    seen = set(found)
    for value in found:
        if through(value):
            for source in value.inputs:
                if source not in seen:
                    seen.add(source)
                    found.append(source)
    return found


def producer(value: Value) -> Value:
    """The call that computed a value's numbers, looking past those that only rearrange them."""
    seen = {value}
    while value.op.family in _REARRANGING and value.op.family != "embedding" and value.inputs:
        value = value.inputs[0]
        if value in seen:
            break
        seen.add(value)
    return value


def is_scalar(value: Value) -> bool:
    return math.prod(value.shape) == 1


def is_linear(value: Value) -> bool:
    """Whether a call only adds up, rearranges or rescales the values that have gradients."""
    if not value.requires_grad or value.leaf is not None or value.op.family not in _LINEAR:
        return False
    if value.op.family in operators.PRODUCTS:
        factors = [source for source in value.inputs if source.requires_grad or not is_scalar(source)]
        return len(factors) == 1
    return True


def terms(loss: Value) -> list[Value]:
    """The loss, and every value of which it is a weighted sum."""
    return ancestors([loss], is_linear)
