"""Models that reach what only a GPU has: cuDNN, flash attention, TF32, autocast and fused steps."""

from contextlib import nullcontext, suppress

import torch
from torch import nn
from torch.nn import functional as F

import gradviz
from tests.capture.programs import bits, state_of
from tests.stacks.harness import Trap

TIERS = {"default": {}, "light": {"light": True}, "deep": {"deep": True}}
STEPS, BAD_STEP = 24, 21


class Convolutional(nn.Module):
    def __init__(self, trap):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(inplace=True))
        self.body = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), trap)
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1), nn.Linear(32, 3))

    def forward(self, images):
        hidden = self.stem(images)
        return self.head(F.relu(self.body(hidden) + hidden))

    @staticmethod
    def batch():
        images = torch.randn(16, 3, 16, 16) + torch.randn(16, 3, 1, 1)
        return images.contiguous(memory_format=torch.channels_last), images.mean((2, 3)).argmax(1)


class Recurrent(nn.Module):
    def __init__(self, trap):
        super().__init__()
        self.lstm = nn.LSTM(8, 32, num_layers=2, dropout=0.1, batch_first=True, bidirectional=True)
        self.trap, self.head = trap, nn.Linear(64, 3)

    def forward(self, sequences):
        return self.head(self.trap(self.lstm(sequences)[0]).mean(1))

    @staticmethod
    def batch():
        sequences = torch.randn(16, 12, 8)
        return sequences, sequences.mean(1)[:, :3].argmax(1)


class Causal(nn.Module):
    def __init__(self, trap):
        super().__init__()
        self.table, self.norm, self.mix = nn.Embedding(32, 64), nn.LayerNorm(64), nn.Linear(64, 192)
        self.trap, self.head = trap, nn.Linear(64, 32)

    def forward(self, tokens):
        hidden = self.table(tokens)
        heads = self.mix(self.norm(hidden)).unflatten(2, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*heads, dropout_p=0.1, is_causal=True)
        return self.head(hidden + self.trap(attended.transpose(1, 2).flatten(2))).transpose(1, 2)

    @staticmethod
    def batch():
        tokens = (torch.randint(32, (8, 1)) + torch.arange(17)) % 32
        return tokens[:, :-1], tokens[:, 1:]


class Padded(nn.Module):
    def __init__(self, trap):
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2)
        self.trap, self.head = trap, nn.Linear(32, 3)

    def forward(self, sequences):
        is_padding = torch.arange(12, device=sequences.device).expand(16, -1) >= 10
        return self.head(self.trap(self.encoder(sequences, src_key_padding_mask=is_padding))[:, 0])

    @staticmethod
    def batch():
        sequences = torch.randn(16, 12, 32)
        return sequences, sequences[:, 0, :3].argmax(1)


MODELS = (Convolutional, Recurrent, Causal, Padded)


def fit(device, kind, phase, precision="float32", wrap=lambda model: model, steps=STEPS, **settings):
    torch.manual_seed(0)
    trap = Trap(phase)
    model = kind(trap).to(device)
    run, optimizer = wrap(model), torch.optim.AdamW(model.parameters(), 0.003, **settings)
    scaler = torch.amp.GradScaler(device, enabled=precision == "float16")
    for step in range(steps):
        trap.armed = step >= BAD_STEP
        inputs, labels = (each.to(device, non_blocking=True) for each in kind.batch())
        optimizer.zero_grad()
        with nullcontext() if precision == "float32" else torch.autocast(device, getattr(torch, precision)):
            loss = F.cross_entropy(run(inputs), labels)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    state = [getattr(each, "to_local", each.detach)() for each in state_of(model)]
    return bits([*state, torch.rand(4, device=device), torch.rand(4)])


def traced(program, **options):
    """The program's result, and the errors and warnings of its trace."""
    result = None
    with suppress(gradviz.Stopped), gradviz.trace(**options) as trace:
        result = program()
    data = trace.to_dict()
    assert (data["fault"], data["failed_rules"]) == (None, [])
    return result, [each for each in trace.findings if each.severity != "note"]
