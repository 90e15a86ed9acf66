"""Programs that tempt a rule into a wrong edit. Whatever is offered must run and cure."""

import importlib
import os
import sys

import pytest
import torch

import gradviz
from gradviz.model.records import Document
from gradviz.source.edits import NoEdit, Patch
from gradviz.source.search import calls_of
from gradviz.source.syntax import statements
from gradviz.verify.edits import apply_edits, edited_files
from tests.kinds.marked import quiet, source
from tests.kinds.programs import apply, run
from tests.kinds.test_untraced import explained

START = """
net = nn.Linear(3, 3)
optimizer = torch.optim.SGD(net.parameters(), 0.01)
x, labels = torch.randn(5, 3), torch.tensor([0, 1, 2, 0, 1])
"""


def training(body, above=""):
    lines = [*body.split("; "), "optimizer.zero_grad()", "loss.backward()", "optimizer.step()"]
    return source(START, above, "for _ in range(6):\n" + "".join(f"    {line}\n" for line in lines))


CURED = {
    "torch under another name": training(
        "loss = T.sqrt(net(x) * (x > 0) * net(x).sign()).sum()", "import torch as T"
    ),
    "a loss kept in an attribute": training(
        "loss = task.criterion(net(x), labels)",
        "import types\ntask = types.SimpleNamespace(criterion=F.nll_loss)",
    ),
    "a loss kept in a variable": training("loss = criterion(net(x), labels)", "criterion = F.nll_loss"),
    "a sum as the receiver": training("loss = (net(x).square() * (x > 0)).sqrt().sum() * 2"),
    "a conditional as the operand": training(
        "loss = torch.sqrt(net(x) * (x > 0) * net(x).sign() if x.ndim else x).sum()"
    ),
    "a number among the tensors": training(
        "parts = [net(x).square().mean(), 0.5]; loss = torch.tensor(parts).sum()"
    ),
    "tensors of one element": training(
        "loss = (torch.tensor([net(x)[0, :1], net(x)[1, :1]]) @ x[0, :2]) ** 2"
    ),
    "a conditional loss": training("h = net(x).tanh(); loss = h.sum(); optimizer.zero_grad()").replace(
        "    optimizer.zero_grad()\n    loss.backward()",
        "    (loss if x.ndim else -loss).backward()\n    h.mean().backward()",
    ),
    "a state with a counter": training(
        "state = [(net(x) + state[0]).tanh(), state[1] + 1]; loss = state[0].sum()", "state = [0, 0]"
    ),
    "a state under a loss of many terms": training(
        "state = (net(x) + state).tanh(); loss = sum(F.mse_loss(state, x * k) for k in range(8))", "state = 0"
    ),
    "an update by hand from autograd.grad": source(
        "w = torch.ones(3, requires_grad=True)\nfor _ in range(4):\n"
        "    (slope,) = torch.autograd.grad(w.square().sum(), w)\n    w -= 0.1 * slope"
    ),
}
NOT_EDITED = {
    "an operator inside a distribution": training("loss = Normal(0, net(x).relu(), False).log_prob(x).sum()"),
    "a number as the base": training("loss = (base ** net(x)).sum()", "base = -2.0"),
    "an operator that a builtin calls": training("loss = sum(map(torch.log, [net(x).relu()])).sum()"),
    "a positional argument in the way": training("loss = net(x)[:1].std(0, True).sum()"),
    "options that are passed on": training(
        "loss = net(x)[:1].std(**options).sum()", "options = {'dim': 0, 'correction': 1}"
    ),
    "a state that cannot be assigned to": training(
        "state = State((net(x) + state.h).tanh()); loss = state.h.sum()",
        "import collections\nState = collections.namedtuple('State', 'h')\nstate = State(0)",
    ),
    "a name that is not imported": source("from torch import ones, exp").replace("import torch\n", "")
    + "w = ones(3, requires_grad=True)\n(w * 2).sum().backward()\nw -= w.grad\n",
}


@pytest.mark.parametrize("code", CURED.values(), ids=CURED)
def test_every_edit_runs_and_cures(code, tmp_path):
    fixes = [fix for fix in run(code, tmp_path).alarms[0].fixes if fix.edits]
    assert fixes
    for fix in fixes:
        quiet(apply(fix, code), tmp_path)


@pytest.mark.parametrize("code", NOT_EDITED.values(), ids=NOT_EDITED)
def test_no_edit_is_offered_where_it_would_fail(code, tmp_path):
    assert [fix.title for fix in run(code, tmp_path).alarms[0].fixes] == []


