"""Walks from a value back to those it was computed from."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from gradviz import operators
from gradviz.model.operators import Operator, Trait
from gradviz.model.records import Value

_REARRANGING = (Trait.VIEW, Trait.COPY, Trait.CAST)
_LINEAR = (Trait.SUM, Trait.PRODUCT, Trait.ASSIGNS_ITEM, *_REARRANGING)


MAX_WALK = 200_000


def walk(starts: Iterable[Value], through: Callable[[Value], bool] = lambda _: True) -> Iterator[Value]:
    """The starts and all behind them, nearest first. It goes past only what it may go `through`."""
    found = list(dict.fromkeys(starts))
    seen = set(found)
    for value in islice(found, MAX_WALK):
        yield value
        for source in value.inputs if through(value) else ():
            if source not in seen:
                seen.add(source)
                found.append(source)


def ancestors(starts: Iterable[Value], through: Callable[[Value], bool] = lambda _: True) -> list[Value]:
    return list(walk(starts, through))


def nearest(count: int, starts: Iterable[Value]) -> list[Value]:
    return list(islice(walk(starts), count))


def is_from_gradient(starts: Iterable[Value], within: int = 16) -> bool:
    """Whether a `.grad` went into these values a few calls ago, as in a hand-written update."""
    return any(value.op is operators.GRADIENT for value in nearest(within, starts))


def past(value: Value, skip: Callable[[Operator], bool]) -> Value:
    """The nearest value along first operands whose call is not one to `skip`."""
    for _ in range(MAX_WALK):
        if not value.inputs or not skip(value.op):
            break
        value = value.inputs[0]
    return value


def first_state(value: Value) -> Value:
    """The call that allocated a value's memory, before all views of it and writes to it."""
    return past(value, lambda op: op.view or op.in_place)


def producer(value: Value) -> Value:
    """The call that computed a value's numbers, looking past those that only rearrange them."""
    return past(value, lambda op: op.has(*_REARRANGING) and not op.has(Trait.LOOKS_UP))


def traced(value: Value | None) -> Value | None:
    """The value, if a call that was seen made it."""
    return None if value is None or value.op is operators.OUTSIDE else value


def is_parameter(value: Value) -> bool:
    return value.leaf is not None and value.leaf.is_parameter


def is_scalar(value: Value) -> bool:
    return math.prod(value.shape) == 1


def may_be_loss(value: Value) -> bool:
    """Whether it is one computed number with a graph."""
    return value.requires_grad and bool(value.inputs) and is_scalar(value)


def is_linear(value: Value) -> bool:
    """Whether a call only adds up, rearranges or rescales the values that have gradients."""
    if not value.requires_grad or value.leaf is not None or not value.op.has(*_LINEAR):
        return False
    if value.op.has(Trait.PRODUCT):
        factors = [source for source in value.inputs if source.requires_grad or not is_scalar(source)]
        return len(factors) == 1
    return True


def terms(loss: Value) -> list[Value]:
    """The loss, and every value of which it is a weighted sum."""
    return ancestors([loss], is_linear)
