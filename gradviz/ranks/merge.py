"""Makes one trace of the traces of a job's ranks: one finding per root cause, wherever it showed."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import PurePath

from msgspec.structs import replace

from gradviz.analysis import words
from gradviz.model.findings import WORST_FIRST, Finding
from gradviz.model.health import Replica
from gradviz.model.history import History
from gradviz.model.trace import Status, TraceData
from gradviz.ranks import replicas
from gradviz.ranks.received import MAY_BE_RECEIVED, is_a_lost_peer, lost_a_peer, may_be_received

_NO_BIRTH = "no rank that left a trace saw these values being born, so the rank that made them is unknown"
_WORST_STATUS_FIRST: tuple[Status, ...] = ("failed", "interrupted", "running", "finished")
_MAX_RUNS = 12


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 3" or "ranks 0-2, 5"."""
    ordered = sorted(ranks)
    runs = words.stretches(ordered)
    shown = map(words.stretch, runs[:_MAX_RUNS])
    more = sum(map(len, runs[_MAX_RUNS:]))
    return f"rank{'s' * (len(ordered) > 1)} {', '.join(shown)}{f' and {more:,} more' if more else ''}"


@dataclass
class _Cause:
    """`finding` is from the rank that had it first; `order` is (step, place in its list, rank)."""

    finding: Finding
    order: tuple[int, int, int]
    steps: dict[int, int] = field(default_factory=dict)
    received_by: set[int] = field(default_factory=set)


