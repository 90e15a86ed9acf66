"""Which rank of which job this process is."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass

from msgspec.structs import replace

from gradviz.model.findings import Finding
from gradviz.model.trace import TraceData
from gradviz.ranks.received import MAY_BE_RECEIVED, may_be_received

JOB_OF_ONE = {
    "RANK": "0",
    "LOCAL_RANK": "0",
    "WORLD_SIZE": "1",
    "LOCAL_WORLD_SIZE": "1",
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "0",  # any free one, since no other rank has to find it
}
"""The variables with which a program that was written for torchrun runs by itself."""


@dataclass(frozen=True)
class Process:
    rank: int
    world_size: int
    job: str | None = None
    attempt: int = 0

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> "Process | None":
        """From the variables that torchrun sets, which are there long before a process group is."""
        try:
            rank, world_size = int(environment["RANK"]), int(environment["WORLD_SIZE"])
        except (KeyError, ValueError):
            return None
        restarts = environment.get("TORCHELASTIC_RESTART_COUNT", "")
        job, attempt = environment.get("TORCHELASTIC_RUN_ID"), int(restarts) if restarts.isdecimal() else 0
        return cls(rank, world_size, job, attempt) if 0 <= rank < world_size else None

    def stamp(self, trace: TraceData) -> TraceData:
        findings = tuple(map(self._stamp_finding, trace.findings))
        return replace(trace, findings=findings, **asdict(self))

    def _stamp_finding(self, finding: Finding) -> Finding:
        doubt = (MAY_BE_RECEIVED,) if self.world_size > 1 and may_be_received(finding) else ()
        return replace(finding, rank=self.rank, notes=(*doubt, *finding.notes))
