"""The cell's display, its widget and the live stream."""

import subprocess
import sys

import pytest

from gradviz.notebook.saved_output import TRACE_TYPE
from tests.notebook.kernels import MODEL, OVERWRITE, WIDGET_VIEW, streamed


def opened(run, trait):
    return [content for content in run.contents("comm_open") if trait in content["data"]["state"]]


def test_one_display_is_shown_at_the_start_and_updated_at_the_end(kernel):
    run = kernel.run(f"%%gradtrace\n{OVERWRITE}")
    (first,), (final,) = run.contents("display_data"), run.contents("update_display_data")
    assert first["transient"] == final["transient"]
    assert set(first["data"]) == set(final["data"]) == {"text/plain", "text/html", TRACE_TYPE, WIDGET_VIEW}
    assert (first["data"][TRACE_TYPE]["status"], run.trace["status"]) == ("running", "failed")
    assert run.trace["findings"][0]["title"] in run.output["text/plain"]
    states = [content["data"]["state"] for content in run.contents("comm_msg") if "state" in content["data"]]
    assert states[-1]["trace"] == run.stream[-1]["trace"] == run.trace


def test_source_stays_text(kernel):
    run = kernel.run("%%gradtrace\n" + OVERWRITE.replace("+= 1", "+= 1  # <script>\x1b[2J 名"))
    assert r"&lt;script&gt;\x1b[2J 名" in run.output["text/html"]
    assert r"<script>\x1b[2J 名" in run.output["text/plain"]


def test_the_stream_runs_while_the_cell_is_busy_and_keeps_to_its_rate(kernel):
    body = "train_step()\nlog_of_negative().mul(net.bias.sum()).backward()\nwhile True: torch.ones(2) + 1"

    def has_shown_all(run):
        snapshots = [message["trace"] for message in run.stream if message["gradviz"] == "snapshot"]
        return len(run.stream) > 12 and sum(bool(trace["findings"]) for trace in snapshots) > 1

    run = kernel.run(f"%%gradtrace\n{body}", interrupt_when=has_shown_all)
    assert [message["seq"] for message in run.stream] == list(range(len(run.stream)))
    assert {message["id"] for message in run.stream} == {run.trace["id"]}
    progress = [message["changes"] for message in run.stream if message["gradviz"] == "progress"]
    assert any("operations" in changes for changes in progress)
    assert not any(changes.keys() & {"findings", "graph", "id"} for changes in progress)
    # A slow machine only spreads messages out, so this cannot fail by chance.
    sent = [message["header"]["date"] for message in run.messages if streamed(message)]
    assert all((later - earlier).total_seconds() > 1 for earlier, later in zip(sent, sent[10:], strict=False))
    assert kernel.run_ok("import threading; 'gradviz' not in [t.name for t in threading.enumerate()]").value


def test_the_workbench_s_code_is_sent_once(new_kernel):
    new_kernel.run_ok("%load_ext gradviz")
    first, second = (new_kernel.run_ok("%%gradtrace\npass") for _ in range(2))
    (assets,) = opened(first, "source")
    (widget,) = opened(second, "trace")
    assert opened(second, "source") == []
    assert widget["data"]["state"]["assets"] == f"IPY_MODEL_{assets['comm_id']}"
    assert len(widget["data"]["state"]["_esm"]) < 10_000


def test_running_a_cell_again_closes_its_old_widget(kernel):
    first, second = (kernel.run_ok("%%gradtrace\npass", cell_id="again") for _ in range(2))
    assert first.output[WIDGET_VIEW]["model_id"] in [
        closed["comm_id"] for closed in second.contents("comm_close")
    ]


def test_a_widget_fits_in_a_layout_and_its_selection_is_observed(kernel):
    kernel.run_ok("%%gradtrace\ntrain_step()")
    run = kernel.run_ok("""
import ipywidgets
widget, seen = gradviz.last().widget(), []
widget.observe(lambda change: seen.append(change.new), "selection")
display(ipywidgets.VBox([widget]), widget)
""")
    assert TRACE_TYPE not in run.output
    selection = {"finding": None, "node": 2, "view": "graph"}
    update = {"method": "update", "state": {"selection": selection}}
    content = {"comm_id": run.output[WIDGET_VIEW]["model_id"], "data": update}
    kernel.client.shell_channel.send(kernel.client.session.msg("comm_msg", content))
    assert kernel.run_ok("seen").value == [selection]
    assert "must be one of" in kernel.run("widget.selection = {'view': 'plots'}").reply["evalue"]


def test_colab_is_told_which_manager_draws_the_widget(kernel):
    kernel.run_ok("""
import sys
from unittest import mock
sys.modules["google.colab.output"] = mock.Mock(**{"_widgets._installed_url": "url"})
""")
    traced, shown = kernel.run_ok("%%gradtrace\npass"), kernel.run_ok("gradviz.last()")
    kernel.run_ok("del sys.modules['google.colab.output']")
    outputs = traced.contents("display_data", "update_display_data") + shown.contents("execute_result")
    named = {WIDGET_VIEW: {"colab": {"custom_widget_manager": {"url": "url"}}}}
    assert [output["metadata"] for output in outputs] == [named] * 3


def test_a_trace_displays_as_a_value(kernel):
    run = kernel.run_ok("with gradviz.trace() as trace:\n    train_step()\ntrace")
    (result,) = run.contents("execute_result")
    assert set(result["data"]) == {"text/plain", "text/html", TRACE_TYPE, WIDGET_VIEW}
    assert "no problems found in 1 step" in result["data"]["text/plain"]


@pytest.mark.parametrize("cell", ["%%gradtrace\ntrain_step()", "with gradviz.trace() as t: train_step()\nt"])
def test_a_batch_run_gets_the_static_forms_and_no_widget(kernel, cell):
    run = kernel.run_ok(cell, allow_stdin=False)
    forms = run.contents("update_display_data", "execute_result")[-1]["data"]
    assert set(forms) == {"text/plain", "text/html", TRACE_TYPE}
    assert "no problems found in 1 step" in forms["text/html"]
    assert not run.contents("comm_open")


def test_text_is_printed_when_the_front_end_is_not_built(kernel):
    kernel.run_ok(
        "from unittest import mock; unbuilt = mock.patch('gradviz.render.bundles.WORKBENCH', 'none')"
    )
    kernel.run_ok("unbuilt.start()")
    run = kernel.run(f"%%gradtrace\n{OVERWRITE}")
    kernel.run_ok("unbuilt.stop()")
    assert "error[inplace-modified]" in run.printed("stdout")
    assert not run.contents("display_data")


def test_text_is_printed_in_a_plain_shell(kernel_environment):
    cells = [MODEL, "%load_ext gradviz", f"%%gradtrace\n{OVERWRITE}"]
    program = f"""
from IPython import InteractiveShell
for cell in {cells!r}:
    InteractiveShell.instance().run_cell(cell, store_history=True)
"""
    done = subprocess.run(
        [sys.executable, "-c", program], env=kernel_environment, capture_output=True, text=True
    )
    assert "Cell 3, line 3    hidden += 1" in done.stdout
    assert done.stderr == ""
