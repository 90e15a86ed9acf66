"""A warning names the same line, and is shown as often, as without a trace."""

import warnings
from contextlib import nullcontext

import pytest
import torch
from torch.nn import functional as F

import gradviz


def gradient_of_a_result():
    return torch.ones(2, requires_grad=True).exp().grad


def copied_tensor():
    torch.tensor(torch.ones(2))


def broadcast_loss():
    F.mse_loss(torch.ones(3, 1), torch.ones(3))


def softmax_without_dim():
    F.softmax(torch.ones(2, 2))


def spread_of_one():
    torch.ones(1).std()


def resized_out():
    torch.add(torch.ones(3), 1, out=torch.ones(2))


def two_lines_twice():
    for _ in range(2):
        torch.ones(1).std()
        torch.ones(1).std()


def the_users_own():
    warnings.warn("mine", stacklevel=1)


PROGRAMS = [gradient_of_a_result, copied_tensor, broadcast_loss, softmax_without_dim, spread_of_one]
PROGRAMS += [resized_out, two_lines_twice, the_users_own]


@pytest.fixture(autouse=True)
def warn_always():
    before = torch.is_warn_always_enabled()
    torch.set_warn_always(True)
    yield
    torch.set_warn_always(before)


@pytest.mark.parametrize("action", ["always", "default"])
@pytest.mark.parametrize("program", PROGRAMS)
def test_places_and_counts(program, action):
    def shown(setting):
        with warnings.catch_warnings(record=True, action=action) as caught, setting:
            program()
        return [(each.filename, each.lineno, str(each.message)) for each in caught]

    plain = shown(nullcontext())
    assert plain
    assert shown(gradviz.trace()) == plain
