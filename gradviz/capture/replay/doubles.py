"""Copies the user's code with all that it reaches, for the two experiments that have to run it again.

`copy.deepcopy` leaves functions and classes as they are, and so would let a `forward` reach the real model
through a closure or a global. Here they are copied too, and each global when it is first read.
"""

import random
import sys
from abc import ABCMeta
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from gradviz.capture.compat import deep
from gradviz.capture.replay import apart, budget
from gradviz.capture.replay.slots import PLAIN_TYPES
from gradviz.capture.replay.tape import Unplayable
from gradviz.source.documents import is_library

MAX_OBJECTS = 200_000
_METACLASSES = (type, ABCMeta, type(torch.autograd.Function))


class _Withheld:
    """Stands for what cannot be copied, such as a file or a generator. Any use of it raises."""

    def __init__(self, kind: type) -> None:
        vars(self)["problem"] = f"it uses a `{kind.__name__}`, which cannot be copied"

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise Unplayable(vars(self)["problem"])

    __getattr__ = __setattr__ = __call__ = __iter__ = __next__ = __enter__ = __exit__ = _refuse


class _Globals(dict[str, Any]):
    def __init__(self, real: dict[str, Any], double: Callable[[Any], Any]) -> None:
        super().__init__({name: item for name, item in real.items() if name.startswith("__")})
        self._real, self._double = real, double

    def __missing__(self, name: str) -> Any:
        self[name] = (lambda *_, **__: None) if name == "print" else self._double(self._real[name])
        return self[name]


class _ModuleDouble:
    def __init__(self, variables: _Globals) -> None:
        self.__dict__ = variables

    def __getattr__(self, name: str) -> Any:
        with suppress(KeyError):
            return vars(self)[name]
        raise AttributeError(name)


