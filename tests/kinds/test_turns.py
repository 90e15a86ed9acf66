"""Loops in which several optimizers take turns."""

import pytest

from tests.kinds.marked import diagnosed, quiet, source
from tests.kinds.programs import run

GAN = """
    maker, judge = nn.Linear(3, 2), nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))
    opt_m, opt_j = torch.optim.SGD(maker.parameters(), 0.01), torch.optim.SGD(judge.parameters(), 0.01)

    def judged(made):
        return F.softplus(judge(made)).mean() + F.softplus(-judge(torch.randn(8, 2) + 2)).mean()

    def fooled(made):
        return F.softplus(-judge(made)).mean()
"""
HEALTHY = {
    "in turn": """
        for i in range(20):
            made = maker(torch.randn(8, 3))
            opt_j.zero_grad(); judged(made.detach()).backward(); opt_j.step()
            opt_m.zero_grad(); fooled(made).backward(); opt_m.step()""",
    "the maker first": """
        for i in range(20):
            made = maker(torch.randn(8, 3))
            opt_m.zero_grad(); fooled(made).backward(); opt_m.step()
            opt_j.zero_grad(); judged(made.detach()).backward(); opt_j.step()""",
    "the maker now and then": """
        for i in range(20):
            made = maker(torch.randn(8, 3))
            opt_j.zero_grad(); judged(made.detach()).backward(); opt_j.step()
            if i % 5 == 4:
                opt_m.zero_grad(); fooled(made).backward(); opt_m.step()""",
    "through a helper": """
        def descend(optimizer, loss):
            optimizer.zero_grad(); loss.backward(); optimizer.step()
        for i in range(20):
            descend(opt_j, judged(maker(torch.randn(8, 3)).detach()))
            descend(opt_m, fooled(maker(torch.randn(8, 3))))""",
    "one loss, on one line": """
        for i in range(20):
            fooled(maker(torch.randn(8, 3))).backward()
            for each in (opt_m, opt_j):
                each.step(); each.zero_grad()""",
    "one loss, at two speeds": """
        for i in range(20):
            fooled(maker(torch.randn(8, 3))).backward()
            opt_j.step(); opt_j.zero_grad()
            if i % 4 == 3:
                opt_m.step(); opt_m.zero_grad()""",
    "two losses before both steps": """
        for i in range(20):
            opt_m.zero_grad(); opt_j.zero_grad()
            maker(torch.randn(8, 3)).square().mean().backward()
            fooled(maker(torch.randn(8, 3))).backward()
            opt_j.step()
            opt_m.step()""",
    "a second turn now and then": """
        for i in range(20):
            made = maker(torch.randn(8, 3))
            opt_j.zero_grad(); judged(made.detach()).backward(); opt_j.step()
            if i % 4 == 0:
                opt_j.zero_grad(); judge(made.detach()).square().mean().backward(); opt_j.step()
            opt_m.zero_grad(); fooled(made).backward(); opt_m.step()""",
    "one loop after another": """
        for i in range(10):
            opt_j.zero_grad(); judged(torch.randn(8, 2)).backward(); opt_j.step()
        for i in range(10):
            opt_m.zero_grad(); fooled(maker(torch.randn(8, 3))).backward(); opt_m.step()""",
    "a probe on detached features": """
        for i in range(20):
            made = maker(torch.randn(8, 3))
            opt_m.zero_grad(); opt_j.zero_grad()
            (made.square().mean() + fooled(made.detach())).backward()
            opt_m.step()
            opt_j.step()""",
    "a trunk with two heads": """
        other = nn.Linear(2, 1)
        opt_o = torch.optim.SGD(other.parameters(), 0.01)
        for i in range(20):
            fooled(maker(torch.randn(8, 3))).backward()
            opt_j.step(); opt_j.zero_grad()
            other(maker(torch.randn(8, 3))).square().mean().backward()
            opt_m.step(); opt_m.zero_grad()
            opt_o.step(); opt_o.zero_grad()""",
    "a frozen part with its own optimizer": """
        maker.requires_grad_(False)
        for i in range(20):
            opt_j.zero_grad(); fooled(maker(torch.randn(8, 3))).backward()
            opt_m.step()
            opt_j.step()""",
    "an optimizer that is not used": """
        for i in range(20):
            opt_j.zero_grad(); judged(torch.randn(8, 2)).backward(); opt_j.step()""",
}
FAULTY = {
    "the maker's loss is left on the judge": (
        "stale-gradient",
        """
        for i in range(20):
            made = maker(torch.randn(8, 3))
            judged(made.detach()).backward()
            opt_j.step()  # culprit
            opt_j.zero_grad()
            fooled(made).backward(); opt_m.step(); opt_m.zero_grad()""",
    ),
    "the judge's loss is left on the maker": (
        "stale-gradient",
        """
        for i in range(20):
            opt_j.zero_grad(); judged(maker(torch.randn(8, 3))).backward(); opt_j.step()
            fooled(maker(torch.randn(8, 3))).backward()
            opt_m.step()  # culprit
            opt_m.zero_grad()""",
    ),
    "the judge is never cleared": (
        "stale-gradient",
        """
        for i in range(20):
            made = maker(torch.randn(8, 3))
            judged(made.detach()).backward()
            opt_j.step()  # culprit
            opt_m.zero_grad(); fooled(made).backward(); opt_m.step()""",
    ),
    "the wrong optimizer steps": (
        "not-updated",
        """
        for i in range(40):
            made = maker(torch.randn(8, 3))
            opt_j.zero_grad(); judged(made.detach()).backward(); opt_j.step()
            opt_m.zero_grad()
            fooled(made).backward()
            opt_j.step()  # culprit""",
    ),
    "the maker's loss is never sent backward": (
        "not-updated",
        """
        for i in range(20):
            made = maker(torch.randn(8, 3))
            opt_j.zero_grad(); judged(made.detach()).backward(); opt_j.step()
            opt_m.zero_grad()
            loss = fooled(made)
            opt_m.step()  # culprit""",
    ),
    "no_grad for both turns": (
        "graph-cut",
        """
        for i in range(20):
            with torch.no_grad():
                made = maker(torch.randn(8, 3))  # culprit
            opt_j.zero_grad(); judged(made).backward(); opt_j.step()
            opt_m.zero_grad(); fooled(made).backward(); opt_m.step()""",
    ),
    "one of the maker's terms is detached": (
        "graph-cut",
        """
        for i in range(20):
            made = maker(torch.randn(8, 3))
            opt_j.zero_grad(); judged(made.detach()).backward(); opt_j.step()
            loss = fooled(made.detach()) + (made - 2).abs().mean()  # culprit
            opt_m.zero_grad(); loss.backward(); opt_m.step()""",
    ),
    "one detach for both turns": (
        "graph-cut",
        """
        for i in range(20):
            made = maker(torch.randn(8, 3))
            made = made.detach()  # culprit
            opt_j.zero_grad(); judged(made.detach()).backward(); opt_j.step()
            opt_m.zero_grad(); fooled(made).backward(); opt_m.step()""",
    ),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_step_is_one_iteration(name, tmp_path):
    assert quiet(source(GAN, HEALTHY[name]), tmp_path).to_dict()["steps"] == 20


@pytest.mark.parametrize("name", FAULTY)
def test_the_fault_is_blamed_and_cured(name, tmp_path):
    kind, loop = FAULTY[name]
    diagnosed(source(GAN, loop), tmp_path, kind, is_edited=True)


def test_a_maker_that_stays_frozen_is_blamed_on_the_freeze(tmp_path):
    loop = """
        for i in range(20):
            made = maker(torch.randn(8, 3))
            maker.requires_grad_(False)  # culprit
            opt_j.zero_grad(); judged(made.detach()).backward(); opt_j.step()
            opt_m.zero_grad(); fooled(made).backward(); opt_m.step()"""
    assert "frozen" in diagnosed(source(GAN, loop), tmp_path, "not-updated", is_edited=False).title


def test_a_fault_in_the_second_turn_has_its_iteration(tmp_path):
    loop = """
        for i in range(9):
            made = maker(torch.randn(8, 3))
            opt_j.zero_grad(); judged(made.detach()).backward(); opt_j.step()
            opt_m.zero_grad(); (fooled(made) / (7 - i)).backward(); opt_m.step()"""
    assert run(source(GAN, loop), tmp_path).alarms[0].step == 7
