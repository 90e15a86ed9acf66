"""How a command ends."""

from gradviz.model.trace import TraceData
from gradviz.render.summary import unchecked

NOT_FIXED = 1
BAD_INPUT = 2
FINDINGS = 3
# What a shell reports for death by SIGINT and by SIGPIPE.
INTERRUPTED = 130
BROKEN_PIPE = 141


class CommandError(Exception):
    """Something that the user can put right. It is shown as one line, and the status is BAD_INPUT."""


def is_failing(trace: TraceData) -> bool:
    """Whether there is an error or a warning, or something unchecked that may hide one."""
    return bool(unchecked(trace)) or any(finding.severity != "note" for finding in trace.findings)
