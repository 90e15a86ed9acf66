"""The work for a call does not grow with what the call does not touch. Work is counted here, not timed."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

import gradviz
from gradviz.capture.measure import numbers
from tests.capture.programs import blamed

PACKAGE = str(Path(gradviz.__file__).parent)


def lines_run(program, *args):
    """How many lines of gradviz's own run for this program."""
    lines = 0

    def count(frame, event, _):
        nonlocal lines
        lines += 1
        return count if frame.f_code.co_filename.startswith(PACKAGE) else None

    before = sys.gettrace()
    with gradviz.trace() as trace:
        sys.settrace(count)
        try:
            program(*args)
        finally:
            sys.settrace(before)
    assert (trace.to_dict()["fault"], trace.findings) == (None, [])
    return lines


def test_a_deep_stack():
    def descend(depth):
        if depth:
            descend(depth - 1)
        for _ in range(0 if depth else 200):
            torch.ones(2, requires_grad=True).tanh()

    assert lines_run(descend, 800) < 1.1 * lines_run(descend, 200)


def test_the_graph_before_the_target_of_a_derivative():
    def roll_out(steps):
        layer, position = nn.Linear(3, 3), torch.ones(3, requires_grad=True)
        for _ in range(steps):
            position = (
                position
                - 0.01 * torch.autograd.grad(layer(position).tanh().sum(), position, create_graph=True)[0]
            )

    assert lines_run(roll_out, 160) < 4.4 * lines_run(roll_out, 40)


def largest_reduced(program):
    """The most elements that any sum, norm or copy was given while the program was traced."""
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as seen, gradviz.trace() as trace:
        program()
    assert trace.to_dict()["fault"] is None
    readers = ("aten::sum", "aten::linalg_vector_norm", "aten::dot", "aten::copy_", "aten::isfinite")
    return max(torch.Size(each.input_shapes[0]).numel() for each in seen.events() if each.name in readers)


WRITES = {
    "index_copy_": lambda table, rows, new: table.index_copy_(0, rows, new),
    "index_add_": lambda table, rows, new: table.index_add_(0, rows, new),
    "assignment": lambda table, rows, new: table.__setitem__(rows, new),
    "slice": lambda table, _, new: table.__setitem__(slice(0, 4), new),
    "scatter_": lambda table, rows, new: table.scatter_(0, rows[:, None].expand(-1, 8), new),
}


@pytest.mark.parametrize("write", WRITES)
def test_the_rest_of_a_table(write):
    table, rows = torch.zeros(100_000, 8), torch.arange(4)

    def program():
        weight = torch.ones(4, 8, requires_grad=True)
        for _ in range(6):
            (weight - table[rows]).square().mean().backward()
            weight.grad = None
            WRITES[write](table, rows, torch.rand(4, 8))

    assert largest_reduced(program) < 1_000


@pytest.mark.parametrize("write", WRITES)
def test_a_nan_written_to_some_rows_is_still_traced(write):
    def program():
        table, rows, weight = torch.zeros(100_000, 8), torch.arange(4), torch.ones(4, 8, requires_grad=True)
        new = torch.full((4, 8), -1.0).sqrt()  # culprit
        WRITES[write](table, rows, new)
        (weight - table[rows]).square().mean().backward()

    blamed(program, "nonfinite")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_narrow_table_is_widened_a_part_at_a_time(dtype):
    table = torch.ones(4 * numbers.PART_SIZE // 64, 64, dtype=dtype)
    assert largest_reduced(lambda: table * 2) == numbers.PART_SIZE
    assert numbers.total(table) == table.numel()


# Any read beside the page that holds the tensor is a segmentation fault.
FENCED = """
import ctypes, mmap, torch
from gradviz.capture.measure import peek

PAGE = mmap.PAGESIZE
memory = mmap.mmap(-1, 3 * PAGE)
page = torch.frombuffer(memory, dtype=torch.float32, offset=PAGE, count=PAGE // 4).fill_(1)
for fence in (page.data_ptr() - PAGE, page.data_ptr() + PAGE):
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence), ctypes.c_size_t(PAGE), 0) == 0
for tensor in (page[:1], page[-1:], page[-1], page[-3:], page[-256:]):
    assert peek.is_surely_finite(tensor) and peek.elements(tensor) == tensor.flatten().tolist()
assert peek.is_surely_finite(page)
for tensor in (page[-1:].expand(64), page[-8::2], page[-4:].view(2, 2).T):
    assert not peek.is_surely_finite(tensor) and peek.elements(tensor) is None
page[-1] = torch.nan
assert not peek.is_surely_finite(page) and peek.is_surely_finite(page[:-1])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
def test_a_peek_reads_only_the_tensors_own_bytes():
    done = subprocess.run([sys.executable, "-c", FENCED], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
