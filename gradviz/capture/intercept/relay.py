"""Gives a warning the place that it would have had without gradviz's frames on the stack.

Torch names a warning's place by counting frames, and so lands on those that pass its calls on. The warning
is raised again for the right frame, so that filters and Python's "once per line" apply to that one.
"""

import sys
import warnings
from collections.abc import Iterator
from types import FrameType

from torch.overrides import handle_torch_function

_PASSERS = ("gradviz.capture.intercept.", "gradviz.capture.compat.")


class WarningRelay:
    def __init__(self) -> None:
        self._relayed: object = None

    def relay(self, message: warnings.WarningMessage, top: FrameType) -> bool:
        if message.message is self._relayed:
            return False
        stack = list(_marked(top))
        place = message.filename, message.lineno
        level = next(
            (i for i, (f, _) in enumerate(stack) if (f.f_code.co_filename, f.f_lineno) == place), None
        )
        plain = [frame for frame, is_extra in stack if not is_extra]
        if level is None or not stack[level][1] or not plain:
            return False
        frame, self._relayed = plain[min(level, len(plain) - 1)], message.message
        try:
            warnings.warn_explicit(
                message.message,
                message.category,
                frame.f_code.co_filename,
                frame.f_lineno,
                str(frame.f_globals.get("__name__", "<string>")),
                frame.f_globals.setdefault("__warningregistry__", {}),
                source=message.source,
            )
        finally:
            self._relayed = None
        return True


def keep_no_registries() -> None:
    """Python would show only the first warning of each text that lands in one of these modules."""
    for name, module in list(sys.modules.items()):
        if name.startswith(_PASSERS):
            vars(module)["__warningregistry__"] = None


def _marked(frame: FrameType | None) -> Iterator[tuple[FrameType, bool]]:
    """Each frame from this one outwards, and whether it is there only because of the mode.

    A Python function of torch's hands its call to the mode and is then called anew, so it is there twice.
    """
    last_plain, was_extra = None, False
    while frame is not None:
        is_passer = str(frame.f_globals.get("__name__")).startswith(_PASSERS)
        is_passer |= was_extra and frame.f_code is handle_torch_function.__code__
        is_repeat = was_extra and frame.f_code is last_plain
        yield frame, is_passer or is_repeat
        last_plain = last_plain if is_passer else frame.f_code
        frame, was_extra = frame.f_back, is_passer
