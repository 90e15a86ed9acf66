"""An exported program raises on the same fault, with nothing but torch."""

import ast
import re
import runpy
import subprocess
import sys

import pytest

from tests.deep.programs import few_steps, traced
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


@pytest.mark.parametrize("each", [*NONFINITE, *DEEP], ids=lambda each: each.name)
def test_case(each, tmp_path):
    with few_steps(6 if each in DEEP else 140 if "rmsprop" in each.name else 14):
        path = exported(run(each.code, tmp_path, deep=True), tmp_path)
    assert len(path.read_text().splitlines()) < 60
    with pytest.raises(AssertionError, match="reproduced"):
        runpy.run_path(str(path))


def test_an_error_of_torchs_is_raised_again(tmp_path):
    result = run(case("dual_encoder_finetune").code, tmp_path, deep=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        runpy.run_path(str(exported(result, tmp_path)))


def test_the_head_of_a_transformer_is_cut_down_to_one_sample_and_runs_without_gradviz(tmp_path, capsys):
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
    alone = "import runpy, sys; sys.modules['gradviz'] = None; runpy.run_path(sys.argv[1])"
    done = subprocess.run([sys.executable, "-c", alone, path], capture_output=True, text=True)
    assert "AssertionError: reproduced: the gradient" in done.stderr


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
