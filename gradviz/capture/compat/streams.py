"""An accelerator's streams: which one work goes to, and whether that work is being made into a CUDA graph."""

import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from typing import Any

import torch

_C: Any = torch._C
HAS_CUDA = torch.backends.cuda.is_built()

Stream = torch.Stream


def _public_handle(device: int) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream)


_handle = getattr(_C, "_cuda_getCurrentRawStream", _public_handle)
_current_device = getattr(_C, "_cuda_getDevice", torch.cuda.current_device)
_stream_of: Callable[[int], Stream] = getattr(_C, "_accelerator_getStream", torch.accelerator.current_stream)


def current(device: torch.device) -> Stream | None:
    """The stream to which work goes, if the device is torch's accelerator."""
    return _stream_of(device.index) if _is_accelerator(device.type) else None


@cache
def _is_accelerator(kind: str) -> bool:
    return getattr(torch.accelerator.current_accelerator(), "type", None) == kind


def wait_for(stream: Stream) -> None:
    """Has later work on its device come after what is on this stream now."""
    if (reader := _stream_of(stream.device_index)) != stream:
        reader.wait_stream(stream)


def wait_for_all(tensors: Iterable[torch.Tensor]) -> None:
    """For tensors that may have been written on any stream."""
    for device in {each.device for each in tensors if _is_accelerator(each.device.type)}:
        with suppress(RuntimeError):  # the device has failed
            torch.accelerator.synchronize(device)


def is_making_graph() -> bool:
    """Whether a CUDA graph is being captured, or `torch.compile` is rehearsing one in the graph's memory."""
    if not torch.cuda.is_initialized():
        return False
    try:
        device = _current_device()
        if (handle := _handle(device)) == 0:  # the default stream cannot be captured
            return False
        return handle == _compilers_handle(device) or torch.cuda.is_current_stream_capturing()
    except RuntimeError:  # the device has failed, which is for the user's own call to raise
        return False


def _compilers_handle(device: int) -> int | None:
    trees: Any = sys.modules.get("torch._inductor.cudagraph_trees")
    try:
        # `get_manager` would take a lock that this thread may hold already.
        manager = trees.get_obj(trees.local, "tree_manager_containers")[device].tree_manager
    except (AttributeError, KeyError, AssertionError):  # it has made no graph here
        return None
    return getattr(getattr(manager, "stream", None), "cuda_stream", None)
