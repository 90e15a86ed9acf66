import pytest

from gradviz.verify.cells.needed import needed_cells
from gradviz.verify.program import Execution
from tests.verify.programs import LOOP, MODEL


def needed(*cells, involved=(), data=()):
    """A cell is its text, or its text and other fields."""
    fields = [(cell, {}) if isinstance(cell, str) else cell for cell in cells]
    history = [
        Execution(**{"text": text, "count": count, "failed": False} | rest)
        for count, (text, rest) in enumerate(fields, 1)
    ]
    return [cell.count for cell in needed_cells(history, involved, data)]


@pytest.mark.parametrize(
    "aside",
    [
        "print(head, head.weight.norm())",
        "head",
        "head.weight.norm(), x.mean()",
        "for epoch in range(100):\n    train_another_model()",
        "ax = plt.gca()\nax.set_title('loss')",
        "torch.save(head.state_dict(), 'best.pt')",
        "plt.plot(head(x).detach())",
        "other = torch.nn.Linear(2, 2)\nother.train()",
        "!rm -r runs\n%pip install something",
        "%load_ext gradviz\n%matplotlib inline",
        "%gradtrace",
        "%%writefile notes.txt\nhead = 1",
        "gradviz.last().verify()",
        "this is no Python",
        "loss = state = None",
        "def evaluate():\n    head.eval()",
    ],
)
def test_cells_that_the_traced_one_does_not_depend_on_are_left_out(aside):
    assert needed(MODEL, aside, f"%%gradtrace\n{LOOP}") == [1, 3]


@pytest.mark.parametrize(
    "change",
    [
        "head.eval()",
        "x = x * 100",
        "x *= 100",
        "x[0] = 1",
        "for p in head.parameters():\n    p.requires_grad = False",
        "torch.nn.init.zeros_(head.weight)",
        "torch.manual_seed(3)",
        "%cd data",
        "%run settings.py",
        "%time head.double()",
        "%%time\nhead.double()",
        "import os\nos.environ['MODE'] = 'fast'",
        "from settings import *",
        "def freeze():\n    head.requires_grad_(False)\nfreeze()",
    ],
)
def test_cells_that_may_change_what_it_uses_are_kept(change):
    assert needed(MODEL, change, LOOP) == [1, 2, 3]


def test_a_function_needs_the_globals_of_the_time_it_is_called():
    assert needed("def train():\n    return rate", "rate = 1", "rate = 2", "unused = 3", "train()") == [
        1,
        3,
        5,
    ]


def test_an_object_needs_the_version_of_the_class_that_made_it():
    old, new = ("class Net: size = 1", {"cell_id": "a"}), ("class Net: size = 2", {"cell_id": "a"})
    assert needed(old, "net = Net()", new, "net.size") == [1, 2, 4]
    assert needed(old, "net = Net()", new, "net = Net()", "net.size") == [3, 4, 5]


@pytest.mark.parametrize("failed", [True, False])
def test_earlier_attempts_at_the_traced_cell_are_left_out(failed):
    attempt, traced = "carry = step(carry)", "%%gradtrace\ncarry = step(carry)"
    assert needed("carry = step = None", (attempt, {"failed": failed}), traced) == [1, 3]
    edited = ("carry = step(carry, 1)", {"failed": failed, "cell_id": "loop"})
    assert needed("carry = step = None", edited, (traced, {"cell_id": "loop"})) == [1, 3]


def test_a_failed_cell_counts_only_for_the_names_that_it_bound():
    assert needed((MODEL + "oops", {"failed": True}), ("head.oops()", {"failed": True}), LOOP) == [1, 3]


def test_sharing_a_setting_does_not_make_another_experiment_needed():
    settings = "from parts import Net, Other, train\nWIDTH, device = 4, torch.device(0)"
    assert needed(settings, "train(Other(WIDTH).to(device))", "train(Net(WIDTH).to(device))") == [1, 3]


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (
            "other = Net()\nfor batch in loader:\n    other(batch).backward()\ntorch.save(other, 'best.pt')",
            [1, 3],
        ),
        ("torch.manual_seed(1)\nbar = tqdm(loader)\nfor batch in bar:\n    bar.set_description('a')", [1, 3]),
        ("fit(Net(), loader, x)", [1, 3]),
        ("x.mul_(2)", [1, 2, 3]),
        ("np.random.shuffle(x)", [1, 2, 3]),
        ("loader.dataset.transform = None", [1, 2, 3]),
        ("def scale(values):\n    values *= 2\nscale(x)", [1, 2, 3]),
    ],
)
def test_sharing_data_makes_a_cell_needed_only_if_it_changes_the_data(other, expected):
    start = "from parts import Net, fit, load, np, torch, tqdm\nloader, x = load()"
    assert needed(start, other, "fit(Net(), loader, x)  # traced", data=["loader", "x"]) == expected


def test_variables_of_unknown_origin_can_be_changed_too():
    assert needed("%run model.py", "net.eval()", "train(net)") == [1, 2, 3]


def test_a_seed_is_replaced_by_a_later_one():
    assert needed("torch.manual_seed(1)\nexperiment()", MODEL, LOOP) == [2, 3]


def test_a_cell_that_the_fix_edits_is_kept():
    assert needed(MODEL, "unused = 1", LOOP, involved={2}) == [1, 2, 3]
