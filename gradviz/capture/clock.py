"""One order of events for all threads, and where in it the program is.

Time is counted in backward nodes: each has a time of its own, and any other event has that of the next
node. Autograd numbers nodes per thread, so its numbers are times only until a second thread makes some.
From then on each thread's numbers are shifted, stretch by stretch, and another thread's nodes carry
their time in their `metadata`, since a node does not tell which thread made it.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable
from itertools import count
from threading import get_ident
from typing import Any, NamedTuple

from gradviz.capture.compat.api import graph_task, next_node_number, node_number

MAX_STRETCHES = 2_048
MAX_STEPS = 1_024
_clocks = count()
_HOME = -1
"""The stamp of a node that is known to be the traced thread's."""


class _Stretch(NamedTuple):
    """From this number on, a thread's nodes have their number plus `shift` as their time."""

    first: int
    shift: int


class _Thread:
    def __init__(self, number: int) -> None:
        self.read = number
        self.stretches: list[_Stretch] = []

    def time_of(self, number: int) -> int:
        index = bisect_right(self.stretches, number, key=lambda stretch: stretch.first)
        return number + self.stretches[max(index - 1, 0)].shift


class Clock:
    """`last_pass` is when the last backward ended. `updating` means inside an optimizer's code.

    A `turn` ends with each optimizer's update, so a step in which several take part has several.
    """

    def __init__(self) -> None:
        # These two are on every hot path, so they are torch's own functions for as long as they can be.
        self.now: Callable[[], int] = next_node_number
        self.time_of: Callable[[Any], int] = node_number
        self.start = self.watched_since = self.last_pass = self._latest = self.now()
        self.step = self.turn = 0
        self.backward_depth = 0
        self.updating = False
        self._step_starts = deque([self.start], maxlen=MAX_STEPS)
        self._home_id = get_ident()
        self._home = _Thread(self.start)
        self._home.stretches.append(_Stretch(0, 0))
        self._threads = {self._home_id: self._home}
        self._current: _Thread | None = self._home
        self._handed_over_at = self.start
        self._own_tasks: set[int] = set()
        self._stamp = f"gradviz time {next(_clocks)}"

    def settle_here(self) -> None:
        """Makes this the thread that is traced. A trace that has not begun may move."""
        if get_ident() != self._home_id:
            self._home_id = get_ident()
            self._threads = {self._home_id: self._home}
            self.start = self.last_pass = self._step_starts[0] = self._home.read = next_node_number()
            self.watched_since = self.start

    def watch_from_now(self) -> None:
        """Calls are recorded again, after a light trace has rested."""
        self.watched_since = self.now()

    @property
    def is_home(self) -> bool:
        return get_ident() == self._home_id

    def end_turn(self) -> None:
        self.turn += 1

    def end_step(self) -> None:
        self.step += 1
        self._step_starts.append(self.now())

    def reopen_step(self) -> None:
        self.step, self.turn = self.step - 1, self.turn - 1
        self._step_starts.pop()

    def steps_since(self, time: int) -> int:
        return len(self._step_starts) - bisect_right(self._step_starts, time)

    def start_of_step(self, back: int) -> int:
        return self._step_starts[-min(back, len(self._step_starts))]

    def set_backward_depth(self, depth: int) -> None:
        self.backward_depth = depth

    def end_pass(self) -> None:
        self.last_pass = self.now()

    def set_updating(self, updating: bool) -> None:
        self.updating = updating

    def expect_threads(self) -> None:
        """Call it before another thread reads the clock or hands over a node."""
        if self.now is next_node_number:
            self._latest = self._home.read = next_node_number() if self.is_home else self._handed_over_at
            self.now, self.time_of = self._now, self._time_of

    def hand_over(self) -> None:
        """The traced thread is about to wait for a backward pass that a device's thread runs."""
        self._handed_over_at = next_node_number()
        self._own_tasks.clear()

    def claim_pass(self, *_: object) -> None:
        """A hook for a node of that pass, or of one inside it."""
        self._own_tasks.add(graph_task())
        if self.now is not next_node_number:
            self.now()  # a thread's nodes have times from its first reading on

    def join_pass(self) -> bool:
        """Returns whether this thread is running that pass, and if so readies the clock for it."""
        is_own = self.backward_depth > 0 and graph_task() in self._own_tasks
        if is_own:
            self.expect_threads()
            self.now()
        return is_own

    def begin_thread(self) -> None:
        """This thread's nodes have times from now on. A thread that has ended may have had its id."""
        self._threads.pop(get_ident(), None)
        self.now()

    def end_thread(self) -> None:
        self.now()
        self._threads.pop(get_ident(), None)

    def stamp(self, node: Any, is_own: bool) -> None:
        """Says whether this thread made the node, or else the traced one."""
        if is_own:
            self.now()
        stamp = self._threads[get_ident()].time_of(node_number(node)) if is_own else _HOME
        node.metadata[self._stamp] = stamp

    def has_stamped(self, node: Any) -> bool:
        return node.metadata.get(self._stamp) is not None

    def adopt(self, nodes: Iterable[Any], since: int) -> None:
        """Gives times to nodes that other threads have made. Those that nobody watched are new as of now."""
        self.expect_threads()
        self.now()
        for node in sorted(nodes, key=node_number):
            time = self._time_if_watched(node, since)
            if time is None:
                time, self._latest, self._current = self._latest, self._latest + 1, None
            node.metadata[self._stamp] = time

    def _now(self) -> int:
        number = next_node_number()
        thread = self._threads.get(get_ident()) or _Thread(number)
        if thread is not self._current:
            thread.stretches.append(_Stretch(thread.read, self._latest - thread.read))
            if len(thread.stretches) > MAX_STRETCHES:
                del thread.stretches[1 : MAX_STRETCHES // 2]
            self._threads[get_ident()] = self._current = thread
        thread.read = number
        self._latest = number + thread.stretches[-1].shift
        return self._latest

    def _time_of(self, node: Any) -> int:
        stamp: int | None = node.metadata.get(self._stamp)
        if stamp is None and not self.is_home:  # as in a reentrant checkpoint on a device
            self._now()
            stamp = node.metadata[self._stamp] = self._time_if_watched(node, self.last_pass)
        return self._home.time_of(node_number(node)) if stamp is None or stamp == _HOME else stamp

    def _time_if_watched(self, node: Any, since: int) -> int | None:
        """The time of a node, if its number is one that a watched other thread has used since then."""
        number = node_number(node)
        for thread in filter(None, (self._threads.get(get_ident()), *self._threads.values())):
            is_covered = thread is not self._home and thread.stretches[0].first <= number < thread.read
            if is_covered and (time := thread.time_of(number)) >= since:
                return time
        return None
