"""A NaN that reaches its damage by an indirect way is still one finding, with the right origin."""

import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradviz.capture.record import Call
from tests.capture.programs import blamed


def test_a_gradient_that_is_handed_to_a_reentrant_checkpoint():
    def program():
        stem, block = nn.Linear(2, 2), nn.Linear(2, 2)
        optimizer = torch.optim.SGD([*stem.parameters(), *block.parameters()], lr=0.1)
        scores = checkpoint(block, stem(torch.ones(2)), use_reentrant=True)
        (scores * 0).square().sum().sqrt().backward()  # culprit
        optimizer.step()

    assert blamed(program, "nonfinite")["phase"] == "backward"


def test_a_gradient_that_a_later_pass_moves_to_other_memory():
    """DDP does this to accumulated gradients, with `gradient_as_bucket_view`."""

    def move(weight):
        weight.grad = weight.grad.clone()

    def program():
        layer = nn.Linear(2, 1, bias=False)
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
        (layer(torch.ones(2)) * 0).square().sqrt().backward()  # culprit
        layer.weight.register_post_accumulate_grad_hook(move)
        layer(torch.ones(2)).backward()
        optimizer.step()

    assert blamed(program, "nonfinite")["phase"] == "backward"


def test_a_batch_that_was_spoiled_after_it_was_cut_from_finite_data():
    def program():
        data = torch.ones(6, 2)
        batch = torch.stack([data[0], data[1]])  # culprit
        batch.numpy()[1, 0] = math.nan
        nn.Linear(2, 1)(batch).sum().backward()

    assert blamed(program, "nonfinite")["title"].startswith("`batch` holds NaN")


def test_an_update_after_which_the_parameters_were_not_read():
    def program():
        layer = nn.Linear(2, 1)
        optimizer = torch.optim.Adam(layer.parameters())
        for step in range(14):
            optimizer.zero_grad()
            layer(torch.ones(2)).square().backward()
            if step == 11:
                optimizer.state[layer.weight]["exp_avg_sq"].fill_(-1)
            optimizer.step()  # culprit

    finding = blamed(program, "nonfinite")
    assert (finding["phase"], finding["step"]) == ("update", 11)


@pytest.mark.parametrize(("divisor", "cause"), [(0, "division by 0"), (math.nan, "as a constant")])
def test_a_write_to_a_parameter_after_backward_is_an_update(divisor, cause):
    def program():
        layer = nn.Linear(2, 1)
        layer(torch.ones(2)).backward()
        with torch.no_grad():
            layer.weight.div_(divisor)  # culprit

    finding = blamed(program, "nonfinite")
    assert finding["phase"] == "update"
    assert cause in finding["title"]


def test_a_tensor_is_found_behind_many_numbers():
    tensor = torch.ones(1)
    assert Call(print, (*range(9), tensor), {"other": [tensor]}).tensors() == [tensor, tensor]


def test_a_call_that_may_have_effects_is_not_made_again_to_look_inside():
    """A collective call that is made twice leaves the job one call out of step, and it hangs."""
    runs = []

    @torch.library.custom_op("gradviz_tests::counted_log", mutates_args=())
    def counted_log(numbers: torch.Tensor) -> torch.Tensor:
        runs.append("operator")
        return numbers.log()

    def library_log(numbers):
        if torch.overrides.has_torch_function_unary(numbers):
            return torch.overrides.handle_torch_function(library_log, (numbers,), numbers)  # culprit
        runs.append("library")
        return numbers.log()

    library_log.__module__ = "torchlike"

    def program(log):
        weight = torch.ones(2, requires_grad=True)
        (weight * log(-torch.ones(2))).sum().backward()  # culprit

    for log in (torch.ops.gradviz_tests.counted_log, library_log):
        blamed(lambda log=log: program(log), "nonfinite")
    assert runs == ["operator", "operator", "library", "library"]  # once plain, and once traced


def fit(before_step=None, after_step=None):
    """The actions come in a step that is not sampled."""
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(14):
        optimizer.zero_grad()
        model(torch.randn(6, 4)).square().mean().backward()
        if before_step and step == 12:
            before_step(model)
        optimizer.step()
        if after_step and step == 12:
            after_step(model)


@pytest.mark.parametrize("clip", [None, torch.nn.utils.clip_grad_norm_, torch.nn.utils.clip_grad_value_])
def test_a_write_through_a_gradients_data_is_not_blamed_on_what_follows(clip, reading):
    def spoil(model):
        model.weight.grad.data.mul_(float("nan"))  # culprit
        if clip:
            clip(model.parameters(), 1.0)

    blamed(lambda: fit(before_step=spoil), "nonfinite")


def test_new_data_for_a_parameter_is_not_blamed_on_the_step_before(reading):
    def spoil(model):
        model.weight.data = (model.weight.data - 9).log()  # culprit

    blamed(lambda: fit(after_step=spoil), "nonfinite")
