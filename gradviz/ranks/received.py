"""Recognises what one rank shows because of another. The tracer itself sees no collective call."""

import re

from gradviz.kinds.nonfinite import arrivals
from gradviz.model.findings import Finding, PathStop

MAY_BE_RECEIVED = (
    "these values may have come from another rank; `gradviz report` on the folder of saved traces tells"
)
_NOT_FINITE = {"nan", "inf", "-inf"}
_LOST_PEER = re.compile(
    r"Connection (closed|reset) by peer|gloo/transport|NCCL communicator was aborted|remote process exited"
)


def lost_a_peer(error: str | None) -> bool:
    """Whether a rank failed only because another had gone."""
    return _LOST_PEER.search(error or "") is not None


def may_be_received(finding: Finding) -> bool:
    if finding.kind != "nonfinite" or not finding.path:
        return False
    birth = finding.path[0]
    return (
        _appeared_in_forward(finding)
        or _appeared_in_backward(birth)
        or _was_in_the_gradient(birth)
        or _was_gathered(birth)
    )


def _appeared_in_forward(finding: Finding) -> bool:
    """A collective call in the user's own code writes into a tensor that was finite, or still empty."""
    causes = (arrivals.WRITTEN_UNSEEN.cause, arrivals.UNINITIALISED.cause)
    return finding.phase == "input" and finding.title.endswith(causes)


def _appeared_in_backward(birth: PathStop) -> bool:
    """DDP reduces during backward: gradients turn bad, though no node was seen to make them so."""
    return birth.phase == "backward" and birth.nan is None


def _was_in_the_gradient(birth: PathStop) -> bool:
    """An all-reduce by hand comes later, so the optimizer is the first to be seen with them."""
    return birth.phase == "update" and any(
        operand.name == "the gradient" and operand.value.lower() in _NOT_FINITE for operand in birth.operands
    )


def _was_gathered(birth: PathStop) -> bool:
    """FSDP copies other ranks' shards out of a buffer that a collective call has filled."""
    files = [frame.file for frame in birth.place.library if frame.file != "torch/_ops.py"]
    return bool(files) and files[-1].startswith("torch/distributed/")
