import json
import os
import runpy
from contextlib import suppress

import pytest

import gradviz
from gradviz.model import storage
from gradviz.ranks.process import Process
from tests.cli import commands
from tests.cli.commands import OVERWRITE, notebook_of

FIXED = OVERWRITE.replace("hidden += 1", "hidden = hidden + 1")
ACCENTED = "# größe\nif True:\n" + "".join(
    f"\t{line}\n" for line in OVERWRITE.replace("weight", "maß").splitlines()
)


def annotated(encoding, comment):
    """Every line ends in this comment. Most hold two spellings of one character."""
    return f"# coding: {encoding}\n".encode() + OVERWRITE.encode().replace(b"\n", b"  # " + comment + b"\n")


@pytest.fixture
def traced(tmp_path):
    def write_and_trace(content, name="my train.py"):
        script = tmp_path / name
        script.parent.mkdir(exist_ok=True)
        script.write_bytes(content)
        with suppress(RuntimeError), gradviz.trace() as trace:
            runpy.run_path(str(script))
        trace.save(tmp_path / "run.gradtrace")
        return script

    return write_and_trace


def test_it_shows_the_diff_and_writes_nothing(traced, command):
    script = traced(OVERWRITE.encode())
    status, out, _ = command("fix", "run.gradtrace")
    assert status == 0
    assert "- hidden += 1\n    + hidden = hidden + 1" in out
    assert f"--write would edit {script}" in out
    assert script.read_text() == OVERWRITE


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(ACCENTED.encode(), id="tabs"),
        pytest.param(ACCENTED.replace("\n", "\r\n").encode("utf-8-sig"), id="BOM and CRLF"),
        pytest.param(ACCENTED.replace("\n", "\r").encode(), id="CR"),
        pytest.param(ACCENTED.replace("\n", "\r\n", 2).encode(), id="mixed endings"),
        pytest.param(("# coding: latin-1\n" + ACCENTED).encode("latin-1"), id="coding line"),
        pytest.param(ACCENTED.rstrip().encode(), id="no last newline"),
        pytest.param(annotated("cp932", b"\x87\x90\x81\xe0\xee\xf9\xfa\x54\x95\x5c"), id="cp932"),
        pytest.param(annotated("cp932", b"\x87\x90\x81\xe0").replace(b"\n", b"\r\n"), id="cp932 and CRLF"),
        pytest.param(annotated("cp950", b"\xa2\xcc\xa4\x51"), id="cp950"),
        pytest.param(annotated("euc_jp", b"\x8f\xa2\xb7~"), id="euc_jp"),
        pytest.param(annotated("iso2022_jp", "重み".encode("iso2022_jp")), id="shift states"),
        pytest.param(annotated("iso2022_jp", b"\x1b$@=E\x1b(B") + b"\x1b(B", id="unusual shift states"),
    ],
)
def test_writing_changes_no_other_byte(content, traced, command):
    script = traced(content)
    script.chmod(0o750)
    assert command("fix", "run.gradtrace", "--write").status == 0
    assert script.read_bytes() == content.replace(b"hidden += 1", b"hidden = hidden + 1")
    assert script.stat().st_mode & 0o777 == 0o750


def test_an_edited_cell_keeps_its_escapes(command, tmp_path):
    def saved(code):
        escaped = r"\u00E9 é \/ / \u003c \ud83d\uDE00"
        return notebook_of(code.replace("\n", "  # @\n")).replace("@", escaped).encode()

    (tmp_path / "a.ipynb").write_bytes(saved(OVERWRITE))
    commands.gradviz("run", "--save", "t", "a.ipynb", cwd=tmp_path, env={"IPYTHONDIR": str(tmp_path)})
    assert command("fix", "t", "--write").status == 0
    assert (tmp_path / "a.ipynb").read_bytes() == saved(FIXED)