def test_a_write_for_the_callers_sake_is_not_made_out_of_place(tmp_path):
    code = training("h = net(x).exp(); shift(h); loss = h.sum()", "def shift(values):\n    values += 1")
    assert [fix.title for fix in run(code, tmp_path).alarms[0].fixes] == ["Give backward a copy of its own"]


@pytest.mark.parametrize("update", ["w -= 0.1 * w.grad", "step = 0.1 * w.grad\n    w.sub_(step)"])
def test_an_untraced_update_goes_under_no_grad(update, tmp_path):
    code = source(
        "w = torch.ones(3, requires_grad=True)\nfor _ in range(9):\n"
        f"    w.square().sum().backward()\n    {update}\n    w.grad.zero_()"
    )
    (fix,) = explained(run(code, tmp_path, traced=False)).findings[0].fixes
    assert (fix.title, fix.safety) == ("Write under `no_grad`", "safe")
    assert run(apply(fix, code), tmp_path).variables["w"].max() < 0.2


@pytest.mark.parametrize(
    "body",
    [
        "h = net(x).relu(); h += x  # culprit; loss = h.sum()",
        "h = torch.sigmoid(net(x)); total += 1; h.mul_(2)  # culprit; loss = h.sum()",
        "h = net(x); out = h * h; h += x  # culprit; loss = (out + h).sum()",
        "total += 1; loss = block(x).sum()",
    ],
)
def test_an_untraced_write_is_found_from_the_graph_and_the_source(body, tmp_path):
    above = "total = 0\nact = nn.Tanh()\n"
    if "block" in body:
        above += "def block(x):\n    h = act(net(x))\n    h += x  # culprit\n    return h"
    code = training(body, above)
    (finding,) = explained(run(code, tmp_path, traced=False)).findings
    assert finding.culprit.source.endswith("# culprit") and "h" in finding.names
    quiet(apply(finding.fixes[0], code), tmp_path)


def test_two_writes_that_both_fit_are_listed_and_not_edited(tmp_path):
    block = "def {}(x):\n    h = net(x).relu()\n    h += x\n    return h\n"
    code = training("loss = one(x).sum()", block.format("one") + block.format("other"))
    (finding,) = explained(run(code, tmp_path, traced=False)).findings
    assert [place.function for place in finding.related if place.role == "written"] == ["one", "other"]
    assert finding.fixes == ()


def patched(code, change):
    document, patch = Document("train.py", None, None, code, code), Patch()
    change(patch, document)
    return apply_edits(code, patch.edits())


@pytest.mark.parametrize(
    ("line", "around", "expected"),
    [
        ("f(a) * 2", ("", " + 1"), "(a + 1) * 2"),
        ("f(a + 1) * 2", ("", ""), "(a + 1) * 2"),
        ("print(f(a + 1))", ("", ""), "print(a + 1)"),
        ("f(a if a else 1)", ("", " + 1"), "(a if a else 1) + 1"),
        ("f(-a).real", ("0.1 * ", ""), "(0.1 * (-a)).real"),
        ("2 ** f(a)", ("abs(", ")"), "2 ** abs(a)"),
    ],
)
def test_brackets_are_kept_where_they_matter(line, around, expected):
    def change(patch, document):
        (call,) = calls_of("f", document)
        patch.unwrap(call, call.arguments[0], around)

    assert patched(f"a = 1\nb = {line}\n", change) == f"a = 1\nb = {expected}\n"


@pytest.mark.parametrize(
    ("code", "added"),
    [
        ("def f(a):\n    return a\nb = 1\n", "c"),
        ("def f(a):\n    a = 1\n    b = 2\n", "b = b"),
        ("def g(b):\n    pass\ndef f(a):\n    return a\n", "b"),
        ("def f(a):\n    a = 1\n", "print(end=1, end=2)"),
    ],
)
def test_code_that_cannot_run_is_not_offered(code, added):
    def change(patch, document):
        patch.insert_before(next(each for each in statements(document) if each.function_name == "f"), added)

    with pytest.raises(NoEdit):
        patched(code, change)


def test_what_is_there_is_not_added_again():
    code = "a = 1\nb = abs(a).detach()\nb.zero_grad()\n"
    changes = [
        lambda patch, document: patch.append(calls_of("abs", document)[0], ".detach()"),
        lambda patch, document: patch.append(calls_of("detach", document)[0], ".detach()"),
        lambda patch, document: patch.insert_after(statements(document)[1], "b.zero_grad()"),
    ]
    for change in changes:
        with pytest.raises(NoEdit):
            patched(code, change)


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    path = tmp_path / "edited_net.py"

    def write(text):
        stamp = path.stat().st_mtime + 1 if path.exists() else 1
        path.write_text(text)
        os.utime(path, (stamp, stamp))
        return importlib.import_module("edited_net")

    yield write
    del sys.modules["edited_net"]


