"""Lets torch swap two tensors that gradviz refers to weakly, as `Module.to` does with sharded parameters."""

import weakref
from types import SimpleNamespace
from typing import Any

import torch.utils


def allow() -> None:
    """It is never undone, since a finished trace still refers to tensors."""
    if vars(torch.utils).get("weakref") is weakref:
        vars(torch.utils)["weakref"] = SimpleNamespace(**vars(weakref) | {"getweakrefs": _obstacles})


def _obstacles(tensor: object) -> list[Any]:
    """Python shares one plain reference among all who ask for it, so ours cannot be told from others."""
    return [each for each in weakref.getweakrefs(tensor) if each is not weakref.ref(tensor)]
