"""Stands in for a hook that the user gave to torch, so that gradviz can act before and after it."""

import inspect
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from gradviz.capture.compat import api
from gradviz.capture.compat.api import Hooks
from gradviz.source import documents


class StandIn:
    """Takes a hook's place from `install` until `remove`. `run` is given the hook and its arguments.

    The table's keys stay as they are, since hooks may remove themselves while torch goes through it.
    """

    def __init__(self, table: Hooks, key: int, run: Callable[..., Any]) -> None:
        # Torch asks a hook for its name, and would swallow an interrupt that came in a `__getattr__`.
        self.__name__ = getattr(table[key], "__name__", "<unknown>")
        if hasattr(table[key], "__torch_unserializable__"):
            self.__torch_unserializable__ = True
        self.__wrapped__ = table[key]
        self._table, self._key, self._run = table, key, run

    def install(self) -> None:
        self._table[self._key] = self

    def __call__(self, *args: Any) -> Any:
        return self.__wrapped__(*args) if is_dynamo_compiling() else self._run(self.__wrapped__, *args)

    def remove(self) -> None:
        if self._table.get(self._key) is self:
            self._table[self._key] = self.__wrapped__


def is_users_own(function: Any) -> bool:
    """Whether the user wrote this callable. A hook that another pass or trace stands in for is left to it."""
    while isinstance(function, partial):
        function = function.func
    if isinstance(function, StandIn):
        return False
    if isinstance(function, Module):
        function = type(function).forward
    elif not inspect.isroutine(function):
        function = type(function).__call__
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code is not None and not _is_library(code.co_filename)


_is_library = lru_cache(maxsize=256)(documents.is_library)
api.never_compile(StandIn.__call__.__code__)
