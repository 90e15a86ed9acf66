import os
import pty
import signal
import subprocess
import sys

import pytest

from gradviz import load
from tests.cli.commands import ENVIRONMENT, OVERWRITE, PATIENCE, SILENT_NAN, gradviz, notebook_of
from tests.light.programs import program


def test_a_failure_keeps_its_traceback_and_status_and_gains_a_diagnosis(tmp_path):
    (tmp_path / "train.py").write_text("import os; os.chdir('/')\n" + OVERWRITE)
    done = gradviz("run", "--strict", "--save", "new/run.gradtrace", "train.py", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (1, "")
    traceback, diagnosis = done.stderr[done.stderr.index("Traceback") :].split("\nerror[inplace-modified]")
    assert traceback.splitlines()[1].endswith('train.py", line 6, in <module>')
    assert "gradviz/" not in traceback
    assert "hidden += 1" in diagnosis
    assert "\x1b" not in done.stderr
    saved = load(tmp_path / "new/run.gradtrace").to_dict()
    assert (saved["status"], saved["findings"][0]["culprit"]["line"]) == ("failed", 5)


def test_findings_fail_a_strict_run_and_are_coloured_on_a_terminal(tmp_path):
    (tmp_path / "train.py").write_text(SILENT_NAN)
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "gradviz", "run", "--strict", "-m", "train"]
    with subprocess.Popen(command, cwd=tmp_path, env=ENVIRONMENT, stderr=theirs) as process:
        os.close(theirs)
        with os.fdopen(ours, "rb") as screen:
            assert any(b"\x1b[1;31merror[nonfinite]" in line for line in screen)
            assert process.wait(PATIENCE) == 3


def test_the_fix_from_a_light_run_can_be_verified(tmp_path):
    (tmp_path / "train.py").write_text(program(inside="h = h * (not bad)\n        h = h.log()").code)
    done = gradviz("run", "--light", "--strict", "--save", "run.gradtrace", "train.py", cwd=tmp_path)
    assert done.returncode == 3 and "step 100 was not traced in full" in done.stderr
    assert "resolved" in gradviz("fix", "--verify", "run.gradtrace", "--", "train.py", cwd=tmp_path).stdout


def test_a_killed_job_leaves_its_findings(tmp_path):
    (tmp_path / "train.py").write_text(SILENT_NAN + "import os; os.kill(os.getpid(), 9)\n")
    done = gradviz("run", "--save", "run.gradtrace", "train.py", cwd=tmp_path)
    assert done.returncode == -signal.SIGKILL
    assert "train.py:4: error[nonfinite]" in done.stderr
    saved = load(tmp_path / "run.gradtrace").to_dict()
    assert (saved["status"], saved["findings"][0]["kind"]) == ("running", "nonfinite")
    assert (
        "the run had not ended when this was written"
        in gradviz("report", "run.gradtrace", cwd=tmp_path).stdout
    )


def test_a_disk_that_fills_up_neither_ends_the_training_nor_spoils_the_last_trace(tmp_path):
    no_room = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))\n"
    (tmp_path / "train.py").write_text(no_room + SILENT_NAN + "print('trained')\n")
    done = gradviz(
        "run", "--save", "run.gradtrace", "train.py", cwd=tmp_path, env={"PYTHONDONTWRITEBYTECODE": "1"}
    )
    assert (done.returncode, done.stdout) == (0, "trained\n")
    assert "File too large); the program goes on" in done.stderr
    assert "the final trace is not on disk" in done.stderr
    assert "\nerror[nonfinite]" in done.stderr
    assert load(tmp_path / "run.gradtrace").to_dict()["status"] == "running"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run.gradtrace", "train.py"]


def test_an_unwritable_path_is_reported_before_the_program_starts(tmp_path):
    (tmp_path / "train.py").write_text("import sys; print('trained', file=sys.stderr)")
    done = gradviz("run", "--save", "train.py/run.gradtrace", "train.py", cwd=tmp_path)
    assert done.returncode == 0
    assert done.stderr.index("cannot save the trace") < done.stderr.index("trained")


def test_a_notebook_runs_as_under_run_all(tmp_path):
    folder = tmp_path / "my notebooks"
    folder.mkdir()
    (folder / "beside.py").write_text("print('imported')")
    cells = [
        "%load_ext gradviz\n%gradtrace on\n!echo shell\nimport beside, asyncio\nawait asyncio.sleep(0)",
        "",
        ("print('skipped')", "skip-execution"),
        ("%%gradtrace\n" + OVERWRITE, "raises-exception"),
        "\n%%time\n" + SILENT_NAN.replace("(weight - 2)", "größe = weight - 2; größe"),
        "raise SystemExit(5)",
        "print('too far')",
    ]
    content = notebook_of(*cells).replace("\n", "\r\n").encode("utf-8-sig")
    (folder / "Übung.ipynb").write_bytes(content)
    done = gradviz(
        "run",
        "--save",
        "run.gradtrace",
        folder / "Übung.ipynb",
        cwd=tmp_path,
        env={"IPYTHONDIR": str(tmp_path)},
    )
    assert done.returncode == 5
    assert done.stdout.split()[:3] == ["shell", "imported", "CPU"]
    assert "too far" not in done.stdout
    assert "RuntimeError" in done.stderr
    places = [finding.culprit for finding in load(tmp_path / "run.gradtrace").findings]
    assert [(p.cell, p.cell_id, p.line, p.source[p.column : p.end_column]) for p in places] == [
        (2, "code-4", 5, "hidden += 1"),
        (3, "code-5", 6, "größe.log()"),
    ]
    assert (folder / "Übung.ipynb").read_bytes() == content


def test_a_notebook_stops_at_its_first_error(tmp_path):
    (tmp_path / "a.ipynb").write_text(notebook_of("1 / 0", "print('too far')"))
    done = gradviz("run", "a.ipynb", cwd=tmp_path, env={"IPYTHONDIR": str(tmp_path)})
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.count("Traceback") == 1
    assert "raised: ZeroDivisionError" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "nothing to run"),
        (["absent.py"], "absent.py: No such file"),
        (["--ignore", "nan", "train.py"], "unknown kind 'nan'"),
        (["--light", "--deep", "train.py"], "not both"),
        (["--save", "train.py", "other.py"], "would overwrite code"),
        (["cut.ipynb"], "truncated"),
        (["wide.ipynb"], "UTF-8"),
        (["r.ipynb"], "its language is R"),
    ],
)
def test_a_mistake_in_the_command_is_named(arguments, cause, command, tmp_path):
    (tmp_path / "train.py").touch()
    (tmp_path / "cut.ipynb").write_text(notebook_of("1")[:50])
    (tmp_path / "wide.ipynb").write_text(notebook_of("1"), encoding="utf-16")
    (tmp_path / "r.ipynb").write_text('{"cells": [], "metadata": {"kernelspec": {"language": "R"}}}')
    status, _, said = command("run", *arguments)
    assert status == 2
    assert cause in said
