"""Looks torch functions up in the table. No other code knows one by its name."""

import re
from fnmatch import fnmatchcase
from functools import cache

from gradviz.model.operators import Operator, Trait
from gradviz.operators import table

_FAMILIES = {trait: frozenset(names.split()) for trait, names in table.FAMILIES.items()}
_PATTERNS = [(trait, name) for trait, names in _FAMILIES.items() for name in names if "*" in name]
_HARMLESS = (
    Trait.VIEW,
    Trait.COPY,
    Trait.BOUNDED,
    Trait.CONSTANT,
    Trait.UNINITIALISED,
    Trait.FILL,
    Trait.COLLECTIVE,
)
_SAFE_DERIVATIVES = frozenset(table.SAFE_DERIVATIVES.split())

# Origins of values that no call of a torch function accounts for.
OUTSIDE = Operator("input", "input")
MADE = Operator("tensor", "tensor")
GRADIENT = Operator("gradient", "gradient")
REWRAPPED = Operator("Parameter", "Parameter")
SET_DATA = Operator(".data =", ".data =")
AUTOGRAD_GRAD = Operator("autograd.grad", "autograd.grad")
OPTIMIZER_STEP = Operator("optimizer step", "optimizer step")


@cache
def operator(name: str) -> Operator:
    """The operator for a function's `__name__`. A dunder keeps its underscores if the table has them."""
    dunder = name.startswith("__") and not any(name in names for names in _FAMILIES.values())
    shown = name.strip("_") if dunder else name
    if dunder:
        in_place = shown in table.IN_PLACE_DUNDERS.split()
    else:
        in_place = name.endswith("_") and not name.endswith("__")
    family = shown[:-1] if in_place and not dunder else table.SPELLINGS.get(shown, shown)
    listed = (trait for trait, names in _FAMILIES.items() if family in names or shown in names)
    traits = frozenset([*listed, *(trait for trait, pattern in _PATTERNS if fnmatchcase(family, pattern))])
    return Operator(
        name=shown,
        family=family,
        traits=traits | {Trait.QUERY} if name.startswith("is_") else traits,
        in_place=in_place,
        creates_nonfinite=traits.isdisjoint(_HARMLESS),
        operands=0 if Trait.SHAPE_ONLY in traits else 1 if Trait.FIRST_ONLY in traits else None,
        fills=Trait.FILL in traits,
        view=Trait.VIEW in traits,
        is_loss=Trait.LOSS in traits,
        has_flat_parts=Trait.HAS_FLAT_PARTS in traits,
    )


# What `nn.DataParallel` does out of any mode's sight.
COPIED, JOINED = operator("clone"), operator("cat")


@cache
def custom_function(name: str) -> Operator:
    """The operator for a subclass of `torch.autograd.Function`."""
    return Operator(name, "custom function", frozenset({Trait.CUSTOM}), creates_nonfinite=True)


def is_compiled(name: str) -> bool:
    """Whether an operation of this name is a whole graph that `torch.compile` made."""
    return name.startswith("CompiledFunction")


def exchanges(op: Operator) -> bool:
    return op.name.removesuffix("Backward") in table.DTENSOR_FUNCTIONS.split()


def is_called(op: Operator, word: str) -> bool:
    """Whether code can call the operator by this last word, as `linalg.eigh` calls `linalg_eigh`."""
    spellings = op.name.replace("_", ""), op.name.partition("_")[2]
    return operator(word).family == op.family or (bool(word) and word in spellings)


def stem(name: str) -> str:
    """What an operator's name and that of its backward node have in common."""
    name = name.rpartition("::")[2]
    return re.sub(r"Backward\d*$|_", "", table.NODE_NAMES.get(name, name)).lower()


def has_safe_derivative(node_name: str) -> bool:
    name, backward, overload = node_name.rpartition("Backward")
    return bool(backward) and name in _SAFE_DERIVATIVES and (not overload or overload.isdigit())


def hides_a_node(node_name: str) -> bool:
    """An in-place call on a view wraps its node, whose saved tensors then cannot be read."""
    return node_name == "CopySlices"
