"""An exported program raises on the same fault, with nothing but torch."""

import ast
import re
import runpy
import subprocess
import sys
import warnings

import pytest

from tests.deep.programs import ALTERED, few_steps, traced
from tests.kinds.programs import case, cases, run

NONFINITE = [each for each in cases() if each.expect["kind"] == "nonfinite"]
DEEP = [each for each in cases(deep=True) if each.expect["kind"]]


def exported(result, folder):
    result.trace.export(path := folder / "repro.py")
    nodes = [
        node
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    modules = {getattr(node, "module", None) or node.names[0].name for node in nodes}
    assert modules <= {"math", "pathlib", "torch", "torch.nn.functional"}
    return path


ALONE = """
import runpy, sys
sys.modules["gradviz"] = None  # so that importing it raises
for path in sys.argv[1:]:
    try:
        runpy.run_path(path)
    except AssertionError as error:
        print(str(error).partition(":")[0], path)
"""


def test_every_nonfinite_case_is_reproduced_in_a_process_without_gradviz(tmp_path):
    paths = []
    for each in NONFINITE:
        (folder := tmp_path / each.name).mkdir()
        with few_steps(140 if "rmsprop" in each.name else 14):
            paths.append(exported(run(each.code, folder, deep=True), folder))
        assert len(paths[-1].read_text().splitlines()) < 60, each.name
    done = subprocess.run([sys.executable, "-I", "-c", ALONE, *paths], capture_output=True, text=True)
    assert done.stdout.splitlines() == [f"reproduced {path}" for path in paths], done.stderr


@pytest.mark.parametrize("each", DEEP, ids=lambda each: each.name)
def test_an_experiment_becomes_an_assertion(each, tmp_path):
    with few_steps():
        path = exported(run(each.code, tmp_path, deep=True), tmp_path)
    assert len(path.read_text().splitlines()) < 60
    with pytest.raises(AssertionError, match="reproduced"):
        runpy.run_path(str(path))


@pytest.mark.parametrize(
    ("name", "error", "fault", "cure"),
    [
        ("dual_encoder_finetune", "modified by an inplace operation", "", ""),
        ("gan_curve_generator", "modified by an inplace operation", r"\.step\(\)", ""),
        (
            "next_word_lstm",
            "modified by an inplace operation",
            r"\((lstm_out), (\w+)\)",
            r"(\1.data, \2.data)",
        ),
        ("multitask_shared_trunk", "a second time", r"backward\(\)", "backward(retain_graph=True)"),
        ("prototype_momentum", "a second time", r"= prototypes\.T", "= prototypes.detach().T"),
        ("running_total_sent_backward", "a second time", "", ""),
        ("forger_detached_in_both_turns", "no gradient reaches", r"\.detach\(\)", ""),
        ("smooth_critic", "has no graph", r"(autograd\.grad\(.*)\)", r"\1, create_graph=True)"),
        ("attention_pooled_sentiment", "gradient of scores is zero", r"dim=-1", "dim=1"),
        ("click_order_positions_not_added", "no gradient reaches position_weight", "", ""),
        ("topic_classifier", "no log-probabilities", "", ""),
        ("churn_predictor", "not raw scores", r"torch\.sigmoid", "3 * torch.clone"),
        ("rent_regression_flat_predictions", "broadcast", "", ""),
    ],
)
def test_another_fault_is_reproduced_until_the_program_is_mended(name, error, fault, cure, tmp_path):
    with few_steps(14):
        path = exported(run(case(name).code, tmp_path, deep=True), tmp_path)
    with pytest.raises((RuntimeError, AssertionError), match=error), warnings.catch_warnings(action="ignore"):
        runpy.run_path(str(path))
    if fault:
        path.write_text(re.sub(fault, cure, path.read_text()))
        runpy.run_path(str(path))


@pytest.mark.parametrize(
    ("line", "fault"),
    [("h.register_hook(lambda g: g.flip(1))", r"\.flip\(1\)"), ("h.data /= h.data.std()", r"\.div_\(.*")],
)
def test_a_hook_or_a_write_is_exported_with_a_finite_difference(line, fault, tmp_path):
    path = exported(traced(tmp_path, ALTERED.format(line)), tmp_path)
    with pytest.raises(AssertionError, match="not the derivative"):
        runpy.run_path(str(path))
    path.write_text(re.sub(fault, "", path.read_text()))
    runpy.run_path(str(path))


def test_it_refuses_a_cut_that_leaves_torch(tmp_path):
    with few_steps():
        trace = run(case("pendulum_math_module").code, tmp_path, deep=True).trace
    with pytest.raises(ValueError, match="left torch"):
        trace.export(tmp_path / "repro.py")
    assert not (tmp_path / "repro.py").exists()


def test_the_head_of_a_transformer_is_cut_down_to_one_sample(tmp_path, capsys):
    code = """
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    model = nn.Sequential(nn.Embedding(50, 32), nn.TransformerEncoder(layer, 4), nn.Linear(32, 200))
    optimizer = torch.optim.Adam(model.parameters())
    scores = model(torch.randint(50, (6, 9)))
    spread = (scores - scores.amax(-1, keepdim=True)).abs().sqrt()
    spread.mean().backward()
    optimizer.step()
    """
    path = exported(traced(tmp_path, code), tmp_path)
    assert "some of your data" in capsys.readouterr().err
    assert len((text := path.read_text()).splitlines()) < 30 and re.search(
        r"scores = torch.tensor\(\[{3}[^,]+\]{3}", text
    )
    with pytest.raises(AssertionError, match="reproduced: the gradient"):
        runpy.run_path(str(path))


@pytest.mark.parametrize(("padding", "axis"), [((1, 1), -1), ((2, 0), 1)])
def test_a_leak_through_a_padding_or_the_scores_begins_at_a_tensor_in_time(tmp_path, padding, axis):
    code = f"""
    table, mix, head = nn.Embedding(20, 8), nn.Conv1d(8, 8, 3), nn.Linear(8, 20)
    optimizer = torch.optim.Adam(nn.ModuleList([table, mix, head]).parameters())
    for tokens in DataLoader(torch.randint(20, (15, 7)), 5):
        x = mix(F.pad(table(tokens).mT, {padding})).mT
        scores = (x @ x.mT / 3).masked_fill(torch.ones(7, 7).bool().triu(1), -1e9)
        logits = head(scores.softmax({axis}) @ x)
        optimizer.zero_grad()
        F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten()).backward()
        optimizer.step()
    """
    with pytest.raises(AssertionError, match="reproduced: earlier positions changed"):
        runpy.run_path(str(exported(traced(tmp_path, code), tmp_path)))


def test_it_refuses_without_a_fault_and_never_overwrites_other_code(tmp_path):
    code = "w = torch.zeros(2, requires_grad=True)\n(w + {}).sqrt().sum().backward()"
    with pytest.raises(ValueError, match="no error or warning"):
        traced(tmp_path, code.format(1)).trace.export(tmp_path / "repro.py")
    trace = traced(tmp_path, code.format(0)).trace
    with pytest.raises(FileExistsError):
        trace.export(tmp_path / "program.py")
    trace.export(tmp_path / "repro.py")
    trace.export(tmp_path / "repro.py")
    assert "w = torch.zeros" in (tmp_path / "program.py").read_text()
