import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gradviz
from gradviz.model import storage
from gradviz.model.schema import trace_schema
from gradviz.render.dot import render_dot
from gradviz.render.html import render_html
from gradviz.render.text import render_text
from tests.render.samples import overwritten_weight, trace, with_text_everywhere

SCHEMA = Path(__file__).parents[1] / "docs" / "trace.schema.json"
VALID = storage.encode(overwritten_weight())
seeded = settings(derandomize=True, deadline=None, max_examples=300)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=4,
)


def slots(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from slots(value[key])


def is_refused_or_can_be_shown(content):
    try:
        data = storage.decode(content)
    except gradviz.TraceFileError:
        return True
    has_graph = data.graph or any(finding.graph for finding in data.findings)
    return render_text(data) and render_html(data) and (not has_graph or render_dot(data))


@seeded
@given(st.text() | st.text('[]{}"\\', min_size=100))
def test_any_text_survives_a_round_trip(text):
    data = with_text_everywhere(text)
    assert storage.decode(storage.encode(data)) == data


@seeded
@given(st.data(), json_values)
def test_one_wrong_value_never_crashes_the_reader(choices, value):
    document = json.loads(VALID)
    places = list(slots(document))
    holder, key = places[choices.draw(st.integers(0, len(places) - 1))]
    holder[key] = value
    assert is_refused_or_can_be_shown(json.dumps(document).encode())


@seeded
@given(st.integers(0, len(VALID)), st.binary(max_size=4), st.integers(0, 4))
def test_damaged_bytes_never_crash_the_reader(start, noise, length):
    assert is_refused_or_can_be_shown(VALID[:start] + noise + VALID[start + length :])


def test_every_truncation_is_called_one():
    for length in range(1, len(VALID)):
        with pytest.raises(gradviz.TraceFileError, match="truncated"):
            storage.decode(VALID[:length])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"PK\x03\x04", "not a gradviz trace"),
        (b"[1]", "not a gradviz trace"),
        (b'{"nbformat": 4, "cells": []}', "not a gradviz trace"),
        (b'{"format": 0}', "no format 0"),
        (b'{"format": 3, "status": {"new": "shape"}}', "format 3.*upgrade"),
        (b'{"format": 2, "id": "t", "status": "finished"}', "packed part is damaged"),
        (b'{"format": 1, "id": "t", "status": "finished", "steps": "2"}', r"\$\.steps"),
        (b'{"format": 1, "extra": ' + b"[" * 10**6, "more than 32 levels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, content, cause):
    (tmp_path / "run.gradtrace").write_bytes(content)
    with pytest.raises(gradviz.TraceFileError, match=rf"run\.gradtrace.*{cause}"):
        gradviz.load(tmp_path / "run.gradtrace")


def test_an_oversized_file_is_refused(tmp_path):
    with (tmp_path / "big").open("wb") as file:
        file.truncate(storage.MAX_BYTES + 1)
    with pytest.raises(gradviz.TraceFileError, match="64 MiB"):
        gradviz.load(tmp_path / "big")


def test_a_pipe_is_neither_read_nor_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(gradviz.TraceFileError, match="not a regular file"):
        gradviz.load(tmp_path / "pipe")
    with pytest.raises(OSError, match="not a regular file"):
        storage.save(trace(), tmp_path / "pipe")


def test_unknown_fields_and_a_byte_order_mark_are_accepted():
    content = json.dumps(json.loads(VALID) | {"added_later": [1]}).encode("utf-8-sig")
    assert storage.decode(content) == overwritten_weight()


def test_a_failed_save_leaves_the_old_file_alone(tmp_path, monkeypatch):
    def disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / "run.gradtrace"
    storage.save(trace(), path)
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match=r"No space.*run\.gradtrace"):
        storage.save(overwritten_weight(), path)
    assert storage.load(path) == trace()
    assert list(tmp_path.iterdir()) == [path]


HALTING_WRITER = """
import fcntl, os, pathlib, sys
from gradviz.model import storage
module, name = sys.modules[sys.argv[2]], sys.argv[3]
call = getattr(module, name)
def halt(*arguments):
    setattr(module, name, call)
    print(flush=True)
    sys.stdin.read()
    call(*arguments)
setattr(module, name, halt)
storage.write_atomically(pathlib.Path(sys.argv[1]), b"theirs")
"""
halts = pytest.mark.parametrize("halt", ["fcntl.flock", "os.fsync", "os.replace"])


def halted_writer(path, halt):
    """A process that has a draft of `path`, and waits before this call until its input closes."""
    command = [sys.executable, "-c", HALTING_WRITER, path, *halt.split(".")]
    writer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert writer.stdout.readline()
    return writer


@halts
def test_the_next_save_removes_the_draft_of_a_killed_writer(tmp_path, halt):
    with halted_writer(tmp_path / "rank-1.gradtrace", halt) as writer:
        writer.kill()
    assert len(list(tmp_path.glob(".*.partial"))) == 1
    (tmp_path / ".download.partial").touch()
    storage.save(trace(), tmp_path / "rank-0.gradtrace")
    assert sorted(path.name for path in tmp_path.iterdir()) == [".download.partial", "rank-0.gradtrace"]


@halts
def test_a_save_costs_a_living_writer_nothing(tmp_path, halt):
    with halted_writer(tmp_path / "rank-1.gradtrace", halt) as writer:
        (draft,) = tmp_path.iterdir()
        storage.save(trace(), tmp_path / "rank-0.gradtrace")
        assert draft.exists() == (halt != "fcntl.flock")  # until it is locked it is empty, and is made anew
    assert writer.returncode == 0
    assert (tmp_path / "rank-1.gradtrace").read_bytes() == b"theirs"
    assert len(list(tmp_path.iterdir())) == 2


def test_an_undecodable_file_name_can_be_saved():
    data = with_text_everywhere(os.fsdecode(b"caf\xe9.py"))
    assert storage.decode(storage.encode(data)).findings[0].culprit.file == "caf?.py"


def test_a_format_1_file_from_a_real_run_stays_readable():
    path = Path(__file__).parent / "samples" / "format-1.gradtrace"
    jsonschema.validate(json.loads(path.read_text()), trace_schema())
    loaded = gradviz.load(path)
    (finding,) = loaded.findings
    assert (finding.kind, finding.culprit.line) == ("inplace-modified", 9)
    assert finding.graph.nodes and finding.timelines
    assert "optimizer.step()" in str(loaded)


def test_the_published_schema_is_current():
    assert json.loads(SCHEMA.read_text()) == json.loads(json.dumps(trace_schema())), "run `make schema`"


def test_the_schema_tells_traces_from_other_json():
    validator = jsonschema.Draft202012Validator(trace_schema())
    validator.validate(json.loads(VALID))
    assert not validator.is_valid(json.loads(VALID) | {"format": 2})
    assert not validator.is_valid(json.loads(VALID) | {"findings": [{}]})
