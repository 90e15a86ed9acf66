"""A pass says whether the program can read its gradients in the middle of the graph."""

import pytest
import torch
from torch import nn

from gradviz.model.facts import BackwardPass
from tests.capture.test_summaries import facts_of

TAPS = {
    "tensor hook": lambda hidden: hidden.register_hook(torch.clone),
    "retained gradient": lambda hidden: hidden.retain_grad(),
}


@pytest.mark.parametrize("tap", TAPS)
def test_a_tap_on_a_tensor_marks_only_its_own_pass(tap):
    def program():
        weight = torch.ones(3, requires_grad=True)
        tapped, other = weight * 2, weight * 3
        TAPS[tap](tapped)
        other.sum().backward()
        tapped.sum().backward()

    assert [each.may_be_tapped for each in facts_of(program, BackwardPass)[0]] == [False, True]


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook", "ignore:Full backward hook is firing")
@pytest.mark.parametrize("register", ["register_backward_hook", "register_full_backward_hook"])
def test_a_hook_on_a_block_marks_the_pass(register):
    def program():
        model = nn.Sequential(nn.Linear(3, 3), nn.Sequential(nn.Linear(3, 3), nn.Tanh()))
        model(torch.ones(2, 3)).sum().backward()
        getattr(model[1], register)(lambda *_: None)
        model(torch.ones(2, 3)).mean().backward()

    assert [each.may_be_tapped for each in facts_of(program, BackwardPass)[0]] == [False, True]
