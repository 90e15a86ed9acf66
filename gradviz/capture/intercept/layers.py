"""Steps aside for a transformer layer's inference fast path, and records the layer as one call."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.nn import Module

from gradviz.capture.clock import Clock
from gradviz.capture.intercept.calls import Calls
from gradviz.capture.intercept.guard import Guard
from gradviz.capture.intercept.mode import Mode
from gradviz.capture.outlet import Outlet
from gradviz.capture.record import Call
from gradviz.operators import operator


@dataclass(eq=False)
class FastLayers:
    _guard: Guard
    _mode: Mode
    _clock: Clock
    _outlet: Outlet
    _calls: Calls

    def run(self, module: Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if (position := self._mode.position()) is None:
            return forward(*args, **kwargs)
        began = self._clock.now()
        try:
            self._mode.remove(position)
            result = forward(*args, **kwargs)
            self._mode.restore(position)
        except BaseException:
            self._mode.restore(position)
            raise
        if self._mode.is_making_graph():
            return result
        self._outlet.cannot_see("Transformer layers in inference mode count as one operation each.")
        call = Call(None, (*args, list(module.parameters())), kwargs)
        self._guard.run(self._calls.record, operator(type(module).__name__), call, result, began)
        return result
