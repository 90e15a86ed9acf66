import re
from pathlib import Path
from statistics import fmean

import pytest

from gradviz.verify import judge
from gradviz.verify.edits import apply_edits

FOUNDING = Path(__file__).parents[1] / "cases/founding"
# `speech_ctc_loud` has badly scaled data, which no edit cures.
CURABLE = sorted(path.name.split(".")[0] for path in FOUNDING.glob("*.fixed.py") if "loud" not in path.name)


@pytest.mark.parametrize("name", CURABLE)
def test_the_first_fix_is_resolved_and_the_loss_falls_or_follows_the_healthy_twin(observe, name):
    code = re.sub(r"  # @.*", "", (FOUNDING / f"{name}.py").read_text())
    broken = observe(code)
    fix = next(fix for fix in broken.snapshot().findings[0].fixes if fix.edits)
    before, after = broken.replay(), observe(apply_edits(code, fix.edits)).replay()
    result = judge.compare(before.findings[0], fix, before, after)
    assert result.outcome == "resolved", result.reason

    twin = observe((FOUNDING / f"{name}.fixed.py").read_text()).replay()
    third = max(len(after.losses) // 3, 1)
    falls = fmean(after.losses[-third:]) < fmean(after.losses[:third])
    assert falls or after.losses == pytest.approx(twin.losses, rel=0.01)
    assert set(after.moved) == set(twin.moved) != set()
