"""Knows the code that `torch.compile` wrote, and keeps gradviz's mode on while its graphs run.

Torch 2.16 takes all modes off there: the user's are built into the graph, and must not act twice. Ours
adds nothing to a graph, and without it a compiled optimizer would seem never to step.
"""

import sys
from contextlib import AbstractContextManager
from types import CodeType

from gradviz.capture.compat import api, modes
from gradviz.capture.compat.patches import Patch
from gradviz.imports import AfterImport

_MODULE, _FUNCTION = "torch._dynamo.output_graph", "temporarily_clear_torch_function_mode_stack"
_NEVER_CLEARS = api.RELEASE <= (2, 14)
_listeners: list[object] = []
_patch: Patch[None] | None = None


def has_written(code: CodeType) -> bool:
    return code in getattr(sys.modules.get("torch._dynamo.utils"), "orig_code_map", ())


def _clear_modes() -> AbstractContextManager[None]:
    return modes.only_own()


def _stand_in() -> None:
    global _patch
    if _patch is None and hasattr(sys.modules[_MODULE], _FUNCTION):
        _patch = Patch(sys.modules[_MODULE], _FUNCTION, _clear_modes)
    if _patch is not None:
        _patch.install(None)


_compiler = AfterImport(_MODULE, _stand_in)  # importing it ourselves would take seconds


def install(listener: object) -> None:
    _listeners.append(listener)
    if len(_listeners) == 1 and not _NEVER_CLEARS:
        _compiler.watch()


def uninstall(listener: object) -> None:
    if listener in _listeners:
        _listeners.remove(listener)
    if not _listeners:
        _compiler.cancel()
        if _patch is not None:
            _patch.uninstall(None)
