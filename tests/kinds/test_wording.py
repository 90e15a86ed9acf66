"""The text of each kind, as a user reads it. Each example has a snapshot file of its own."""

import pytest
from syrupy.extensions.single_file import SingleFileSnapshotExtension, WriteMode

from gradviz.kinds import KINDS
from tests.kinds.programs import case, declared, findings_text, run


class TextFile(SingleFileSnapshotExtension):
    file_extension = "txt"
    _write_mode = WriteMode.TEXT


@pytest.mark.parametrize("name", [name for kind in KINDS for name in declared(kind).EXAMPLES])
def test_text(name, tmp_path, snapshot):
    assert findings_text(run(case(name).code, tmp_path), tmp_path) == snapshot.use_extension(TextFile)


@pytest.mark.parametrize("kind", sorted(KINDS.keys() - {"ranks-differ"}))
def test_every_kind_of_one_process_has_an_example(kind):
    assert {case(name).expect["kind"] for name in declared(kind).EXAMPLES} == {kind}
