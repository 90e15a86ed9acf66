"""A Ctrl-C that the program catches, at whatever moment, leaves the trace seeing and torch as it was."""

import sys
from contextlib import suppress
from itertools import count, product
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

import gradviz
from gradviz import capture
from tests.capture.programs import installed

CAPTURE = str(Path(capture.__file__).parent)
CLOSELY_WATCHED, ON_THE_SHORT_PATHS, GOING_TO_REST, AT_REST = 1, 5, 3, 5


def interrupted(moment, phase, warm_up, light):
    """Returns the trace and the function that was interrupted, or None if the phase has no such moment."""
    weight, moments, places = torch.ones(2, requires_grad=True), count(), []
    optimizer = torch.optim.SGD([weight], lr=1e-3)
    phases = {
        "forward and backward": lambda: F.relu(weight).sum().backward(),
        "step": optimizer.step,
        "zero_grad": optimizer.zero_grad,
    }

    def interrupt(frame, event, _):
        is_ours = frame.f_code.co_filename.startswith(CAPTURE)
        if event in ("call", "c_return") and is_ours and next(moments) == moment:
            places.append(frame.f_code.co_qualname)
            raise KeyboardInterrupt

    with gradviz.trace(light=light) as trace:
        for step in range(warm_up + 1):
            for name, run in phases.items():
                with suppress(KeyboardInterrupt):
                    sys.setprofile(interrupt if (step, name) == (warm_up, phase) else None)
                    run()
                sys.setprofile(None)
        with torch.enable_grad():  # torch's own step can be interrupted before it turns this back on
            (weight - 2).log().sum().backward()
    torch.set_grad_enabled(True)
    return (trace, places[0]) if places else None


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("phase", "warm_up", "light"),
    [
        *product(
            ["forward and backward", "step", "zero_grad"], [CLOSELY_WATCHED, ON_THE_SHORT_PATHS], [False]
        ),
        ("step", GOING_TO_REST, True),
        *product(["forward and backward", "step"], [AT_REST], [True]),
    ],
)
def test_a_later_nan_is_found(phase, warm_up, light):
    before = installed()
    for moment in count():
        if (result := interrupted(moment, phase, warm_up, light)) is None:
            break
        trace, place = result
        assert installed() == before, place
        assert trace.to_dict()["fault"] is None, place
        assert ("nonfinite", "forward") in [(each.kind, each.phase) for each in trace.findings], place
    assert moment > 10
