"""Prints how the cases are diagnosed when all their tensors are on the simulated device."""

import json
import os
import tempfile
from pathlib import Path

import torch

from tests.kinds.programs import assert_diagnosed, cases, run

HOST_ONLY = {
    "audio_block_reused_numpy": "NumPy shares no memory with a device",
    "gridworld_reinforce": "NumPy shares no memory with a device",
    "grouped_regression_loss": "it names the CPU as its device",
    "segmentation_dice_metric": "it relies on `.cpu()` making no copy",
    "checkpointed_dropout_and_drop_path": "a default device does not reach the backward thread",
    "ddp_segmenter_spare_layer": "the simulated device has no process group",
}
LONG = """
    dead-units vanishing-gradient schedule-misuse checkpoint-mismatch dropped-gradient frozen-moves wrong-mode
    optimizer-state-lost diverging""".split()


def chosen():
    """Unless all are asked for, the faults that show in a few steps, and some of the other cases."""
    portable = [case for case in cases() if case.name.removesuffix(".fixed") not in HOST_ONLY]
    if os.environ.get("GRADVIZ_SAMPLES") == "all":
        return portable
    faulty = [case for case in portable if case.expect["kind"] not in (None, *LONG)]
    return faulty + [case for case in portable if case.expect["kind"] in (None, *LONG)][::20]


def problem_with(case, folder):
    ported = case.code.replace("torch.from_numpy(", "torch.as_tensor(").replace(".numpy()", ".cpu().numpy()")
    result = run(ported, folder)
    try:
        assert_diagnosed(case, result)
    except AssertionError:
        return str(result.trace)
    return repr(result.error) if result.error and not case.expect.get("raises") else None


if __name__ == "__main__":
    import simdevice

    torch.set_num_threads(1)
    torch.set_default_device("sim")
    with tempfile.TemporaryDirectory() as folder:
        for case in chosen():
            print(json.dumps([case.path, problem_with(case, Path(folder))]), flush=True)
            simdevice.reset()
