"""Every private torch API that gradviz uses, so that a new release has one file to break."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from operator import methodcaller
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


def _optional(path: str, capability: str, fallback: Any) -> Any:
    found: Any = torch
    for part in path.split("."):
        found = getattr(found, part, None)
    if found is None:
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
_saved_hooks = getattr(_C._autograd, "_top_saved_tensors_default_hooks", lambda _: True)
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
    "_C._is_torch_function_mode_enabled", "calls of torch's Python functions cost more", lambda: False
)
DISPATCHERS = (torch.nn.functional, sys.modules[Tensor.backward.__module__])
"""The modules whose functions are written in Python, and hand their calls to modes themselves."""

_UNTRACEABLE = "nothing is traced"
_essential = len(missing)
next_node_number: Callable[[], int] = _optional("_C._autograd._get_sequence_nr", _UNTRACEABLE, lambda: 0)
without_functions: Callable[[], AbstractContextManager[None]] = _optional(
    "_C.DisableTorchFunction", _UNTRACEABLE, nullcontext
)
function_depth: Callable[[], int] = _optional("_C._len_torch_function_stack", _UNTRACEABLE, lambda: 0)
push_mode: Callable[[TorchFunctionMode], None] = _optional(
    "_C._push_on_torch_function_stack", _UNTRACEABLE, None
)
pop_mode = _optional("_C._pop_torch_function_stack", _UNTRACEABLE, None)
AccumulateGrad: Any = _optional("_C._functions.AccumulateGrad", _UNTRACEABLE, None)
CAN_TRACE = len(missing) == _essential

CustomNode: Any = _optional("_C._FunctionBase", "custom Functions are not looked into", ())
MODULE_CALL: CodeType | None = _optional(
    "nn.Module._wrapped_call_impl.__code__", "calls are not matched to their modules", None
)
FUNCTION_APPLY: CodeType | None = getattr(torch.autograd.Function.apply, "__code__", None)
# `data_ptr` asks for writable memory, which would copy a copy-on-write tensor.
data_address: Callable[[Tensor], int] = getattr(Tensor, "const_data_ptr", Tensor.data_ptr)
node_number: Callable[[Node], int] = methodcaller("_sequence_nr")
_VERSIONS = re.compile(r"is at version (\d+); expected version (\d+)")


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


def remove_mode(mode: TorchFunctionMode) -> int | None:
    """Takes a mode off this thread's stack, wherever it is, and returns how many lay above it."""
    if not function_depth():
        return None
    top = pop_mode()
    if top is mode:
        return 0
    above = remove_mode(mode)
    push_mode(top)
    return None if above is None else above + 1


def insert_mode(mode: TorchFunctionMode, below: int) -> None:
    if below and function_depth():
        top = pop_mode()
        insert_mode(mode, below - 1)
        push_mode(top)
    else:
        push_mode(mode)


def unwrapped(tensor: Tensor) -> Tensor:
    """The ordinary tensor beneath the wrappers of `torch.func`, with the batch axes of `vmap`."""
    while _is_wrapped(tensor):
        tensor = _unwrap(tensor)
    return tensor


def version(tensor: Tensor) -> int | None:
    """None for inference tensors, which keep no version."""
    try:
        return tensor._version
    except RuntimeError:
        return None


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


def storage_id(tensor: Tensor) -> int:
    """Equal for tensors that share a storage while it lives; 0 if there is none."""
    try:
        found: int = tensor.untyped_storage()._cdata
    except (RuntimeError, NotImplementedError):
        return 0
    return found


def view_kind(tensor: Tensor) -> str | None:
    """How a view was made: DEFAULT, MULTI_OUTPUT_NODE, NO_GRAD_MODE, IN_CUSTOM_FUNCTION, ..."""
    if not tensor._is_view():
        return None
    try:
        return str(_creation_meta(tensor).name) if _creation_meta else "DEFAULT"
    except RuntimeError:
        return "DEFAULT"


def norms(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    if _foreach_norm is None:
        return [torch.linalg.vector_norm(tensor) for tensor in tensors]
    found: Sequence[Tensor] = _foreach_norm(tensors)
    return found


def members(module: torch.nn.Module) -> dict[str, Any]:
    """A module's parameters, buffers, children and plain attributes, by attribute name."""
    state = vars(module)
    found = {**state.get("_parameters", {}), **state.get("_buffers", {}), **state.get("_modules", {})}
    found.update({name: value for name, value in state.items() if name not in _MODULE_INTERNALS})
    return found


_MODULE_INTERNALS = {*vars(torch.nn.Module()), "_flat_weights", "_flat_weight_refs", "_all_weights"}


@cache
def _slots(node_type: type) -> tuple[str, ...]:
    return tuple(
        name.removeprefix("_raw_saved_") for name in dir(node_type) if name.startswith("_raw_saved_")
    )


def saves(node: Node) -> bool:
    return bool(_slots(type(node)))


class Unpacking:
    """Where torch does not show saved tensors, they can be unpacked instead, as long as that runs no hook.

    A node is known to be safe only if a running trace saw it made, and has seen no hooks in use.
    """

    first_safe = sys.maxsize

    @classmethod
    def allow_from_now(cls) -> None:
        cls.first_safe = next_node_number()

    @classmethod
    def forbid(cls) -> None:
        cls.first_safe = sys.maxsize

    @classmethod
    def forbid_under_hooks(cls) -> bool:
        if found := not SHOWS_SAVED and bool(_saved_hooks(True)):
            cls.forbid()
        return found


def saved_tensors(node: Node) -> Iterator[tuple[str, Tensor | None]]:
    """Each saved tensor by slot, or None where there is none now. It never runs an unpack hook."""
    if not SHOWS_SAVED:
        yield from _unpacked(node) if node_number(node) >= Unpacking.first_safe else ()
        return
    for slot in _slots(type(node)):
        try:
            raw = getattr(node, "_raw_saved_" + slot)
        except RuntimeError:  # lists of tensors raise once they are freed
            yield slot, None
            continue
        for each in raw if isinstance(raw, tuple) else (raw,):
            if each is not None and each.unpack_hook is None:
                yield slot, each.data


def _unpacked(node: Node) -> Iterator[tuple[str, Tensor | None]]:
    for slot in _slots(type(node)):
        try:
            found = getattr(node, ("saved_" if isinstance(node, CustomNode) else "_saved_") + slot)
        except RuntimeError:  # freed, or changed since it was saved
            found = None
        for each in found if isinstance(found, tuple) else (found,):
            yield slot, each


def unpack_problem(node: Node, slot: str) -> tuple[int, int] | str | None:
    """Why backward cannot use a slot: its (current, expected) versions, or "freed"."""
    try:
        if isinstance(node, CustomNode):
            raw = getattr(node, "_raw_saved_" + slot) if SHOWS_SAVED else ()
            if all(each is None or each.unpack_hook is None for each in raw):
                getattr(node, "saved_" + slot)
        else:
            getattr(node, "_saved_" + slot)
    except RuntimeError as error:
        return versions_in(str(error)) or ("freed" if "freed" in str(error) else None)
    return None


def versions_in(message: str) -> tuple[int, int] | None:
    found = _VERSIONS.search(message)
    return (int(found[1]), int(found[2])) if found else None
