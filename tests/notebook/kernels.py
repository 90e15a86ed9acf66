"""A real kernel, driven as a notebook front end drives it, and cells to run in it."""

import ast
import re
from dataclasses import dataclass

import IPython
from jupyter_client.manager import start_new_kernel

from gradviz.notebook.saved_output import TRACE_TYPE

IS_COLAB = IPython.version_info < (8,)
"""With Colab's packages, requests are sent in Colab's form."""
PATIENCE = 120
WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"

MODEL = """\
import torch
torch.manual_seed(0)
net = torch.nn.Linear(3, 3)
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
x = torch.ones(2, 3)

def log_of_negative():
    return (net(x) - 100).log().sum()

def train_step():
    optimizer.zero_grad()
    net(x).square().mean().backward()
    optimizer.step()
"""
OVERWRITE = """\
hidden = net(x).exp()
hidden += 1
hidden.sum().backward()
"""


@dataclass
class Run:
    reply: dict
    messages: list[dict]

    def contents(self, *kinds):
        return [message["content"] for message in self.messages if message["msg_type"] in kinds]

    def printed(self, stream):
        return "".join(content["text"] for content in self.contents("stream") if content["name"] == stream)

    @property
    def output(self):
        return self.contents("display_data", "update_display_data")[-1]["data"]

    @property
    def trace(self):
        return self.output[TRACE_TYPE]

    @property
    def value(self):
        (result,) = self.contents("execute_result")
        return ast.literal_eval(result["data"]["text/plain"])

    @property
    def traceback(self):
        (error,) = self.contents("error")
        return re.sub(r"\x1b\[[\d;]*m", "", "\n".join(error["traceback"]))

    @property
    def stream(self):
        return [streamed(message) for message in self.messages if streamed(message)]


def streamed(message):
    data = message["content"].get("data", {}) if message["msg_type"] == "comm_msg" else {}
    return data["content"] if data.get("method") == "custom" else None


class Kernel:
    def __init__(self, environment):
        self.manager, self.client = start_new_kernel(startup_timeout=PATIENCE, env=environment)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)

    def request(self, code, *, cell_id=None, silent=False, subshell=None, **fields):
        content = {"code": code, "silent": silent, "store_history": not silent, "stop_on_error": False}
        identity = {"colab": {"cell_id": cell_id}} if IS_COLAB else {"cellId": cell_id}
        metadata = identity if cell_id else {}
        request = self.client.session.msg("execute_request", content | fields, metadata=metadata)
        if subshell:
            request["header"]["subshell_id"] = subshell
        return request

    def run(self, code, *, interrupt_when=None, **options):
        request = self.request(code, **options)
        self.client.shell_channel.send(request)
        messages = []
        while not messages or messages[-1]["content"].get("execution_state") != "idle":
            message = self.client.get_iopub_msg(timeout=PATIENCE)
            if message["parent_header"].get("msg_id") == request["msg_id"]:
                messages.append(message)
                if interrupt_when and interrupt_when(Run({}, messages)):
                    self.manager.interrupt_kernel()
                    interrupt_when = None
        reply = self.client.get_shell_msg(timeout=PATIENCE)
        while reply["parent_header"]["msg_id"] != request["msg_id"]:
            reply = self.client.get_shell_msg(timeout=PATIENCE)
        return Run(reply["content"], messages)

    def run_ok(self, code, **options):
        run = self.run(code, **options)
        assert run.reply["status"] == "ok", run.reply
        assert "gradviz" not in run.printed("stderr"), run.printed("stderr")
        return run