class Doubles:
    """`value_of` gives the numbers for a tensor's copy. What installed packages hold is shared."""

    def __init__(self, value_of: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> None:
        self._value_of, self._size = value_of, 0
        self._made: dict[int, tuple[Any, Any]] = {}

    def of(self, item: Any) -> Any:
        if type(item) in PLAIN_TYPES or type(item) is bytes:
            return item
        if id(item) not in self._made:
            is_tensor, is_array = issubclass(type(item), Tensor), hasattr(type(item), "nbytes")
            self._size += budget.size_of(item) if is_tensor else item.nbytes if is_array else 0
            if len(self._made) > MAX_OBJECTS or self._size > budget.limit():
                raise Unplayable("it reaches too much to copy")
            apart.tick()
            self._note(item, self._make(item))
        return self._made[id(item)][1]

    def _note(self, item: Any, double: Any) -> Any:
        """The item is held too, so that its id stays its own."""
        return self._made.setdefault(id(item), (item, double))[1]

    def _make(self, item: Any) -> Any:
        kind = type(item)
        if (written := deep.uncompiled(item)) is not item:
            return self.of(written)
        if issubclass(kind, Tensor):
            return self._tensor(item)
        if kind is FunctionType:
            return self._function(item)
        if kind is MethodType:
            return MethodType(self.of(item.__func__), self.of(item.__self__))
        if kind in (staticmethod, classmethod):
            return kind(self.of(item.__func__))
        if kind is property:
            return property(*map(self.of, (item.fget, item.fset, item.fdel)))
        if kind is tuple:
            return tuple(map(self.of, item))
        if kind is ref:
            return item if item() is None else ref(self.of(item()))
        if issubclass(kind, type):
            return self._class(item)
        if issubclass(kind, ModuleType):
            file = vars(item).get("__file__")
            is_users = item.__name__ == "__main__" or (file and not is_library(file))
            return _ModuleDouble(self._globals(vars(item))) if is_users else item
        return self._object(item)

    def _tensor(self, real: Tensor) -> Tensor:
        value = self._value_of(real).detach().clone()
        is_parameter = isinstance(real, Parameter)
        double = (
            Parameter(value, real.requires_grad) if is_parameter else value.requires_grad_(real.requires_grad)
        )
        vars(self._note(real, double)).update(self.of(vars(real)))
        return double

    def _globals(self, real: dict[str, Any]) -> Any:
        # `~id` is the id of nothing, which keeps these apart from a plain copy of the same dictionary.
        if ~id(real) not in self._made:
            self._made[~id(real)] = real, _Globals(real, self.of)
        return self._made[~id(real)][1]

    def _function(self, real: FunctionType) -> FunctionType:
        """A package's own function may be a decorator's, and close over the user's."""
        is_users = _is_users(real)
        if not is_users and not real.__closure__:
            return real
        cells = [(each, self._note(each, CellType())) for each in real.__closure__ or ()]
        variables = self._globals(real.__globals__) if is_users else real.__globals__
        double = FunctionType(real.__code__, variables, real.__name__, None, tuple(c for _, c in cells))
        self._note(real, double)
        for cell, own in cells:
            with suppress(ValueError):  # it is empty
                own.cell_contents = self.of(cell.cell_contents)
        double.__defaults__, double.__kwdefaults__ = self.of(real.__defaults__), self.of(real.__kwdefaults__)
        vars(double).update(self.of(vars(real)))
        return double

    def _class(self, real: type) -> type:
        """Not one that would tell a metaclass or a base of its copy."""
        own = {name: item for name, item in vars(real).items() if not _is_machinery(name, item)}
        listens = any("__init_subclass__" in vars(each) for each in real.__mro__[1:-1])
        is_plain = type(real) in _METACLASSES and not listens and "__slots__" not in vars(real)
        if not is_plain or not any(map(_is_users, own.values())):
            return real
        shared = {name: item for name, item in vars(real).items() if name.startswith("__dataclass")}
        double: type = self._note(real, type(real)(real.__name__, self.of(real.__bases__), shared))
        for name, item in own.items():
            setattr(double, name, self.of(item))
        return double

    def _object(self, real: Any) -> Any:
        """As `copy` would, by the protocol of `pickle`."""
        if hasattr(type(real), "__del__"):  # the copy would close what they share
            return _Withheld(type(real))
        if isinstance(real, Module):  # some refuse to be pickled, and others tidy themselves up for it
            double = self._note(real, object.__new__(self.of(type(real))))
            vars(double).update(self.of(vars(real)))
            return double
        try:
            recipe = real.__reduce_ex__(4)
        except Exception:
            return _Withheld(type(real))
        if isinstance(recipe, str):
            return real
        make, args, state, items, pairs = (*recipe, None, None, None)[:5]
        double = self._note(real, self.of(make)(*self.of(args)))
        if state is not None and hasattr(type(double), "__setstate__"):
            double.__setstate__(self.of(state))
        elif state is not None:
            for part in filter(None, state if type(state) is tuple else [state]):
                for name, item in part.items():
                    object.__setattr__(double, name, self.of(item))
        for item in items or ():
            double.append(self.of(item))
        for key, item in pairs or ():
            double[self.of(key)] = self.of(item)
        return double


def _is_users(item: Any) -> bool:
    while type(item) in (staticmethod, classmethod) or (
        type(item) is FunctionType and is_library(item.__code__.co_filename) and "__wrapped__" in vars(item)
    ):
        item = item.__wrapped__
    return type(item) is FunctionType and not is_library(item.__code__.co_filename)


def _is_machinery(name: str, item: Any) -> bool:
    return name in deep.CLASS_MACHINERY or (name.startswith("__") and not callable(item))


@contextmanager
def rehearsal() -> Iterator[None]:
    """Around a run of the user's code, which may draw from generators that packages hold."""
    if deep.has_other_ranks():
        raise Unplayable("it could call on the other ranks")
    generators: list[Any] = [(random.getstate, random.setstate)]
    if numpy := sys.modules.get("numpy.random"):
        generators.append((numpy.get_state, numpy.set_state))
    states = [(put, get()) for get, put in generators]
    try:
        yield
    finally:
        for put, state in states:
            put(state)
