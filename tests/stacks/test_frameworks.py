"""Hugging Face's `Trainer` on pretrained models, and Lightning. `make test-stacks` installs them."""

import hashlib

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.capture.programs import blamed, healthy, run_both
from tests.stacks.harness import BAD_STEP, STEPS, Trap, check, model_with

pytestmark = pytest.mark.slow

SENTENCES = ["The loss went down.", "Then it was not a number at all.", "Nobody knew why.", "A log of zero."]
PRETRAINED = {
    "distilbert/distilgpt2": ("AutoModelForCausalLM", "transformer.h.3.mlp.c_fc"),
    "distilbert/distilbert-base-uncased": (
        "AutoModelForSequenceClassification",
        "distilbert.transformer.layer.3.ffn.lin1",
    ),
}


def fine_tune(name, folder, overflow_at=None, **settings):
    import transformers

    kind, path = PRETRAINED[name]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = getattr(transformers, kind).from_pretrained(name)
    encoded = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    is_causal = "Causal" in kind
    labels = encoded.input_ids.masked_fill(encoded.attention_mask == 0, -100) if is_causal else [0, 1, 1, 0]
    rows = [{**{key: item[i] for key, item in encoded.items()}, "labels": labels[i]} for i in range(4)]

    class Overflow(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == overflow_at:
                nn.init.constant_(model.get_submodule(path).weight, 3e38)

    arguments = transformers.TrainingArguments(
        folder,
        max_steps=4,
        per_device_train_batch_size=2,
        use_cpu=True,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **settings,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Overflow()])
    trainer.train()  # culprit
    scores = trainer.evaluate(rows)["eval_loss"]
    return scores, [hashlib.sha256(each.detach().numpy()).hexdigest() for each in model.parameters()]


@pytest.mark.parametrize("name", PRETRAINED)
def test_trainer_is_silent_and_unchanged(name, tmp_path):
    settings = {} if "gpt" in name else {"gradient_accumulation_steps": 2, "gradient_checkpointing": True}
    assert healthy(lambda: fine_tune(name, tmp_path, **settings))["steps"] == 4


@pytest.mark.parametrize("name", PRETRAINED)
def test_an_overflow_under_trainer_has_the_users_line_and_the_module(name, tmp_path):
    finding = blamed(lambda: fine_tune(name, tmp_path, overflow_at=3), "nonfinite")
    assert finding["step"] == 3
    assert finding["culprit"]["module"].endswith("model." + PRETRAINED[name][1].replace(".3.", "[3]."))


def with_lightning(trap, spoil=lambda model: None, target_shape=(1,), **settings):
    import lightning

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.body = model_with(trap)

        def training_step(self, batch, index):
            trap.armed = index >= BAD_STEP
            if trap.armed:
                spoil(self.body)
            scores = self.body(batch[0])  # library
            loss = nn.functional.mse_loss(scores, batch[1])
            self.log("loss", loss)
            return loss

        def validation_step(self, batch, index):
            self.log("validation", nn.functional.mse_loss(self.body(batch[0]), batch[1]))

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    model = Regression()
    loader = DataLoader(
        TensorDataset(torch.randn(4 * STEPS, 4), torch.randn(4 * STEPS, *target_shape)), batch_size=4
    )
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, gradient_clip_val=1, **quiet, **settings)
    trainer.fit(model, loader, loader)
    return model.state_dict()


@pytest.mark.parametrize("phase", [None, "forward", "backward"])
@pytest.mark.parametrize("settings", [{}, {"accumulate_grad_batches": 2, "precision": "bf16-mixed"}])
def test_lightning(phase, settings):
    check(lambda trap: with_lightning(trap, **settings), phase)


@pytest.mark.filterwarnings("ignore:Using a target size")
def test_a_broadcast_under_lightning_is_mended_in_validation_too():
    (finding,) = run_both(lambda: with_lightning(Trap(None), target_shape=()))["findings"]
    assert finding["kind"] == "loss-misuse"
    assert "".join(edit["text"] for edit in finding["fixes"][0]["edits"]).count(".squeeze(1)") == 2


def test_an_overflow_under_lightning_has_the_users_line_and_the_module():
    def spoil(body):
        nn.init.constant_(body[0].weight, 3e38)
        body[1] = nn.Identity()

    (finding,) = run_both(lambda: with_lightning(Trap(None), spoil))["findings"]
    assert finding["culprit"]["source"].endswith("# library")
    assert finding["culprit"]["module"] == "model.body[0]"
