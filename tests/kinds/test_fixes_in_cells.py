"""Fixes in a notebook, where the failed run's variables are still there when the cell runs again."""

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import gradviz
from gradviz.source import cells
from tests.kinds.programs import apply

SET_UP = """import torch
rnn = torch.nn.RNNCell(4, 2)
optimizer = torch.optim.SGD(rnn.parameters(), 0.1)
state = {start}
"""
TRAINING = """%%gradtrace
for _ in range(8):
    state = rnn(torch.ones(3, 4), state)
    optimizer.zero_grad()
    state.sum().backward()
    optimizer.step()
"""


@pytest.fixture
def run_cell():
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    shell.run_cell("%load_ext gradviz", store_history=True)
    yield lambda text: shell.run_cell(text, store_history=True).success
    shell.run_cell("%unload_ext gradviz")
    InteractiveShell.clear_instance()
    shell.restore_sys_module_state()
    cells.forget_all()


def test_state_from_an_earlier_cell_is_cured_by_running_only_the_fixed_cell(run_cell):
    run_cell(SET_UP.format(start="torch.zeros(3, 2)"))
    assert not run_cell(TRAINING)
    truncate, across = gradviz.last().findings[0].fixes
    assert run_cell(apply(truncate, TRAINING))
    assert gradviz.last().findings == []
    assert apply(across, TRAINING).startswith("%%gradtrace\nwaiting = []\n")


def test_state_that_starts_as_none_must_be_reset_and_is_not_detached_twice(run_cell):
    run_cell(SET_UP.format(start="None"))
    run_cell(TRAINING)
    fix = gradviz.last().findings[0].fixes[0]
    assert "run the one that first sets the state" in fix.effect
    fixed = apply(fix, TRAINING)
    assert not run_cell(fixed)
    (again,) = gradviz.last().findings
    assert "detach" not in again.culprit.source and "first sets it again" in again.help[0]
    assert not any(each.title.startswith("Detach") for each in again.fixes)
    run_cell(SET_UP.format(start="None"))
    assert run_cell(fixed)
