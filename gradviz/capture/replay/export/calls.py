"""Spells recorded calls as Python."""

import inspect
import keyword
import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gradviz import operators
from gradviz.capture.compat import deep
from gradviz.capture.replay.tape import Applied, Drawn, Hook, Op, Slot, nested
from gradviz.model.operators import Trait
from gradviz.operators import table

INDENT = "    "
_TAKEN = (
    "torch F Path data nan inf run ctx slice range all each optimizer grad noise one both claimed measured"
)


def _spaces() -> dict[str, Any]:
    spaces: dict[str, Any] = deep.INNER_SPACES | {
        "torch.nn.init": torch.nn.init,
        "torch.autograd": torch.autograd,
    }
    spaces |= {f"torch.{name}": getattr(torch, name) for name in ("fft", "special", "linalg", "sparse")}
    return spaces | {"F": torch.nn.functional, "torch": torch}


def _path(func: Any) -> str:
    """The innermost spaces come first, so that a public name wins."""
    name = getattr(func, "__name__", "")
    words = dict.fromkeys([name.partition("_")[2], name.replace("_", ""), name.lstrip("_"), name])
    found = [
        f"{path}.{word}" for path, space in _spaces().items() for word in words if _holds(space, word, func)
    ]
    return found[-1] if found else f"torch.ops.{func}"


def _holds(space: Any, word: str, func: Any) -> bool:
    """Some of `F`'s functions only choose between two of the same name."""
    held = getattr(space, word, None)
    is_namesake = space is torch.nn.functional and getattr(func, "__module__", None) == space.__name__
    return held is func or (held is not None and is_namesake and word == func.__name__.lstrip("_"))


