"""The cells that Apply lists. They are then run, in the same shell, and the model must learn."""

import textwrap

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import gradviz
from gradviz.capture.contents import survey
from gradviz.kinds import KINDS
from gradviz.notebook import history
from gradviz.notebook.rerun.plan import plan_for
from gradviz.notebook.rerun.shown import Shown
from gradviz.source import cells as registered
from gradviz.verify.edits import apply_edits

DATA = """import copy, torch
from torch import nn
torch.manual_seed(0)
x = torch.randn(16, 4)
y = x[:, :1].tanh()"""
NET = """class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 1)
    def forward(self, x):
        h = self.body(x).tanh()
        h += x
        return self.head(h)
"""
SOUND_NET = NET.replace("h += x", "h = h + x")
OPTIMIZER = "optimizer = torch.optim.Adam(model.parameters(), 0.05)"
LOOP = """losses = []
for _ in range(40):
    out = model(x)
    loss = (out - y).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
"""
TRAIN = f"%%gradtrace\n{LOOP}"


@pytest.fixture
def shell(monkeypatch):
    monkeypatch.setattr(history, "_executions", [])
    made = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    yield made
    made.run_cell("%unload_ext gradviz")
    InteractiveShell.clear_instance()
    made.restore_sys_module_state()
    registered.forget_all()


def planned(shell, texts, order=None, loads_at=0):
    """Runs the cells, by default from the top, and gives the plan with the cells as the fix leaves them."""
    counts = {}
    for turn, index in enumerate(order or range(len(texts))):
        if turn == loads_at:
            shell.run_cell("%load_ext gradviz", store_history=True)
        counts[index] = shell.execution_count
        shell.run_cell(texts[index], store_history=True, cell_id=str(index))
    finding = gradviz.last().findings[0]
    fix = next(each for each in finding.fixes if each.edits)
    cells = []
    for index, text in enumerate(texts):
        edits = [edit for edit in fix.edits if edit.cell == counts.get(index)]
        cells.append(Shown(str(index), apply_edits(text, edits), counts.get(index), bool(edits)))
    runs = history.so_far()
    return plan_for(finding, fix, cells, runs, runs[-1], survey(shell.user_ns, with_values=True)), cells


def followed(shell, texts, **options):
    plan, cells = planned(shell, texts, **options)
    assert plan.restart is None
    ticked = [int(step.cell) for step in plan.steps if not step.is_optional]
    for index in ticked:
        shell.run_cell(cells[index].text, store_history=True, cell_id=str(index)).raise_error()
    assert gradviz.last().findings == []
    assert shell.user_ns["losses"][-1] < shell.user_ns["losses"][0] / 4
    return ticked


@pytest.mark.parametrize(
    ("between", "expected"),
    [
        (["if True:\n    model = Net()", OPTIMIZER], [1, 2, 3, 4]),
        (["def build():\n    return Net()", "model = build()", OPTIMIZER], [1, 3, 4, 5]),
        (["class Wide(Net):\n    pass", "model = Wide()", OPTIMIZER], [1, 2, 3, 4, 5]),
        (["model = eval('Net')()", OPTIMIZER], [1, 2, 3, 4]),
        (["first = Net()", "model = copy.deepcopy(first)", OPTIMIZER], [1, 2, 3, 4, 5]),
        (["model = Net()", "optimizer = eval('torch.optim.Adam(model.parameters(), 0.05)')"], [1, 2, 3, 4]),
        (["model = Net()", "nn.init.zeros_(model.head.bias)", OPTIMIZER], [1, 2, 3, 4, 5]),
        (["baseline = Net()", "model = Net()", "print(model)", OPTIMIZER], [1, 3, 5, 6]),
    ],
)
@pytest.mark.parametrize("is_loaded_late", [False, True])
def test_whatever_holds_the_old_class_or_its_parameters_is_made_anew(
    shell, between, expected, is_loaded_late
):
    texts = [DATA, NET, *between, TRAIN]
    assert followed(shell, texts, loads_at=(len(texts) - 1) * is_loaded_late) == expected


