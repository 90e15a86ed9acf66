"""Training as it is done on GPUs. Without one, a part runs on the CPU with numbers read late."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import gradviz
from gradviz.capture.measure import numbers
from tests.capture.programs import needs_cuda
from tests.stacks.gpu_models import BAD_STEP, MODELS, TIERS, Causal, Convolutional, Recurrent, fit, traced

each_setting = pytest.mark.parametrize(
    ("device", "precision"),
    [
        ("cpu", "bfloat16"),
        *(pytest.param("cuda", each, marks=needs_cuda) for each in ("float32", "bfloat16", "float16")),
    ],
    indirect=["device"],
)
each_model = pytest.mark.parametrize("kind", MODELS, ids=lambda kind: kind.__name__)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(numbers, "reads_at_once", lambda tensor: False)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        yield request.param
    torch._dynamo.reset()


def assert_quiet_and_unchanged(program, tier):
    plain = program()
    result, alarms = traced(program, **TIERS[tier])
    assert [each.title for each in alarms] == []
    assert result == plain


@pytest.mark.parametrize("tier", TIERS)
@each_setting
@each_model
def test_healthy_training(device, kind, precision, tier):
    assert_quiet_and_unchanged(
        partial(fit, device, kind, None, precision, fused=precision != "float32"), tier
    )
    if tier == "deep":
        outcome = "cuDNN's dropout" if (device, kind) == ("cuda", Recurrent) else "bit for bit"
        assert outcome in str(gradviz.last())


@pytest.mark.parametrize("phase", ["forward", "backward"])
@each_setting
@each_model
def test_a_nan_has_its_line_and_step(device, kind, precision, phase):
    steps = BAD_STEP + (30 if (precision, phase) == ("float16", "backward") else 3)  # a scaler skips at first
    _, (finding,) = traced(partial(fit, device, kind, phase, precision, steps=steps))
    assert (finding.phase, finding.culprit.source.endswith("# culprit")) == (phase, True)
    assert finding.step == BAD_STEP or precision == "float16"


@pytest.mark.parametrize("tier", ["light", "deep"])
@pytest.mark.parametrize("phase", ["forward", "backward"])
@each_model
def test_the_other_tiers_stop_at_a_nan(device, kind, phase, tier):
    result, (finding,) = traced(partial(fit, device, kind, phase, "bfloat16"), stop=True, **TIERS[tier])
    assert (result, finding.kind, finding.step) == (None, "nonfinite", BAD_STEP)


@pytest.mark.slow
@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_model(device, mode, tier):
    program = partial(fit, device, Convolutional, None, "bfloat16", partial(torch.compile, mode=mode))
    assert_quiet_and_unchanged(program, tier)


@pytest.mark.slow
@pytest.mark.parametrize("tier", TIERS)
def test_a_compiled_optimizer(device, tier):
    def program():
        torch.manual_seed(0)
        model, inputs = nn.Linear(4, 4).to(device), torch.randn(8, 4).to(device)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        update = torch.compile(lambda: optimizer.step())
        for _ in range(20):
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            update()
        return model.weight.tolist()

    assert_quiet_and_unchanged(program, tier)


@pytest.fixture
def one_rank(device, tmp_path):
    backend = "nccl" if device == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, f"file://{tmp_path}/group", world_size=1, rank=0)
    yield
    torch.distributed.destroy_process_group()


def sharded(model):
    return fully_shard(model, mesh=init_device_mesh(next(model.parameters()).device.type, (1,)))


@pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")
@pytest.mark.parametrize("wrap", [nn.parallel.DistributedDataParallel, sharded], ids=["ddp", "fsdp2"])
@pytest.mark.parametrize("tier", TIERS)
def test_a_model_in_a_process_group(device, wrap, tier, one_rank):
    assert_quiet_and_unchanged(partial(fit, device, Causal, None, "bfloat16", wrap), tier)
    _, (finding,) = traced(partial(fit, device, Causal, "forward", "bfloat16", wrap), **TIERS[tier])
    assert (finding.kind, finding.step) == ("nonfinite", BAD_STEP)


@pytest.mark.parametrize("tier", TIERS)
def test_pinned_batches_from_workers(device, tier):
    def program():
        torch.manual_seed(0)
        model, rows = nn.Linear(4, 1).to(device), torch.randn(96, 4)
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        for inputs in torch.utils.data.DataLoader(rows, 8, True, num_workers=2, pin_memory=device == "cuda"):
            optimizer.zero_grad()
            model(inputs.to(device, non_blocking=True)).square().mean().backward()
            optimizer.step()
        return model.weight.tolist()

    assert_quiet_and_unchanged(program, tier)


@pytest.fixture
def one_gigabyte():
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.get_device_properties().total_memory)
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


@needs_cuda
@pytest.mark.parametrize("tier", TIERS)
def test_memory_that_graphs_have_filled(tier, one_gigabyte):
    model, inputs, total = nn.Linear(64, 4096).cuda(), torch.randn(2048, 64).cuda(), 0
    with pytest.raises(torch.OutOfMemoryError), gradviz.trace(**TIERS[tier]) as trace:
        for _ in range(100):
            total += model(inputs).tanh().mean()  # culprit
    finding = trace.findings[0]
    assert (finding.kind, finding.culprit.source.endswith("# culprit")) == ("out-of-memory", True)
    assert trace.to_dict()["fault"] is None
