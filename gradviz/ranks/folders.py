"""The folder in which a job's ranks save their traces."""

import os
from pathlib import Path

from msgspec.structs import replace

from gradviz.model import storage
from gradviz.model.storage import TraceFileError
from gradviz.model.trace import TraceData
from gradviz.ranks.merge import Merge
from gradviz.ranks.process import Process
from gradviz.render.summary import counted

MAX_RANKS = 2**20
_MAX_NAMED = 8

_Attempt = tuple[str | None, int, int]
"""The job, how often it had been restarted, and its number of ranks."""


def destination(given: str | Path, process: Process | None) -> Path:
    """The file for this process, given the path that every process was given."""
    path = Path(given)
    if process is not None:
        attempt = f".attempt-{process.attempt}" if process.attempt else ""
        return path / f"rank-{process.rank}{attempt}.gradtrace"
    # A folder that cannot be examined is reported when saving fails.
    is_folder = str(given).endswith(("/", os.sep)) or os.path.isdir(path)  # noqa: PTH112
    return path / "rank-0.gradtrace" if is_folder else path


def load_file_or_folder(path: Path) -> TraceData:
    return load_folder(path) if path.is_dir() else storage.load(path)


def load_folder(folder: Path) -> TraceData:
    """Merges the job that started last, in its first attempt that failed.

    Files are read one at a time, so memory stays small.
    """
    jobs: dict[_Attempt, Merge] = {}
    problems = []
    for path in sorted(folder.glob("*.gradtrace")):
        try:
            trace = _load_rank(path)
        except (TraceFileError, OSError) as error:
            problems.append(str(error))
            continue
        if trace.rank is None or trace.world_size is None:
            problems.append(f"{path} is not the trace of a rank")
            continue
        job = jobs.setdefault((trace.job, trace.attempt, trace.world_size), Merge(trace.world_size))
        if trace.rank in job.ranks:
            raise TraceFileError(f"cannot load {folder}: {path.name} is a second trace of rank {trace.rank}")
        job.add(trace.rank, trace)
    if not jobs:
        raise TraceFileError(
            problems[0] if problems else f"cannot load {folder}: it holds no file that ends in .gradtrace"
        )
    attempts = _attempts_of_latest(jobs)
    left_out = [f"Left out: {problem}." for problem in problems[:_MAX_NAMED]]
    if len(problems) > _MAX_NAMED:
        left_out.append(f"Left out: {counted(len(problems) - _MAX_NAMED, 'more file')}.")
    if earlier := sum(len(job.ranks) for job in jobs.values() if job not in attempts):
        left_out.append(f"Left out: {counted(earlier, 'trace')} from an earlier job in the same folder.")
    results = [each.result() for each in attempts]
    merged = next((each for each in results if each.status == "failed"), results[-1])
    if len(results) > 1:
        others = ", ".join(f"{each.attempt} ({each.status})" for each in results if each is not merged)
        left_out.append(
            f"The job was restarted, and this is attempt {merged.attempt}. Left out: attempt {others}."
        )
    return replace(merged, blind_spots=(*left_out, *merged.blind_spots))


def _attempts_of_latest(jobs: dict[_Attempt, Merge]) -> list[Merge]:
    """The oldest first. Jobs often share an id, but one's attempts count up as time goes on."""
    found: list[tuple[_Attempt, Merge]] = []
    for key, job in sorted(jobs.items(), key=lambda pair: (pair[1].last_start, pair[0][1]), reverse=True):
        if found and (key[0] != found[-1][0][0] or key[1] >= found[-1][0][1]):
            break
        found.append((key, job))
    return [job for _, job in reversed(found)]


def _load_rank(path: Path) -> TraceData:
    trace = storage.load(path)
    if trace.rank is None and path.stem == "rank-0":
        return Process(0, 1).stamp(trace)
    if trace.rank is not None and not 0 <= trace.rank < (trace.world_size or 0) <= MAX_RANKS:
        raise TraceFileError(f"cannot load {path}: there is no rank {trace.rank} of {trace.world_size}")
    return trace
