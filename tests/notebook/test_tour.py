from pathlib import Path

import nbclient
import nbformat
import pytest

from gradviz.model.places import Edit
from gradviz.notebook.saved_output import TRACE_TYPE
from gradviz.verify.edits import apply_edits

TOUR = Path(__file__).parents[2] / "binder" / "demos" / "tour.ipynb"


def test_the_tour_shows_what_it_says(kernel_environment):
    notebook = nbclient.NotebookClient(nbformat.read(TOUR, 4)).execute(env=kernel_environment)
    traces = {
        cell.id: output.data[TRACE_TYPE]
        for cell in notebook.cells
        for output in cell.get("outputs", ())
        if TRACE_TYPE in output.get("data", ())
    }
    assert {name: [finding["kind"] for finding in trace["findings"]] for name, trace in traces.items()} == {
        "failure": ["graph-reused"],
        "retain": ["inplace-modified"],
        "cure": [],
        "nan": ["nonfinite"],
    }
    assert "state" in traces["failure"]["findings"][0]["names"]
    sources = {cell.id: cell.source for cell in notebook.cells}
    edits = [Edit(**edit) for edit in traces["failure"]["findings"][0]["fixes"][0]["edits"]]
    assert sources["cure"].startswith(apply_edits(sources["failure"], edits))
    assert traces["failure"]["findings"][0]["culprit"]["line"] == edits[0].start
    loss = traces["cure"]["history"]["loss"]
    assert loss[-1] < loss[0] / 10


def test_run_all_stops_at_a_traced_cell_that_fails(kernel_environment):
    notebook = nbformat.read(TOUR, 4)
    for cell in notebook.cells:
        cell.metadata.pop("tags", None)
    with pytest.raises(nbclient.exceptions.CellExecutionError, match="second time"):
        nbclient.NotebookClient(notebook).execute(env=kernel_environment)
