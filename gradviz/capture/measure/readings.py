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
        self._streams: set[streams.Stream] = set()
        self._zeros: list[int] = []

    def ask(self, scalars: Sequence[Tensor | None], answer: Callable[[Numbers], None]) -> None:
        """Has the scalars' numbers passed to `answer`: at once if that needs no wait, else at `settle`."""
        if self.waiting or not all(scalar is None or numbers.reads_at_once(scalar) for scalar in scalars):
            self.waiting.append((scalars, answer))
            self._note_streams(scalars)
            if len(self.waiting) >= MAX_WAITING:
                self.settle()
        else:
            answer(numbers.read_all(scalars))

    def after(self, action: Callable[..., None], *args: object) -> None:
        """Calls `action` once all who have asked so far are answered."""
        if self.waiting:
            self.ask((), lambda _: action(*args))
        else:
            action(*args)

    def settle(self, *also: Tensor | None, singly: bool = False) -> Numbers:
        """Answers all who wait, and returns the numbers of `also`, which are read in the same wait.

        Read `singly`, each takes a wait of its own, and no memory.
        """
        if not self.waiting and not also:
            return []
        waiting, self.waiting = self.waiting, []
        while self._streams:
            with suppress(RuntimeError):  # the device has failed, so nothing will be read
                streams.wait_for(self._streams.pop())
        asked = [*(scalar for scalars, _ in waiting for scalar in scalars), *also]
        read = iter([*map(numbers.read, asked)] if singly else numbers.read_all(asked))
        for scalars, answer in waiting:
            answer(list(islice(read, len(scalars))))
        return list(read)

    def norms(self, tensors: Sequence[Tensor]) -> Numbers:
        """Settles, and returns what `numbers.norms` would. A norm of zero has to be confirmed by a peak.

        One that was zero before tends to stay so, and its peak is read in the same wait.
        """
        again = [index for index in self._zeros if index < len(tensors)]
        read = self.settle(*numbers.lazy_norms(tensors), *(numbers.lazy_peak(tensors[i]) for i in again))
        peaks = dict(zip(again, read[len(tensors) :], strict=True))
        found = numbers.confirmed_norms(read[: len(tensors)], tensors, peaks)
        self._zeros = [
            i for i, norm in enumerate(found) if norm == 0 and not numbers.reads_at_once(tensors[i])
        ]
        return found

    def _note_streams(self, scalars: Sequence[Tensor | None]) -> None:
        """A scalar that is read from another stream than it was made on may not have been written yet."""
        for device in {scalar.device for scalar in scalars if scalar is not None}:
            if (stream := streams.current(device)) is not None:
                self._streams.add(stream)
