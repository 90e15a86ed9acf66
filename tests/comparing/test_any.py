"""Any two traces can be compared, in Python, from files and on the command line."""

import base64
import json
import zlib
from pathlib import Path

import msgspec
import pytest

import gradviz
from gradviz.cli.main import main
from gradviz.notebook.saved_output import saved_forms
from tests.comparing.runs import span, traced

MAKE = "model = Net()"
OLD_SAMPLE = Path(__file__).parents[1] / "samples" / "format-1.gradtrace"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return traced(tmp_path_factory.mktemp("base"), deep=False)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    traced(folder).save(folder / "a.gradtrace")
    traced(folder, ("h * 0.5", "h * 0.6  # <img src=x>\x1b[31m")).save(folder / "b.gradtrace")
    return folder / "a.gradtrace", folder / "b.gradtrace"


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (("0.01", "0.02"), ("optimizer", ["opt"], "lr", "0.01", "0.02")),
        (("Adam", "SGD"), ("optimizer", ["opt"], "type", "Adam", "SGD")),
        (("Dropout(0.1)", "Dropout(0.5)"), ("model", ["model.drop"], "p", "0.1", "0.5")),
        (("nn.LayerNorm", "nn.BatchNorm1d"), ("model", ["model.norm"], "type", "LayerNorm", "BatchNorm1d")),
        (("F.relu", "F.gelu"), ("model", ["model"], "operations", "relu", "gelu")),
        ((MAKE, f"{MAKE}; model.drop.eval()"), ("mode", ["model.drop"], "mode", "train", "eval")),
        (("manual_seed(0)", "manual_seed(1)"), ("run", [], "seed", "0", "1")),
        (
            ("x = x / 2", "x, y = x[:4], y[:4]"),
            ("run", [], "first batch", "[16, 8] of float32", "[4, 8] of float32"),
        ),
    ],
)
def test_settings_that_differ_are_listed(base, tmp_path, change, expected):
    changes = gradviz.compare(base, traced(tmp_path, change, deep=False)).to_dict()["changes"]
    assert tuple(changes[0][key] for key in ("topic", "names", "setting", "a", "b")) == expected


@pytest.mark.parametrize(
    ("change", "step", "stage", "name"),
    [
        ((MAKE, f"torch.manual_seed(1); {MAKE}"), 0, "parameters", "model.first"),
        ((MAKE, f"data[4] *= 2; {MAKE}"), 4, "forward", "loss"),
        (("h * 0.5", "h.detach() * 0.5"), 0, "gradient", "model.norm"),
        ((MAKE, f"{MAKE}; model.first.requires_grad_(False)"), 0, "gradient", "model.first"),
        (("0.01", "0.02"), 0, "update", "opt"),
    ],
)
def test_the_step_and_layer_at_which_runs_part(base, tmp_path, change, step, stage, name):
    found = gradviz.compare(base, traced(tmp_path, change, deep=False)).to_dict()
    assert (found["first"]["step"], found["first"]["stage"]) == (step, stage)
    assert name in found["first"]["names"] and found["first"]["place"]["line"]
    assert len(found["curves"][0]["a"]["values"]) == len(found["curves"][0]["b"]["values"]) == 6


UPDATE = "    opt.zero_grad()\n    loss.backward()\n    opt.step()"
IN_PAIRS = UPDATE, "    loss.backward()\n    if step % 2: opt.step(); opt.zero_grad()"
CLEARED = "B clears gradients that no update has used"


@pytest.mark.parametrize(
    ("ours", "theirs", "step", "stage", "title"),
    [
        ((), ("opt.step()", "if step != 3: opt.step()"), 3, "update", "1 backward pass in A and 2 in B"),
        ((), ("opt.step()", "pass"), 0, "update", "1 backward pass in A and 6 in B"),
        ((), ("opt.step()", "opt.zero_grad(); opt.step()"), 0, "gradient", CLEARED),
        ((), ("opt.step()", "if step == 4: opt.zero_grad()\n    opt.step()"), 4, "gradient", CLEARED),
        ((IN_PAIRS,), ("opt.step()", "if step % 2: opt.step()"), 0, "gradient", CLEARED),
    ],
)
def test_a_skipped_update_or_a_moved_clearing_is_named(base, tmp_path, ours, theirs, step, stage, title):
    a, b = traced(tmp_path, *ours, deep=False) if ours else base, traced(tmp_path, theirs, deep=False)
    found, back = (gradviz.compare(*runs).to_dict()["first"] for runs in ((a, b), (b, a)))
    assert (found["step"], found["stage"], found["run"]) == (step, stage, "B") and title in found["title"]
    assert span(found) == span(back) == "opt.zero_grad()"
    assert (back["step"], back["stage"], back["run"]) == (step, stage, "A")


def test_micro_batches_that_come_to_the_same_are_not_blamed_for_other_data(base, tmp_path):
    halves = "loss.backward()", "(loss / 2).backward(retain_graph=True); (loss / 2).backward()"
    other = traced(tmp_path, halves, (MAKE, f"data[4] *= 2; {MAKE}"), deep=False)
    found = gradviz.compare(base, other).to_dict()["first"]
    assert (found["step"], found["stage"]) == (4, "forward")


