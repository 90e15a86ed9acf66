"""Checks a replay against the real step. Nothing else may use a tape that fails."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from gradviz.capture.replay import budget
from gradviz.capture.replay.player import Player
from gradviz.capture.replay.tape import Op, Tape, Unplayable, needed


class Agreement(NamedTuple):
    """The losses agree. `is_exact` means bit for bit, and `gradients` that their norms agree too."""

    is_exact: bool
    gradients: bool


def check(tape: Tape) -> Agreement:
    if tape.problem is not None:
        raise Unplayable(tape.problem)
    if tape.work > budget.limit() * 2:
        raise budget.over("the tensors that it computes are twice")
    if not tape.witnesses:
        raise Unplayable("it left no result against which to check a replay")
    try:
        return _compare(tape, with_passes=True)
    except Exception:
        try:
            return _compare(tape, with_passes=False)
        except Unplayable:
            raise
        except Exception as error:
            raise Unplayable(f"playing it raised {error!r:.200}") from None


def _compare(tape: Tape, with_passes: bool) -> Agreement:
    passes, waiting = tape.completed() if with_passes else [], dict(tape.witnesses)
    is_exact, gradients = True, bool(passes)
    with Player(tape) as player:
        for op in [*needed(tape.ops, waiting, passes), None]:
            # A loss is compared before its backward pass, as the program may write to it afterwards.
            for slot in [*waiting] if op is None else [each for each in op.roots if each in waiting]:
                real, played = waiting.pop(slot), player[slot].detach()
                is_exact &= is_close(real, played, 0.0)
                if not is_close(real, played, _rounding(real)):
                    shown = f" ({played.item():.6g} against {real.item():.6g})" if real.numel() == 1 else ""
                    raise Unplayable(f"its replay gave another result than the real one{shown}")
            if op is not None:
                player.play(op)
                gradients &= all(_norms_agree(player, op))
    return Agreement(is_exact, gradients)


def _norms_agree(player: Player, op: Op) -> Iterator[bool]:
    norms = op.backward.norms if op.backward else {}
    # A gradient that is 0 but for rounding, as that of a bias before a normalisation, may differ freely.
    floor = 1e-5 * max((float(each) for each in norms.values() if each.isfinite()), default=0.0)
    for leaf, real in norms.items():
        gradient = player.gradient_of(leaf)
        played = torch.zeros_like(real) if gradient is None else torch.linalg.vector_norm(gradient.detach())
        yield is_close(real, played, 2e-2 if op.autocast or not _is_wide(real) else 5e-3, floor)


def _is_wide(tensor: Tensor) -> bool:
    return tensor.element_size() >= 4


def _rounding(tensor: Tensor) -> float:
    """Some kernels add in no fixed order."""
    return 1e-5 if _is_wide(tensor) else 1e-2


def is_close(real: Tensor, played: Tensor, tolerance: float, floor: float = 0.0) -> bool:
    if real.shape != played.shape or real.dtype != played.dtype:
        return False
    return torch.allclose(played.cpu(), real.cpu(), tolerance, floor, equal_nan=True)
