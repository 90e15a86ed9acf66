"""Recognises what one rank shows because of another. The tracer itself sees no collective call."""

import re

from gradviz.model.findings import Finding

MAY_BE_RECEIVED = (
    "these values may have come from another rank; `gradviz report` on the folder of saved traces tells"
)
_LOST_PEER = re.compile(
    r"Connection (closed|reset) by peer|gloo/transport|NCCL communicator was aborted|remote process exited"
)


def lost_a_peer(error: str | None) -> bool:
    """Whether a rank failed only because another had gone."""
    return _LOST_PEER.search(error or "") is not None


def may_be_received(finding: Finding) -> bool:
    """Traces from before the field have only the note."""
    return finding.may_be_received is True or MAY_BE_RECEIVED in finding.notes


def is_a_lost_peer(finding: Finding) -> bool:
    """Traces from before the field have the error among the notes."""
    older = finding.notes if finding.kind == "autograd-error" else ()
    return any(map(lost_a_peer, [finding.unexplained_error] if finding.unexplained_error else older))