def test_a_light_trace_at_rest_is_not_taken_to_have_stopped_discarding(tmp_path):
    changes = (
        ("range(6)", "range(80)"),
        ("    opt.zero_grad()", "    model(x).sum().backward(); opt.zero_grad()"),
    )
    history = traced(tmp_path, *changes, deep=False, light=True).to_dict()["history"]
    assert [(each["passes"], each["discards"]) for each in history["routines"]] == [(2, 1)]


def test_the_loss_gives_the_step_where_the_layers_kept_no_reading(tmp_path):
    longer, leap = ("range(6)", "range(60)"), ("x = x / 2", "x = x / (2 if step < 43 else 3)")
    a, b = traced(tmp_path, longer, deep=False), traced(tmp_path, longer, leap, deep=False)
    assert gradviz.compare(a, b).to_dict()["first"]["step"] == 43


def test_another_name_another_model_nearby_and_a_deep_trace_are_no_difference(base, tmp_path):
    other = traced(tmp_path, ("model", "net"), ("opt =", "spare = nn.Identity(); opt ="))
    found = gradviz.compare(base, other).to_dict()
    assert (found["first"], found["changes"]) == (None, [])
    assert "Single operations" in found["limits"][-1]


def test_a_compiled_model_is_the_same_model(base, tmp_path):
    compiled = traced(tmp_path, (MAKE, 'model = torch.compile(Net(), backend="aot_eager")'), deep=False)
    found = gradviz.compare(base, compiled).to_dict()
    assert (found["first"], found["changes"]) == (None, [])


def test_an_added_module_is_listed_without_its_parts(base, tmp_path):
    added = traced(tmp_path, (MAKE, f"{MAKE}; model.more = nn.Sequential(nn.Tanh())"), deep=False)
    (change,) = gradviz.compare(base, added).to_dict()["changes"]
    assert (change["names"], change["a"], change["b"]) == (["model.more"], None, "Sequential")


def test_half_precision_is_a_change_of_dtype_and_rounding(base, tmp_path):
    narrow = traced(tmp_path, ("    loss =", '    with torch.autocast("cpu"): loss ='), deep=False)
    found = gradviz.compare(base, narrow).to_dict()
    assert found["first"]["is_rounding"] and found["changes"][0]["b"] == "bfloat16"


def test_runs_without_training_get_no_verdict(base):
    with gradviz.trace() as idle:
        pass
    assert "no verdict: the runs have no training step in common" in str(gradviz.compare(base, idle))


def test_an_old_file_is_compared_and_its_gaps_are_named(base):
    assert gradviz.compare(OLD_SAMPLE, OLD_SAMPLE).to_dict()["first"] is None
    found = gradviz.compare(OLD_SAMPLE, base).to_dict()
    assert found["first"]["step"] == 0 and "A has no record of them" in found["limits"][0]


def test_fingerprints_that_an_earlier_release_saved_are_still_read():
    found = gradviz.compare(*(OLD_SAMPLE.with_name(f"deep-{run}.gradtrace") for run in "ab")).to_dict()[
        "first"
    ]
    assert (found["step"], found["stage"], found["names"]) == (1, "forward", ["scores"])
    assert found["inputs_equal"] and found["place"]["line"] == 6


def test_saved_files_on_the_command_line(files, capsys):
    assert span(gradviz.compare(*files).to_dict()["first"]) == "h * 0.6"
    shown = {}
    for form in ("text", "json", "html"):
        assert main(["compare", *map(str, files), "--format", form]) == 0
        shown[form] = capsys.readouterr().out
    assert "`h * 0.6` gives another result" in shown["text"] and "\x1b" not in shown["text"]
    assert json.loads(shown["json"])["first"]["stage"] == "forward"
    assert "h * 0.6" in shown["html"] and "<img src=x>" not in shown["html"]


def test_fingerprints_stay_out_of_outputs_widgets_and_pages(files, tmp_path):
    trace = gradviz.load(files[0])
    packed = trace.to_dict()["fingerprints"]["table"]
    trace.export(tmp_path / "page.html")
    assert packed not in (tmp_path / "page.html").read_text()
    assert packed not in json.dumps([saved_forms(trace._snapshot()), trace.widget().trace])


def _packed(data):
    return base64.b64encode(zlib.compress(msgspec.msgpack.encode(data))).decode()


@pytest.mark.parametrize(
    "damage",
    [
        {"table": "AAAA"},
        {"plans": []},
        {"table": _packed({"calls": [], "places": []})},
        {"plans": [_packed([[2, [5], [], "float32"]])], "steps": [[0, True, 0, ""]]},
        {"steps": [[0, True, 0, "AAAA"]]},
        {"table": base64.b64encode(zlib.compress(b"\x91" * 40_000_000)).decode()},
    ],
)
def test_damaged_fingerprints_are_refused(files, tmp_path, capsys, damage):
    data = json.loads(files[1].read_text())
    data["fingerprints"] |= damage
    (tmp_path / "bad.gradtrace").write_text(json.dumps(data))
    assert main(["compare", str(files[0]), str(tmp_path / "bad.gradtrace")]) == 2
    assert "fingerprints are damaged" in capsys.readouterr().err


def test_what_is_not_a_trace_is_refused(base):
    with pytest.raises(TypeError, match="not dict"):
        gradviz.compare(base, base.to_dict())
