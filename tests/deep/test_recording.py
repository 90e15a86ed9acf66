"""A recorded step gives the real tensors and gradients, changes nothing, and says when it cannot."""

import gc
import runpy
import subprocess
import sys
import weakref

import pytest
import torch

import gradviz
from gradviz.capture.replay import apart, budget, player
from tests.deep.programs import blind_spots, program, remarks, traced
from tests.kinds.programs import run

MODEL = """
class Cube(torch.autograd.Function):
    calls = 0

    @staticmethod
    def forward(ctx, x):
        Cube.calls += 1
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU(inplace=True))
        self.block = nn.Sequential(nn.Linear(6, 6), nn.Dropout(0.3))
        self.head = nn.Linear(6, 2)

    def forward(self, x):
        hidden = self.stem(x)
        scores = {body}
        real["scores"] = scores
        scores.retain_grad()
        return self.head(scores)

net, real, generator = Net(), {{}}, torch.Generator().manual_seed(1)
optimizers = [torch.optim.Adam(net.head.parameters()), torch.optim.SGD([*net.parameters()][:-2], 0.1)]
for step in range(4):
    net.zero_grad()
    for part in range({parts}):
        with torch.autocast("cpu", enabled={autocast}):
            loss = net(torch.randn(8, 4)).float().square().mean()
        loss.backward()
    real |= {{"weight": net.stem[0].weight.clone(), "gradient": net.stem[0].weight.grad.clone()}}
    for optimizer in optimizers:
        optimizer.step()
with torch.no_grad():
    net.stem.eval()(torch.randn(3, 4))
real["calls"] = torch.tensor(Cube.calls)
calls = real["calls"]
"""


def model(body="self.block(hidden)", parts=1, autocast=False):
    return MODEL.format(body=body, parts=parts, autocast=autocast)


@pytest.mark.parametrize(
    "code",
    [
        model(),
        model("Cube.apply(self.block(hidden))"),
        model("checkpoint(self.block, hidden, use_reentrant=True)"),
        model("checkpoint(lambda h: Cube.apply(self.block(h)), hidden, use_reentrant=False)"),
        model("self.block(hidden) * torch.bernoulli(hidden.sigmoid().detach(), generator=generator)"),
        model("self.block(hidden.register_hook(lambda g: g.clamp(0) * hidden) and hidden)"),
        model(autocast=True),
        model(parts=3),
    ],
    ids=["plain", "function", "reentrant", "checkpoint", "generator", "hook", "autocast", "accumulation"],
)
def test_the_latest_step_is_the_real_one(code, tmp_path):
    result = traced(tmp_path, code)
    recording, real = result.trace.recording, result.variables["real"]
    assert recording.step == 3 and "bit for bit" in remarks(result, "replayed")[0]
    assert recording["scores"].equal(real["scores"]) and recording.grad("scores").equal(real["scores"].grad)
    assert recording["net.stem[0].weight"].equal(real["weight"])
    torch.testing.assert_close(recording.grad("stem.0.weight"), real["gradient"])
    assert torch.get_rng_state().tolist() == result.random_state
    assert result.outcome == run(program(code), tmp_path, traced=False).outcome


def test_names(tmp_path):
    result = traced(tmp_path, model())
    recording = result.trace.recording
    assert recording["net.block"].equal(recording["scores"]) and recording["loss"].equal(
        result.variables["loss"]
    )
    assert recording["stem"].equal(recording["hidden"]) and recording["hidden"].min() == 0
    recording["net.head.weight"].zero_()
    assert recording["net.head.weight"].any()
    assert {"scores", "net.stem[1].running_mean"} <= set(recording._ipython_key_completions_())
    with pytest.raises(KeyError, match="did you mean 'scores'"):
        recording["score"]


def test_only_a_live_deep_trace_has_a_recording(tmp_path):
    trace = traced(tmp_path, model()).trace
    trace.save(tmp_path / "run.gradtrace")
    for other in (gradviz.load(tmp_path / "run.gradtrace"), run(program(model()), tmp_path).trace):
        with pytest.raises(LookupError, match="deep"):
            _ = other.recording


ROWS = """
X = torch.rand(40, 3) + 0.1
X[17, 1] = {bad}
data = Subset(TensorDataset(X), list(range(39, 4, -1)))
layer = nn.Linear(3, 3)
optimizer = torch.optim.SGD(layer.parameters(), 0.01)
for (x,) in DataLoader(data, 5, shuffle=True, num_workers={workers}):
    optimizer.zero_grad()
    scores = layer(x.log())
    scores.mean().backward()
    optimizer.step()
"""


def test_the_row_is_named_where_steps_end_late_for_a_second_optimizer(tmp_path):
    other = "other = torch.optim.SGD([torch.ones(1)])"
    (finding,) = traced(tmp_path, other, ROWS.format(bad="-1", workers=0)).alarms
    assert finding.step > 0 and "row 22 of the loader's dataset" in " ".join(finding.notes)


