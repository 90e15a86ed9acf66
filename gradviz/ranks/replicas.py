"""Compares the checksums that the ranks took of their parameters."""

import math
from collections.abc import Mapping, Set

from msgspec.structs import replace

from gradviz.model.findings import Finding
from gradviz.model.health import Replica
from gradviz.source import comments

KIND = "ranks-differ"
TOLERANCE = 1e-6


def judge(findings: list[Finding], replicas: Mapping[int, Replica]) -> list[Finding]:
    """The findings, with a rank's note of a bypass made a warning or withdrawn, if checksums can tell."""
    by_rank = {
        rank: dict(zip(each.steps, each.checksums, strict=False)) for rank, each in sorted(replicas.items())
    }
    if not (steps := _common_steps(replicas)):
        return findings
    others = [each for each in findings if each.kind != KIND]
    # A reduction that waits for an unused parameter has left the gradients unaveraged.
    is_explained = any(each.kind == "unused-parameter" and each.severity == "error" for each in others)
    if is_explained or _outsider(by_rank, steps[-1]) is None:
        return others
    step = next(step for step in steps if _outsider(by_rank, step) is not None)
    first, other = min(by_rank), _outsider(by_rank, step) or 0
    seen = next((each for each in findings if each.kind == KIND), None) or _unexplained(replicas[first])
    if comments.ignores(seen.culprit.source, KIND):
        return others
    sums = " and ".join(f"{by_rank[rank][step]:.7g} on rank {rank}" for rank in (first, other))
    warning = replace(
        seen,
        severity="warning",
        title=f"the ranks' parameters drift apart: {seen.title}",
        step=step,
        notes=(f"after step {step}, a checksum of them is {sums}", *seen.notes),
    )
    errors = sum(each.severity == "error" for each in others)
    return [*others[:errors], warning, *others[errors:]]


def blind_spots(replicas: Mapping[int, Replica], lengths: Set[int]) -> list[str]:
    """`lengths` are the numbers of steps that the ranks took."""
    if not (steps := _common_steps(replicas)) or steps[-1] >= max(lengths) - 1:
        return []
    uneven = f", and they took from {min(lengths):,} to {max(lengths):,} steps" * (len(lengths) > 1)
    return [f"The ranks' parameters were last compared after step {steps[-1]:,}{uneven}."]


def _common_steps(replicas: Mapping[int, Replica]) -> list[int]:
    each_rank = [set(each.steps) for each in replicas.values()]
    return sorted(set.intersection(*each_rank)) if len(each_rank) > 1 else []


def _outsider(by_rank: dict[int, dict[int, float]], step: int) -> int | None:
    usual = by_rank[min(by_rank)][step]
    apart = (
        r
        for r, sums in by_rank.items()
        if not math.isclose(sums[step], usual, rel_tol=TOLERANCE, abs_tol=TOLERANCE)
    )
    return next(apart, None)


def _unexplained(replica: Replica) -> Finding:
    return Finding(
        id=KIND,
        kind=KIND,
        severity="warning",
        title="this step does not do the same on each",
        culprit=replica.place,
        label="leaves them different",
        names=replica.names,
        help=("look for a last pass under `no_sync()`, or a rate, clipping or skip that differs by rank",),
    )
