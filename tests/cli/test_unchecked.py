"""What gradviz could not check weighs as much as a finding, at every entry point."""

import json

import pytest

import gradviz
from gradviz.model import storage
from tests.cli import commands
from tests.render.samples import GAPS, finding, trace, with_gap

HEALTHY = "import torch\ntorch.ones(1, requires_grad=True).sum().backward()\n"
gaps = pytest.mark.parametrize(("gap", "said"), GAPS, ids=["fault", "rule", "unseen"])


@gaps
def test_a_strict_run_fails_and_says_why(gap, said, tmp_path):
    (tmp_path / "train.py").write_text(HEALTHY + with_gap(gap))
    done = commands.gradviz("run", "--strict", "train.py", cwd=tmp_path)
    assert done.returncode == 3
    assert said in done.stderr
    assert done.stderr.endswith("gradviz: --strict fails a run that was not checked in full\n")


@gaps
def test_a_test_fails_and_says_why(gap, said, tmp_path):
    (tmp_path / "test_it.py").write_text(f"{with_gap(gap)}\ndef test_it():\n    pass\n")
    done = commands.python("-m", "pytest", "--gradviz", cwd=tmp_path)
    assert "1 failed" in done.stdout
    assert said in done.stdout


@gaps
@pytest.mark.parametrize("findings", [(), (finding(severity="note"),)], ids=["alone", "with a note"])
def test_no_form_of_a_saved_trace_is_an_all_clear(gap, said, findings, command, tmp_path):
    (tmp_path / "t").write_text(json.dumps(storage.to_json_data(trace(*findings)) | gap))
    for arguments in (["report"], ["report", "--format", "html"], *([] if findings else [["fix"]])):
        status, out, _ = command(*arguments, "t")
        assert (status, said in out, "no problems" in out) == (0, True, False)
    assert any(words in repr(gradviz.load(tmp_path / "t")) for words in ("not checked", "stopped early"))
