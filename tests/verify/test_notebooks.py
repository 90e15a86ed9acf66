"""Verification from a real kernel: through `Trace.verify`, and through the button's comm."""

import os
import uuid

import pytest

from tests.notebook.kernels import PATIENCE, Kernel
from tests.verify.programs import LOOP, MODEL

PRELUDE = "import gradviz\nfrom tests.verify.programs import DETACH, fix_of"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("notebook")


@pytest.fixture(scope="module")
def kernel(folder, pytestconfig):
    path = os.pathsep.join(filter(None, (str(pytestconfig.rootpath), os.environ.get("PYTHONPATH"))))
    settings = {"IPYTHONDIR": str(folder), "OMP_NUM_THREADS": "1", "PYTHONPATH": path}
    (folder / "rate.txt").write_text("0.1")
    with Kernel(os.environ | settings) as started:
        started.run_ok(f"%cd {folder}")
        started.run_ok(MODEL.replace("0.1", "float(open('rate.txt').read())") + "!touch shell\n")
        started.run_ok("open('aside', 'a').write('x')\n!rm shell")
        started.run(LOOP, cell_id="loop")
        started.run_ok("%load_ext gradviz")
        started.run_ok(PRELUDE)
        yield started


def ask(kernel, choice):
    """Opens the comm as the button does, and returns the kernel's first answer."""
    content = {"comm_id": uuid.uuid4().hex, "target_name": "gradviz.verify", "data": choice}
    kernel.client.shell_channel.send(kernel.client.session.msg("comm_open", content))
    while (message := kernel.client.get_iopub_msg(timeout=PATIENCE))["content"].get("comm_id") != content[
        "comm_id"
    ]:
        pass
    return message


def test_verify_replays_only_the_needed_cells_and_leaves_the_kernel_alone(kernel, folder):
    cell = f"\n%%time\n%%gradtrace\n{LOOP}"
    count = kernel.run(cell, cell_id="loop").reply["execution_count"]
    state = "(head.weight.tolist(), step, id(state), torch.get_rng_state().sum().item(), id(gradviz.last()))"
    before = kernel.run_ok(state).value
    run = kernel.run(f"gradviz.last().verify(fix_of({cell!r}, DETACH, cell={count}))")
    assert run.contents("execute_result")[0]["data"]["text/plain"].startswith("resolved: ")
    said = " ".join(run.printed("stderr").split())
    assert said.index(f"runs cells 1, 2 and {count} again") < said.index(f"with the fix: cell {count}")
    assert kernel.run_ok(state).value == before
    assert (folder / "aside").read_text() == "x"
    assert not (folder / "shell").exists()


def test_verify_costs_no_file_and_leaves_out_the_cells_that_it_is_told_to(kernel, folder):
    kernel.run_ok("loader = torch.utils.data.DataLoader(x)")
    other = kernel.run_ok("for row in loader:\n    torch.save(row, 'other.pt')").reply["execution_count"]
    mode = kernel.run_ok("head.eval()").reply["execution_count"]
    cell = f"%%gradtrace\nlist(loader)\ntorch.save(x, 'best.pt')\n{LOOP}"
    count = kernel.run(cell, cell_id="loop").reply["execution_count"]
    (folder / "best.pt").write_text("a week of training")
    fix = f"fix_of({cell!r}, DETACH, cell={count})"
    run = kernel.run(f"str(gradviz.last().verify({fix}, skip=[{mode}]))")
    assert run.value.startswith("resolved: ") and "scratch folder: `best.pt`" in run.value
    assert f"runs cells 1, 2, {other - 1} and {count} again" in " ".join(run.printed("stderr").split())
    assert (folder / "best.pt").read_text() == "a week of training"
    assert "cannot be skipped" in kernel.run(f"gradviz.last().verify({fix}, skip=[{count}])").traceback


def test_the_button_gets_a_plan_only_for_a_fix_that_this_kernel_made(kernel):
    kernel.run(LOOP, cell_id="loop")
    trace = kernel.run(f"%%gradtrace\n{LOOP}", cell_id="loop").trace
    finding = trace["findings"][0]
    choice = {"trace": trace["id"], "finding": finding["id"], "fix": finding["fixes"][0]}
    assert ask(kernel, choice)["content"]["data"]["cells"][-1]["text"] == f"%%gradtrace\n{LOOP}"
    assert ask(kernel, choice | {"trace": "of another kernel"})["msg_type"] == "comm_close"
    choice["fix"]["edits"][0]["text"] = "open('forged', 'w')\n"
    assert ask(kernel, choice)["msg_type"] == "comm_close"


def test_an_untraced_failure_replays_the_cell_that_failed(kernel):
    kernel.run(f"%%gradtrace\n{LOOP}", cell_id="loop")
    kernel.run_ok("head.train()\nearlier = gradviz.last()")
    count = kernel.run(LOOP, cell_id="loop").reply["execution_count"]
    kernel.run("%gradtrace")
    run = kernel.run(f"str(gradviz.last().verify(fix_of({LOOP!r}, DETACH, cell={count})))")
    assert run.value.startswith("resolved: "), run.value


def test_a_body_that_was_handed_to_the_magic_runs_again(kernel):
    cell = f'get_ipython().run_cell_magic(\'gradtrace\', \'\', """\n{LOOP}""")'
    count = kernel.run(cell, cell_id="loop").reply["execution_count"]
    run = kernel.run(f"str(gradviz.last().verify(fix_of({cell!r}, DETACH, cell={count})))")
    assert run.value.startswith("resolved: "), run.value
