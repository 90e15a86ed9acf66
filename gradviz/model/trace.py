"""The serialised trace: the only thing that views draw from."""

import time
import uuid
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from gradviz.model.comparison import ComparisonData
from gradviz.model.findings import Finding, Timeline
from gradviz.model.fingerprints import Fingerprints
from gradviz.model.graph import Graph
from gradviz.model.health import Health
from gradviz.model.history import History
from gradviz.model.memory import Memory
from gradviz.model.recording import RecordingSummary
from gradviz.model.setup import Setup

FORMAT = 1

Status = Literal["running", "finished", "failed", "interrupted"]


class FailedRule(Struct, frozen=True, kw_only=True):
    """A rule that raised, and was switched off for the rest of the trace."""

    kind: str
    fault: str


class TraceData(Struct, frozen=True, kw_only=True):
    """Everything known about one trace.

    `status` is that of the user's code, and `error` the exception that ended it. `fault` is set
    when gradviz itself failed and stopped tracing. `graph` and `timelines` show an ordinary step.
    `started` is in seconds since the epoch. `program` is the file or module that `gradviz run` ran.
    One process of a `job` has a `rank` among `world_size`; their merge has no rank of its own.
    `attempt` counts the job's restarts.
    `unseen_backward_calls` ran while the trace did, but out of its sight, as on another thread.
    A deep trace that has ended sums up its `recording`. One with a `comparison` holds nothing else.
    """

    format: int = FORMAT
    id: str
    status: Status
    started: float = 0.0
    seconds: float = 0.0
    cell: int | None = None
    cell_id: str | None = None
    torch_version: str | None = None
    steps: int = 0
    operations: int = 0
    backward_calls: int = 0
    error: str | None = None
    fault: str | None = None
    findings: tuple[Finding, ...] = ()
    ignored: int = 0
    blind_spots: tuple[str, ...] = ()
    graph: Graph | None = None
    timelines: tuple[Timeline, ...] = ()
    history: History = History()
    program: str | None = None
    job: str | None = None
    rank: int | None = None
    world_size: int | None = None
    attempt: int = 0
    missing_ranks: tuple[int, ...] = ()
    unseen_backward_calls: int = 0
    failed_rules: tuple[FailedRule, ...] = ()
    health: Health = Health()
    recording: RecordingSummary | None = None
    memory: Memory | None = None
    setup: Setup | None = None
    fingerprints: Fingerprints | None = None
    comparison: ComparisonData | None = None


def for_views(trace: TraceData) -> TraceData:
    """Without the fingerprints, which are large and which no view draws."""
    return trace if trace.fingerprints is None else replace(trace, fingerprints=None)


def carrying(comparison: ComparisonData) -> TraceData:
    """A comparison in the form that outputs, widgets and pages take."""
    return TraceData(id=uuid.uuid4().hex, status="finished", started=time.time(), comparison=comparison)
