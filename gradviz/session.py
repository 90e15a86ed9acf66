"""One trace from start to finish: a tracer, the diagnosis that it feeds, and snapshots of both."""

import math
import sys
import time
import uuid
from collections.abc import Callable, Iterable, Mapping

from gradviz.capture import postmortem
from gradviz.capture.contents import survey
from gradviz.capture.replay import Step
from gradviz.capture.tracer import TORCH_VERSION, Tracer
from gradviz.diagnosis import Diagnosis, describe_fault
from gradviz.model import endings
from gradviz.model.errors import Stopped
from gradviz.model.facts import BackwardPass, Damage, Fact, FailedCall
from gradviz.model.findings import Finding
from gradviz.model.trace import Status, TraceData
from gradviz.source import places

_UNTRACED = (
    "Nothing was traced. Under %%gradtrace you would also see the lines that saved, "
    "wrote or cut each tensor, "
    "where a NaN was born, and the faults that raise nothing."
)


def explain(error: BaseException | None, namespace: dict[str, object]) -> TraceData:
    """What can be said of untraced code from its exception and the variables that it left."""
    diagnosis, fault = Diagnosis(), None
    try:
        postmortem.examine(error, namespace, diagnosis.observe)
    except Exception as raised:
        fault = describe_fault(raised)
    findings, ignored = diagnosis.findings()
    return TraceData(
        id=uuid.uuid4().hex,
        status="finished" if error is None else "failed",
        started=time.time(),
        torch_version=TORCH_VERSION,
        error=endings.describe(error),
        fault=fault,
        findings=findings,
        ignored=len(ignored),
        memory=diagnosis.memory(),
        blind_spots=(_UNTRACED, *diagnosis.blind_spots()),
        failed_rules=diagnosis.failed_rules(),
    )


