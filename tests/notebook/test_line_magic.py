"""`%gradtrace` after an error, and `%gradtrace on`."""

from textwrap import indent

import pytest

from tests.notebook.kernels import MODEL, OVERWRITE, PATIENCE
from tests.render.samples import GAPS, with_gap

HINT = "run %gradtrace"


def kinds(run):
    return [finding["kind"] for finding in run.trace["findings"]]


def test_only_an_untraced_autograd_error_gets_the_hint(kernel):
    (hint,) = kernel.run(OVERWRITE).printed("stderr").splitlines()
    assert HINT in hint
    assert HINT not in kernel.run(f"%%gradtrace\n{OVERWRITE}").printed("stderr")
    assert HINT not in kernel.run(f"%%time\n%%gradtrace\n{OVERWRITE}").printed("stderr")
    assert HINT not in kernel.run(f"with gradviz.trace():\n{indent(OVERWRITE, '    ')}").printed("stderr")
    assert HINT in kernel.run(OVERWRITE).printed("stderr")
    assert HINT not in kernel.run("net(torch.ones(5))").printed("stderr")


def test_an_error_from_before_loading_is_explained(new_kernel):
    new_kernel.run_ok(MODEL)
    new_kernel.run(OVERWRITE)
    new_kernel.run_ok("%load_ext gradviz")
    run = new_kernel.run_ok("%gradtrace")
    assert kinds(run) == ["inplace-modified"]
    assert "hidden" in run.output["text/plain"]
    assert new_kernel.run_ok("import gradviz; gradviz.last().to_dict()['id']").value == run.trace["id"]


def test_an_error_stays_current_until_training_runs_again(kernel):
    kernel.run(OVERWRITE)
    kernel.run_ok("hidden.shape")
    assert kinds(kernel.run_ok("%gradtrace")) == ["inplace-modified"]
    kernel.run_ok("train_step()")
    run = kernel.run_ok("%gradtrace")
    assert "no recent error" in run.printed("stdout")
    assert kinds(run) == []


def test_a_mistyped_magic_does_not_displace_the_error(kernel):
    kernel.run(OVERWRITE)
    kernel.run("%gradtrace onn")
    kernel.run_ok("hidden.shape")
    assert kinds(kernel.run_ok("%gradtrace")) == ["inplace-modified"]


def test_one_percent_sign_above_code_is_taken_for_a_slip(kernel):
    assert "did you mean %%gradtrace?" in kernel.run("%gradtrace\ntrain_step()").printed("stderr")


def test_an_unrelated_error_is_called_that(kernel):
    kernel.run("1 / 0")
    text = kernel.run_ok("%gradtrace").output["text/plain"]
    assert "no autograd cause" in text
    assert "ZeroDivisionError" in text


def test_watching_is_silent_until_a_finding_and_carries_evidence_across_cells(kernel):
    kernel.run_ok("%gradtrace on")
    forward, write, backward = OVERWRITE.splitlines()
    for code in ("train_step()", forward, write):
        run = kernel.run_ok(code, cell_id=code)
        assert not run.contents("display_data", "stream", "comm_open")
    failed = kernel.run(backward)
    assert failed.trace["findings"][0]["culprit"]["cell_id"] == write
    assert len(failed.contents("display_data")) == 1
    assert not kernel.run_ok("1 + 1").contents("display_data")


def test_watching_shows_a_known_finding_when_it_recurs(kernel):
    kernel.run_ok("%gradtrace on")
    first, second = kernel.run(OVERWRITE), kernel.run(OVERWRITE)
    assert kinds(first) == kinds(second) == ["inplace-modified"]
    assert first.trace["id"] != second.trace["id"]


@pytest.mark.parametrize(("gap", "said"), GAPS, ids=["fault", "rule", "unseen"])
def test_watching_shows_what_went_unchecked(kernel, gap, said):
    kernel.run_ok("%gradtrace on")
    first, second = kernel.run(with_gap(gap)), kernel.run("train_step()")
    kernel.run("gap.stop()")
    assert said in first.output["text/plain"]
    assert not second.contents("display_data")
    assert ("not tracing" in second.printed("stderr")) == ("fault" in gap)