@pytest.mark.parametrize(("bad", "workers"), [("-1", 0), ("float('nan')", 0), ("-1", 2)])
def test_the_step_of_the_first_finding_is_kept_and_its_row_is_named(bad, workers, tmp_path):
    result = traced(tmp_path, ROWS.format(bad=bad, workers=workers))
    finding, recording = result.alarms[0], result.trace.recording
    ((sample,),) = recording["scores"].isnan().any(1).nonzero().tolist()
    assert finding.step <= recording.step < 6
    assert f"sample {sample} of the batch, row 22 of the loader's dataset and row 17 of" in " ".join(
        finding.notes
    )


@pytest.mark.parametrize("size", ["1", "None"])
def test_the_row_of_a_lone_sample_is_named(size, tmp_path):
    (finding,) = traced(tmp_path, ROWS.replace("data, 5", f"data, {size}").format(bad=-1, workers=0)).alarms
    assert "only sample, row 22 of the loader's dataset and row 17 of" in " ".join(finding.notes)


@pytest.mark.parametrize(("given", "is_named"), [("(x - 0.5).double().float()", True), ("x.flip(0)", False)])
def test_the_row_of_an_outlier_is_named_if_the_samples_kept_their_order(given, is_named, tmp_path):
    code = f"""
    X, layer = torch.rand(60, 3), nn.Linear(3, 1)
    X[17] = 300
    optimizer = torch.optim.SGD(layer.parameters(), 0.005)
    for x, y in DataLoader(TensorDataset(X, torch.rand(60, 1)), 3):
        optimizer.zero_grad()
        x = {given}
        F.mse_loss(layer(x), y).backward()
        optimizer.step()
    """
    (finding,) = traced(tmp_path, code).alarms
    named = (
        "sample 2 of `x`, row 17 of the loader's dataset, reached" if is_named else "sample 0 of `x` reached"
    )
    assert finding.kind == "diverging" and finding.notes[0].startswith(named)


def test_a_replay_that_disagrees_is_not_used(tmp_path):
    code = """
    w = nn.Parameter(torch.ones(3))
    optimizer = torch.optim.SGD([w], 0.01)
    for step in range(3):
        optimizer.zero_grad()
        x = torch.ones(3) * 2
        x.numpy()[0] = 5
        (w * x).sum().backward()
        optimizer.step()
    """
    result = traced(tmp_path, code)
    assert any("gave another result" in spot for spot in blind_spots(result)) and not remarks(
        result, "replayed"
    )
    with pytest.raises(LookupError, match="could not be replayed"):
        result.trace.recording["w"]


def test_gradients_that_were_changed_out_of_sight_are_withheld(tmp_path):
    body = "(h := self.block(hidden), h.grad_fn.register_prehook(lambda g: (g[0] * 9,)))[0]"
    result = traced(tmp_path, model(body))
    assert result.trace.recording["block"].equal(result.variables["real"]["scores"])
    with pytest.raises(LookupError, match="others than the real ones"):
        result.trace.recording.grad("stem.0.weight")


def test_over_the_budget_ordinary_tracing_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "limit", lambda: 100)
    result = traced(tmp_path, ROWS.format(bad=-1, workers=0))
    assert result.alarms[0].kind == "nonfinite"
    assert sum("over the budget" in spot for spot in blind_spots(result)) == 1


def test_a_fault_in_an_experiment_costs_only_that(tmp_path, monkeypatch):
    monkeypatch.setattr("gradviz.capture.replay.experiments.mixing.test", lambda *_: 1 / 0)
    result = run(program(model()), tmp_path, deep=True)
    assert result.error is None and not result.alarms and remarks(result, "replayed")
    assert any("experiment for samples that mix failed" in spot for spot in blind_spots(result))


def test_copies_are_freed_with_the_trace_and_the_users_tensors_are_not_held(tmp_path, monkeypatch):
    copies, copy = [], budget.Copier.copy
    monkeypatch.setattr(
        budget.Copier, "copy", lambda *args: copies.append(weakref.ref(c := copy(*args))) or c
    )
    gc.disable()
    try:
        result = traced(tmp_path, model("Cube.apply(self.block(hidden))"))
        assert 0 < sum(each() is not None for each in copies) < len(copies) / 3
    finally:
        gc.enable()
    trace, weight = result.trace, weakref.ref(result.variables["net"].head.weight)
    result.variables.clear()
    del result
    gc.collect()
    assert weight() is None and trace.recording["net.head.weight"].shape == (2, 6)
    del trace
    with gradviz.trace():
        gc.collect()
    assert not any(each() is not None for each in copies)


def test_a_long_experiment_shows_progress_and_can_be_interrupted(monkeypatch):
    play, shown = player.Player.play, []

    def slowly(self, op):
        torch.rand(1)
        while True:
            play(self, op)

    def interrupt(text, file):
        shown.append(text)
        raise KeyboardInterrupt

    monkeypatch.setattr(apart, "PATIENCE", 0.05)
    monkeypatch.setattr(apart, "print", interrupt, raising=False)
    monkeypatch.setattr(player.Player, "play", slowly)
    layer = torch.nn.Linear(2, 1)
    optimizer, state = torch.optim.SGD(layer.parameters(), 0.1), torch.get_rng_state()
    with pytest.raises(KeyboardInterrupt), gradviz.trace(deep=True) as trace:
        for _ in range(5):
            optimizer.zero_grad()
            layer(torch.ones(2)).sum().backward()
            optimizer.step()
    assert len(shown) == 1 and "step 1" in shown[0] and trace.to_dict()["status"] == "interrupted"
    assert torch.get_rng_state().equal(state)


