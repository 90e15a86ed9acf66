"""Work that the traced thread hands to others is recorded like its own, and runs as it would untraced."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import gradviz
from tests.capture.programs import blamed, healthy, run_both, state_of
from tests.stacks.harness import Trap, check, model_with


def in_a_pool(function, shares):
    with ThreadPoolExecutor(len(shares)) as pool:
        return list(pool.map(function, shares))


def on_threads(function, shares):
    results = {}

    def work(index, share):
        results[index] = function(share)

    threads = [threading.Thread(target=work, args=each) for each in enumerate(shares)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return [results[index] for index in range(len(shares))]


def beside_the_traced_thread(function, shares):
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(function, shares[0] * 1)
        return [function(shares[1]), other.result()]


@pytest.fixture(params=[in_a_pool, on_threads, beside_the_traced_thread])
def spread(request):
    """The threads change over as often as Python lets them."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield request.param
    sys.setswitchinterval(interval)


def fit(model, forward, spread, steps):
    """Two shares' gradients add up to the same bits in either order."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in steps:
        optimizer.zero_grad()
        torch.cat(spread(forward, torch.randn(6, 4).chunk(2))).square().mean().backward()
        optimizer.step()
    return state_of(model)


@pytest.mark.parametrize("phase", [None, "forward", "backward"])
@pytest.mark.parametrize("reentrant", [None, True, False])
def test_a_nan_on_a_worker_has_its_line(spread, phase, reentrant):
    if reentrant and phase == "backward" and torch.__version__ < "2.10":
        pytest.xfail("the call of `checkpoint` is blamed, and not the line inside")

    def program(trap):
        model = model_with(trap)

        def forward(share):
            hidden = model[0](share).relu_()
            rest = model[1:]
            return rest(hidden) if reentrant is None else checkpoint(rest, hidden, use_reentrant=reentrant)

        return fit(model, forward, spread, trap.steps())

    result = check(program, phase)
    if phase is None:
        assert (result["steps"], any(result["history"]["reach"])) == (6, False)
        assert not any("out of sight" in each for each in result["blind_spots"])


def test_a_write_on_a_worker_is_blamed(spread):
    def program():
        layer = nn.Linear(4, 2)

        def forward(share):
            scores = layer(share).sigmoid()
            scores += 1  # culprit
            return scores

        fit(layer, forward, spread, range(2))

    blamed(program, "inplace-modified")


def test_a_worker_with_no_line_of_the_users_goes_by_the_line_that_started_it():
    def program():
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
        nn.init.constant_(model[1].weight, 3e38), nn.init.constant_(model[0].bias, 9)
        with ThreadPoolExecutor(1) as pool:
            scores = pool.submit(model, torch.ones(2, 4))  # culprit
            scores.result().sum().backward()

    assert blamed(program, "nonfinite")["culprit"]["module"] == "model[1]"


def test_a_pool_that_outlives_its_jobs_is_left_as_it_was():
    with ThreadPoolExecutor(1) as pool:

        def program():
            model = model_with(Trap(None))
            return fit(model, model, lambda forward, shares: list(pool.map(forward, shares)), range(12))

        assert not any(healthy(program)["history"]["reach"])
        assert pool.submit(torch._C._len_torch_function_stack).result() == 0


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_a_job_that_outlives_its_trace_keeps_the_fast_path():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder, inputs = nn.TransformerEncoder(layer, 1).eval(), torch.randn(2, 3, 8)
    padding, has_ended = torch.tensor([[0, 0, 1], [0, 0, 0]]).bool(), threading.Event()

    @torch.no_grad()
    def infer(inputs):
        has_ended.wait()
        return encoder(inputs, src_key_padding_mask=padding)

    with ThreadPoolExecutor(1) as pool:
        with gradviz.trace():
            result = pool.submit(infer, inputs)
        has_ended.set()
        assert result.result().equal(infer(inputs))
    assert "__call__" not in vars(nn.TransformerEncoder)


def test_a_job_that_trains_by_itself_counts_as_unseen():
    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(5):
            optimizer.zero_grad()
            F.mse_loss(model(torch.ones(2, 4)), torch.ones(2, 1)).backward()
            optimizer.step()
        return state_of(model)

    data = healthy(lambda: in_a_pool(train, [nn.Linear(4, 1)]))
    assert (data["backward_calls"], data["unseen_backward_calls"]) == (0, 5)


def test_a_job_that_builds_no_graph_is_not_recorded():
    assert run_both(lambda: in_a_pool(lambda data: data.exp().sum(), [torch.ones(3)]))["operations"] == 1


def test_an_error_on_a_worker_is_the_same():
    assert "mat1 and mat2" in run_both(lambda: in_a_pool(nn.Linear(4, 1), [torch.ones(2, 3)]))["error"]
