"""Real scratch processes. Each takes seconds to start, so each test checks several things."""

import subprocess
import sys
import threading
import time
from contextlib import suppress
from textwrap import indent

import psutil
import pytest

import gradviz
from gradviz.verify.program import Program
from gradviz.verify.trial import verify
from tests.render.samples import with_gap
from tests.verify.programs import DETACH, LOOP, MODEL, fix_of

SCRIPT = """\
import os, sys
import gradviz, loop
from tests.verify.programs import DETACH, fix_of

with gradviz.trace():
    pass
os.chdir("work")
try:
    with gradviz.trace() as trace:
        loop.train(int(sys.argv[1]))
except RuntimeError:
    pass
finally:
    print("x", end="", file=open("checkpoint", "a"))
result = trace.verify(fix_of(open(loop.__file__).read(), DETACH, file=loop.__file__))
print(result)
"""
SPAWNS_AND_HANGS = """\
import subprocess, sys, time
child = "import os, time; print(os.getpid(), file=open('pids', 'w'), flush=True); time.sleep(600)"
subprocess.Popen([sys.executable, "-c", child])
time.sleep(600)
"""


@pytest.fixture
def finding(observe):
    return observe(MODEL + LOOP).replay().findings[0]


def attempt(tmp_path, finding, code, **options):
    script = tmp_path / "script.py"
    script.write_text(code + "# end\n")
    fix = fix_of(script.read_text(), ("# end", "# fixed"), file=script)
    return verify(Program(script=str(script), directory=str(tmp_path)), finding, fix, **options)


def test_a_script_verifies_its_own_endless_trace_with_a_fix_to_a_module(tmp_path, pytestconfig, monkeypatch):
    module = f"{MODEL}def train(steps):\n{indent(LOOP.replace('12', 'steps'), '    ')}"
    (tmp_path / "loop.py").write_text(module)
    (tmp_path / "main.py").write_text(SCRIPT)
    (tmp_path / "work").mkdir()
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
    command = [sys.executable, "main.py", "1000000000"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.stdout.startswith("resolved: "), done.stdout + done.stderr
    assert "ended after 208 steps" in done.stdout  # the first sampled step from the limit of 202 on
    assert "runs `main.py 1000000000` again" in " ".join(done.stderr.split())
    assert "That cannot catch" in " ".join(done.stderr.split())
    assert (tmp_path / "loop.py").read_text() == module
    assert (tmp_path / "work/checkpoint").read_text() == "x"


def test_a_run_in_which_a_rule_failed_is_not_judged(tmp_path, finding):
    result = attempt(
        tmp_path, finding, with_gap({"failed_rules": [{"kind": "graph-reused", "fault": "Oops"}]})
    )
    assert (result.outcome, result.reason) == (
        "could not run",
        "Without the fix, gradviz's rule for graph-reused failed: Oops.",
    )


def test_cancel_kills_the_children_too(tmp_path, finding):
    cancel, pids = threading.Event(), tmp_path / "pids"

    def cancel_once_the_child_runs():
        while not (pids.exists() and pids.read_text()) and not cancel.wait(0.05):
            pass
        cancel.set()

    threading.Thread(target=cancel_once_the_child_runs, daemon=True).start()
    result = attempt(tmp_path, finding, SPAWNS_AND_HANGS, cancel=cancel)
    cancel.set()
    assert (result.outcome, result.reason) == ("could not run", "The verification was cancelled.")
    with suppress(psutil.NoSuchProcess):
        child = psutil.Process(int(pids.read_text()))
        while child.status() != psutil.STATUS_ZOMBIE:
            assert time.time() - child.create_time() < 120, "the child outlived the verification"
            time.sleep(0.05)


def test_the_time_limit_ends_code_that_hangs(tmp_path, finding):
    result = attempt(tmp_path, finding, "import time\ntime.sleep(600)\n", timeout=0.2)
    assert (result.outcome, "time limit of 0.2 s" in result.reason) == ("could not run", True)


def test_a_process_that_dies_is_reported_with_its_last_words(tmp_path, finding):
    result = attempt(tmp_path, finding, "import os\nprint('no device', flush=True)\nos._exit(3)\n")
    assert result.outcome == "could not run"
    assert "status 3" in result.reason and "`no device`" in result.reason


def test_changed_source_runs_nothing(tmp_path, finding):
    script = tmp_path / "script.py"
    script.write_text("import os\nos.system('touch ran')\n")
    program = Program(script=str(script), directory=str(tmp_path))
    result = verify(program, finding, fix_of(MODEL + LOOP, DETACH, file=script))
    assert (result.outcome, "has changed since the trace" in result.reason) == ("could not run", True)
    assert not (tmp_path / "ran").exists()


def test_a_saved_trace_is_never_run(pytestconfig):
    with pytest.raises(ValueError, match="no code to run again"):
        gradviz.load(pytestconfig.rootpath / "tests/samples/format-1.gradtrace").verify()
