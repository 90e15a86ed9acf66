"""Records the user's hooks that change a gradient, as the calls that they made."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from gradviz.capture.replay.slots import Slots
from gradviz.capture.replay.tape import Backward, Hook, Op, Slot
from gradviz.model.records import Site

Attached = tuple[list[Slot | None], Site | None]
"""The tensors whose gradients a hook is given, and where it was attached to them, if that was seen."""


def record(
    call: Op, slots: Slots, hook: Any, attached: Attached, given: Sequence[Any], ops: list[Op]
) -> Callable[[Any], None]:
    """`ops` collects the hook's calls. Those of one that only looks are dropped."""
    mark, is_alone = slots.mark(), sum(isinstance(each, Tensor) for each in given) == 1

    def adopt(gradient: Tensor) -> Slot:
        slots.forget(gradient)  # each of several is played by itself, and needs copies of the others
        return slots.add(gradient) if is_alone else slots.read(gradient)

    before = [adopt(each) if isinstance(each, Tensor) else None for each in given]

    def close(result: Any) -> None:
        returned = given if result is None else result if isinstance(result, tuple | list) else [result]
        written = {slot.memory for op in ops for slot in op.writes}
        for slot, old, gradient, new in zip(attached[0], before, given, returned, strict=False):
            if slot and old and isinstance(new, Tensor) and (new is not gradient or old.memory in written):
                run = Backward(id(call), [old], ops, [slots.read(new)])
                name, site = getattr(hook, "__name__", ""), attached[1] or call.site
                call.hooks.append(Hook(slot, run, name, site, result is None))
        slots.forget_since(mark)

    return close
