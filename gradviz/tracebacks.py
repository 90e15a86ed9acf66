"""Makes the traceback of a traced run look like that of an untraced one."""

import os
from itertools import pairwise
from pathlib import Path
from types import TracebackType

from gradviz.model.errors import Stopped

_PACKAGE = f"{Path(__file__).parent}{os.sep}"


def hide_tracer_frames(error: BaseException | None) -> None:
    """Unlink our frames, in place, from this exception and from those chained to it."""
    pending, seen = [error], set()
    while pending:
        current = pending.pop()
        if current is not None and id(current) not in seen:
            seen.add(id(current))
            _relink(current)
            pending += [current.__cause__, current.__context__]


def _relink(error: BaseException) -> None:
    kept: list[TracebackType] = []
    entry, hid_any, beneath_ours = error.__traceback__, False, False
    while entry is not None:
        if _is_ours(entry):
            # A Python function of torch's reaches the tracer through a helper, and is then called anew.
            if not beneath_ours and len(kept) > 2 and _is_torch_helper(kept[-1], "handle_torch_function"):
                del kept[-2:]
            elif len(kept) > 1 and entry.tb_frame.f_code.co_name == "_hand_over" and _is_ours(entry.tb_next):
                del kept[-1]
            hid_any = beneath_ours = True
        elif not (beneath_ours and _is_torch_helper(entry, "redispatch_function")):
            kept.append(entry)
            beneath_ours = False
        entry = entry.tb_next
    if not hid_any or not kept:
        return
    if isinstance(error, Stopped):  # so that a debugger opens on the user's line
        while len(kept) > 1 and _module(kept[-1]).partition(".")[0] == "torch":
            kept.pop()
    for outer, inner in pairwise([*kept, None]):
        if outer is not None:
            outer.tb_next = inner
    BaseException.with_traceback(error, kept[0])


def _is_ours(entry: TracebackType | None) -> bool:
    return entry is not None and entry.tb_frame.f_code.co_filename.startswith(_PACKAGE)


def _is_torch_helper(entry: TracebackType, name: str) -> bool:
    return entry.tb_frame.f_code.co_name == name and _module(entry) == "torch.overrides"


def _module(entry: TracebackType) -> str:
    return str(entry.tb_frame.f_globals.get("__name__"))
