"""A finding hides another only when they share evidence, and an ignored one hides nothing."""

import pytest

from tests.kinds.loops import START, UPDATE, train
from tests.kinds.programs import run

SECOND_MODEL = "model = nn.Linear(4, 3)\noptimizer = torch.optim.SGD(model.parameters(), lr=0.1)\n"
LABELS = "torch.zeros(5).long()"
# A cause, the symptom that it explains, and a loop that has both.
PAIRS = [
    (
        "loss-misuse",
        "zero-gradient",
        f"loss = F.cross_entropy((model(x) * 1e9).softmax(1), {LABELS})  # here",
    ),
    ("loss-misuse", "nonfinite", f"loss = F.nll_loss(model(x) * 0 + 3e38, {LABELS})  # here"),
    ("graph-cut", "not-updated", "lost = nn.Parameter(model(x))  # here\nloss = lost.square().mean()"),
]


def kinds(code, folder, **options):
    return sorted(finding.kind for finding in run(code, folder, **options).alarms)


def one_after_another(first, second):
    return train(first + UPDATE, 12) + SECOND_MODEL + train(second + UPDATE, 12).removeprefix(START)


@pytest.mark.parametrize(("cause", "symptom", "body"), PAIRS)
def test_a_symptom_shows_once_its_cause_is_ignored(cause, symptom, body, tmp_path):
    code = train(body + UPDATE, 12)
    assert kinds(code, tmp_path) == [cause]
    assert symptom in kinds(code, tmp_path, ignore=[cause])
    assert symptom in kinds(code.replace("# here", f"# gradviz: ignore[{cause}]"), tmp_path)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (
            f"loss = F.nll_loss(model(x), {LABELS})",
            "loss = model(x).round().sum()",
            ["loss-misuse", "zero-gradient"],
        ),
        (
            "loss = model[2](model[0](x).detach()).sum()",
            "loss = nn.Linear(3, 1)(model(x)).sum()",
            ["graph-cut", "not-updated"],
        ),
    ],
)
def test_a_fault_in_one_model_hides_none_in_another(first, second, expected, tmp_path):
    assert kinds(one_after_another(first, second), tmp_path) == expected


def test_a_variable_of_the_same_name_hides_nothing(tmp_path):
    growing = train("loss = model(x).sum()\nmodel.h.append(loss)" + UPDATE, 5).replace(
        START, START + "model.h = []\n"
    )
    reusing = "h = model(x).tanh()\nh.sum().backward()\nh.square().sum().backward()\n"
    assert kinds(growing + reusing, tmp_path) == ["graph-growth", "graph-reused"]


def test_state_that_breaks_backward_is_not_also_growth(tmp_path):
    failing = "try:\n    h.sum().backward()\nexcept RuntimeError:\n    pass"
    body = f"h = (model(x) + (h if step else 0)).tanh()\n{failing}\noptimizer.step()\noptimizer.zero_grad()"
    code = train(body, 12)
    assert kinds(code, tmp_path) == ["graph-reused"]
    assert kinds(code, tmp_path, ignore=["graph-reused"]) == ["graph-growth"]


def test_an_accepted_error_does_not_come_back_as_unexplained(tmp_path):
    code = train("h = model(x).exp()\nh += 1  # gradviz: ignore\nh.sum().backward()")
    assert kinds(code, tmp_path) == []


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("optimizer.step(); print('# gradviz: ignore')", ["stale-gradient"]),
        ("optimizer.step(); print('#')  # gradviz: ignore", []),
        ("optimizer.step(  # gradviz: ignore\n)", []),
    ],
)
def test_only_a_real_comment_ignores(line, shown, tmp_path):
    assert kinds(train(f"model(x).sum().backward()\n{line}"), tmp_path) == shown


@pytest.mark.parametrize("prose", ["# TODO: add an lr_scheduler", "'load_state_dict, param_groups'"])
def test_prose_changes_neither_the_culprit_nor_the_fix(prose, tmp_path):
    made = "optimizer = torch.optim.SGD(model[0].parameters(), lr={})"
    choice = f"if model:\n    {made.format(0.2)}\nelse:\n    {made.format(0.3)}\n"
    code = train("loss = model(x).sum()" + UPDATE).replace(START, START + choice)
    plain, wordy = (run(code + ending, tmp_path).alarms[0] for ending in ("", prose))
    assert "lr=0.2" in plain.culprit.source and wordy.culprit == plain.culprit
    assert [fix.title for fix in wordy.fixes] == [fix.title for fix in plain.fixes] != []