def test_a_fix_in_a_function_leaves_the_model_alone(shell):
    function = "def squash(h):\n    h = h.exp()\n    h += 0\n    return h.log()"
    train = TRAIN.replace("model(x)", "squash(model(x))")
    assert followed(shell, [DATA, SOUND_NET, f"model = Net()\n{OPTIMIZER}", function, train]) == [3, 4]


def test_weights_that_hold_nan_are_made_anew(shell):
    train = TRAIN.replace("(out - y).square().mean()", "((out - y).square() * (x[:, :1] > -1)).sqrt().mean()")
    assert followed(shell, [DATA, SOUND_NET, "model = Net()", OPTIMIZER, train]) == [2, 3, 4]


@pytest.mark.parametrize(("start", "expected"), [("None", [1, 2]), ("torch.zeros(1, 1)", [2])])
def test_a_state_is_set_again_unless_the_fix_detaches_it_first(shell, start, expected):
    model = f"model = nn.GRU(4, 1)\n{OPTIMIZER}\nhidden = {start}\ny = torch.full((16, 1), 0.5)"
    train = TRAIN.replace("out = model(x)", "out, hidden = model(x, hidden)")
    assert followed(shell, [DATA, model, train]) == expected


def test_a_cell_below_runs_first_if_it_makes_what_another_needs(shell):
    assert followed(shell, [DATA, "model = Net()", OPTIMIZER, TRAIN, NET], order=[0, 4, 1, 2, 3]) == [
        4,
        1,
        2,
        3,
    ]


def test_other_training_of_the_old_model_is_left_to_the_user(shell):
    warm_up = "model.head(x).sum().backward()\noptimizer.step()"
    plan, _ = planned(shell, [DATA, NET, f"model = Net()\n{OPTIMIZER}", warm_up, TRAIN])
    assert [(step.cell, step.is_optional) for step in plan.steps][2:] == [("3", True), ("4", False)]


def test_an_object_that_no_cell_makes_takes_a_restart(shell):
    plan, _ = planned(shell, [DATA, NET, "globals()['model'] = Net()", OPTIMIZER, TRAIN])
    assert "No cell makes `model` anew" in plan.restart


LATE_FAULT = "out = model(x).exp()\n    if len(losses) > 30:\n        out += 0\n    out = out.log()"
LATE = TRAIN.replace("out = model(x)", LATE_FAULT)
STALE = TRAIN.replace("    optimizer.zero_grad()\n", "")
SCHEDULER = "scheduler = torch.optim.lr_scheduler."
COUNTER = """class Clock:
    def __init__(self):
        self.ticks = 0
    def runs(self):
        self.ticks += 1
        return self.ticks < 40"""


def test_a_fault_that_uses_nothing_up_leaves_the_other_cells_alone(shell):
    set_up = "history, kept, last = [], torch.zeros(40), {}"
    train = STALE.replace("    out =", "    x = x.to('cpu').float()\n    out =") + (
        "    nn.utils.clip_grad_norm_(model.parameters(), 1)\n    history.append(loss.detach())\n"
        "    kept[_] = last['loss'] = loss.item()\n"
    )
    assert (
        planned(shell, [DATA, SOUND_NET, "model = Net()", OPTIMIZER, set_up, train])[0].steps[0].cell == "5"
    )


@pytest.mark.parametrize(
    ("set_up", "change", "expected"),
    [
        (f"{SCHEDULER}OneCycleLR(optimizer, 0.1, 41)", ("    losses.a", "    scheduler.step()\n"), [3, 4, 5]),
        (f"{SCHEDULER}StepLR(optimizer, 28, 0.0)", ("    losses.a", "    scheduler.step()\n"), [3, 4, 5]),
        ("pass", ("    losses.a", "    optimizer.param_groups[0]['lr'] *= len(losses) < 28\n"), [3, 5]),
        ("step = 0", "while step < 40:\n    step += 1", [4, 5]),
        ("state = {'step': 0}", "while state['step'] < 40:\n    state['step'] += 1", [4, 5]),
        ("done = []", "for _ in range(len(done), 40):\n    done.append(1)", [4, 5]),
        ("batches = iter(range(40))", "for _ in batches:", [4, 5]),
        ("batches = (each for each in range(40))", "for _ in batches:", [4, 5]),
        (f"{COUNTER}\nclock = Clock()", "while clock.runs():", [4, 5]),
        (
            "step = 0\ndef runs():\n    global step\n    step += 1\n    return step < 40",
            "while runs():",
            [4, 5],
        ),
    ],
)
def test_what_the_faulty_run_used_up_is_made_anew(shell, set_up, change, expected):
    old, new = (
        ("for _ in range(40):", change) if isinstance(change, str) else (change[0], change[1] + change[0])
    )
    texts = [DATA, SOUND_NET, "model = Net()", OPTIMIZER, set_up, LATE.replace(old, new)]
    plan, cells = planned(shell, texts)
    assert [int(step.cell) for step in plan.steps] == expected
    for index in expected:
        shell.run_cell(cells[index].text, store_history=True, cell_id=str(index)).raise_error()
    assert len(shell.user_ns["losses"]) >= 39 and len(set(shell.user_ns["losses"][:9])) == 9