class Session:
    def __init__(
        self,
        *,
        stop: bool = False,
        deep: bool = False,
        light: bool = False,
        ignore: Iterable[str] = (),
        cell: int | None = None,
        cell_id: str | None = None,
    ) -> None:
        if deep and light:
            raise ValueError("a trace is either light or deep, not both")
        self.id = uuid.uuid4().hex
        self.on_findings: Callable[[], None] | None = None
        self._diagnosis = Diagnosis(ignore, is_deep=deep)
        must_stop = self._reason_to_stop if stop else None
        first_alarm = self._first_alarm if deep else None
        self._tracer = Tracer(self._observe, self._diagnosis.needs, self._fail, must_stop, first_alarm, light)
        self._cell, self._cell_id = cell, cell_id
        self._status: Status = "running"
        self._started = time.time()
        self._seconds = 0.0
        self._resumed: float | None = None
        self._error: str | None = None
        self._fault: str | None = None
        self._announced = self._checked = 0
        self._stopped_for: dict[str, float] = {}
        self._findings: tuple[Finding, ...] = ()

    def start(self) -> None:
        self._status, self._error, self._resumed = "running", None, time.monotonic()
        if self._fault is None:
            try:
                self._tracer.start()
            except Exception as fault:
                self._fail(fault)

    def resume(self, *, cell: int | None, cell_id: str | None) -> None:
        """Traces on after `finish`, with all the evidence so far."""
        self._cell, self._cell_id = cell, cell_id
        if self._stopped_for:  # the cell may be run again, and must not get past the same error
            counts = {each.id: each.count for each in self._diagnosis.findings()[0]}
            self._stopped_for = {key: counts.get(key, 0) for key in self._stopped_for}
        self.start()

    def finish(self, error: BaseException | None) -> None:
        try:
            self._error = endings.describe(error)
            known = self._diagnosis.report.made
            self._tracer.finish(error)
            is_unexplained = isinstance(error, RuntimeError) and known == self._diagnosis.report.made
            if is_unexplained and self._tracer.is_resting and self._fault is None:
                postmortem.examine(error, {}, self._observe_afterwards, self._tracer.counts.steps)
        except Exception as fault:
            self._fail(fault)
        finally:
            self._seconds, self._resumed = self._elapsed(), None
            self._status = endings.status_after(error)

    def snapshot(self) -> TraceData:
        """The trace as it stands. Any thread may ask at any time."""
        self._tracer.catch_up()
        diagnosis, counts = self._diagnosis, self._tracer.counts
        findings, ignored = diagnosis.findings()
        if len(findings) != len(self._findings) or any(
            a is not b for a, b in zip(findings, self._findings, strict=True)
        ):
            self._findings = findings
        (graph, timelines), history = diagnosis.overview(), diagnosis.history()
        return TraceData(
            id=self.id,
            status=self._status,
            started=self._started,
            seconds=self._elapsed(),
            cell=self._cell,
            cell_id=self._cell_id,
            torch_version=TORCH_VERSION,
            steps=counts.steps,
            operations=counts.operations,
            unseen_backward_calls=counts.unseen_backward_calls,
            backward_calls=counts.backward_calls,
            error=self._error,
            fault=self._fault,
            findings=self._findings,
            ignored=len(ignored),
            memory=diagnosis.memory(),
            blind_spots=(*self._tracer.blind_spots, *diagnosis.blind_spots()),
            graph=graph,
            timelines=timelines,
            history=history,
            health=diagnosis.health(history),
            recording=step.summary if (step := self.recorded()) else None,
            setup=diagnosis.setup(),
            fingerprints=diagnosis.fingerprints(),
            failed_rules=diagnosis.failed_rules(),
        )

    def recorded(self) -> Step | None:
        return self._tracer.recorded

    @property
    def ignored(self) -> tuple[Finding, ...]:
        return self._diagnosis.findings()[1]

    def has_lost_parameters(self, variables: Mapping[str, object]) -> bool:
        """Whether some that it has seen are in none of these variables, as when a model is made anew."""
        held = set[int]().union(*(each.parameters for each in survey(variables, with_values=False).values()))
        return any(
            id(leaf.alive()) not in held for leaf in self._tracer.leaves if leaf.is_parameter and leaf.name
        )

    def _elapsed(self) -> float:
        resumed = self._resumed
        return self._seconds + (0.0 if resumed is None else time.monotonic() - resumed)

    def _observe(self, fact: Fact) -> None:
        self._diagnosis.observe(fact)
        if self._stopped_for and type(fact) is Damage:  # a count that rises is no revision
            self._checked = -1
        if self._announced != self._diagnosis.report.made:
            self._announced = self._diagnosis.report.made
            if self.on_findings is not None:
                self.on_findings()

    def _observe_afterwards(self, fact: Fact) -> None:
        """An error while a light trace rests is one in untraced code. All else it has looked for itself."""
        if isinstance(fact, BackwardPass | FailedCall):
            self._observe(fact)

    def _first_alarm(self) -> Finding | None:
        alarms = (each for each in self._diagnosis.findings()[0] if each.severity != "note")
        return min(alarms, key=lambda each: each.step, default=None)

    def _reason_to_stop(self) -> str | None:
        if self._checked == self._diagnosis.report.revision:
            return None
        self._checked = self._diagnosis.report.revision
        errors = [
            each
            for each in self._diagnosis.findings()[0]
            if each.severity == "error" and each.count > self._stopped_for.get(each.id, 0)
        ]
        self._stopped_for.update((each.id, math.inf) for each in errors)
        return f"{errors[0].title} ({places.describe(errors[0].culprit)})" if errors else None

    def _fail(self, fault: Exception) -> None:
        """Stops tracing for good. The user's code goes on."""
        self._tracer.halt()
        if self._fault is None and not isinstance(fault, Stopped):
            self._fault = describe_fault(fault)
            print(
                f"gradviz stopped tracing after a fault of its own; your code goes on. {self._fault}",
                file=sys.stderr,
            )
