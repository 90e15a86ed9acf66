"""Finds this rank's own numbers inside the tensors of `torch.distributed`, and never communicates."""

import sys

from torch import Tensor

_HOME = "torch.distributed."


def shard_behind(whole: Tensor) -> Tensor | None:
    """FSDP2 computes with a gathered parameter, and moves its gradient to the one that the optimizer has."""
    states = getattr(sys.modules.get(f"{_HOME}_composable_state"), "_module_state_mapping", {})
    for reference in [*states.values()]:
        state = vars(reference()) if reference() is not None else {}
        for group in state.get("_fsdp_param_groups") or filter(None, [state.get("_fsdp_param_group")]):
            for member in group.fsdp_params:
                if getattr(member, "_unsharded_param", None) is whole:
                    shard: Tensor = member.sharded_param
                    return shard
    return None


def is_plain_collective(func: object) -> bool:
    """Unlike a functional one, it writes to a tensor that it is given."""
    return getattr(func, "__module__", None) == f"{_HOME}distributed_c10d"


def is_distributed(tensor: Tensor) -> bool:
    return type(tensor).__module__.startswith(_HOME)


def is_awaited(tensor: Tensor) -> bool:
    """Whether it is the result of a collective call that has been waited for."""
    return is_distributed(tensor) and getattr(tensor, "completed", False) is True


def local_part(tensor: Tensor) -> Tensor:
    """A DTensor's shard, or the numbers of a result that `is_awaited`. Else the tensor itself."""
    while is_distributed(tensor):
        inner = getattr(tensor, "elem" if is_awaited(tensor) else "_local_tensor", None)
        if not isinstance(inner, Tensor):
            break
        tensor = inner
    return tensor
