"""The text of each kind, as a user reads it. Each example has a snapshot file of its own."""

import pytest
import torch
from syrupy.extensions.single_file import SingleFileSnapshotExtension, WriteMode

from gradviz.kinds import KINDS
from tests.kinds.programs import case, declared, findings_text, run

# Their texts name a function inside torch, which later releases have moved.
UP_TO_TORCH_2_13 = (
    "policy_backbone_cache_checkpoint",
    "pruned_linear_backward_transposed",
    "surrogate_lambda_sees_last_block",
)


class TextFile(SingleFileSnapshotExtension):
    file_extension = "txt"
    _write_mode = WriteMode.TEXT


@pytest.mark.parametrize("name", [name for kind in KINDS for name in declared(kind).EXAMPLES])
def test_text(name, tmp_path, snapshot):
    if name in UP_TO_TORCH_2_13 and torch.__version__ >= "2.14":
        pytest.skip("the snapshot is of an older torch")
    result = run(case(name).code, tmp_path, **case(name).options)
    assert findings_text(result, tmp_path) == snapshot.use_extension(TextFile)


@pytest.mark.parametrize("kind", sorted(KINDS.keys() - {"ranks-differ"}))
def test_every_kind_of_one_process_has_an_example(kind):
    assert {case(name).expect["kind"] for name in declared(kind).EXAMPLES} == {kind}
