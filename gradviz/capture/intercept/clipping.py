"""The short path for `clip_grad_norm_`, whose calls would each take a record for every parameter."""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, float16

from gradviz.capture.clock import Clock
from gradviz.capture.compat import patches, streams
from gradviz.capture.intercept.guard import Guard
from gradviz.capture.intercept.mode import Mode
from gradviz.capture.steps import StepWatch


@dataclass(eq=False)
class Clipping:
    """Gradients that were read, and are finite and not large, stay so. They are clipped unseen."""

    _guard: Guard
    _mode: Mode
    _clock: Clock
    _watch: StepWatch

    def __post_init__(self) -> None:
        self._norm: Callable[[], Tensor | None] = lambda: None

    def install(self) -> None:
        patches.TOTAL_NORM.install(self._measure)
        patches.SCALE_GRADIENTS.install(self._scale)

    def remove(self) -> None:
        patches.TOTAL_NORM.uninstall(self._measure)
        patches.SCALE_GRADIENTS.uninstall(self._scale)

    def _measure(self, *args: Any) -> Any:
        is_watching = self._mode.position() is not None and self._clock.is_home
        if not is_watching or (streams.HAS_CUDA and streams.is_making_graph()):
            return patches.TOTAL_NORM.original(*args)
        if not self._guard.run(self._watch.may_clip_unseen, args[0], may_stop=False):
            return patches.TOTAL_NORM.original(*args)
        norm = self._mode.without(patches.TOTAL_NORM.original, *args)
        self._norm = weakref.ref(norm)
        return norm

    def _scale(self, *args: Any) -> Any:
        if self._guard.run(self._is_harmless, args, may_stop=False):
            return self._mode.without(patches.SCALE_GRADIENTS.original, *args)
        return patches.SCALE_GRADIENTS.original(*args)

    def _is_harmless(self, args: tuple[Any, ...]) -> bool:
        """A float16 norm can overflow, and no limit over that is NaN."""
        limit, norm = args[1], self._norm()
        if norm is None or norm is not args[2] or type(limit) not in (int, float):
            return False
        return bool(0 <= limit < math.inf or (limit == math.inf and norm.dtype is not float16))