class Merge:
    def __init__(self, world_size: int) -> None:
        self.ranks: dict[int, TraceData] = {}
        self._world_size = world_size
        self._causes: dict[Hashable, _Cause] = {}
        self._overview: tuple[tuple[bool, bool, int], TraceData] | None = None

    @property
    def last_start(self) -> float:
        return max(trace.started for trace in self.ranks.values())

    def add(self, rank: int, trace: TraceData) -> None:
        self.ranks[rank] = replace(
            trace,
            findings=(),
            recording=None,
            fingerprints=None,
            setup=None,
            graph=None,
            timelines=(),
            history=History(),
            memory=None,
        )
        preference = (not trace.operations, not (trace.memory and trace.memory.ran_out), rank)
        if self._overview is None or preference < self._overview[0]:
            self._overview = preference, trace
        alike: Counter[Hashable] = Counter()
        for position, finding in enumerate(trace.findings):
            if is_a_lost_peer(finding):
                continue
            identity, order = _identity(finding), (finding.step, position, rank)
            alike[identity] += 1
            cause = self._causes.setdefault((identity, alike[identity]), _Cause(finding, order))
            cause.steps[rank] = finding.step
            if order < cause.order:
                cause.finding, cause.order = finding, order

    def result(self) -> TraceData:
        assert self._overview is not None
        (*_, shown), overview = self._overview
        traces = self.ranks.values()
        missing = tuple(rank for rank in range(self._world_size) if rank not in self.ranks)
        causes = sorted(self._root_causes(), key=lambda c: (WORST_FIRST.index(c.finding.severity), c.order))
        findings = [self._finding(cause, number) for number, cause in enumerate(causes, 1)]
        return replace(
            overview,
            id=f"{overview.id}-merged",
            status=min((trace.status for trace in traces), key=_WORST_STATUS_FIRST.index),
            started=min(trace.started for trace in traces),
            seconds=max(trace.seconds for trace in traces),
            steps=max(trace.steps for trace in traces),
            operations=sum(trace.operations for trace in traces),
            backward_calls=sum(trace.backward_calls for trace in traces),
            unseen_backward_calls=sum(trace.unseen_backward_calls for trace in traces),
            error=self._earliest(lambda trace: trace.error),
            fault=self._earliest(lambda trace: trace.fault),
            findings=tuple(replicas.judge(findings, self._replicas())),
            ignored=max(trace.ignored for trace in traces),
            blind_spots=self._blind_spots(missing, shown),
            rank=None,
            missing_ranks=missing,
            failed_rules=tuple({each.kind: each for trace in traces for each in trace.failed_rules}.values()),
        )

    def _replicas(self) -> dict[int, Replica]:
        return {rank: trace.health.replica for rank, trace in self.ranks.items() if trace.health.replica}

    def _root_causes(self) -> list[_Cause]:
        causes = self._causes.values()
        roots = [cause for cause in causes if not may_be_received(cause.finding)]
        doubtful = [cause for cause in causes if may_be_received(cause.finding)]
        # What no rank sent explains what comes later. Within a step, bad input comes before the gradients.
        for _, alike in groupby(sorted(doubtful, key=_moment), key=_moment):
            roots += _unexplained([*alike], roots)
        return roots

    def _finding(self, cause: _Cause, number: int) -> Finding:
        finding, rank = cause.finding, cause.order[2]
        # A rank that makes the same NaN only later has received this one first.
        received_by = sorted(r for r in cause.received_by if cause.steps.get(r) != finding.step)
        if len(cause.steps) == self._world_size > 1:
            where = f"on every rank; the evidence is that of rank {rank}"
        elif len(cause.steps) > 1:
            where = f"on {name_ranks(cause.steps)}; the evidence is that of rank {rank}"
        else:
            where = f"on rank {rank}"
        notes = [f"this happened {where}"]
        if received_by:
            notes.append(
                f"{name_ranks(received_by)} only received these values, as the ranks exchanged tensors"
            )
        has_own_cause = finding.phase == "input" and len(self.ranks) == self._world_size
        if may_be_received(finding) and self._world_size > 1 and not has_own_cause:
            notes.append(_NO_BIRTH)
        notes += [note for note in finding.notes if note != MAY_BE_RECEIVED]
        return replace(
            finding,
            id=f"{finding.kind}-{number}",
            notes=tuple(notes),
            rank=rank,
            ranks=tuple(sorted(cause.steps)),
            received_by=tuple(received_by),
        )

    def _earliest(self, text_of: Callable[[TraceData], str | None]) -> str | None:
        """Clocks differ between machines, so the loss of a peer comes last whatever they say."""
        ended = [
            (lost_a_peer(text), trace.started + trace.seconds, f"rank {rank}: {text}")
            for rank, trace in self.ranks.items()
            if (text := text_of(trace))
        ]
        return min(ended)[-1] if ended else None

    def _blind_spots(self, missing: tuple[int, ...], shown: int) -> tuple[str, ...]:
        spots = [f"There is no trace of {name_ranks(missing)}."] if missing else []
        if unfinished := [rank for rank, trace in self.ranks.items() if trace.status == "running"]:
            spots.append(f"The end of {name_ranks(unfinished)} was not saved: still running, or killed.")
        if bereft := [rank for rank, trace in self.ranks.items() if lost_a_peer(trace.error)]:
            spots.append(f"The run of {name_ranks(bereft)} ended when the connection to another rank failed.")
        where: defaultdict[str, list[int]] = defaultdict(list)
        for rank, trace in sorted(self.ranks.items()):
            for spot in trace.blind_spots:
                where[spot].append(rank)
        for spot, ranks in where.items():
            spots.append(spot if len(ranks) == len(self.ranks) else f"On {name_ranks(ranks)}: {spot}")
        spots += replicas.blind_spots(self._replicas(), {trace.steps for trace in self.ranks.values()})
        if len(self.ranks) > 1:
            spots.append(f"The plots and the graph of an ordinary step show rank {shown} only.")
        return tuple(spots)


def _moment(cause: _Cause) -> tuple[int, bool]:
    return cause.order[0], cause.finding.phase != "input"


def _unexplained(doubtful: list[_Cause], roots: list[_Cause]) -> list[_Cause]:
    """Folds each NaN that may have been received into the latest one that another rank had made by then."""
    makers = [c for c in roots if c.finding.kind == "nonfinite" and c.finding.severity == "error"]
    left = []
    for cause in doubtful:
        steps = {}
        for rank, step in cause.steps.items():
            if earlier := [maker for maker in makers if maker.order[0] <= step]:
                max(earlier, key=lambda maker: maker.order[0]).received_by.add(rank)
            else:
                steps[rank] = step
        if steps:
            left.append(_Cause(cause.finding, cause.order, steps))
    return left


def _identity(finding: Finding) -> Hashable:
    """Not the title, which holds a rank's own values, nor the folder, which may differ between machines."""
    place = finding.culprit
    file = PurePath(place.file or "").name
    return (
        (finding.kind, finding.severity, finding.phase, may_be_received(finding)),
        (file, place.cell, place.line, place.column, place.source),
    )