class Speller:
    """Gives each slot a variable of its own, after the user's where there is one."""

    def __init__(self, names: dict[Slot, str], is_on_host: bool) -> None:
        self.states: dict[str, Tensor] = {}
        self._is_on_host = is_on_host
        self._wishes = names
        self._variables: dict[Slot, str] = {}
        self._taken = set(_TAKEN.split())

    def fresh(self, wish: str) -> str:
        word = re.sub(r"\W+", "_", ".".join(wish.removeprefix("self.").split(".")[-2:])).strip("_")
        word = word if word.isidentifier() and not keyword.iskeyword(word) else "value"
        name = next(
            each for at in range(1, 1 << 30) if (each := word + (f"_{at}" * (at > 1))) not in self._taken
        )
        self._taken.add(name)
        return name

    def variable(self, slot: Slot, wish: str = "x") -> str:
        if slot not in self._variables:
            self._variables[slot] = self.fresh(self._wishes.get(slot, wish))
        return self._variables[slot]

    def value(self, item: Any) -> str:
        if isinstance(item, Slot):
            return self.variable(item)
        if isinstance(item, Drawn):
            return f"torch.Generator({self.value(item.device)}).set_state({self._state(item)})"
        if isinstance(item, torch.device):
            return repr("cpu" if self._is_on_host else str(item))
        if isinstance(item, list | tuple):
            inner = ", ".join(map(self.value, item))
            return f"[{inner}]" if isinstance(item, list) else f"({inner}{',' * (len(item) == 1)})"
        if isinstance(item, slice):
            return f"slice{self.value((item.start, item.stop, item.step))}"
        return "..." if item is ... else repr(item)

    def statement(self, op: Op, is_inner: bool = False) -> Iterator[str]:
        if op.operator is operators.OUTSIDE:  # the same tensor, in a later step
            self._variables |= dict.fromkeys(op.made, self.variable(op.reads[0]))
            return
        for hook in op.hooks:
            yield from self.hook(hook) if hook.slot in self._variables else ()
        if op.random and self._may_draw(op):
            yield f"torch.set_rng_state({self._state(op.random)})"
        if op.applied:
            name = self.fresh(op.operator.name)
            yield from self._function(name, op, op.applied)
            text = f"{name}.apply({', '.join(self.variable(slot) for slot in op.args if slot)})"
        else:
            text = self._call(op)
        for slot in op.writes:
            self._variables[slot] = self.variable(slot.before or slot)
        for leaf, after in zip(op.backward.leaves, op.backward.after, strict=False) if op.backward else ():
            if after and leaf in self._variables:
                self._variables[after] = f"{self.variable(leaf)}.grad"
        targets = [self.variable(slot, op.operator.name + "_out") if slot else "_" for slot in op.results]
        if any(op.results):
            if op.packing is not None:
                targets = [targets.pop(0) if is_tensor else "_" for is_tensor in op.packing]
            text = f"{', '.join(targets)}{',' * (op.packing == [True])} = {text}"
        blocks = []
        if not op.grad and any(slot.requires_grad for slot in op.reads) and not (op.roots or is_inner):
            blocks.append("torch.no_grad()")
        if op.autocast:
            blocks.append(f"torch.autocast({self.value(torch.device(op.autocast[0]))}, {op.autocast[1]})")
        yield from [f"with {', '.join(blocks)}:", INDENT + text] if blocks else [text]

    def hook(self, hook: Hook) -> Iterator[str]:
        (given,), name = hook.run.given, self.fresh(hook.name.replace("<lambda>", "") or "hook")
        yield f"def {name}({given and self.variable(given, 'incoming')}):"
        yield from (INDENT + line for op in hook.run.ops for line in self.statement(op, is_inner=True))
        yield f"{INDENT}return {self.value(hook.run.returned[0])}"
        yield f"{self.variable(hook.slot)}.register_hook({name})"

    def _may_draw(self, op: Op) -> bool:
        """Attention and recurrent layers draw only for a dropout rate, which lies between 0 and 1."""
        given = (*op.args, *op.kwargs.values())
        has_rate = any(isinstance(each, float) and 0 < each < 1 for each in given)
        return has_rate or not op.operator.has(Trait.MIXING)

    def _state(self, drawn: Drawn) -> str:
        self.states[name := f"random_state_{len(self.states)}"] = drawn.state
        return f'data["{name}"]'

    def _call(self, op: Op) -> str:
        func, name = op.func, getattr(op.func, "__name__", "")
        if op.roots:  # torch hands these over with all their defaults
            kwargs = {key: each for key, each in op.kwargs.items() if each is not None and each is not False}
        else:
            kwargs = {key: each for key, each in op.kwargs.items() if not _is_default(func, key, each)}
        given = [*map(self.value, op.args), *(f"{key}={self.value(each)}" for key, each in kwargs.items())]
        if op.operator is operators.OPTIMIZER_STEP:
            return f"torch.optim.{func.args[0].__name__}({', '.join(given)}).step()"
        if name in ("__get__", "__set__"):
            return " = ".join([f"{given[0]}.{func.__self__.__name__}", *given[1:]])
        if name in ("__getitem__", "__setitem__"):
            return " = ".join([f"{given[0]}[{self._index(op.args[1])}]", *given[2:]])
        is_method = getattr(func, "__qualname__", "").startswith(
            ("Tensor.", "TensorBase.")
        ) or func is getattr(Tensor, name, None)
        if is_method and len(given) == 2 and not kwargs and (form := table.SIGNS.get(name)):
            return form.format(*(f"({each})" if each.startswith("-") else each for each in given))
        if is_method:
            return f"{given[0]}.{name}({', '.join(given[1:])})"
        return f"{_path(func)}({', '.join(given)})"

    def _index(self, item: Any) -> str:
        if isinstance(item, slice):
            parts = ("" if each is None else self.value(each) for each in (item.start, item.stop, item.step))
            return ":".join(parts).removesuffix(":")
        return (
            ", ".join(map(self._index, item)) if type(item) is tuple and len(item) > 1 else self.value(item)
        )

    def _function(self, name: str, op: Op, applied: Applied) -> Iterator[str]:
        operands = [slot for slot in op.args if slot]
        forward = [line for each in applied.forward for line in self.statement(each, is_inner=True)]
        methods = {f"forward(ctx, {', '.join(map(self.variable, operands))})": forward}
        for run in applied.backwards[:1]:
            local = {*operands, *(slot for each in nested(applied.forward) for slot in each.made)}
            used = dict.fromkeys([*(slot for each in nested(run.ops) for slot in each.reads), *run.returned])
            kept = self.value([slot for slot in used if slot in local])
            given = ", ".join(
                self.variable(slot, "grad_out") if slot else self.fresh("unused") for slot in run.given
            )
            backward = [line for each in run.ops for line in self.statement(each, is_inner=True)]
            returned = [each for slot, each in zip(op.args, run.returned, strict=False) if slot]
            forward.append(f"ctx.kept = {kept}")
            methods[f"backward(ctx, {given})"] = [
                f"{kept} = ctx.kept",
                *backward,
                f"return {self.value(tuple(returned))}",
            ]
        forward.append(f"return {', '.join(map(self.value, applied.outputs))}")
        yield f"class {name}(torch.autograd.Function):"
        for head, body in methods.items():
            yield from (
                f"{INDENT}@staticmethod",
                f"{INDENT}def {head}:",
                *(INDENT * 2 + line for line in body),
                "",
            )


def _is_default(func: Any, key: str, item: Any) -> bool:
    try:
        default = inspect.signature(func).parameters[key].default
    except (ValueError, TypeError, KeyError):
        return False
    return type(default) is type(item) and default == item


def literal(tensor: Tensor) -> str:
    """With the fewest digits that give the same numbers."""

    def spell(item: Any) -> str:
        if isinstance(item, list):
            return f"[{', '.join(map(spell, item))}]"
        if not isinstance(item, float) or not math.isfinite(item):
            return repr(item)
        short = (float(f"{item:.{digits}g}") for digits in range(1, 18))
        return repr(next(each for each in short if torch.tensor(each, dtype=tensor.dtype).item() == item))

    is_usual = tensor.dtype in (torch.float32, torch.int64, torch.bool)
    return f"torch.tensor({spell(tensor.tolist())}{'' if is_usual else f', dtype={tensor.dtype}'})"
