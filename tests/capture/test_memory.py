"""What a step holds, and what is said when it does not fit, beside the simulated device's own count."""

import re

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

import gradviz
from gradviz.capture.probes import census
from gradviz.model.storage import encode
from gradviz.session import explain
from tests.capture.programs import run_both
from tests.capture.simulated import results_of
from tests.kinds.programs import apply, run

USES = ("parameters", "gradients", "optimizer", "saved", "other")
TOO_MUCH = 2**50
MODELS = "mlp convolutions transformer autocast checkpoints reentrant tied views function offloaded halved"
ADVISED = {
    "blocks": "each `Block`, from `model.blocks[0]` to `model.blocks[5]`",
    "attention": "each `TransformerEncoderLayer`",
    "convolutions": "running statistics twice",
    "autocast": "each `Block`",
    "flat_layers": "`model` in 4 segments",
    "in_backward": "each `Block`",
    "in_evaluation": "`torch.no_grad()`",
    "kept_graphs": "`.detach()` in `sizes`",
    "carried_state": "detach `state` between steps",
    "collected_results": "`.detach().cpu()` in `results`",
    "after_an_error": "`1/0`",
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return results_of("memory_programs.py", "sim", tmp_path_factory)


@pytest.mark.parametrize("model", MODELS.split())
def test_totals_are_those_of_the_device(model, results):
    true, counted = (results[f"weigh {model}"][key] for key in ("true", "counted"))
    assert sum(counted.values()) == pytest.approx(sum(true.values()), rel=0.01)
    assert (counted["gradients"], counted["optimizer"]) == (true["gradients"], true["optimizer"])
    assert counted["parameters"] == pytest.approx(true["model"], rel=0.05)  # less the buffers
    assert counted["saved"] == pytest.approx(true["forward"], rel=0.05, abs=8200)  # less the batch


@pytest.mark.parametrize("name", [*ADVISED, "in_first_update", "in_moving"])
def test_one_finding_blames_the_line_and_takes_no_memory(name, results):
    found = results[name]
    (finding,) = found["findings"]
    assert finding["kind"] == "out-of-memory" and finding["culprit"]["source"].endswith("# culprit")
    assert found["allocated"] == 0
    assert found["counted"] == pytest.approx(found["live"], rel=0.01)


@pytest.mark.parametrize("name", ADVISED)
def test_following_the_advice_frees_what_it_promises(name, results):
    advice = results[name]["findings"][0]["help"][0]
    assert ADVISED[name] in advice
    number, unit = re.search(r"to free ([\d.]+) ([kM])B", advice).groups()
    promised, freed = (
        float(number) * {"k": 1e3, "M": 1e6}[unit],
        results[name]["full"] - results[name]["cured"],
    )
    # Weights that autocast has cast, or that only a graph holds, are not promised.
    assert (0.85 if name in ("autocast", "after_an_error") else 0.95) * freed < promised < 1.005 * freed


def test_the_stage_is_told(results):
    titles = [results[name]["findings"][0]["title"] for name in ("in_first_update", "in_moving")]
    assert titles == [
        "`sim:0` ran out of memory in the first step of `optimizer`",
        "`sim:0` ran out of memory while `tied().to(DEVICE)` moved the model",
    ]


def test_a_failure_that_is_caught_or_gradvizs_own_is_no_finding(results):
    for stage in ("forward", "backward"):
        assert results[f"search in {stage}"] == {"batch_size": 8, "findings": []}
    assert results["nearly full"] == []


def on_cpu(data):
    (device,) = data["memory"]["devices"]
    return device


def size_of(row):
    return sum(row.get(use, 0) for use in USES)


def tower(count):
    return nn.Sequential(*(nn.TransformerEncoderLayer(8, 2, 8) for _ in range(count)))


def test_autocast_on_the_cpu_agrees_with_the_profiler():
    def forward():
        with torch.autocast("cpu"):
            return model(torch.ones(32, 4, 8)).float().square().mean()

    model = tower(2)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        loss = forward()
    events = profiler.profiler.kineto_results.events()
    held = sum(each.nbytes() for each in events if each.name() == "[memory]")
    del loss
    with gradviz.trace() as trace:
        forward().backward()
    assert on_cpu(trace.to_dict())["total"]["saved"] == pytest.approx(held, rel=0.05)


def test_rows_add_up_and_alike_blocks_are_stored_once():
    with gradviz.trace() as trace:
        model = tower(24)
        model(torch.ones(2, 2, 8)).sum().backward()
    data = trace.to_dict()
    device = on_cpu(data)
    for rows in (device["modules"], device["lines"]):
        assert sum(size_of(row) for row in rows if not row.get("depth")) == size_of(device["total"])
    assert max(row.get("repeats", 1) for row in device["modules"]) >= 23
    assert len(encode(data["memory"])) < 10_000


def test_a_slice_of_the_data_and_a_sparse_gradient_are_what_they_are():
    with gradviz.trace() as trace:
        data, table = torch.zeros(10_000, dtype=torch.long), nn.Embedding(1000, 4, sparse=True)
        table(data[:2]).sum().backward()
    rows = {row["name"]: row for row in on_cpu(trace.to_dict())["modules"]}
    assert rows["data"]["other"] == 80_000
    assert rows["table"]["gradients"] < rows["table"]["parameters"] / 10


def test_a_graph_with_no_backward_is_weighed_at_the_end():
    with gradviz.trace() as trace:
        result = torch.ones(100, requires_grad=True).exp()
    assert on_cpu(trace.to_dict())["total"]["saved"] == result.nbytes


def test_no_unpack_hook_runs_and_ordinary_steps_are_not_counted(monkeypatch):
    def program():
        unpacked, weight = [], torch.ones(3, requires_grad=True)
        for _ in range(40):
            with torch.autograd.graph.saved_tensors_hooks(
                lambda x: [x], lambda x: unpacked.append(1) or x[0]
            ):
                weight.sin().sum().backward()
        return unpacked

    counts, count = [], census.Tallier._count_lasting
    monkeypatch.setattr(census.Tallier, "_count_lasting", lambda *args: counts.append(count(*args)))
    run_both(program)
    assert len(counts) == 2


def test_a_fault_of_the_handler_is_not_the_allocations_but_an_error_raised_from_it_is():
    def program(is_cause):
        try:
            torch.empty(TOO_MUCH)
        except RuntimeError as error:
            raise ValueError("no batch size fits") from (error if is_cause else None)

    assert run_both(lambda: program(False))["findings"] == []
    (finding,) = run_both(lambda: program(True))["findings"]
    assert finding["title"] == "the CPU ran out of memory: `torch.empty(TOO_MUCH)` asked for 4.5 PB at once"


def test_gradvizs_own_failure_is_not_the_users(monkeypatch):
    monkeypatch.setattr(census.Tallier, "whole", lambda *_: torch.empty(TOO_MUCH))
    with gradviz.trace() as trace:
        torch.ones(1, requires_grad=True).exp().backward()
    assert not trace.findings and trace.to_dict()["error"] is None


def test_nothing_is_allocated_from_the_failure_on():
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        with pytest.raises(RuntimeError), gradviz.trace() as trace:
            scores = tower(2)(torch.ones(2, 2, 8))
            torch.zeros(1237, dtype=torch.uint8)
            scores.new_empty(TOO_MUCH)
        assert trace.findings and trace.to_dict()["memory"]
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda each: each.start_ns())
    assert [each.nbytes() for each in events if each.name() == "[memory]" and each.nbytes() > 0][-1] == 1237