@pytest.mark.parametrize(
    "scaling",
    [
        "x /= 2",
        "x.div_(2)",
        "x[:, :] = x / 2",
        "x = x / 2",
        "halve(x)",
        "halve_all()",
        "part /= 2",
        "array /= 2",
    ],
)
@pytest.mark.parametrize("is_in_training", [False, True])
def test_data_is_not_scaled_twice(shell, scaling, is_in_training):
    views = "part, array = x[:], x.numpy()"
    functions = "def halve(values):\n    values /= 2\ndef halve_all():\n    x.mul_(0.5)"
    model, train = f"model = Net()\n{OPTIMIZER}", TRAIN
    if is_in_training:
        train = TRAIN.replace("losses = []", f"{scaling}\nlosses = []")
    else:
        model = f"{scaling}\n{model}"
    followed(shell, [DATA, views, functions, NET, model, train])
    scaled = shell.user_ns["x"]
    shell.run_cell(DATA)
    assert (scaled * 2).equal(shell.user_ns["x"])


@pytest.mark.parametrize(
    ("definition", "call"),
    [
        ("def train():\n{}    return losses", "train()"),
        ("def train(model=model, optimizer=optimizer):\n{}    return losses", "train()"),
        ("def fit(model, optimizer):\n{}    return losses\ntrain = lambda: fit(model, optimizer)", "train()"),
        (
            "def fit():\n{}    return losses\n"
            "class Job:\n    def run(self):\n        return fit()\njob = Job()",
            "job.run()",
        ),
    ],
)
@pytest.mark.parametrize("fault", ["in the model", "NaN"])
def test_training_may_be_defined_in_another_cell(shell, definition, call, fault):
    loop, net = LOOP, NET
    if fault == "NaN":
        loop, net = (
            LOOP.replace("(out - y).square()", "((out - y).square() * (x[:, :1] > -1)).sqrt()"),
            SOUND_NET,
        )
    function = definition.format(textwrap.indent(loop, "    "))
    followed(shell, [DATA, net, "model = Net()", OPTIMIZER, function, f"%%gradtrace\nlosses = {call}"])


def test_a_checkpoint_of_the_faulty_run_is_not_resumed_from(shell, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    resume = "import os\nif os.path.exists('last.pt'):\n    model.load_state_dict(torch.load('last.pt'))"
    train = TRAIN.replace("(out - y).square()", "((out - y).square() * (x[:, :1] > -1)).sqrt()")
    train += "torch.save(model.state_dict(), 'last.pt')"
    assert followed(shell, [DATA, SOUND_NET, "model = Net()", OPTIMIZER, resume, train]) == [2, 3, 5]
    (tmp_path / "last.pt").unlink()
    plan, _ = planned(shell, [DATA, SOUND_NET, f"model = Net()\n{resume}", OPTIMIZER, train])
    assert not plan.steps[0].is_optional and "it loads `'last.pt'`" in plan.steps[0].why


def test_weights_that_a_fault_has_spoiled_are_made_anew(shell, monkeypatch):
    monkeypatch.setattr(KINDS["stale-gradient"], "spoils_weights", True)
    parts = ["body = Net()", "other = Net()", "model = nn.Sequential(body)", OPTIMIZER]
    assert followed(shell, [DATA, SOUND_NET, *parts, STALE]) == [2, 4, 5, 6]
