"""Torch's private functions and attributes. One that is missing turns its capability off.

If recording itself needs it, importing this module raises ImportError.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter, methodcaller
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode"]

Hooks = dict[int, Any]
"""A table in which torch keeps hooks, in the order that it calls them."""

_C: Any = torch._C
missing: list[str] = []
"""What this torch lacks, as sentences for a trace's blind spots."""


RELEASE = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))
"""Major and minor, so that a build such as 2.9.0a0+git1a2b3c counts as 2.9."""
if RELEASE < (2, 9):
    missing.append("This torch is older than 2.9, the oldest on which gradviz is tested.")


def _find(path: str) -> Any:
    found: Any = torch
    for part in path.split("."):
        found = getattr(found, part, None)
    return found


def _essential(path: str) -> Any:
    if (found := _find(path)) is None:
        raise ImportError(f"it has no `torch.{path}`")
    return found


def _optional(path: str, capability: str, fallback: Any) -> Any:
    if (found := _find(path)) is None:
        missing.append(f"This torch has no `torch.{path}`, so {capability}.")
    return fallback if found is None else found


in_functorch: Callable[[], bool] = _optional(
    "_C._are_functorch_transforms_active", "`torch.func` transforms are not recognised", lambda: False
)
_UNWRAPPING = "NaN inside `torch.func` transforms is not traced to its line"
_is_wrapped = _optional("_C._functorch.is_functorch_wrapped_tensor", _UNWRAPPING, lambda _: False)
_unwrap = _optional("_C._functorch.get_unwrapped", _UNWRAPPING, None)
without_transforms: Callable[[], AbstractContextManager[None]] = _optional(
    "_C._DisableFuncTorch", _UNWRAPPING, nullcontext
)
CAN_UNWRAP = not any(_UNWRAPPING in sentence for sentence in missing)
in_jit_trace: Callable[[], bool] = _optional(
    "_C._is_tracing", "`torch.jit.trace` is not recognised", lambda: False
)
dispatch_depth: Callable[[], int] = _optional(
    "_C._len_torch_dispatch_stack", "dispatch modes will see gradviz's own checks", lambda: 0
)
_creation_meta = _optional("_C._autograd._get_creation_meta", "forbidden views are not told apart", None)
_MUST_CLAIM = torch.__version__ < "2.10"
SHOWS_SAVED = (
    _optional(
        "_C._autograd.SavedTensor.data",
        "tensors saved before the trace, or once saved-tensor hooks are in use, are not seen",
        None,
    )
    is not None
)
_SHOWS_HOOKS = all(
    _optional(f"Tensor.{table}", "hooks on tensors are not looked into", None)
    for table in ("_backward_hooks", "_post_accumulate_grad_hooks")
)
saved_tensor_hooks = getattr(_C._autograd, "_top_saved_tensors_default_hooks", lambda _: True)
graph_task: Callable[[], int] = _optional(
    "_C._current_graph_task_id", "a backward inside another may count as unseen", lambda: -1
)
_foreach_norm = _optional("_foreach_norm", "gradient statistics cost more", None)

_hide_dispatch = _optional(
    "_C._DisableTorchDispatch", "dispatch modes will see gradviz's own checks", nullcontext
)
_dispatch_mode = _optional("_C._get_dispatch_mode", "`torch.export` is not recognised", None)
_mode_keys = _optional("_C._TorchDispatchModeKey", "`torch.export` is not recognised", None)
_set_strategy = _optional(
    "_C._dynamo.eval_frame.set_code_exec_strategy", "`torch.compile` may compile gradviz's own code", None
)
modes_are_on: Callable[[], bool] = _optional(
    "_C._is_torch_function_mode_enabled", "an interrupt may end the recording", lambda: False
)

next_node_number: Callable[[], int] = _essential("_C._autograd._get_sequence_nr")
without_functions: Callable[[], AbstractContextManager[None]] = _essential("_C.DisableTorchFunction")
function_depth: Callable[[], int] = _essential("_C._len_torch_function_stack")
push_mode: Callable[[TorchFunctionMode], None] = _essential("_C._push_on_torch_function_stack")
pop_mode = _essential("_C._pop_torch_function_stack")
mode_at: Callable[[int], TorchFunctionMode] = _essential("_C._get_function_stack_at")
AccumulateGrad: Any = _essential("_C._functions.AccumulateGrad")

CustomNode: Any = _optional("_C._FunctionBase", "custom Functions are not looked into", ())
MODULE_CALL: CodeType | None = _optional(
    "nn.Module._wrapped_call_impl.__code__", "calls are not matched to their modules", None
)
BATCH_NORM: CodeType | None = _find("nn.modules.batchnorm._BatchNorm.forward.__code__")
forward_grad_is_on: Callable[[], bool] = getattr(_C, "_is_fwd_grad_enabled", lambda: False)
# `data_ptr` asks for writable memory, which would copy a copy-on-write tensor.
data_address: Callable[[Tensor], int] = getattr(Tensor, "const_data_ptr", Tensor.data_ptr)
read_version = attrgetter("_version")
node_number: Callable[[Node], int] = methodcaller("_sequence_nr")


def without_dispatch() -> AbstractContextManager[None]:
    """Hides gradviz's own operations from the user's dispatch modes."""
    hidden: AbstractContextManager[None] = _hide_dispatch() if dispatch_depth() else nullcontext()
    return hidden