FORWARD = "def forward(w):\n    h = w.exp()\n    h += 1\n    return h.sum()\n\ndef other():\n    return 1\n"


def failing(net):
    with pytest.raises(RuntimeError), gradviz.trace() as trace:
        net.forward(torch.ones(3, requires_grad=True)).backward()
    return trace.findings[0]


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        (("    h = w", "    n = 0\n    n += 1\n    h = w"), ""),
        (("h += 1", "h += 2"), ""),
        (("h += 1", "h *= 1"), ""),
        (("h += 1", "# h += 1"), ""),
        (("return 1", "return 2"), "    h += 1"),
    ],
)
def test_a_file_that_changed_after_its_import_is_not_edited(module, change, shown):
    module(FORWARD)
    finding = failing(module(FORWARD.replace(*change)))
    assert (finding.culprit.line, finding.culprit.source, finding.fixes) == (3, shown, ())
    assert "this file changed since it was imported" in finding.notes[0]


@pytest.mark.parametrize("new", ["a < a", "b < a", "a > b", "a < 1"])
def test_a_changed_variable_or_comparison_is_a_change(module, new):
    text = FORWARD.replace("other():\n    return 1", "other(a, b):\n    return {}")
    module(text.format("a < b"))
    finding = failing(module(text.format(new)))
    assert finding.culprit.is_outdated and not finding.fixes


@pytest.mark.parametrize(
    ("old", "new", "is_changed"),
    [
        ("scale=1", "scale=2", True),
        ("scale=1", "scale=True", True),
        ("*, size=(1, 2)", "*, size=(1, 3)", True),
        ("a=1, b=2", "a, b=2", True),
        ("act=math.exp", "act=math.log", True),
        ("scale=-1.0, act=math.exp", "scale = -1., act=math.exp", False),
        ("seen=[], size=SIZE", "seen=[], size=SIZE", False),
    ],
)
def test_a_changed_default_argument_is_a_change(module, old, new, is_changed):
    text = "import math\nSIZE = 1\n" + FORWARD.replace("other()", "other({})") + "SIZE = 2\n"
    net = module(text.format(old))
    if "seen" in old:
        net.other.__defaults__[0].append(1)
    finding = failing(module(text.format(new)))
    assert (bool(finding.culprit.is_outdated), not finding.fixes) == (is_changed, is_changed)


def test_the_old_text_is_shown_if_an_earlier_trace_read_it_and_a_reload_ends_that(module):
    net = module(FORWARD)
    (fixed,) = edited_files(failing(net).fixes[0]).values()
    finding = failing(module(fixed))
    assert (finding.culprit.source, finding.culprit.is_outdated, finding.fixes) == ("    h += 1", True, ())
    importlib.reload(module("\n" + FORWARD))
    assert failing(net).fixes[0].edits[0].start == 4


def test_code_that_has_only_moved_is_found_where_it_is_now(module):
    module(FORWARD)
    finding = failing(module("# one\n# two\n" + FORWARD.replace("h += 1", "h+=1")))
    assert (finding.culprit.line, finding.fixes[0].edits[0].original) == (5, "    h+=1\n")


def test_a_comment_is_no_change_and_nor_is_a_rewritten_assert(module):
    module(FORWARD)
    assert failing(module(FORWARD.replace("h += 1", "h += 1  # why"))).fixes
    with pytest.raises(RuntimeError), gradviz.trace() as trace:
        h = torch.ones(3, requires_grad=True).exp()
        assert h.shape == (3,) and all(each > 0 for each in h)
        h += 1
        h.sum().backward()
    assert trace.findings[0].fixes


def test_a_name_from_one_file_is_not_used_in_another(module, tmp_path):
    module("import torch\ndef optimizer_for(net):\n    return torch.optim.SGD([net.weight], 0.1)\n")
    code = training(
        "loss = net(x).square().mean()", "import edited_net\noptimizer = edited_net.optimizer_for(net)"
    )
    code = code.replace("optimizer = torch.optim.SGD(net.parameters(), 0.01)\n", "")
    (fix,) = run(code, tmp_path).alarms[0].fixes
    quiet(apply(fix, code), tmp_path)
