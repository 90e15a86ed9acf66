"""Faults that keep a model from learning, in forms that the cases do not have, and their deliberate twins."""

import pytest

from tests.kinds.marked import diagnosed, quiet, source
from tests.kinds.programs import run

DATA = """
x = torch.randn(64, 8)
y = (x @ torch.randn(8, 4)).argmax(1)

def fit(model, optimizer, steps=6):
    for _ in range(steps):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
"""
FIT = "model = Net()\nfit(model, torch.optim.SGD(model.parameters(), lr=0.1))"


def kinds(code, folder):
    return [(finding.severity, finding.kind) for finding in run(code, folder).trace.findings]


def checkpointed(*lines):
    body = "".join(f"        {line}\n" for line in lines)
    return source(
        DATA,
        f"""
import numpy as np
from torch.utils.checkpoint import checkpoint

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head, self.turn = nn.Linear(8, 8), nn.Linear(8, 4), 0
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.rng, self.generator = np.random.default_rng(0), torch.Generator().manual_seed(1)
        self.register_buffer("scale", torch.ones(8))

    def block(self, h):
{body}
    def forward(self, h):
        h = self.encoder(self.layers[0](self.layers[1](self.stem(h)))[None])[0]
        return self.head(checkpoint(self.block, h, use_reentrant=False))
""",
        FIT,
    )


@pytest.mark.parametrize(
    "lines",
    [
        ["self.turn += 1", "return self.layers[self.turn % 2](h).tanh()  # culprit"],
        [
            "keep = torch.from_numpy(self.rng.random(h.shape) > 0.5).float()  # culprit",
            "return (h * self.scale * keep * 2).tanh()",
        ],
        [
            "keep = torch.from_numpy(self.rng.random((len(h), 1)) > 0.5).float()  # culprit",
            "return h + self.layers[0](h) * keep",
        ],
        [
            "keep = torch.rand(len(h), generator=self.generator) > 0.5  # culprit",
            "return h + self.encoder(h[None][:, keep]).mean(1)",
        ],
    ],
    ids=["layer", "numpy", "last-call", "generator"],
)
def test_a_checkpoint_is_blamed_where_its_two_runs_part(lines, tmp_path):
    code = checkpointed(*lines)
    diagnosed(code, tmp_path, "checkpoint-mismatch")
    assert run(code, tmp_path).outcome == run(code, tmp_path, traced=False).outcome


def test_an_index_with_gaps_is_not_unpacked(tmp_path):
    result = run(checkpointed("self.turn += 1", "return h[:, torch.arange(8)].tanh()"), tmp_path)
    assert (result.alarms, result.variables["model"].turn) == ([], 2 * 6)


def test_draws_from_torch_repeat_in_a_checkpoint(tmp_path):
    quiet(
        checkpointed("keep = torch.rand(len(h)) > 0.5", "return h + self.encoder(h[keep][None]).mean(1)"),
        tmp_path,
    )


def decayed(*lines):
    body = "".join(f"        {line}\n" for line in lines)
    return source(
        DATA,
        f"""
import copy
model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4))
model[0].requires_grad_(False)
average = copy.deepcopy(model)
optimizer = torch.optim.SGD(model[2].parameters(), lr=0.1)
for _ in range(4):
    fit(model, optimizer, 1)
    for p, mean in zip(model.parameters(), average.parameters()):
{body}""",
    )


@pytest.mark.parametrize(
    "line", ["p.data.mul_(0.99)", "p.data -= 0.01 * p.data", "with torch.no_grad(): p.add_(p, alpha=-0.01)"]
)
def test_weight_decay_by_hand_moves_frozen_parameters(line, tmp_path):
    finding = diagnosed(decayed(f"{line}  # culprit"), tmp_path, "frozen-moves")
    assert finding.names == ("model[0].weight", "model[0].bias")


@pytest.mark.parametrize(
    "line",
    [
        "if p.requires_grad: p.data.mul_(0.99)",
        "mean.data.mul_(0.9).add_(p.data, alpha=0.1)",
        "p.data.clamp_(-1, 1)",
    ],
)
def test_other_writes_by_hand_are_meant(line, tmp_path):
    quiet(decayed(line), tmp_path)


