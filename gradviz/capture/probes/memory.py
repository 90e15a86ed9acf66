"""Has the memory counted: at the first pass from each line, and when torch runs out of it."""

import re
import sys
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from itertools import takewhile
from traceback import walk_stack, walk_tb
from types import FrameType

from torch import Tensor
from torch.optim import Optimizer

from gradviz.capture.clock import Clock
from gradviz.capture.measure import layout
from gradviz.capture.measure.failures import is_out_of_memory
from gradviz.capture.measure.readings import Readings
from gradviz.capture.outlet import Outlet
from gradviz.capture.probes.census import Tallier
from gradviz.capture.record import CallLog, Codes, Modules, Values
from gradviz.capture.record.code import Role
from gradviz.model.census import Census, Exhaustion, Stage
from gradviz.model.records import ModuleRecord, OptimizerRecord, Site

MAX_COUNTS = 8
"""Of passes, and of updates. Programs with more lines that train repeat themselves."""

_REQUEST = re.compile(r"ried to allocate ([\d.]+) (bytes|[KMGT]i?B)")
_GPU = re.compile(r"^(?:CUDA|HIP) out of memory.*?GPU (\d+)")


def exhaustion_behind(error: BaseException | None) -> BaseException | None:
    """The error itself, or the one that it was raised from, if that is a failed allocation."""
    return next(filter(is_out_of_memory, (error, error and error.__cause__)), None)


@dataclass(eq=False)
class MemoryWatch:
    """A failure is counted at once, since unwinding frees memory, and reported only if it ends the trace."""

    _clock: Clock
    _outlet: Outlet
    _codes: Codes
    _values: Values
    _modules: Modules
    _log: CallLog
    _readings: Readings
    _tallier: Tallier

    def __post_init__(self) -> None:
        self._passes = self._updates = 0
        self._failure: tuple[Hashable, Exhaustion] | None = None
        self._failed_at = -1

    def before_first_pass(self, outputs: list[Tensor]) -> None:
        self._passes += 1
        if self._passes <= MAX_COUNTS:
            self._outlet.report(self._tallier.whole(outputs))

    def after_first_pass(self) -> None:
        if self._passes <= MAX_COUNTS:
            self._outlet.report(self._tallier.lasting(()))

    def after_first_update(self, optimizer: Optimizer) -> None:
        self._updates += 1
        if self._updates <= MAX_COUNTS:
            self._outlet.report(self._tallier.lasting([optimizer]))

    def note_failure(
        self,
        error: BaseException,
        stage: Stage,
        operands: list[Tensor],
        module: ModuleRecord | None = None,
        optimizer: OptimizerRecord | None = None,
    ) -> None:
        """Call it where the error was raised. One from an optimizer's closure comes by twice."""
        known = self._known(error) if stage == "update" and self._failed_at == self._values.made else None
        if known is None or known.stage == "update":
            users = list(self._codes.user_frames())
            stack = (frame for frame, _ in walk_stack(sys._getframe()))
            live = takewhile(lambda frame: bool(users) and frame is not users[-1], stack)
            failure = self._examine(error, stage, operands, live)
            failure.module, failure.optimizer = module, optimizer
            self._failure, self._failed_at = (self._identity(error), failure), self._values.made

    def take_failure(self, error: BaseException, site: Site) -> Exhaustion:
        """One that was raised out of sight is counted now, while its frames still hold their variables."""
        failure = self._known(error) or self._examine(error, _stage_at(site), [], ())
        self._failure, failure.site = None, site
        if site.passes_through("Module._apply"):
            failure.stage = "moving"
        return failure

    def finish(self) -> None:
        """Code with no backward may still have built a graph that is worth weighing."""
        if not self._passes and self._values.with_graphs():
            self._outlet.report(self._tallier.whole([]))

    def _known(self, error: BaseException) -> Exhaustion | None:
        return self._failure[1] if self._failure and self._failure[0] == self._identity(error) else None

    def _identity(self, error: BaseException) -> Hashable:
        """Holding an error would keep its tensors alive. Its id may be used again, so its line is added."""
        passed = [
            (frame.f_code, line)
            for frame, line in walk_tb(error.__traceback__)
            if self._codes.is_users(frame)
        ]
        running = ((frame.f_code, frame.f_lineno) for frame in self._codes.user_frames())
        return id(error), passed[-1] if passed else next(running, None)

    def _examine(
        self, error: BaseException, stage: Stage, operands: list[Tensor], live: Iterable[FrameType]
    ) -> Exhaustion:
        self._readings.settle(singly=True)
        frames = [*live, *(frame for frame, _ in walk_tb(error.__traceback__))]
        theirs = [each for each in frames if self._codes.role_of(each) in (Role.LIBRARY, Role.MODULE_CALL)]
        census = self._tallier.whole(operands, theirs, error)
        message = str(error)
        return Exhaustion(
            site=Site(),
            stage=stage,
            census=census,
            device=_device(message, operands, census),
            requested=_requested(message),
            shapes=tuple(map(layout.shape_of, operands[:4])),
            calls=self._log.recent.copy(),
            modules=[record for _, record in self._modules.alive()],
        )


def _stage_at(site: Site) -> Stage:
    if site.passes_through("_engine_run_backward"):
        return "backward"
    return "update" if site.passes_through("Optimizer.profile_hook_step.<locals>.wrapper") else "forward"


def _requested(message: str) -> int | None:
    found = _REQUEST.search(message)
    return round(float(found[1]) * 1024 ** "bKMGT".index(found[2][0])) if found else None


def _device(message: str, operands: list[Tensor], census: Census) -> str | None:
    """The one that torch names, or that the call worked on, or else the fullest."""
    if "CPUAllocator" in message:
        return "cpu"
    if gpu := _GPU.search(message):
        return f"cuda:{gpu[1]}"
    totals = Counter[str]()
    for stored in census.stored:
        totals[stored.device] += stored.bytes
    devices = [*(str(each.device) for each in operands), *(device for device, _ in totals.most_common())]
    return next((device for device in devices if device != "cpu"), None)
