"""The parameters of torch's built-in functions and methods, which Python cannot see."""

import torch

from gradviz.source import signatures
from gradviz.source.signatures import Parameters

_ADDED_BY_PYTHON = frozenset({"requires_grad", "out", "axis", "keepdims"})


def describe(function: object | None, name: str) -> list[Parameters]:
    is_method = function is None
    if is_method and not hasattr(torch.Tensor, name):
        return []
    if is_method and (written_in_python := signatures.of_function(getattr(torch.Tensor, name), skipped=1)):
        return written_in_python
    schemas = torch._C._jit_get_schemas_for_operator(f"aten::{name}")
    return [
        Parameters(
            tuple(each.name for each in schema.arguments[is_method:] if not each.kwarg_only),
            _ADDED_BY_PYTHON.union(each.name for each in schema.arguments),
            is_variadic=any(each.name == "size" for each in schema.arguments),
        )
        for schema in schemas
    ]