def test_a_torch_that_cannot_be_traced_is_named_and_cells_run(new_kernel):
    new_kernel.run_ok("import sys, types\nsys.modules['torch'] = types.SimpleNamespace(__version__='1.0.1')")
    new_kernel.run_ok("%load_ext gradviz")
    new_kernel.run_ok("%gradtrace on")
    for cell in ("6 * 7", "%%gradtrace\n6 * 7"):
        run = new_kernel.run(cell)
        assert run.value == 42
        assert "tracing cannot start with torch 1.0.1" in run.printed("stderr")
        assert "no verdict" in run.output["text/plain"]


def test_watching_finds_the_line_in_a_timed_cell(kernel):
    kernel.run_ok("%gradtrace on")
    assert not kernel.run_ok("%%time\ntrain_step()").contents("display_data")
    culprit = kernel.run(f"%%time\n{OVERWRITE}", cell_id="timed").trace["findings"][0]["culprit"]
    assert (culprit["cell_id"], culprit["line"]) == ("timed", 3)


def test_watching_takes_options_and_can_be_turned_off(kernel):
    kernel.run_ok("%gradtrace on --ignore inplace-modified")
    ignored = kernel.run(OVERWRITE)
    assert (ignored.contents("display_data"), ignored.printed("stdout")) == (
        [],
        "gradviz: 1 finding ignored\n",
    )
    assert not kernel.run_ok("train_step()").contents("display_data", "stream")
    assert kinds(kernel.run(f"%%gradtrace\n{OVERWRITE}")) == ["inplace-modified"]
    kernel.run_ok("%gradtrace off")
    assert HINT in kernel.run(OVERWRITE).printed("stderr")


def test_errors_with_no_torch_in_them_do_not_hide_an_autograd_error(kernel):
    kernel.run(OVERWRITE, cell_id="failed")
    for slip in ("pritn(hidden)", "print(hidden", "%gradtrce"):
        kernel.run(slip)
    assert kernel.run_ok("%gradtrace").trace["findings"][0]["culprit"]["source"] == "hidden += 1"
    kernel.run("net(torch.ones(7))")
    assert kinds(kernel.run_ok("%gradtrace")) == []


def test_a_model_that_is_made_anew_is_judged_anew(kernel):
    make = "net = torch.nn.Linear(3, 3)\noptimizer = torch.optim.SGD({}, lr=0.1)"
    kernel.run_ok("%gradtrace on")
    for trained, found in (("[net.bias]", True), ("[net.bias]", True), ("net.parameters()", False)):
        kernel.run_ok(make.format(trained))
        run = kernel.run_ok("for _ in range(10):\n    train_step()")
        assert bool(run.contents("display_data")) == found


def test_a_subshell_leaves_a_watched_cell_alone(kernel):
    client = kernel.client
    if "kernel subshells" not in client.kernel_info(reply=True)["content"].get("supported_features", ()):
        pytest.skip("this ipykernel has no subshells")
    client.control_channel.send(client.session.msg("create_subshell_request", {}))
    subshell = client.get_control_msg(timeout=PATIENCE)["content"]["subshell_id"]
    kernel.run_ok("import threading\nbegun, resumed = threading.Event(), threading.Event()\n%gradtrace on")
    waiting = f"train_step()\nbegun.set()\nresumed.wait({PATIENCE})"
    request = client.execute(f"{waiting}\nlog_of_negative().backward()")
    kernel.run_ok(f"assert begun.wait({PATIENCE})", subshell=subshell, silent=True)

    assert not kernel.run_ok("%%time\n1 + 1", subshell=subshell).contents("display_data")
    assert "was not traced" in kernel.run("net(x)", subshell=subshell).printed("stderr")
    client.shell_channel.send(kernel.request("resumed.set()", subshell=subshell, silent=True))
    while client.get_shell_msg(timeout=PATIENCE)["parent_header"]["msg_id"] != request:
        pass

    assert kernel.run_ok("[finding.kind for finding in gradviz.last().findings]").value == ["nonfinite"]
    kernel.run_ok("%gradtrace off")
    assert kernel.run_ok("torch._C._len_torch_function_stack()").value == 0


def test_stop_saves_the_weights_again_when_the_cell_is_run_again(kernel):
    kernel.run_ok("%gradtrace on --stop")
    kernel.run_ok("def spoil(): (net(x) - 100).sqrt().sum().backward(); optimizer.step()")
    kernel.run_ok("train_step()")
    for _ in range(2):
        assert (
            kernel.run("net.zero_grad(); train_step(); net.zero_grad(); spoil()").reply["ename"] == "Stopped"
        )
    kernel.run_ok("%gradtrace off")
    assert kernel.run_ok("bool(net.weight.isfinite().all())").value
