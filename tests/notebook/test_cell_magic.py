"""A traced cell stays a cell."""

import re
import sys
import textwrap

import pytest

from tests.notebook.kernels import IS_COLAB, MODEL, OVERWRITE

NO_TRACER_LEFT = "torch.overrides._get_current_function_mode() is None"


def culprit(run):
    place = run.trace["findings"][0]["culprit"]
    return place["cell"], place["cell_id"], place["line"], place["source"].strip()


def frames(run):
    """The heading of each, with "Cell " for any cell. IPython 7 gives files, and a cell's temporary one."""
    headings = re.findall(r"^(?:File |Cell |\S+\.py in ).*", run.traceback, re.M)
    return [
        re.sub(r"In\[\d+\]", "", re.sub(r"\S+/ipykernel_\d+/\d+\.py", "Cell ,", each)) for each in headings
    ]


@pytest.mark.parametrize(
    "top",
    [
        "%%gradtrace\n",
        "\n\n%%gradtrace  # why?\n\n",
        "%%gradtrace\r\n",
        "%%gradtrace\n%env A=1\n",
        pytest.param(
            "%%gradtrace\n%env A=\\\n1\nwho = !echo \\\n  a \\\n  b\nsize = 1 + \\\n    2\n",
            marks=pytest.mark.skipif(
                IS_COLAB and sys.version_info >= (3, 12), reason="IPython cannot read it"
            ),
        ),
        "%%gradtrace\nimport asyncio\nawait asyncio.sleep(0)\n",
        "%%gradtrace\n%%time\n",
        "%%time\n%%gradtrace\n\n",
    ],
)
def test_lines_are_those_of_the_editor(kernel, top):
    run = kernel.run(top + OVERWRITE, cell_id="mine")
    assert culprit(run) == (run.reply["execution_count"], "mine", top.count("\n") + 2, "hidden += 1")
    if IS_COLAB and "%%time" in top:  # there `%%time` shows an error, and does not raise it
        assert (run.reply["status"], run.trace["status"]) == ("ok", "failed")
    else:
        assert (run.reply["status"], run.reply["ename"]) == ("error", "RuntimeError")
    # IPython's own tracebacks count neither blank lines above the code nor a magic's continuation.
    if "\n\n%%" not in top and "\\" not in top:
        assert re.search(rf"-> {top.count(chr(10)) + 3} +hidden\.sum", run.traceback)
    assert len(run.contents("error")) == 1


def test_a_fix_below_a_continued_magic_edits_the_editor_s_lines(kernel):
    run = kernel.run(f"%%gradtrace\n!echo \\\n  a\n{OVERWRITE}")
    (edit,) = run.trace["findings"][0]["fixes"][0]["edits"]
    assert (edit["start"], edit["stop"], edit["original"]) == (5, 6, "hidden += 1\n")


def test_a_finding_points_into_an_earlier_cell(kernel):
    run = kernel.run_ok("%%gradtrace\nlog_of_negative().mul(net.bias.sum()).backward()")
    assert culprit(run)[1:] == ("model", 8, "return (net(x) - 100).log().sum()")


def test_a_finding_points_into_a_cell_that_ran_before_loading(new_kernel):
    new_kernel.run_ok(f"\n\n{MODEL}\n\n")
    assert new_kernel.run_ok("%load_ext gradviz").printed("stdout") == ""
    run = new_kernel.run_ok("%%gradtrace\nlog_of_negative().mul(net.bias.sum()).backward()")
    assert culprit(run) == (1, None, 10, "return (net(x) - 100).log().sum()")


def test_the_context_manager_names_cells_without_the_extension(kernel):
    kernel.run_ok("%unload_ext gradviz")
    for _ in range(2):
        run = kernel.run("with gradviz.trace() as trace:\n" + textwrap.indent(OVERWRITE, "    "))
        place = kernel.run_ok("trace.to_dict()['findings'][0]['culprit']").value
        assert (place["file"], place["cell"], place["line"]) == (None, run.reply["execution_count"], 3)


