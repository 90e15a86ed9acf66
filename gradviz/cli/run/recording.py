"""The trace of a whole program."""

import os
import time
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from gradviz.imports import AfterImport
from gradviz.model.trace import TraceData
from gradviz.opening import AnySession, ended, open_session
from gradviz.ranks.process import Process

if TYPE_CHECKING:
    from gradviz.capture.replay import Step


class Recording:
    """Begins when the program imports torch, so that what it sets before, such as OMP_NUM_THREADS, counts."""

    def __init__(
        self,
        program: str,
        process: Process | None,
        *,
        stop: bool,
        light: bool,
        deep: bool,
        ignore: tuple[str, ...],
    ) -> None:
        self.on_findings: Callable[[], None] = lambda: None
        self._program, self._process = program, process
        self._stop, self._light, self._deep, self._ignore = stop, light, deep, ignore
        self._pid = os.getpid()
        self._session: AnySession | None = None
        self._torch = AfterImport("torch", self._begin)
        self._untraced = TraceData(id=uuid.uuid4().hex, status="running", started=time.time())

    def start(self) -> None:
        self._torch.watch()

    def note_survived(self, error: BaseException) -> None:
        """Diagnoses an exception after which the program goes on, as a notebook can."""
        if self._session is not None:
            self._session.finish(error)
            self._session.resume(cell=None, cell_id=None)

    def finish(self, error: BaseException | None) -> None:
        self._torch.cancel()
        if self._session is not None:
            self._session.finish(error)
            return
        self._untraced = replace(
            ended(self._untraced, error), blind_spots=("The program did not import torch.",)
        )

    def snapshot(self) -> TraceData:
        trace = self._untraced if self._session is None else self._session.snapshot()
        trace = replace(trace, program=self._program)
        return self._process.stamp(trace) if self._process else trace

    def recorded(self) -> "Step | None":
        return None if self._session is None else self._session.recorded()

    @property
    def is_in_forked_child(self) -> bool:
        return os.getpid() != self._pid

    def _begin(self) -> None:
        if self.is_in_forked_child:
            return
        session = open_session(stop=self._stop, light=self._light, deep=self._deep, ignore=self._ignore)
        session.on_findings = self.on_findings
        self._session = session
        session.start()
