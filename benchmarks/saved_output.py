"""The size of a GPT-2's saved output, and whether it is whole: `python -m benchmarks.saved_output`."""

import argparse
import runpy
import tempfile
import time
from pathlib import Path

import nbformat

import gradviz
from gradviz.model import storage
from gradviz.model.trace import TraceData
from gradviz.notebook.saved_output import MAX_SAVED_BYTES, TRACE_TYPE, saved_forms

PROGRAM = Path(__file__).parents[1] / "ui-tests" / "programs" / "gpt2.py"


def traced(blocks: int, steps: int) -> TraceData:
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "train.py")
        script.write_text(PROGRAM.read_text().replace("STEPS = 12, 3", f"STEPS = {blocks}, {steps}"))
        with gradviz.trace() as trace:
            runpy.run_path(str(script))
        return storage.decode(storage.encode(trace.to_dict()))


def notebook_bytes(forms: dict[str, object]) -> int:
    cell = nbformat.v4.new_code_cell(outputs=[nbformat.v4.new_output("display_data", forms)])
    return len(nbformat.writes(nbformat.v4.new_notebook(cells=[cell])).encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("blocks", type=int, nargs="?", default=100)
    parser.add_argument("--steps", type=int, default=48)
    parser.add_argument("--save", type=Path, help="write the output's data here")
    options = parser.parse_args()

    whole = traced(options.blocks, options.steps)
    began = time.process_time()
    forms = saved_forms(whole)
    seconds, size = time.process_time() - began, notebook_bytes(forms)
    content = storage.encode(forms[TRACE_TYPE])
    saved = storage.decode(content)
    assert whole.graph and saved.graph
    print(
        f"{options.blocks} blocks, {options.steps} steps: a notebook of {size / 1000:.0f} kB, from "
        f"{len(storage.encode(whole)) / 1000:,.0f} kB of plain JSON, in {seconds:.1f} s. It has "
        f"{len(saved.graph.nodes):,} of {len(whole.graph.nodes):,} nodes, "
        f"{len(saved.history.layers)} of {len(whole.history.layers)} layers, and their readings at "
        f"{len(saved.history.steps)} of {len(whole.history.steps)} steps."
    )
    if options.save:
        options.save.write_bytes(content)
    graphs, layers, timelines = (
        [part(each) for each in (whole, saved)]
        for part in (
            lambda trace: [trace.graph, *(finding.graph for finding in trace.findings)],
            lambda trace: [layer.name for layer in trace.history.layers],
            lambda trace: trace.timelines,
        )
    )
    if any(before != after for before, after in (graphs, layers, timelines)) or size >= MAX_SAVED_BYTES:
        raise SystemExit("the saved output is not whole, or is too large")


if __name__ == "__main__":
    main()
