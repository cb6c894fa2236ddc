"""The training workloads, written once for any library with PyTorch's names.

model, x, y = build("cnn", torch)    # or build("cnn", hybrid)
step = make_step(torch, model)
loss = step(torch.tensor(x), torch.tensor(y))
"""

from __future__ import annotations

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks.training_real_models import lora, lstm, resnet18, unet

WORKLOADS = ("mlp", "cnn", "gpt")
REAL_MODELS = ("resnet18", "nanogpt", "unet", "lstm", "lora")


def mlp(lib: ModuleType) -> Any:
    nn = lib.nn
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(784, 256), nn.BatchNorm1d(256), nn.ReLU(),
        nn.Linear(256, 64), nn.LayerNorm(64), nn.LeakyReLU(),
        nn.Linear(64, 10),
    )  # fmt: skip


def cnn(lib: ModuleType) -> Any:
    nn = lib.nn
    return nn.Sequential(
        nn.Conv2d(1, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(32, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(2),
        nn.Flatten(), nn.Linear(64 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10),
    )  # fmt: skip


def gpt(
    lib: ModuleType, vocabulary: int = 256, width: int = 128, heads: int = 4, depth: int = 4, context: int = 64
) -> Any:
    nn, F = lib.nn, lib.nn.functional

    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
            self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
            self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

        def forward(self, x: Any) -> Any:
            batch, length, _ = x.shape
            q, k, v = (
                part.reshape(batch, length, heads, -1).transpose(1, 2)
                for part in self.qkv(self.norm1(x)).split(width, dim=-1)
            )
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + self.out(mixed.transpose(1, 2).reshape(batch, length, width))
            return x + self.down(F.gelu(self.up(self.norm2(x))))

    class Gpt(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.token, self.position = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
            self.blocks = nn.Sequential(*(Block() for _ in range(depth)))
            self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary)

        def forward(self, ids: Any) -> Any:
            x = self.token(ids) + self.position(lib.arange(ids.shape[1]))
            return self.head(self.norm(self.blocks(x))).reshape(-1, vocabulary)

    return Gpt()


def build(name: str, lib: ModuleType) -> tuple[Any, np.ndarray, np.ndarray]:
    """The model, and one batch of inputs and class labels."""
    rng = np.random.default_rng(0)

    def text(vocabulary: int, *shape: int) -> tuple[np.ndarray, np.ndarray]:
        return rng.integers(0, vocabulary, shape), rng.integers(0, vocabulary, math.prod(shape))

    def images(classes: int, labels: int, *shape: int) -> tuple[np.ndarray, np.ndarray]:
        return rng.standard_normal(shape, dtype=np.float32), rng.integers(0, classes, labels)

    return {
        "mlp": lambda: (mlp(lib), *images(10, 64, 64, 1, 28, 28)),
        "cnn": lambda: (cnn(lib), *images(10, 64, 64, 1, 28, 28)),
        "gpt": lambda: (gpt(lib), *text(256, 16, 64)),
        "resnet18": lambda: (resnet18(lib), *images(10, 32, 32, 3, 32, 32)),
        "nanogpt": lambda: (gpt(lib, 65, 256, context=128), *text(65, 12, 128)),
        "unet": lambda: (unet(lib), *images(4, 8 * 64 * 64, 8, 3, 64, 64)),
        "lstm": lambda: (lstm(lib), *text(10_000, 35, 20)),
        "lora": lambda: (lora(lib, 40), *text(49_152, 1, 40)),
    }[name]()


def make_step(lib: ModuleType, model: Any, lr: float = 1e-3, **adam_options: object) -> Callable[[Any, Any], Any]:
    optimizer = lib.optim.Adam([each for each in model.parameters() if each.requires_grad], lr=lr, **adam_options)

    def step(x: Any, y: Any) -> Any:
        optimizer.zero_grad()
        loss = lib.nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    return step
