"""Loops that clear gradients between two backward passes, by mistake or on purpose."""

import textwrap

import pytest

from tests.kinds.programs import apply, run

SETUP = """
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

body, head = nn.Sequential(nn.Linear(4, 8), nn.Tanh()), nn.Linear(8, 1)
model = nn.Sequential(body, head)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
x, y = torch.randn(16, 4), torch.randn(16, 1)

def error(inputs=x):
    return F.mse_loss(model(inputs), y)
"""

EDITED = {
    "two losses, two clearings": """
        for i in range(50):
            opt.zero_grad()
            error().backward()
            model.zero_grad()  # culprit
            error(2 * x).backward()
            opt.step()""",
    "two losses, one clearing": """
        for i in range(50):
            error().backward()
            opt.zero_grad(set_to_none=False)  # culprit
            error(2 * x).backward()
            opt.step()""",
    "an inner loop": """
        for i in range(20):
            for part in (x, 2 * x):
                opt.zero_grad()  # culprit
                error(part).backward()
            opt.step()""",
    "clipping after every pass": """
        for i in range(40):
            opt.zero_grad()  # culprit
            error().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            if i % 2:
                opt.step()""",
    "a scaler": """
        scaler = torch.amp.GradScaler("cpu")
        for i in range(100):
            opt.zero_grad()  # culprit
            scaler.scale(error()).backward()
            if i % 2:
                scaler.step(opt)
                scaler.update()""",
    "a checkpoint": """
        for i in range(20):
            opt.zero_grad()  # culprit
            F.mse_loss(checkpoint(head, body(x), use_reentrant=True), y).backward()
            if i % 2:
                opt.step()""",
    "from a late step on": """
        for i in range(300):
            opt.zero_grad()
            error().backward()
            if i > 290:
                model.zero_grad()  # culprit
                error(2 * x).backward()
            opt.step()""",
}

ADVISED = {
    "an update by hand": """
        del opt
        for i in range(40):
            model.zero_grad()  # culprit
            error().backward()
            if i % 2:
                with torch.no_grad():
                    for each in model.parameters():
                        each -= 0.01 * each.grad""",
    "one clearing for two optimizers": """
        first, second = (torch.optim.SGD(part.parameters(), lr=0.01) for part in model)
        for i in range(40):
            model.zero_grad()  # culprit
            error().backward()
            if i % 2:
                first.step()
                second.step()""",
    "another loss after the step": """
        first, second = (torch.optim.SGD(part.parameters(), lr=0.01) for part in model)
        for i in range(40):
            second.zero_grad()  # culprit
            F.mse_loss(head(body(x).detach()), -y).backward()
            if i % 2:
                second.step()
                first.zero_grad()
                error().backward()
                first.step()""",
    "a second step for the remainder": """
        for epoch in range(4):
            for i in range(5):
                opt.zero_grad()  # culprit
                error().backward()
                if i % 2:
                    opt.step()
            opt.step()""",
    "gradients read after the step": """
        for i in range(40):
            opt.zero_grad()  # culprit
            error().backward()
            if i % 2:
                opt.step()
                size = head.weight.grad.norm()""",
    "a helper that is also used alone": """
        def rehearse():
            model.zero_grad()  # culprit
            error(2 * x).backward()
        for i in range(10):
            opt.zero_grad()
            error().backward()
            rehearse()
            opt.step()
        for i in range(3):
            rehearse()
            opt.step()""",
}