def test_loading_imports_neither_torch_nor_widgets(new_kernel):
    new_kernel.run_ok("%load_ext gradviz")
    assert new_kernel.run_ok("import sys; [*sys.modules.keys() & {'torch', 'anywidget'}]").value == []


@pytest.mark.parametrize(
    "body",
    ["train_step()\n6 * 7", "    6 * 7", "import asyncio\nawait asyncio.sleep(0, 42)", "%%time\n6 * 7"],
)
def test_the_last_value_is_shown(kernel, body):
    run = kernel.run_ok(f"%%gradtrace\n{body}")
    assert run.value == 42
    assert run.trace["status"] == "finished"


@pytest.mark.parametrize(
    "body", [OVERWRITE, "net(torch.ones(5))", "torch.nn.functional.softmax(x, dim=9)", "1 / 0"]
)
def test_the_traceback_is_that_of_an_untraced_run(kernel, body):
    plain, traced = kernel.run(f"# plain\n{body}"), kernel.run(f"%%gradtrace\n{body}")
    assert frames(traced) == frames(plain) != []
    assert traced.reply["evalue"] == plain.reply["evalue"]


def test_a_syntax_error_leaves_no_tracer_behind(kernel):
    run = kernel.run("%%gradtrace\ny = 1\ndef")
    assert "line 3" in run.traceback
    assert run.trace["status"] == "failed"
    assert kernel.run_ok(NO_TRACER_LEFT).value


@pytest.mark.parametrize("pause", ["pass", "await asyncio.sleep(0.01)"])
def test_an_interrupt_ends_the_cell_and_its_trace(kernel, pause):
    loop = f"while True:\n    train_step()\n    {pause}"
    run = kernel.run(
        f"%%gradtrace\nimport asyncio\ntrain_step()\nprint('going')\n{loop}",
        interrupt_when=lambda run: "going" in run.printed("stdout"),
    )
    assert run.reply["status"] == "error"
    assert (run.trace["status"], run.trace["fault"]) == ("interrupted", None)
    assert kernel.run_ok(NO_TRACER_LEFT).value


@pytest.mark.parametrize(
    ("first_line", "problem"),
    [
        ("%%gradtrace --fast", "unrecognized arguments: --fast"),
        ("%%gradtrace --ignore", "expected one argument"),
        ("%%gradtrace --ignore nonfinit", "did you mean nonfinite?"),
        ("%%gradtrace --ignore '", "No closing quotation"),
        ("%%gradtrace on", "belongs to the line magic"),
        ("%gradtrace maybe", "expected `on` or `off`"),
        ("%gradtrace off --stop", "go with %%gradtrace"),
    ],
)
def test_bad_arguments_get_one_line_and_the_usage(kernel, first_line, problem):
    run = kernel.run(f"{first_line}\nprint('ran')")
    error, usage, _ = run.printed("stderr").splitlines()
    assert problem in error
    assert usage.startswith("usage: %%gradtrace")
    assert run.reply["status"] == "error"
    assert not run.printed("stdout") and not run.contents("error", "display_data")


def test_help(kernel):
    (page,) = kernel.run_ok("%%gradtrace?").reply["payload"]
    assert "--ignore KIND" in page["data"]["text/plain"]


@pytest.mark.parametrize(
    "cell", ["%gradtrace --help", "%gradtrace on -h", "%%gradtrace --help", "%%gradtrace --stop -h\n1 / 0"]
)
def test_the_help_flag_prints_the_usage_and_does_nothing_else(kernel, cell):
    run = kernel.run_ok(cell)
    assert "--ignore KIND" in run.printed("stdout")
    assert not run.contents("display_data")
    assert not kernel.run(OVERWRITE).contents("display_data")


def test_ignored_kinds_are_counted(kernel):
    run = kernel.run(f"%%gradtrace --ignore inplace-modified --ignore nonfinite\n{OVERWRITE}")
    assert run.trace["findings"] == []
    assert "1 finding ignored" in run.output["text/plain"]


