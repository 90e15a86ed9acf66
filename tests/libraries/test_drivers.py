"""Traces small drivers of real libraries. `make test-libraries` installs those and runs this."""

import contextlib
import multiprocessing
import os
import runpy
from pathlib import Path

import pytest
import torch
import transformers.modeling_utils  # noqa: F401  It is slow, so it is imported once, before forking.

import gradviz
from gradviz.model.places import Edit
from gradviz.verify.edits import apply_edits

DRIVERS = Path(__file__).with_name("drivers")
SECONDS = 120
FAULTS = {
    "bug_hf_all_labels_ignored": ("nonfinite", "transformers"),
    "bug_hf_ctc_too_short": ("nonfinite", "transformers"),
    "bug_hf_ctrl_inplace": ("illegal-inplace", "transformers"),
    "bug_hf_lora_reentrant": ("graph-cut", "transformers"),
    "bug_hf_resize_after_optimizer": ("not-updated", None),
    "bug_pyg_cached_edge_weight": ("graph-reused", "torch_geometric"),
    "bug_sb3_a2c_one_step": ("nonfinite", "stable_baselines3"),
    "bug_skorch_logits": ("nonfinite", "skorch"),
    "bug_smp_softmax_activation": ("loss-misuse", "segmentation_models_pytorch"),
    "bug_snntorch_no_reset": ("graph-reused", "snntorch"),
    "bug_torchgeometry012_rotation": ("nonfinite", "torchgeometry"),
}
"""The kind, and the package whose line is shown."""


def traced(driver, folder):
    os.chdir(folder)
    torch.manual_seed(0)
    with contextlib.suppress(Exception), gradviz.trace() as trace:
        runpy.run_path(str(driver), run_name="__main__")
    return trace.to_dict()


def traced_apart(driver, folder):
    """A process for each, since libraries keep global state."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(traced, (driver, folder)).get(SECONDS)


@pytest.mark.parametrize("driver", sorted(DRIVERS.glob("*.py")), ids=lambda path: path.stem)
def test_driver(driver, tmp_path):
    data = traced_apart(driver, tmp_path)
    assert (data["fault"], data["failed_rules"]) == (None, [])
    alarms = [finding for finding in data["findings"] if finding["severity"] != "note"]
    if not driver.stem.startswith("bug_"):
        assert (data["error"], [finding["title"] for finding in alarms]) == (None, [])
        return
    (finding,), (kind, package) = alarms, FAULTS[driver.stem]
    assert (finding["kind"], finding["culprit"]["file"]) == (kind, str(driver))
    lines = [place["inside"] for place in (finding["culprit"], *finding["related"]) if "inside" in place]
    assert [line["file"].split("/")[0] for line in lines[:1]] == [package] * bool(package)
    assert all(line["version"] and line["source"] for line in lines)
    for fix in (each for each in finding["fixes"] if each["edits"]):
        fixed = tmp_path / "fixed.py"
        fixed.write_text(apply_edits(driver.read_text(), [Edit(**edit) for edit in fix["edits"]]))
        after = traced_apart(fixed, tmp_path)
        assert (after["error"], [each for each in after["findings"] if each["severity"] != "note"]) == (
            None,
            [],
        )
