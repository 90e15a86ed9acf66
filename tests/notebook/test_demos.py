"""The demos show what their text says. The tour has its own tests."""

import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

from gradviz.model.places import Edit
from gradviz.notebook.saved_output import TRACE_TYPE
from gradviz.verify.edits import apply_edits

DEMOS = Path(__file__).parents[2] / "binder" / "demos"
BINDER_MEMORY = 2 * 10**9
# Linux lets ru_maxrss outlive exec, so a kernel would report the test process's memory as its own.
PEAK_MEMORY = (
    "print(next(int(line.split()[1]) * 1024 for line in open('/proc/self/status') if 'VmHWM' in line))"
)

# For each traced cell that has a finding: its kind, and a piece of the line that it blames.
FINDINGS = {
    "1-next-word-lstm": {"failure": ("inplace-modified", "optimizer.step()")},
    "2-audio-next-chunk": {"failure": ("inplace-modified", "optimizer.step()")},
    "3-stateful-autoencoder": {"failure": ("graph-reused", "state = self.")},
    "4-translator": {"failure": ("graph-reused", "embedded = pretrained(sentences)")},
    "5-speech-ctc": {"failure": ("nonfinite", "torch.log(power + floor)")},
    "6-silent-faults": {
        "softmax": ("loss-misuse", "probabilities"),
        "cut": ("graph-cut", ".tolist()"),
        "stale": ("stale-gradient", ""),
        "replaced": ("not-updated", ""),
        "growth": ("graph-growth", "total += loss"),
    },
    "7-healthy-transformer": {},
    "8-does-not-learn": {"failure": ("schedule-misuse", "scheduler.step()")},
}


def check_flat_until_fixed(traces, sources):
    before, after = traces["failure"]["health"], traces["cure"]["health"]
    assert [loss["trend"] for loss in before["losses"] + after["losses"]] == ["flat", "falling"]
    assert "ln 10" in before["summary"][0]["text"]
    edits = [Edit(**edit) for edit in traces["failure"]["findings"][0]["fixes"][0]["edits"]]
    assert apply_edits(sources["failure"], edits) == sources["cure"]


def test_every_demo_is_checked():
    assert {path.stem for path in DEMOS.glob("*.ipynb")} == {"tour", *FINDINGS}


@pytest.mark.parametrize("name", FINDINGS)
def test_a_demo_finds_its_faults_and_then_trains(name, kernel_environment):
    notebook = nbformat.read(DEMOS / f"{name}.ipynb", 4)
    if sys.platform == "linux":
        notebook.cells.append(nbformat.v4.new_code_cell(PEAK_MEMORY))
    nbclient.NotebookClient(notebook).execute(env=kernel_environment)
    traces = {
        cell.id: output.data[TRACE_TYPE]
        for cell in notebook.cells
        for output in cell.get("outputs", ())
        if TRACE_TYPE in output.get("data", ())
    }
    *faulty, healthy = traces
    assert faulty == list(FINDINGS[name])
    for cell, (kind, blamed) in FINDINGS[name].items():
        assert [finding["kind"] for finding in traces[cell]["findings"]] == [kind]
        assert blamed in traces[cell]["findings"][0]["culprit"]["source"]
    assert (traces[healthy]["findings"], traces[healthy]["fault"]) == ([], None)
    loss = traces[healthy]["history"]["loss"]
    assert loss[-1] < loss[0] / 4
    if name == "8-does-not-learn":
        check_flat_until_fixed(traces, {cell.id: cell.source for cell in notebook.cells})
    if sys.platform == "linux":
        assert int(notebook.cells[-1].outputs[0].text) < BINDER_MEMORY
