"""Checks short programs whose line at fault ends in `# culprit`."""

import textwrap

from tests.kinds.programs import apply, run

IMPORTS = """
import torch
from torch import nn
from torch.distributions import Normal
from torch.nn import functional as F
"""


def source(*parts):
    return IMPORTS + "".join(textwrap.dedent(part) + "\n" for part in parts)


def quiet(code, folder):
    result = run(code, folder)
    assert result.error is None
    assert [finding.title for finding in result.alarms] == []
    return result.trace


def diagnosed(code, folder, kind, is_edited=None):
    """The one finding. If it `is_edited`, its first fix must leave a program that is quiet."""
    result = run(code, folder)
    assert [finding.kind for finding in result.alarms] == [kind], str(result.trace)
    (finding,) = result.alarms
    assert finding.culprit.source.endswith("# culprit"), str(result.trace)
    edits = [fix for fix in finding.fixes if fix.edits]
    assert is_edited in (None, bool(edits)), str(result.trace)
    if is_edited:
        quiet(apply(edits[0], code), folder)
    return finding
