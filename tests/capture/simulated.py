"""Runs a script that prints pairs of JSON, in a process that can import the simulated device."""

import json
import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
from torch.utils import backend_registration

ROOT = Path(__file__).parents[2]
SIMDEVICE = ROOT / "tests" / "simdevice"


@cache
def built_in(folder):
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("the simulated device needs Linux and g++")
    if not hasattr(backend_registration, "_DummyBackendModule"):
        pytest.skip("the simulated device needs a newer torch")
    folder.mkdir()
    library = Path(torch.__file__).parent
    shutil.copy(SIMDEVICE / "simdevice.py", folder)
    compiler = ["g++", "-std=c++20", "-O0", "-shared", "-fPIC", "-w", f"-I{library}/include"]
    linked = [f"-L{library}/lib", "-lc10", "-ltorch_cpu", "-o", folder / "libsim.so"]
    subprocess.run([*compiler, SIMDEVICE / "sim.cpp", *linked], check=True)
    return folder


def results_of(script, device, tmp_path_factory):
    built = device == "sim" and str(built_in(tmp_path_factory.getbasetemp() / "simdevice"))
    paths = [built, str(ROOT), os.environ.get("PYTHONPATH")]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    env["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or asking for CUDA would keep forks from using it
    command = [sys.executable, Path(__file__).with_name(script), device]
    done = subprocess.run(command, capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stderr
    return dict(map(json.loads, done.stdout.splitlines()))