def test_a_critic_that_is_frozen_by_turns_gets_no_note(tmp_path):
    code = source("""
        maker, critic = nn.Linear(4, 8), nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
        for_maker, for_critic = (torch.optim.SGD(each.parameters(), lr=0.01) for each in (maker, critic))
        for _ in range(4):
            fake = maker(torch.randn(16, 4))
            critic.requires_grad_(False)
            for_maker.zero_grad()
            (critic(fake) - 1).square().mean().backward()
            for_maker.step()
            critic.requires_grad_(True)
            for_critic.zero_grad()
            (critic(fake.detach()).square() + (critic(torch.randn(16, 8)) - 1).square()).mean().backward()
            for_critic.step()
    """)
    assert kinds(code, tmp_path) == []


RESUMED = """
def build():
    return nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 4))

first = build()
old = torch.optim.Adam(first.parameters(), lr=0.1)
fit(first, old, 40)
model = build()
model.load_state_dict(first.state_dict())
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)  # culprit
"""


def test_a_resume_without_the_moments_is_told_by_its_setback(tmp_path):
    diagnosed(source(DATA, RESUMED, "fit(model, optimizer, 12)"), tmp_path, "optimizer-state-lost")


@pytest.mark.parametrize(
    "line",
    [
        "optimizer.load_state_dict(old.state_dict())",
        "optimizer.param_groups[0]['lr'] = 1e-3",
        "y = y.roll(1)",
        "model.load_state_dict(build().state_dict())",
    ],
)
def test_a_new_optimizer_that_does_no_harm_or_has_a_new_task_is_left_alone(line, tmp_path):
    quiet(source(DATA, RESUMED, line, "fit(model, optimizer, 12)"), tmp_path)


@pytest.mark.parametrize("setup", ["pass", "nn.init.zeros_(self.spare.weight)", "self.reset()"])
def test_a_layer_that_is_only_initialised_is_one_finding_for_all_instances(setup, tmp_path):
    code = source(
        DATA,
        f"""
        class Block(nn.Module):
            def __init__(self):
                super().__init__()
                self.used = nn.Linear(8, 8)
                self.spare = nn.Linear(8, 8)  # culprit
                {setup}

            def reset(self):
                self.spare.bias.data.fill_(0.1)

            def forward(self, h):
                return self.used(h).tanh()

        def Net():
            return nn.Sequential(Block(), Block(), nn.Linear(8, 4))
        """,
        FIT,
    )
    finding = diagnosed(code, tmp_path, "unused-parameter")
    assert {"model[0].spare.weight", "model[1].spare.weight"} <= set(finding.names)


def scored(switch):
    return source(
        DATA,
        f"""
        parts = [nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5), nn.Linear(8, size)) for size in (8, 4)]
        model = nn.Sequential(*parts)
        fit(model, torch.optim.SGD(model.parameters(), lr=0.1))
        {switch}
        with torch.no_grad():
            answers = model(torch.randn(64, 8))  # culprit
            accuracy = (answers.argmax(1) == y).float().mean()
        """,
    )


def test_half_a_model_left_in_training_mode_gets_no_edit(tmp_path):
    diagnosed(scored("parts[0].eval()"), tmp_path, "wrong-mode", is_edited=False)


def test_dropout_that_is_turned_back_on_is_meant(tmp_path):
    quiet(scored("model.eval(); parts[1][1].train()"), tmp_path)


def test_a_layer_that_is_cut_off_in_mid_run_gets_a_note(tmp_path):
    code = source(
        DATA,
        """
        trunk, head = nn.Linear(8, 8), nn.Linear(8, 4)
        optimizer = torch.optim.SGD([*trunk.parameters(), *head.parameters()], lr=0.1)
        for step in range(70):
            fit(lambda x: head(trunk(x).detach() if step >= 40 else trunk(x)), optimizer, 1)
        """,
    )
    (finding,) = run(code, tmp_path).trace.findings
    assert (finding.severity, finding.step, finding.names) == ("note", 40, ("trunk",))


@pytest.mark.parametrize(
    ("change", "kind"),
    [("optimizer.param_groups[0]['lr'] = 0.0", "schedule-misuse"), ("weight = 0.0", "zero-gradient")],
)
def test_a_rate_or_a_loss_that_becomes_zero_is_reported(change, kind, tmp_path):
    code = source(
        DATA,
        f"""
        model, weight = nn.Linear(8, 4), 1.0
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(70):
            if step == 40:
                {change}
            optimizer.zero_grad()
            (weight * F.cross_entropy(model(x), y)).backward()
            optimizer.step()
        """,
    )
    assert [found for _, found in kinds(code, tmp_path)] == [kind]


