"""No record is its own ancestor, whatever a program assigns to `.data`."""

import gc
import math

import pytest
import torch
from torch.nn import functional as F

import gradviz
from gradviz.model.records import Value

REASSIGNMENTS = {
    "a copy": lambda a, b: setattr(a, "data", a.data.clone()),
    "a padded copy": lambda a, b: setattr(a, "data", F.pad(a.data, (0, 0))),
    "a cast": lambda a, b: setattr(a, "data", a.detach().double().float()),
    "a swap": lambda a, b: [setattr(to, "data", new) for to, new in ((a, b.data), (b, a.data))],
}


@pytest.mark.parametrize("name", REASSIGNMENTS)
@pytest.mark.parametrize("start", [1.0, math.nan])
def test_every_record_is_newer_than_its_inputs(name, start):
    first, second = (torch.full((2,), start, requires_grad=True) for _ in range(2))
    with gradviz.trace() as trace:
        (first * second).sum().backward()
        for _ in range(3):
            REASSIGNMENTS[name](first, second)
        (first * second).sum().backward()
        records = [item for item in gc.get_objects() if type(item) is Value]
    assert records
    assert all(source.serial < record.serial for record in records for source in record.inputs)
    assert {finding.kind for finding in trace.findings} == ({"nonfinite"} if math.isnan(start) else set())
