"""Records an optimizer's step. Its own calls are out of sight, so its state is copied instead."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from gradviz.capture.record.optimizers import is_torchs
from gradviz.capture.replay.slots import Slots
from gradviz.capture.replay.tape import Stepped, Tape, Unplayable
from gradviz.model.records import Site

States = dict[Tensor, dict[str, Any]]


def states_of(optimizer: Optimizer, tape: Tape, slots: Slots) -> States:
    """Only torch's own optimizers can be exported. Their state is left out if it would break the budget."""
    if not is_torchs(optimizer) or tape.problem is not None:
        return {}
    size, parameters = tape.size, (each for group in optimizer.param_groups for each in group["params"])
    try:
        return {each: _copied(optimizer.state.get(each, {}), slots) for each in parameters}
    except Unplayable:
        tape.size = size
        return {}


def after_step(optimizer: Optimizer, states: States, slots: Slots, at: int, site: Site) -> Iterator[Stepped]:
    """The parameters have changed, and are copied anew if the step goes on to use them."""
    for group in optimizer.param_groups:
        settings = _copied({name: item for name, item in group.items() if name != "params"}, slots)
        for each in group["params"]:
            slot, gradient = slots.known(each), None if each.grad is None else slots.known(each.grad)
            if slot and gradient and each in states:
                yield Stepped(at, site, type(optimizer), settings, slot, gradient, states[each])
            slots.forget(each)


def _copied(state: dict[str, Any], slots: Slots) -> dict[str, Any]:
    return {name: slots.copy(item) if isinstance(item, Tensor) else item for name, item in state.items()}
