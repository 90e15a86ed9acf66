"""What the parts of a deep trace, which hear of each call before it is made, both ask about it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradviz import operators
from gradviz.capture.record.calls import Call, asks_to_write
from gradviz.model.operators import Operator, Trait

Sequel = Callable[[Any], None]
"""Is given the result of the call that was announced."""

MAX_PRELUDE = 2_000
"""Calls that are kept from before a model first runs."""


def is_write(op: Operator, call: Call) -> bool:
    return op.in_place or op is operators.SET_DATA or bool(call.kwargs and asks_to_write(op, call.kwargs))


def is_given_graph(operands: list[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(each.requires_grad for each in operands)


def passes_graph_on(op: Operator) -> bool:
    return not op.has(Trait.DETACHES, Trait.TO_PYTHON, Trait.SETS_REQUIRES_GRAD)
