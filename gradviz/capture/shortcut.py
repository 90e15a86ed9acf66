"""Shortens the way from torch's Python functions, such as `F.relu`, to gradviz's own mode.

Torch's way sorts the arguments by type and runs a generator, which together cost as much as recording
the call. The mode needs neither. Under any other mode, or with none, torch's way is taken.
"""

from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function

from gradviz.capture import private
from gradviz.capture.mode import Mode
from gradviz.capture.patches import Patch
from gradviz.capture.private import modes_are_on, pop_mode, push_mode


def _hand_over(public_api: Any, relevant_args: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_dynamo_compiling() and modes_are_on():
        mode = pop_mode()
        try:
            if type(mode) is Mode:
                result = mode.__torch_function__(public_api, (), args, kwargs)
                if result is not NotImplemented:
                    return result
        finally:
            push_mode(mode)
    return handle_torch_function(public_api, relevant_args, *args, **kwargs)


PATCHES = [
    Patch(module, "handle_torch_function", handle_torch_function, _hand_over)
    for module in private.DISPATCHERS
]
private.never_compile(_hand_over.__code__)
