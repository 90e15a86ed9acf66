"""Pushes a running trace to the browser, which cannot ask a busy kernel for anything."""

import contextvars
import itertools
import threading
import time
from collections.abc import Callable

from msgspec.structs import asdict

from gradviz.model.storage import to_json_data
from gradviz.model.trace import TraceData
from gradviz.notebook.faults import contained

SHORTEST_PAUSE = 0.25
LONGEST_PERIOD = 0.8
# A page that reloads in mid-run has missed everything, so whole snapshots recur.
SECONDS_BETWEEN_SNAPSHOTS = 2.0
# This thread takes the interpreter from the training thread, so it pauses longer when it costs more.
_SHARE_OF_TIME = 0.02


class Stream:
    """Sends numbered messages from a thread of its own until the trace ends, and a last snapshot then."""

    def __init__(
        self,
        snapshot: Callable[[], TraceData],
        send: Callable[[dict[str, object]], None],
        on_end: Callable[[TraceData], None],
    ) -> None:
        self._snapshot = snapshot
        self._send = send
        self._on_end = on_end
        self._numbers = itertools.count()
        self._ending = threading.Event()
        # The kernel keeps the cell's request in a context variable.
        context = contextvars.copy_context()
        self._thread = threading.Thread(target=context.run, args=(self._run,), name="gradviz", daemon=True)
        self._thread.start()

    def end(self) -> None:
        """Have the last snapshot sent now, and wait for it."""
        self._ending.set()
        self._thread.join()

    def _run(self) -> None:
        with contained("the live view stopped; the trace goes on"):
            sent, snapshot_due = None, 0.0
            while True:
                began, used, ending = time.monotonic(), time.thread_time(), self._ending.is_set()
                trace = self._snapshot()
                if ending or trace.status != "running":
                    self._publish("snapshot", trace, trace=to_json_data(trace))
                    self._on_end(trace)
                    return
                changes = _changes(sent, trace)
                if changes.keys() & {"findings", "graph"} or began >= snapshot_due:
                    drawn = time.thread_time()
                    self._publish("snapshot", trace, trace=to_json_data(trace))
                    # A deep model's graph is megabytes, so it is repeated less often.
                    wait = (time.thread_time() - drawn) / _SHARE_OF_TIME
                    snapshot_due = began + max(wait, SECONDS_BETWEEN_SNAPSHOTS - LONGEST_PERIOD)
                else:
                    self._publish("progress", trace, changes=to_json_data(changes))
                sent = trace
                affordable = (time.thread_time() - used) / _SHARE_OF_TIME
                left = began + LONGEST_PERIOD - time.monotonic()
                self._ending.wait(max(min(affordable, left), SHORTEST_PAUSE))

    def _publish(self, kind: str, about: TraceData, **content: object) -> None:
        self._send({"gradviz": kind, "id": about.id, "seq": next(self._numbers), **content})


def _changes(old: TraceData | None, new: TraceData) -> dict[str, object]:
    before = asdict(old) if old else {}
    return {
        name: value
        for name, value in asdict(new).items()
        if before.get(name) is not value and before.get(name) != value
    }