def test_nothing_stays_patched(tmp_path):
    loader = torch.utils.data.dataloader._BaseDataLoaderIter
    owners = (*torch.autograd.Function.__mro__[:2], torch.autograd.function.BackwardCFunction, loader)
    owners += (torch.utils.hooks.BackwardHook,)
    before = [dict(vars(each)) for each in owners]
    traced(tmp_path, model())
    assert [dict(vars(each)) for each in owners] == before


COMPILED = """
class Block(nn.Linear):
    def forward(self, x):
        seen.append(1)
        return (F.linear(x, self.weight) ** 2).sum(-1).sqrt() + self.bias.sum()

def closing_over(norm):
    calls = 0

    @torch.compile(backend="aot_eager")
    def function(batch):
        nonlocal calls
        calls += 1
        return norm(batch["x"]).sum(1) * block(batch["x"]) * batch["x"][:, 0].log(), calls

    return function

block, norm, seen = Block(4, 4), nn.BatchNorm1d(4), []
module, function = torch.compile(block, backend="aot_eager"), closing_over(norm)
optimizer = torch.optim.SGD([*block.parameters(), *norm.parameters()], 0.1)
X = torch.rand(6, 4) + 0.1
X[4] = {bad}
for x in DataLoader(X, 3):
    optimizer.zero_grad()
    {call}.mean().backward()
    optimizer.step()
calls = function.__wrapped__.__closure__[0].cell_contents
counts = torch.tensor([len(seen), calls, norm.num_batches_tracked])
"""


@pytest.mark.parametrize(
    ("call", "bad", "phase", "culprit", "counts"),
    [
        ("module(x)", 0, "backward", ".sqrt()", [2, 0, 0]),
        ("function({'x': x})[0]", -1, "forward", "[:, 0].log()", [2, 2, 2]),
    ],
)
def test_a_nan_inside_compiled_code_is_found_on_copies(call, bad, phase, culprit, counts, tmp_path):
    result = traced(tmp_path, COMPILED.format(call=call, bad=bad))
    (finding,) = result.alarms
    assert (finding.phase, finding.step) == (phase, 1)
    assert finding.culprit.source[: finding.culprit.end_column].endswith(culprit)
    assert "sample 1 of the batch, row 4 of" in " ".join(finding.notes)
    assert result.variables["counts"].tolist() == counts
    result.trace.export(path := tmp_path / "repro.py")
    assert "CompiledFunction" not in path.read_text()
    with pytest.raises(AssertionError, match="reproduced"):
        runpy.run_path(str(path))


def test_the_command_line_the_magic_and_pytest_trace_deeply(tmp_path):
    (tmp_path / "train.py").write_text(program(model()))
    (tmp_path / "test_it.py").write_text("import runpy\ndef test():\n    runpy.run_path('train.py')\n")
    code = """
import gradviz, pytest
from gradviz.cli.main import main
from IPython.core.interactiveshell import InteractiveShell
steps = []
main(["run", "--deep", "train.py"])
steps.append(gradviz.last().recording.step)
pytest.main(["-p", "no:cacheprovider", "--gradviz-deep", "test_it.py"])
steps.append(gradviz.last().recording.step)
shell, cell = InteractiveShell.instance(), open("train.py").read()
shell.run_cell("%load_ext gradviz")
for cells in (["%%gradtrace --deep\\n" + cell], ["%gradtrace on --deep", cell]):
    [shell.run_cell(each).raise_error() for each in cells]
    steps.append(gradviz.last().recording.step)
assert steps == [3] * 4, steps
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_trace_sums_up_each_tensor_under_a_key_that_fetches_it(tmp_path):
    trace = traced(tmp_path, ROWS.format(bad=-1, workers=0)).trace
    tensors = trace.to_dict()["recording"]["tensors"]
    assert {"scores", "layer.weight"} < {each["key"] for each in tensors}
    for each in tensors:
        value = trace.recording[each["key"]]
        assert (
            each.get("nan", 0) == value.isnan().sum()
            and sum(each.get("counts", ())) == value.isfinite().sum()
        )
        assert each.get("bad", []) == value.isnan().nonzero().tolist()[:6]
    assert [each["nan"] for each in tensors if each["key"].startswith("log#")] == [1]


def test_a_run_that_is_stopped_keeps_its_last_pass(tmp_path):
    result = run(program(ROWS.format(bad=-1, workers=0)), tmp_path, deep=True, stop=True)
    assert isinstance(result.error, gradviz.Stopped)
    assert result.trace.recording.grad("layer.weight").isnan().any()