def test_requires_grad_on_a_module_freezes_nothing(tmp_path):
    code = source(
        DATA,
        """
        model = nn.Sequential(nn.Sequential(nn.Linear(8, 8), nn.Tanh()), nn.Linear(8, 4))
        model[0].requires_grad = False  # culprit
        fit(model, torch.optim.SGD(model.parameters(), lr=0.1))
        """,
    )
    assert "model[0][0].weight" in diagnosed(code, tmp_path, "frozen-moves", is_edited=True).names


def test_a_flag_that_a_class_keeps_for_itself_is_no_freeze(tmp_path):
    code = """
        class Net(nn.Linear):
            def __init__(self):
                super().__init__(8, 4)
                self.requires_grad = False
    """
    quiet(source(DATA, code, FIT), tmp_path)


def scaled(*lines):
    body = "".join(f"    {line}\n" for line in lines)
    return source(
        DATA,
        f"""
trunk, head, scaler = nn.Linear(8, 8), nn.Linear(8, 4), torch.amp.GradScaler("cpu")
first, second = (torch.optim.SGD(each.parameters(), lr=0.1) for each in (trunk, head))
for _ in range(5):
    first.zero_grad()
    second.zero_grad()
    scaler.scale(F.cross_entropy(head(trunk(x)), y)).backward()
    scaler.unscale_(first)
    nn.utils.clip_grad_norm_(trunk.parameters(), 1.0)
{body}
    scaler.step(first)
    scaler.step(second)
    scaler.update()
""",
    )


@pytest.mark.parametrize("clip", ["clip_grad_norm_", "clip_grad_value_"])
def test_each_optimizer_has_to_be_unscaled_before_its_clip(clip, tmp_path):
    code = scaled(f"nn.utils.{clip}(head.parameters(), 0.5)  # culprit")
    diagnosed(code, tmp_path, "dropped-gradient", is_edited=True)


@pytest.mark.parametrize("limit", ["float('inf')", "torch.inf", "1e30", "scaler.get_scale()"])
def test_a_clip_that_only_measures_or_allows_for_the_scale_is_fine(limit, tmp_path):
    quiet(scaled(f"norm = nn.utils.clip_grad_norm_(head.parameters(), {limit})"), tmp_path)


def test_a_new_optimizer_for_each_stage_is_a_warning_if_each_sets_the_loss_back(tmp_path):
    code = source("""
        times = torch.linspace(-1, 1, 128)[:, None]
        net = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
        for stage in range(24):
            optimizer = torch.optim.Adam(net.parameters(), lr=0.02)  # culprit
            for _ in range(10):
                optimizer.zero_grad()
                F.mse_loss(net(times), (3 * times).sin()).backward()
                optimizer.step()
    """)
    diagnosed(code, tmp_path, "optimizer-state-lost")


def test_a_rate_that_the_program_itself_spends_at_once_is_a_warning(tmp_path):
    code = source(
        DATA,
        """
        model = nn.Linear(8, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(60):
            optimizer.param_groups[0]["lr"] = 0.1 * 0.3**step
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()  # culprit
        """,
    )
    diagnosed(code, tmp_path, "schedule-misuse")


def test_a_starved_branch_beside_a_skip_connection_is_no_vanishing_gradient(tmp_path):
    code = source(
        DATA,
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.stem, self.head = nn.Linear(8, 8), nn.Linear(8, 4)
                self.branch = nn.Sequential(*(m for _ in range(8) for m in (nn.Linear(8, 8), nn.Sigmoid())))

            def forward(self, h):
                return self.head(self.branch(h) + self.stem(h))

        model = Net()
        fit(model, torch.optim.SGD(model.parameters(), lr=0.01), 30)
        """,
    )
    quiet(code, tmp_path)


@pytest.mark.parametrize("optimizer", ["Adam(net.parameters(), lr=0.3)", "SGD(net.parameters(), lr=3.0)"])
def test_a_rate_that_kills_every_unit_is_named_once(optimizer, tmp_path):
    code = source(f"""
        shapes, digits = torch.rand(10, 64), torch.randint(10, (1920,))
        images = (shapes[digits] + 0.3 * torch.randn(1920, 64)).clamp(0, 1)
        net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
        optimizer = torch.optim.{optimizer}
        for inputs, labels in list(zip(images.split(32), digits.split(32))) * 2:
            optimizer.zero_grad()
            F.cross_entropy(net(inputs), labels).backward()
            optimizer.step()
    """)
    (finding,) = run(code, tmp_path).alarms
    assert finding.kind == "dead-units" and "at a learning rate of" in " ".join(finding.notes)
