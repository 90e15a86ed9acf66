"""Runs gradviz's own code so that it is not seen by modes, and so that its faults do not reach the user."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from gradviz.capture.clock import Clock
from gradviz.capture.compat.api import dispatch_depth, without_dispatch, without_functions
from gradviz.model.errors import Stopped

T = TypeVar("T")


@dataclass(eq=False)
class Guard:
    """`must_stop` gives the reason if the trace is to stop the user's code now. Without it, it never does.

    The `shield` hides an action from modes. While several threads are recorded, it also has them take turns.
    """

    _clock: Clock
    _on_fault: Callable[[Exception], None]
    _must_stop: Callable[[], str | None] | None

    def __post_init__(self) -> None:
        self.may_stop = self._must_stop is not None
        self.is_active = False
        self.shield = without_functions

    def switch(self, is_active: bool) -> None:
        self.is_active = is_active

    def run(self, action: Callable[..., T], *args: Any, may_stop: bool = True) -> T | None:
        """If the action fails, tracing stops. `may_stop` means that it is safe to raise here."""
        if not self.is_active:
            return None
        hidden = self.shield()
        try:
            with hidden:
                if dispatch_depth():
                    with without_dispatch():
                        result = action(*args)
                else:
                    result = action(*args)
        except Exception as fault:
            self.fail(fault)
            return None
        except BaseException:
            # In Python 3.14 an interrupt just after a native `__enter__` skips `__exit__`. Twice is harmless.
            if type(hidden) is without_functions:
                hidden.__exit__(None, None, None)
            raise
        if may_stop and self._must_stop:
            self.stop_if_due()
        return result

    def stop_if_due(self) -> None:
        if self._must_stop and not self._clock.backward_depth and (reason := self._must_stop()):
            raise Stopped(reason)

    def fail(self, fault: Exception) -> None:
        self.is_active = False
        self._on_fault(fault)