HEALTHY = {
    "an attack on the input": """
        for i in range(50):
            noisy = x.clone().requires_grad_()
            error(noisy).backward()
            opt.zero_grad()
            error(x + 0.1 * noisy.grad.sign()).backward()
            opt.step()
            opt.zero_grad()""",
    "a sharpness-aware step": """
        for i in range(50):
            error().backward()
            with torch.no_grad():
                nudges = [each.add_(0.01 * each.grad) for each in model.parameters()]
            opt.zero_grad()
            error().backward()
            opt.step()
            opt.zero_grad()""",
    "gradients that are set aside": """
        for i in range(50):
            opt.zero_grad()
            error().backward()
            kept = [each.grad for each in model.parameters()]
            opt.zero_grad()
            error(2 * x).backward()
            for each, gradient in zip(model.parameters(), kept):
                each.grad += gradient
            opt.step()""",
    "a generator and a critic": """
        first, second = (torch.optim.SGD(part.parameters(), lr=0.01) for part in model)
        for i in range(50):
            first.zero_grad()
            error().backward()
            second.zero_grad()
            F.mse_loss(head(body(x).detach()), -y).backward()
            second.step()
            first.step()""",
    "a saliency map": """
        for i in range(50):
            hidden = body(x)
            hidden.retain_grad()
            head(hidden).sum().backward()
            opt.zero_grad()
            F.mse_loss(head(body(x) * (hidden.grad > 0)), y).backward()
            opt.step()
            opt.zero_grad()""",
    "a module's hook": """
        seen = []
        head.register_full_backward_hook(lambda module, given, taken: seen.append(given[0]))
        for i in range(50):
            model(x).sum().backward()
            opt.zero_grad()
            error().backward()
            opt.step()
            opt.zero_grad()""",
    "a backward in evaluation": """
        for epoch in range(50):
            for is_training in (True, False):
                model.train(is_training)
                opt.zero_grad()
                error().backward()
                if is_training:
                    opt.step()""",
    "a warm-up and a remainder": """
        for i in range(5):
            opt.zero_grad()
            error().backward()
        for epoch in range(10):
            opt.zero_grad()
            for i in range(7):
                error().backward()
                if i % 2:
                    opt.step()
                    opt.zero_grad()""",
    "one layer's gradient is logged": """
        for i in range(20):
            for part in (x, 2 * x):
                opt.zero_grad(set_to_none=False)
                error(part).backward()
                kept = head.weight.grad.numpy().copy()
            opt.step()""",
    "a closure": """
        opt = torch.optim.LBFGS(model.parameters(), max_iter=3)
        def closure():
            opt.zero_grad()
            loss = error()
            loss.backward()
            return loss
        for i in range(10):
            opt.step(closure)""",
}


def findings_of(loop, tmp_path):
    code = SETUP + textwrap.dedent(loop) + "\n"
    result = run(code, tmp_path)
    assert result.error is None
    return code, result.alarms


@pytest.mark.parametrize("name", EDITED | ADVISED)
def test_the_clearing_is_blamed_and_an_edit_cures(name, tmp_path):
    code, (finding,) = findings_of((EDITED | ADVISED)[name], tmp_path)
    assert finding.kind == "dropped-gradient"
    assert finding.culprit.source.endswith("# culprit")
    assert len(finding.fixes) == (name in EDITED)
    for fix in finding.fixes:
        cured = run(apply(fix, code), tmp_path)
        assert (cured.error, cured.alarms) == (None, [])


@pytest.mark.parametrize("name", HEALTHY)
def test_a_pass_with_another_use_is_quiet(name, tmp_path):
    assert [finding.title for finding in findings_of(HEALTHY[name], tmp_path)[1]] == []


def test_each_of_two_optimizers_is_told_until_both_are_mended(tmp_path):
    loop = """
        first, second = (torch.optim.SGD(part.parameters(), lr=0.01) for part in model)
        for i in range(40):
            first.zero_grad()
            second.zero_grad()
            error().backward()
            if i % 2:
                first.step()
                second.step()"""
    code, findings = findings_of(loop, tmp_path)
    for left in (2, 1):
        assert [finding.kind for finding in findings] == ["dropped-gradient"] * left
        code = apply(findings[0].fixes[0], code)
        findings = run(code, tmp_path).alarms
    assert findings == []


def test_an_edit_adds_no_second_clearing(tmp_path):
    loop = """
        for i in range(40):
            opt.zero_grad()
            error().backward()
            if i % 2:
                opt.step()
                opt.zero_grad()"""
    code, (finding,) = findings_of(loop, tmp_path)
    assert apply(finding.fixes[0], code).count("zero_grad") == 1
