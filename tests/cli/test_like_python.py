"""A program under `gradviz run` sees what it would under `python`, and ends the same way."""

import zipfile

import pytest

from tests.cli.commands import gradviz, python

MIRROR = """\
import atexit, pickle, sys
class Local: ...
print(sys.argv, sys.path, __name__, __file__, __package__, __spec__ and __spec__.name)
print(sorted(globals()), type(__loader__), type(__builtins__), input(), "torch" in sys.modules)
atexit.register(lambda: print(pickle.loads(pickle.dumps(Local))))
"""
ARGUMENTS = ["--save", "a b", "--", "-m", "--help", "--st", "é"]


@pytest.mark.parametrize(
    "program",
    [
        ["my code/größe.py"],
        ["link.py"],
        ["-m", "package.mirror"],
        ["-m", "package"],
        ["package"],
        ["app.zip"],
    ],
    ids=" ".join,
)
def test_the_program_sees_the_same_surroundings(program, tmp_path):
    for name in ("my code/größe.py", "package/mirror.py", "package/__main__.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(MIRROR)
    (tmp_path / "link.py").symlink_to("my code/größe.py")
    with zipfile.ZipFile(tmp_path / "app.zip", "w") as archive:
        archive.writestr("__main__.py", MIRROR)
    plain = python(*program, *ARGUMENTS, cwd=tmp_path, input="typed\n")
    traced = gradviz("run", *program, *ARGUMENTS, cwd=tmp_path, input="typed\n")
    assert "__main__.Local" in plain.stdout
    assert (traced.returncode, traced.stdout) == (0, plain.stdout)


@pytest.mark.parametrize(
    "ending",
    [
        "raise SystemExit(7)",
        "raise SystemExit('no data')",
        "raise SystemExit",
        "def read(): open('absent')\nread()",
        "raise BrokenPipeError",
        "raise KeyboardInterrupt",
        "def (:",
        "import sys; sys.excepthook = lambda *_: print('mine', file=sys.stderr); 1 / 0",
        "import sys; sys.stdout.close(); sys.stderr.close()",
    ],
)
def test_the_program_ends_the_same_way(ending, tmp_path):
    (tmp_path / "train.py").write_text(ending)
    plain, traced = python("train.py", cwd=tmp_path), gradviz("run", "--strict", "train.py", cwd=tmp_path)
    assert traced.returncode == plain.returncode
    assert traced.stderr.startswith(plain.stderr.replace("no data\n", ""))
    assert traced.stderr.count("Traceback") == plain.stderr.count("Traceback")


def test_a_thread_that_outlives_the_script_is_waited_for(tmp_path):
    (tmp_path / "train.py").write_text(
        "import threading, torch\n"
        "from concurrent.futures import ThreadPoolExecutor\n"
        "pool = ThreadPoolExecutor(1)\n"
        "pool.submit(print).result()\n"
        "def work():\n"
        "    threading.main_thread().join()\n"
        "    torch.ones(1, requires_grad=True).sum().backward()\n"
        "threading.Thread(target=work).start()\n"
    )
    done = gradviz("run", "--strict", "train.py", cwd=tmp_path)
    assert done.returncode == 3
    assert "1 backward call that ran out of the trace's sight" in done.stderr


def test_a_forked_child_that_runs_to_the_end_reports_nothing(tmp_path):
    (tmp_path / "train.py").write_text("import os\nif os.fork():\n    os.wait()\n")
    assert gradviz("run", "train.py", cwd=tmp_path).stderr.count("no verdict") == 1


def test_what_the_program_sets_before_it_imports_torch_counts(tmp_path):
    (tmp_path / "train.py").write_text(
        "import importlib.util, os\n"
        "importlib.util.find_spec('torch')\n"
        "os.environ['OMP_NUM_THREADS'] = os.environ['MKL_NUM_THREADS'] = '1'\n"
        "import torch\n"
        "print(torch.get_num_threads())\n"
        "torch.ones(1, requires_grad=True).sum().backward()\n"
    )
    done = gradviz("run", "--strict", "train.py", cwd=tmp_path, env={"OMP_NUM_THREADS": "2"})
    assert (done.returncode, done.stdout) == (0, "1\n")
    assert "no problems found" in done.stderr
