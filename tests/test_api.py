import json
import subprocess
import sys
import traceback

import pytest
import torch

import gradviz


def overwrite():
    hidden = torch.ones(3, requires_grad=True).exp()
    hidden += 1
    hidden.sum().backward()


@pytest.fixture
def failed():
    with pytest.raises(RuntimeError, match="inplace operation"), gradviz.trace() as trace:
        overwrite()
    return trace


def python(program):
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)


def test_a_trace_is_read_as_objects_data_and_text(failed):
    (finding,) = failed.findings
    assert finding.culprit.source.strip() == "hidden += 1"
    assert failed.to_dict() == json.loads(json.dumps(failed.to_dict(), allow_nan=False))
    assert failed.to_dict()["findings"][0]["title"] == finding.title
    assert finding.title in str(failed)
    assert repr(failed).startswith("<gradviz.Trace: 1 error")
    assert gradviz.last() is failed


@pytest.mark.parametrize("action", [overwrite, lambda: torch.nn.functional.softmax(torch.ones(1), dim=4)])
def test_the_traceback_is_that_of_an_untraced_run(action):
    def frames(caught):
        return [(frame.filename, frame.lineno) for frame in traceback.extract_tb(caught.tb)][1:]

    with pytest.raises((RuntimeError, IndexError)) as plain:
        action()
    with pytest.raises(plain.type) as traced, gradviz.trace():
        action()
    assert frames(traced) == frames(plain)


def test_a_saved_trace_is_read_without_torch(failed, tmp_path):
    path = tmp_path / "run.gradtrace"
    failed.save(path)
    assert gradviz.load(path).to_dict() == failed.to_dict()
    done = python(
        f"import sys, gradviz; trace = gradviz.load({str(path)!r}); trace.export({str(path)!r} + '.dot');"
        "print(trace, [*sys.modules.keys() & {'torch', 'IPython'}])"
    )
    assert done.stdout == f"{failed} []\n"


@pytest.mark.parametrize(("name", "start"), [("a.dot", "digraph"), ("a.HTML", "<!DOCTYPE html>")])
def test_export_goes_by_the_file_s_ending(failed, tmp_path, name, start):
    failed.export(tmp_path / name)
    assert (tmp_path / name).read_text(encoding="utf-8").startswith(start)


def test_export_names_the_endings_it_knows(failed, tmp_path):
    with pytest.raises(ValueError, match=r"\.html, \.dot, \.svg or \.py"):
        failed.export(tmp_path / "a.png")


def test_one_kind_can_be_ignored_by_its_name_alone():
    with pytest.raises(RuntimeError), gradviz.trace(ignore="inplace-modified") as trace:
        overwrite()
    assert (trace.findings, trace.to_dict()["ignored"]) == ([], 1)


def test_an_unknown_kind_is_refused():
    with pytest.raises(ValueError, match="typo"):
        gradviz.trace(ignore=["typo"])


def test_a_trace_is_entered_once():
    tracing = gradviz.trace()
    with tracing:
        pass
    with pytest.raises(RuntimeError, match="has been used"), tracing:
        pass


def test_last_says_when_there_is_no_trace():
    assert "LookupError: nothing has been traced yet" in python("import gradviz; gradviz.last()").stderr


@pytest.mark.parametrize(
    ("code", "status"), [(None, "finished"), (0, "finished"), ("", "failed"), (2, "failed")]
)
def test_an_exit_is_clean_only_if_the_shell_would_see_0(code, status):
    with pytest.raises(SystemExit), gradviz.trace() as trace:
        raise SystemExit(code)
    assert trace.to_dict()["status"] == status