@pytest.mark.parametrize("changed", [OVERWRITE.replace("+= 1", "+= 2"), OVERWRITE + "print(hidden)\n"])
def test_a_file_that_has_changed_is_refused(changed, traced, command):
    script = traced(OVERWRITE.encode())
    script.write_text(changed)
    status, _, said = command("fix", "run.gradtrace", "--write")
    assert status == 2
    assert "has changed since the trace" in said
    assert script.read_text() == changed


def test_a_trace_cannot_lead_it_to_write_elsewhere(traced, command, tmp_path):
    script = traced(OVERWRITE.encode())
    (tmp_path / "downloads").mkdir()
    os.chdir(tmp_path / "downloads")
    status, _, said = command("fix", "../run.gradtrace", "--write")
    assert status == 2
    assert "outside this folder" in said
    assert script.read_text() == OVERWRITE


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("train.py", ["--verify"], "only a program that you name"),
        ("train.py", ["--finding", "2"], "there is no finding 2"),
        ("train.py", ["--fix", "0"], "there is no fix 0"),
        ("train.py", ["--verify", "--timeout", "0", "--", "train.py"], "positive"),
        ("train.py", ["--verify", "--", "torchrun", "train.py"], "without `torchrun`"),
        (".profile", ["--write"], "does not end in .py"),
    ],
)
def test_what_cannot_be_done_is_named(name, options, cause, traced, command):
    traced(OVERWRITE.encode(), name)
    status, _, said = command("fix", "run.gradtrace", *options)
    assert status == 2
    assert cause in said


def test_a_fix_that_is_not_verified_is_not_written(traced, command, tmp_path):
    script = traced(OVERWRITE.encode())
    (tmp_path / "other.py").write_text("import sys; assert sys.argv[1:] == ['--write']")
    status, out, _ = command("fix", "run.gradtrace", "--write", "--verify", "--", "other.py", "--write")
    assert status == 1
    assert "could not reproduce" in out.lower()
    assert script.read_text() == OVERWRITE


@pytest.mark.parametrize("name", ["train.py", "train.ipynb"])
def test_run_then_verify_then_write(name, command, tmp_path, monkeypatch):
    def saved(code):
        text = (
            notebook_of("%load_ext gradviz\n!echo größe", f"%%gradtrace\n{code}") if "ipynb" in name else code
        )
        return text.replace("\n", "\r\n").encode("utf-8-sig")

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    (tmp_path / name).write_bytes(saved(OVERWRITE))
    commands.gradviz("run", "--save", "run.gradtrace", name, cwd=tmp_path, env={"IPYTHONDIR": str(tmp_path)})
    status, out, said = command("fix", "run.gradtrace", "--verify", "--write", "--", name)
    assert status == 0, out + said
    assert "That cannot catch other programs" in said
    assert (tmp_path / name).read_bytes() == saved(FIXED)
    assert "has changed since the trace" in command("fix", "run.gradtrace", "--write").err


def test_a_trace_without_findings_needs_no_fix(command, tmp_path):
    (tmp_path / "run.gradtrace").write_text(json.dumps({"format": 1, "id": "a", "status": "finished"}))
    assert command("fix", "run.gradtrace", "--write")[:2] == (
        0,
        "gradviz: nothing to fix: the trace has no findings\n",
    )


@pytest.mark.parametrize(
    ("condition", "status", "phrase"), [("True", 0, "Try the whole job too"), ("rank", 1, "was on rank 1")]
)
def test_the_fix_of_a_job_is_verified_in_a_job_of_one(condition, status, phrase, traced, command, tmp_path):
    code = OVERWRITE.replace("hidden += 1", f"if {condition}:\n    hidden += 1")
    start = (
        "import torch.distributed as dist\n"
        "if __name__ == '__main__':\n"
        "    dist.init_process_group('gloo')\n"
        "rank = dist.get_rank() if dist.is_initialized() else 1\n"
    )
    script, path = traced((start + code).encode()), tmp_path / "run.gradtrace"
    storage.save(Process(1, 2, "job").stamp(storage.load(path)), path)
    outcome = command("fix", path, "--verify", "--", script)
    assert outcome.status == status, outcome
    assert phrase in " ".join(outcome.out.split())
