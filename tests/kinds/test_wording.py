"""The text of each kind, as a user reads it."""

import pytest

from gradviz.kinds import KINDS
from tests.kinds.programs import EXAMPLES, case, findings_text, run


@pytest.mark.parametrize("name", [name for names in EXAMPLES.values() for name in names])
def test_text(name, tmp_path, snapshot):
    assert findings_text(run(case(name).code, tmp_path), tmp_path) == snapshot


def test_every_kind_has_an_example():
    assert set(EXAMPLES) == set(KINDS)
