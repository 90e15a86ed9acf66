"""A call gets its own line, though the stack that usually comes next is all but the same."""

import runpy

import pytest
import torch

import gradviz
from gradviz.capture.clock import Clock
from gradviz.capture.outlet import Outlet
from gradviz.capture.record import Codes, Modules, Sites
from gradviz.capture.schedule import Schedule
from gradviz.model.steps import Detail
from tests.capture.programs import blamed

HELPER = "def root(x):\n    return x.sqrt()\n"


def test_the_same_line_from_another_caller():
    sites = Sites(Codes(Outlet(print)), Modules(), Schedule(Clock(), lambda: Detail.SUMMARY))

    def where():
        return sites.current(0)[0]

    def other_caller():
        return where()

    found = [where() if turn % 7 else other_caller() for turn in range(50)]
    callers = [site.frames[1].code.co_name for site in found]
    assert [name == "other_caller" for name in callers] == [turn % 7 == 0 for turn in range(50)]
    assert len(set(found)) == 2


@pytest.mark.parametrize("steps", [1, 20])
def test_equal_code_from_another_file(steps, tmp_path):
    for name in ("usual.py", "odd.py"):
        (tmp_path / name).write_text(HELPER)
    usual, odd = (runpy.run_path(str(tmp_path / name))["root"] for name in ("usual.py", "odd.py"))
    assert usual.__code__ == odd.__code__
    with gradviz.trace() as trace:
        for root, number in [*[(usual, 1.0)] * steps, (odd, -1.0)]:
            root(torch.full((2,), number, requires_grad=True)).sum().backward()
    (finding,) = trace.findings
    assert finding.culprit.file.endswith("odd.py")


def test_the_same_call_on_another_line():
    def program():
        for step in range(20):
            weight = torch.full((2,), 1.0 if step < 19 else -1.0, requires_grad=True)
            if step < 19:
                usual = weight.sqrt()
            else:
                odd = weight.sqrt()  # culprit
            (usual if step < 19 else odd).sum().backward()

    blamed(program, "nonfinite")
