"""Finds where on a stack a custom Function was applied. From torch 2.14 on, `apply` leaves no frame."""

from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType

from torch.autograd import Function

from gradviz.capture.compat import api

MAX_WRAPPERS = 8
_APPLY: CodeType | None = getattr(Function.apply, "__code__", None)


def inner_frames(stack: Sequence[CodeType]) -> int:
    """How many frames of the live stack, from the innermost, are inside the outermost `apply`."""
    methods = {} if api.forward_grad_is_on() else _methods()  # torch turns it off for these
    inside, wrappers = 0, list[int]()
    for count, code in enumerate(stack, 1):
        if id(code) in methods:
            inside, wrappers = count, methods[id(code)]
        elif code is _APPLY or (count == inside + 1 and id(code) in wrappers):
            inside = count
    return inside


def _methods() -> dict[int, list[int]]:
    """By id, the code of each `forward` and `setup_context`, and that of its decorators."""
    classes: list[type] = [Function]
    found = {}
    for each in classes:
        classes += type.__subclasses__(each)
        for name in ("forward", "setup_context"):
            method = vars(each).get(name)
            if chain := [*_unwrapped(method.__func__ if type(method) is staticmethod else method)]:
                found[chain[-1]] = chain[:-1]
    return found


def _unwrapped(function: object) -> Iterator[int]:
    for _ in range(MAX_WRAPPERS):
        if type(function) is FunctionType:
            yield id(function.__code__)
            function = vars(function).get("__wrapped__")
