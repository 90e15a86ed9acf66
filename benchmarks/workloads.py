"""The training loops that the benchmarks measure."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F


@dataclass(frozen=True)
class Task:
    model: nn.Module
    loss: Callable[[], Tensor]


@dataclass(frozen=True)
class Workload:
    """`steps` is the length of the trace to which `limit` applies. `light_limit` is for ten times that."""

    build: Callable[[], Task]
    steps: int
    limit: float | None = None
    light_limit: float | None = None
    clips: bool = False

    def trainer(self, device: str = "cpu") -> Callable[[int], None]:
        """A function that trains a new model for so many steps."""
        torch.manual_seed(0)
        with torch.device(device):
            task = self.build()
        model = task.model.to(device).train()
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)

        def train(steps: int) -> None:
            for _ in range(steps):
                optimizer.zero_grad()
                loss = task.loss()
                loss.backward()
                if self.clips:
                    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()

        return train


def _classifier(model: nn.Module, inputs: Tensor, classes: int = 10) -> Task:
    labels = torch.randint(classes, inputs.shape[:1])
    return Task(model, lambda: F.cross_entropy(model(inputs), labels))


def transformer() -> Task:
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    model = nn.Sequential(nn.Embedding(1000, 256), nn.TransformerEncoder(layer, 4), nn.Linear(256, 1000))
    tokens, labels = torch.randint(1000, (2, 8, 64))
    return Task(model, lambda: F.cross_entropy(model(tokens).flatten(0, 1), labels.flatten()))


def cnn() -> Task:
    blocks = [
        nn.Sequential(nn.Conv2d(wide, wider, 3, padding=1), nn.BatchNorm2d(wider), nn.ReLU(), nn.MaxPool2d(2))
        for wide, wider in ((3, 32), (32, 64), (64, 128))
    ]
    model = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(128 * 4 * 4, 10))
    return _classifier(model, torch.randn(32, 3, 32, 32))


class Reader(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(256, 256, num_layers=2, batch_first=True)
        self.head = nn.Linear(256, 10)

    def forward(self, sequences: Tensor) -> Tensor:
        states, _ = self.lstm(sequences)
        scores: Tensor = self.head(states[:, -1])
        return scores


def lstm() -> Task:
    return _classifier(Reader(), torch.randn(16, 32, 256))


def mlp() -> Task:
    model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))
    return _classifier(model, torch.randn(64, 784))


def loop(length: int = 200) -> Task:
    linear, x = nn.Linear(16, 16), torch.randn(8, 16)

    def loss() -> Tensor:
        h = x
        for _ in range(length):
            h = torch.tanh(linear(h)) * 0.9 + x
        return h.square().mean()

    return Task(linear, loss)


def tower() -> Task:
    blocks = [nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU()) for _ in range(8)]
    return _classifier(nn.Sequential(*blocks, nn.Linear(64, 10)), torch.randn(32, 64))


def distilgpt2() -> Task:
    from transformers import AutoModelForCausalLM

    tokens = torch.randint(50_000, (2, 64))
    with torch.device("cpu"):
        model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return Task(model, lambda: model(input_ids=tokens, labels=tokens).loss)


def gpt2() -> Task:
    from transformers import GPT2Config, GPT2LMHeadModel

    model, tokens = GPT2LMHeadModel(GPT2Config(use_cache=False)), torch.randint(50_000, (16, 1024))
    mixed = torch.autocast(tokens.device.type, torch.bfloat16)
    return Task(model, mixed(lambda: model(input_ids=tokens, labels=tokens).loss))


def resnet50() -> Task:
    from torchvision import models

    images = torch.randn(256, 3, 224, 224).contiguous(memory_format=torch.channels_last)
    task = _classifier(models.resnet50().to(memory_format=torch.channels_last), images, 1000)
    return Task(task.model, torch.autocast(images.device.type, torch.bfloat16)(task.loss))


WORKLOADS = {
    "transformer": Workload(transformer, steps=10, limit=1.05, light_limit=1.03),
    "cnn": Workload(cnn, steps=30, limit=1.05, light_limit=1.03),
    "lstm": Workload(lstm, steps=20, limit=1.05, light_limit=1.03),
    "mlp": Workload(mlp, steps=200, limit=1.20, light_limit=1.10),
    "loop": Workload(loop, steps=40, limit=1.9, light_limit=1.05),
}
CLIPPED = {"tower": Workload(tower, steps=200, clips=True)}
PRETRAINED = {"distilgpt2": Workload(distilgpt2, steps=12)}
GPU_SIZED = {"gpt2": Workload(gpt2, steps=50, clips=True), "resnet50": Workload(resnet50, steps=50)}