def test_stop_raises_in_the_user_s_frame_before_the_weights_are_spoiled(kernel):
    run = kernel.run("%%gradtrace --stop\n(net(x) - 100).sqrt().sum().backward()\noptimizer.step()")
    assert run.reply["ename"] == "Stopped"
    assert [frame.split(",")[0] for frame in frames(run)] == ["Cell "]
    assert kernel.run_ok("bool(net.weight.isfinite().all())").value


def test_a_light_trace_stops_at_a_late_nan_in_the_user_s_frame(kernel):
    run = kernel.run(
        "%%gradtrace --light --stop\n"
        "for step in range(50):\n"
        "    optimizer.zero_grad()\n"
        "    (net(x).sigmoid() + (-2 if step == 40 else 1)).log().sum().backward()\n"
        "    optimizer.step()"
    )
    assert run.reply["ename"] == "Stopped" and not [frame for frame in frames(run) if "gradviz/" in frame]
    assert (run.trace["findings"][0]["step"], run.trace["findings"][0]["culprit"]["line"]) == (40, 4)
    assert "4 of 40 steps in full" in run.trace["blind_spots"][0]
    assert kernel.run_ok("bool(net.weight.isfinite().all())").value
    assert "not allowed with" in kernel.run("%%gradtrace --light --deep\npass").printed("stderr")


def test_run_cell_magic_traces_too(kernel):
    run = kernel.run(f"get_ipython().run_cell_magic('gradtrace', '', {OVERWRITE!r})")
    assert culprit(run)[3] == "hidden += 1"
    assert run.reply["ename"] == "RuntimeError"
    assert not [frame for frame in frames(run) if "gradviz/" in frame or "torch/overrides" in frame]
    assert "run %gradtrace" not in run.printed("stderr")


def test_the_toolbar_traces_one_cell_without_editing_it(kernel):
    kernel.run_ok("%unload_ext gradviz")
    kernel.run_ok("import gradviz.notebook; gradviz.notebook.trace_next_cell()", silent=True)
    assert culprit(kernel.run(OVERWRITE))[2] == 2
    assert not kernel.run(OVERWRITE).contents("display_data")


def test_unloading_removes_the_magic(kernel):
    kernel.run_ok("%unload_ext gradviz")
    assert "not found" in kernel.run("%%gradtrace\n1").printed("stderr")


def test_a_failed_cell_s_tensors_are_not_kept_alive(kernel):
    define = """
import gc, sys, weakref
def fail():
    global reference
    hidden = net(x).exp()
    reference = weakref.ref(hidden)
    hidden += 1
    hidden.sum().backward()
"""
    kernel.run_ok(define)
    assert kernel.run("%%gradtrace\nfail()").trace["findings"]
    kernel.run("1 / 0")  # IPython itself holds the latest error
    assert kernel.run_ok("gc.collect(); reference() is None").value


@pytest.mark.parametrize(
    "target",
    [
        "gradviz.notebook.syntax.rewrite",
        "gradviz.notebook.registry.register_starting",
        "gradviz.session.Session",
        "gradviz.notebook.output.saved_forms",
        "gradviz.notebook.stream.to_json_data",
    ],
)
def test_a_fault_in_gradviz_is_reported_and_the_cell_runs(kernel, target):
    kernel.run_ok(
        f"from unittest import mock; fault = mock.patch({target!r}, side_effect=KeyError('planted'))"
    )
    kernel.run_ok("fault.start();")
    run = kernel.run("%%gradtrace\ntrain_step()\n6 * 7")
    kernel.run("fault.stop()")
    assert (run.reply["status"], run.value) == ("ok", 42)
    assert re.search(r"^gradviz: .*planted", run.printed("stderr"), re.M)
    assert not run.contents("error")
    assert kernel.run_ok(NO_TRACER_LEFT).value


def test_a_comment_may_stand_above_the_magic_and_code_gets_a_hint(kernel):
    (finding,) = kernel.run(f"\n# training\n\n%%gradtrace\n{OVERWRITE}").trace["findings"]
    assert (finding["culprit"]["line"], finding["culprit"]["source"]) == (6, "hidden += 1")
    assert "must come first in its cell" in kernel.run(f"x = x\n%%gradtrace\n{OVERWRITE}").printed("stderr")
