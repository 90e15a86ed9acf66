"""Every case gets exactly one finding, the right one; every healthy program none; and nothing changes."""

import re
from itertools import combinations

import pytest

from tests.kinds.programs import assert_diagnosed, cases, run


def phrases(sentence):
    """Each run of four words, leaving the user's code out."""
    words = re.findall(r"\w+", re.sub("`.*?`", "", sentence).lower())
    return {" ".join(words[start : start + 4]) for start in range(len(words) - 3)}


@pytest.mark.parametrize("case", cases(), ids=lambda case: case.name)
def test_case(case, tmp_path):
    traced = run(case.code, tmp_path)
    assert_diagnosed(case, traced)
    assert traced.outcome == run(case.code, tmp_path, traced=False).outcome
    for finding in traced.trace.findings:
        advice = [f"{fix.title} {fix.effect}" for fix in finding.fixes if not fix.edits]
        for one, other in combinations([*finding.notes, *finding.help, *advice], 2):
            assert not phrases(one) & phrases(other), "it says the same thing twice"
