"""Reads and sets the random state and the autocast mode, on which a call's result depends too."""

from collections.abc import Sequence

import torch

from gradviz.capture.compat import deep
from gradviz.capture.replay.tape import Drawn, Slot

CPU = torch.device("cpu")


def device_of(slots: Sequence[Slot]) -> torch.device:
    return next((slot.device for slot in slots if slot.device != CPU), CPU)


def random_state(device: torch.device) -> Drawn:
    is_host = device == CPU
    return Drawn(
        device, torch.get_rng_state() if is_host else torch.get_device_module(device).get_rng_state(device)
    )


def set_random_state(drawn: Drawn) -> None:
    if drawn.device == CPU:
        torch.set_rng_state(drawn.state)
    else:
        torch.get_device_module(drawn.device).set_rng_state(drawn.state, drawn.device)


def autocast(slots: Sequence[Slot]) -> tuple[str, torch.dtype] | None:
    if not deep.any_autocast():
        return None
    kind = device_of(slots).type
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return (kind, torch.get_autocast_dtype(kind)) if is_on else None
