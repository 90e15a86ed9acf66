"""Leaves numbers on an accelerator until they are needed, so that one wait serves a whole step."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice

from torch import Tensor

from gradviz.capture.compat import streams
from gradviz.capture.measure import numbers
from gradviz.capture.measure.numbers import Numbers

MAX_WAITING = 8192


class Readings:
    """Those who asked are answered in the order in which they asked."""

    def __init__(self) -> None:
        self.waiting: list[tuple[Sequence[Tensor | None], Callable[[Numbers], None]]] = []
        self._streams: dict[tuple[int, int], streams.Stream] = {}

    def ask(self, scalars: Sequence[Tensor | None], answer: Callable[[Numbers], None]) -> None:
        """Has the scalars' numbers passed to `answer`: at once if that needs no wait, else at `settle`."""
        if self.waiting or not all(scalar is None or numbers.reads_at_once(scalar) for scalar in scalars):
            self.waiting.append((scalars, answer))
            if streams.HAS_CUDA:
                self._note_streams(scalars)
            if len(self.waiting) >= MAX_WAITING:
                self.settle()
        else:
            answer(numbers.read_all(scalars))

    def settle(self, *also: Tensor | None, singly: bool = False) -> Numbers:
        """Answers all who wait, and returns the numbers of `also`, which are read in the same wait.

        Read `singly`, each takes a wait of its own, and no memory.
        """
        if not self.waiting and not also:
            return []
        waiting, self.waiting = self.waiting, []
        while self._streams:
            with suppress(RuntimeError):  # the device has failed, so nothing will be read
                streams.wait_for(self._streams.popitem()[1])
        asked = [*(scalar for scalars, _ in waiting for scalar in scalars), *also]
        read = iter([*map(numbers.read, asked)] if singly else numbers.read_all(asked))
        for scalars, answer in waiting:
            answer(list(islice(read, len(scalars))))
        return list(read)

    def _note_streams(self, scalars: Sequence[Tensor | None]) -> None:
        """A scalar that is read from another stream than it was made on may not have been written yet."""
        for scalar in scalars:
            if scalar is not None and (key := streams.identify(scalar)) and key not in self._streams:
                self._streams[key] = streams.current(scalar)
