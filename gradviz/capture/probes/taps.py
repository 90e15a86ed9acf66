"""Tells whether a program reads gradients in the middle of a graph, as Grad-CAM does."""

from collections import deque
from dataclasses import dataclass

from torch import Tensor

from gradviz.capture.clock import Clock
from gradviz.capture.compat import api
from gradviz.capture.compat.chains import grad_fn
from gradviz.capture.record import Modules, Walk

MAX_TAPS = 256


@dataclass(eq=False)
class Taps:
    _clock: Clock
    _modules: Modules

    def __post_init__(self) -> None:
        self._times: deque[int] = deque(maxlen=MAX_TAPS)

    def note(self, tensor: Tensor) -> None:
        """The tensor has been given a hook, or told to retain its gradient."""
        if (node := grad_fn(tensor)) is not None:
            self._times.append(self._clock.time_of(node))

    def may_be_in(self, walk: Walk) -> bool:
        """A node does not show a module's hooks, so one on any module counts."""
        if self._times and not set(self._times).isdisjoint(walk.times.values()):
            return True
        return any(api.has_backward_hooks(module) for module, _ in self._modules.alive())
