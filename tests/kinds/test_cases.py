"""Every case gets exactly one finding, the right one; every healthy program none; and nothing changes.

The findings are the same, word for word, with every short path turned off.
"""

import re
from itertools import combinations

import pytest

from tests.capture.programs import without_short_paths
from tests.kinds.programs import assert_diagnosed, cases, run


def phrases(sentence):
    """Each run of four words, leaving the user's code out."""
    words = re.findall(r"\w+", re.sub("`.*?`", "", sentence).lower())
    return {" ".join(words[start : start + 4]) for start in range(len(words) - 3)}


def up_to_rounding(data):
    if isinstance(data, dict):
        return {key: up_to_rounding(item) for key, item in data.items()}
    if isinstance(data, list):
        return [up_to_rounding(item) for item in data]
    return pytest.approx(data, rel=1e-4) if isinstance(data, float) else data


@pytest.mark.parametrize("case", cases(), ids=lambda case: case.name)
def test_case(case, tmp_path):
    traced = run(case.code, tmp_path)
    assert_diagnosed(case, traced)
    assert traced.outcome == run(case.code, tmp_path, traced=False).outcome
    with without_short_paths():
        long_way = run(case.code, tmp_path).trace.to_dict()["findings"]
    assert long_way == up_to_rounding(traced.trace.to_dict()["findings"])
    for finding in traced.trace.findings:
        advice = [f"{fix.title} {fix.effect}" for fix in finding.fixes if not fix.edits]
        for one, other in combinations([*finding.notes, *finding.help, *advice], 2):
            assert not phrases(one) & phrases(other), "it says the same thing twice"
