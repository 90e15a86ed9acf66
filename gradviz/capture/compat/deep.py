"""The private parts of torch that only a deep trace needs: custom Functions, loaders and devices."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial, update_wrapper
from types import CodeType, FunctionType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.autograd import function
from torch.compiler import is_dynamo_compiling
from torch.utils.data import Subset, dataloader, default_collate
from torch.utils.hooks import BackwardHook

from gradviz.capture.compat import api
from gradviz.capture.compat.patches import Patch

Around = Callable[[Callable[..., Any], Any, tuple[Any, ...]], Any]
"""Is given the call to make, the class or object that it is on, and the arguments to make it with."""
_APPLY: Any = vars(getattr(torch._C, "_FunctionBase", object)).get("apply")
_IS_IN_C = vars(function.Function).get("apply") is _APPLY
_OWNER: Any = function.Function if _IS_IN_C else function.Function.__base__
"""Before torch 2.14 the stand-in goes beneath `Function.apply`, and so sees one bound earlier too."""
_ITERATOR: Any = getattr(dataloader, "_BaseDataLoaderIter", object)
_appliers: list[Around] = []
_drawn: WeakKeyDictionary[Any, dict[int | None, Any]] = WeakKeyDictionary()

any_autocast: Callable[[], bool] = getattr(torch._C, "_is_any_autocast_enabled", lambda: True)
INNER_SPACES = {"torch._C._nn": torch._C._nn, "torch._VF": torch._VF}
"""Where the functions are that torch's layers call, if they have no public name."""
CLASS_MACHINERY = ("_backward_cls", "_abc_impl")
"""What metaclasses make for each class."""


def _through(listeners: list[Around], call: Callable[..., Any], owner: Any, args: tuple[Any, ...]) -> Any:
    """Only the innermost deep trace listens."""
    return listeners[-1](call, owner, args) if listeners else call(*args)


def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    """It has torch's name, by which `torch.compile` knows it."""
    return _through(_appliers, partial(_APPLY.__get__(None, cls), **kwargs), cls, args)


def watch_functions(listener: Around) -> None:
    _appliers.append(listener)
    if _APPLY is not None and vars(_OWNER).get("apply", _APPLY) is _APPLY:
        _OWNER.apply = classmethod(apply)


def unwatch_functions(listener: Around) -> None:
    if listener in _appliers:
        _appliers.remove(listener)
    if not _appliers and getattr(vars(_OWNER).get("apply"), "__func__", None) is apply:
        if _IS_IN_C:
            _OWNER.apply = _APPLY
        else:
            del _OWNER.apply


def _backward(self: Any, *args: Any) -> Any:
    return _through(FUNCTION_BACKWARD.listeners, partial(FUNCTION_BACKWARD.original, self), self, args)


def _next(self: Any) -> Any:
    return _through(NEXT_BATCH.listeners, partial(NEXT_BATCH.original, self), self, ())


def _next_index(self: Any) -> Any:
    """A loader with workers draws its indices ahead, and numbers them."""
    index = NEXT_INDEX.original(self)
    with suppress(TypeError):
        _drawn.setdefault(self, {})[vars(self).get("_send_idx")] = index
    return index


FUNCTION_BACKWARD: Patch[Around] = Patch(
    function.BackwardCFunction, "apply", update_wrapper(_backward, function.BackwardCFunction.apply)
)
NEXT_BATCH: Patch[Around] = Patch(_ITERATOR, "__next__", _next)
NEXT_INDEX: Patch[object] = Patch(_ITERATOR, "_next_index", _next_index)
api.never_compile(apply.__code__)


def _module_hooks(method: str, attribute: str) -> Patch[Callable[[list[Any], list[Any]], None]]:
    """A listener gets a module's backward hooks for one call, and the tensors whose gradients they change."""

    def set_up(self: Any, args: Any) -> Any:
        result = patch.original(self, args)
        if not is_dynamo_compiling() and type(found := vars(self).get(attribute)) is list:
            for listener in patch.listeners[-1:]:
                listener(found, list(result) if isinstance(result, tuple) else [result])
        return result

    patch: Patch[Callable[[list[Any], list[Any]], None]] = Patch(BackwardHook, method, set_up)
    return patch


MODULE_HOOKS = (
    _module_hooks("setup_input_hook", "user_hooks"),
    _module_hooks("setup_output_hook", "user_pre_hooks"),
)


def last_batch(iterator: Any) -> tuple[list[Any], list[int] | None, bool] | None:
    """The indices behind a loader's latest batch, their rows beneath a `Subset`, and if torch stacked it."""
    state = vars(iterator)
    key = state["_rcvd_idx"] - 1 if "_rcvd_idx" in state else None
    index, dataset = _drawn.get(iterator, {}).pop(key, None), state.get("_dataset")
    if type(index) is int and not state.get("_auto_collation"):  # `batch_size=None`
        index = [index]
    elif type(index) is not list or not state.get("_auto_collation"):
        return None
    is_known = state.get("_in_order", True) and all(type(each) is int for each in index)
    rows = index if is_known and type(dataset) is Subset else None
    while rows and type(dataset) is Subset:
        rows, dataset = [int(dataset.indices[row]) for row in rows], dataset.dataset
    return index if is_known else [None] * len(index), rows, state.get("_collate_fn") is default_collate


def _is_compile_wrapper(code: CodeType) -> bool:
    return code.co_name == "compile_wrapper" and code.co_filename.endswith("eval_frame.py")


def compiled_call() -> tuple[Any, tuple[Any, ...], dict[str, Any]] | None:
    """What `torch.compile` is running now, outermost, as it was written, and what it was called with."""
    frame: Any = sys._getframe(1)
    found = None
    while frame is not None:
        if _is_compile_wrapper(frame.f_code):
            given = frame.f_locals
            found = given["fn"], given["args"], given["kwargs"]
        frame = frame.f_back
    return found


def uncompiled(item: Any) -> Any:
    """The function or module that was given to `torch.compile`, if this is what it returned."""
    if type(item) is FunctionType and _is_compile_wrapper(item.__code__):
        return vars(item)["_torchdynamo_orig_callable"]
    return api.members(item).get("_orig_mod", item) if issubclass(type(item), torch.nn.Module) else item


def has_other_ranks() -> bool:
    group = torch.distributed
    return group.is_available() and group.is_initialized() and group.get_world_size() > 1


def free_memory(device: torch.device) -> int | None:
    """What a device has left, counting what torch has reserved and does not use."""
    with suppress(Exception):
        module = torch.get_device_module(device)
        spare: int = module.memory_reserved(device) - module.memory_allocated(device)
        free: int = module.mem_get_info(device)[0]
        return free + spare
    return None