def in_graph_capture() -> bool:
    """Whether fake or proxy tensors are being traced, as `make_fx` and `torch.export` do."""
    if _dispatch_mode is None or _mode_keys is None:
        return False
    return any(
        _dispatch_mode(key) is not None for key in (_mode_keys.FAKE, _mode_keys.PROXY, _mode_keys.FUNCTIONAL)
    )


def never_compile(code: CodeType) -> None:
    """Keeps `torch.compile` out of a function, and all that it calls, when it runs eagerly."""
    if _set_strategy is not None:
        frames = _C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        _set_strategy(code, frames._FrameExecStrategy(skip, skip))


def unwrapped(tensor: Tensor) -> Tensor:
    """The ordinary tensor beneath the wrappers of `torch.func`, with the batch axes of `vmap`."""
    while _is_wrapped(tensor):
        tensor = _unwrap(tensor)
    return tensor


def claim(tensor: Any) -> bool:
    """Makes a tensor from a weak reference safe to hold, or returns False if it is already being freed.

    Before 2.10, one that only torch still holds is freed under its Python object, which then crashes.
    """
    if _MUST_CLAIM:
        if not tensor._use_count():
            return False
        tensor._fix_weakref()
    return True


def version(tensor: Tensor) -> int | None:
    """None for inference tensors, which keep no version."""
    try:
        return tensor._version
    except RuntimeError:
        return None


def versions(tensors: Sequence[Any]) -> list[int | None]:
    try:
        return [*map(read_version, tensors)]
    except RuntimeError:
        return [*map(version, tensors)]


def base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def gradient_hooks(tensor: Tensor) -> tuple[Hooks | None, Hooks | None]:
    """Those that are given the gradient, and those that run once it has been added to `.grad`."""
    if not _SHOWS_HOOKS:
        return None, None
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def step_hooks(optimizer: torch.optim.Optimizer) -> tuple[Hooks | None, Hooks | None]:
    """One optimizer's own, before and after its step. The global hooks run outside these."""
    state = vars(optimizer)
    return state.get("_optimizer_step_pre_hooks"), state.get("_optimizer_step_post_hooks")


def has_backward_hooks(module: torch.nn.Module) -> bool:
    state = vars(module)
    return bool(state.get("_backward_hooks") or state.get("_backward_pre_hooks"))


def storage_id(tensor: Tensor) -> int:
    """Equal for tensors that share a storage while it lives; 0 if there is none."""
    try:
        found: int = tensor.untyped_storage()._cdata
    except (RuntimeError, NotImplementedError):
        return 0
    return found


def is_hollow(tensor: Tensor) -> bool:
    """Whether its memory was taken away, as FSDP does between uses. Reading it would crash the process."""
    try:
        return not tensor.untyped_storage().nbytes() and tensor.numel() > 0
    except (RuntimeError, NotImplementedError):
        return False


def is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_make")


def is_compiled(node: Node) -> bool:
    return type(node).__name__.startswith("CompiledFunction")


def view_kind(tensor: Tensor) -> str | None:
    """How a view was made: DEFAULT, MULTI_OUTPUT_NODE, NO_GRAD_MODE, IN_CUSTOM_FUNCTION, ..."""
    if not tensor._is_view():
        return None
    try:
        return str(_creation_meta(tensor).name) if _creation_meta else "DEFAULT"
    except RuntimeError:
        return "DEFAULT"


def norms(tensors: Sequence[Tensor], order: float, dtype: torch.dtype | None = None) -> Sequence[Tensor]:
    if _foreach_norm is None:
        return [torch.linalg.vector_norm(tensor, order, dtype=dtype) for tensor in tensors]
    found: Sequence[Tensor] = _foreach_norm(tensors, order, dtype=dtype)
    return found


def sparse_rows(gradient: Tensor) -> Tensor:
    """The rows of a sparse tensor, with repeats. The public way would sort it first."""
    return gradient._indices()[0]


def own_tensors(module: torch.nn.Module) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """A module's parameters and buffers. Its own methods for these may be anyone's code."""
    state = state_of(module)
    parameters, buffers = (
        {name: item for name, item in _table(state, key).items() if issubclass(type(item), Tensor)}
        for key in ("_parameters", "_buffers")
    )
    return parameters, buffers


def modules_in(module: torch.nn.Module) -> list[torch.nn.Module]:
    """The module and all below it, in the order of `modules()`, which may be anyone's code."""
    found: dict[int, torch.nn.Module] = {}
    pending = [module]
    while pending:
        if id(each := pending.pop()) not in found and issubclass(type(each), torch.nn.Module):
            found[id(each)] = each
            pending += reversed(_table(state_of(each), "_modules").values())
    return list(found.values())


def members(module: torch.nn.Module) -> dict[str, Any]:
    """A module's parameters, buffers, children and plain attributes, by attribute name."""
    state = state_of(module)
    found = {**_table(state, "_parameters"), **_table(state, "_buffers"), **_table(state, "_modules")}
    found.update({name: value for name, value in state.items() if name not in _MODULE_INTERNALS})
    return found


def _table(state: dict[str, Any], key: str) -> dict[str, Any]:
    """A scripted module has wrappers in place of dictionaries."""
    table = state.get(key)
    return dict(table.items()) if table is not None and type(table).__module__.startswith(_TRUSTED) else {}


state_of: Callable[[torch.nn.Module], dict[str, Any]] = vars(torch.nn.Module)["__dict__"].__get__
"""`vars`, past any property that a subclass has put in its way."""
_TRUSTED = ("builtins", "collections", "torch.")
_MODULE_INTERNALS = {*vars(torch.nn.Module()), "_flat_weights", "_flat_weight_refs", "_all_weights"}
