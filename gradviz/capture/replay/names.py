"""Finds the user's names for the tensors of a recorded step."""

import ast
import re
from collections.abc import Iterable, Iterator
from itertools import islice

from torch.nn import Module, Parameter

from gradviz.capture.compat import api
from gradviz.capture.names.variables import is_users_name
from gradviz.capture.record import Modules
from gradviz.capture.replay.tape import Op, Slot, Tape, nested
from gradviz.source import names, packages
from gradviz.source.syntax import innermost

MAX_MODULES = 10_000
_PATH = re.compile(r"[\w.]+(\[[\w']+\][\w.]*)*")


def dotted(path: str) -> str:
    """`blocks[0].attn` and `blocks.0.attn` are the same."""
    return re.sub(r"\['?(\w+)'?\]", r".\1", path)


def shortest(slots: dict[str, Slot]) -> dict[Slot, str]:
    return {slot: name for name, slot in sorted(slots.items(), key=lambda pair: -len(pair[0]))}


def numbered(op: Op, number: int) -> str:
    """The name of a call's result that has no other."""
    return f"{op.operator.name}#{number}"


def of_tensors(tape: Tape, modules: Modules) -> dict[str, Slot]:
    """A name that stood for several tensors in turn means the last, and a parameter the first."""
    found: dict[str, Slot] = {}
    owned: dict[str, Slot] = {}
    buffers = {
        id(tensor): f"{record.name}.{name}"
        for module, record in modules.alive()
        for name, tensor in api.own_tensors(module)[1].items()
        if record.name
    }
    for op in nested(_by_precedence(tape)):
        for slot in op.reads:
            path = slot.leaf.name if slot.leaf and slot.is_parameter else None
            if path := path or (slot.original and buffers.get(id(slot.original()))):
                owned.setdefault(path, slot)
        if op.backward is None:
            module = op.module and op.module.name
            for name, slot in _variables(op):
                found[name] = slot
                if module and name.isidentifier() and not op.site.passes_through("Module._call_impl"):
                    found[f"{module}.{name}"] = slot
    return found | {name: slot for name, slot in tape.variables.items() if is_users_name(name)} | owned


def parameters(wanted: Iterable[str], slots: dict[str, Slot], modules: Modules) -> dict[str, Slot]:
    """The parameters with these names, or in these modules. One that the step never read is copied now."""
    found: dict[str, Slot] = {}
    for path in map(dotted, wanted):
        owned = {name: slot for name, slot in slots.items() if slot.is_parameter and slot.requires_grad}
        within = {name: slot for name, slot in owned.items() if f"{dotted(name)}.".startswith(f"{path}.")}
        found |= within or {name: _copied(each) for name, each in islice(_live(path, modules), 1)}
    return found


def _live(path: str, modules: Modules) -> Iterator[tuple[str, Parameter]]:
    pending = [(dotted(record.name), module) for module, record in modules.alive() if record.name]
    for name, module in islice(pending, MAX_MODULES):
        for key, item in api.members(module).items():
            inner = f"{name}.{key}"
            if isinstance(item, Parameter) and item.requires_grad and f"{inner}.".startswith(f"{path}."):
                yield inner, item
            elif isinstance(item, Module) and all(
                a == b for a, b in zip(inner.split("."), path.split("."), strict=False)
            ):
                pending.append((inner, item))


def _copied(tensor: Parameter) -> Slot:
    return Slot(tuple(tensor.shape), tensor.dtype, tensor.device, True, -1, tensor.detach().clone())


def of_modules(tape: Tape) -> dict[str, Slot]:
    """The last tensor that each module computed."""
    found = {}
    for op in _by_precedence(tape):
        path = op.module.name if op.module and op.made else None
        while path:
            found[path] = op.made[0]
            path = re.sub(r"(^\w*|\.\w+|\[[^]]*\])$", "", path) if _PATH.fullmatch(path) else None
    return found


def _by_precedence(tape: Tape) -> list[Op]:
    """Later calls win, except those after the last backward pass, such as a validation's."""
    end = max((at for at, op in enumerate(tape.ops) if op.roots), default=len(tape.ops))
    return [*tape.ops[end:], *tape.ops[:end]]


def _variables(op: Op) -> Iterator[tuple[str, Slot]]:
    """The variables that a call's first operand came from, and that its results went to."""
    span, first = innermost(op.site), op.args[0] if op.args else None
    given = names.argument(op.site, 0) if packages.is_direct(op.site) else None
    # In `scale * x` with a plain number, the call's first operand is the second.
    is_sure = span is not None and (len(op.reads) > 1 or not isinstance(span.node, ast.BinOp | ast.Compare))
    if given and is_sure and given.text.isidentifier() and isinstance(first, Slot):
        yield given.text, first
    yield from received(op)


def received(op: Op) -> Iterator[tuple[str, Slot]]:
    receivers = names.receivers(op.site)
    if receivers and isinstance(receivers[0].statement.node, ast.For):
        return
    is_paired = len(receivers) == len(op.made) and (len(receivers) == 1 or packages.is_direct(op.site))
    for receiver, slot in zip(receivers, op.made, strict=True) if is_paired else ():
        if _PATH.fullmatch(receiver.text) and "[" not in receiver.text:
            yield receiver.text, slot