def test_untraced_code_is_explained_from_its_variables(tmp_path):
    result = run(f"import torch\nbank = torch.ones(1000)\ntorch.empty({TOO_MUCH})\n", tmp_path, traced=False)
    trace = explain(result.error.with_traceback(result.error.__traceback__.tb_next), result.variables)
    assert [(each.kind, each.culprit.line) for each in trace.findings] == [("out-of-memory", 3)]
    assert "bank" in [row.name for row in trace.memory.devices[0].modules]


EVALUATION = """import torch
from torch import nn

class Full(nn.Module):
    calls = 0
    def forward(self, x):
        Full.calls += torch.is_grad_enabled() and not self.training
        if Full.calls == 3:
            raise torch.OutOfMemoryError("DefaultCPUAllocator: can't allocate memory")
        return x

model = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 1), Full())
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

def evaluate():
    model.eval()
    total = 0
    for x in torch.randn(4, 64, 4):
        loss = model(x).square().mean()
        total += loss{inside}
    {last}

for epoch in range(2):
    model.train()
    optimizer.zero_grad()
    loss = model(torch.randn(8, 4)).square().mean()
    loss.backward()
    optimizer.step()
    score = evaluate()
    {after}
"""


def evaluation(inside="", last="return total", after="print(score)"):
    return EVALUATION.format(inside=inside, last=last, after=after)


def test_the_edit_for_an_evaluation_cures_it(tmp_path):
    (finding,) = run(evaluation(), tmp_path).alarms
    assert finding.culprit.source.strip() == "loss = model(x).square().mean()" and "total" in finding.names
    fixed = run(apply(finding.fixes[0], evaluation()), tmp_path)
    assert (fixed.error, fixed.alarms) == (None, [])


@pytest.mark.parametrize(
    "parts",
    [
        {"last": "(total / 4).backward()"},
        {"after": "(2 * score).backward()"},
        {"last": "model.total = total"},
        {"inside": "\n        if x.sum() > 1e9: torch.autograd.grad(loss, model[0].weight)"},
        {"inside": "\n        yield 1", "last": "pass", "after": "list(score)"},
        {"inside": "\n        '''one\n        two'''"},
    ],
    ids=["backward", "returned", "stored", "branch", "generator", "string"],
)
def test_an_evaluation_that_may_need_its_graph_gets_advice_and_no_edit(parts, tmp_path):
    (finding,) = run(evaluation(**parts), tmp_path).alarms
    assert "no_grad" in " ".join(finding.help) and finding.fixes == ()


@pytest.mark.parametrize("order", [1, -1], ids=["trains first", "trains after"])
def test_a_loop_that_trains_out_of_sight_is_not_put_under_no_grad(order, tmp_path):
    turn = ["    train()\n", "    model.eval(); print(sum(model(x) for x in torch.ones(4, 64, 4)))\n"]
    hidden = 'train = eval("lambda: model.train()(torch.ones(4)).backward()")\n'
    code = EVALUATION.partition("def evaluate")[0] + hidden + "for _ in range(2):\n" + "".join(turn[::order])
    finding = run(code, tmp_path).alarms[0]
    assert "ran in eval mode" in finding.title and finding.fixes == ()
