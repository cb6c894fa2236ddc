"""Models that people train, written once for any library with PyTorch's names. Each gives rows of logits."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import numpy as np


def resnet18(lib: ModuleType) -> Any:
    """As it is trained on CIFAR: a 3x3 stem, and no pooling after it."""
    nn, F = lib.nn, lib.nn.functional

    def layer(inputs: int, outputs: int, size: int, stride: int = 1) -> Any:
        return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))

    class Block(nn.Module):
        def __init__(self, inputs: int, outputs: int) -> None:
            super().__init__()
            self.first, self.second = layer(inputs, outputs, 3, outputs // inputs), layer(outputs, outputs, 3)
            self.skip = nn.Identity() if inputs == outputs else layer(inputs, outputs, 1, 2)

        def forward(self, x: Any) -> Any:
            return F.relu(self.second(F.relu(self.first(x))) + self.skip(x))

    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    blocks = map(Block, widths, widths[1:])
    return nn.Sequential(layer(3, 64, 3), nn.ReLU(), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10))


def unet(lib: ModuleType, widths: tuple[int, ...] = (32, 64, 128, 256), classes: int = 4) -> Any:
    nn, F = lib.nn, lib.nn.functional

    def twice(inputs: int, outputs: int) -> Any:
        return nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(),
            nn.Conv2d(outputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(),
        )  # fmt: skip

    class UNet(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.down = nn.ModuleList(map(twice, (3, *widths), widths))
            self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths[-2::-1])
            self.up = nn.ModuleList(twice(2 * width, width) for width in widths[-2::-1])
            self.head = nn.Conv2d(widths[0], classes, 1)

        def forward(self, x: Any) -> Any:
            skips: list[Any] = []
            for block in self.down:
                skips.append(block(F.max_pool2d(skips[-1], 2) if skips else x))
            x = skips.pop()
            for grow, block in zip(self.grow, self.up, strict=True):
                x = block(lib.cat([skips.pop(), grow(x)], 1))
            return self.head(x).permute(0, 2, 3, 1).reshape(-1, classes)

    return UNet()


def lstm(lib: ModuleType, vocabulary: int = 10_000, width: int = 200) -> Any:
    nn = lib.nn

    class WordModel(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.token, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary)
            self.recurrent = nn.LSTM(width, width, 2)

        def forward(self, ids: Any) -> Any:
            return self.head(self.recurrent(self.token(ids))[0]).reshape(-1, vocabulary)

    return WordModel()


def lora(lib: ModuleType, length: int, vocabulary: int = 49_152, width: int = 576, inner: int = 1536) -> Any:
    """SmolLM2-135M's architecture, untrained and frozen, with the adapters of `examples/lora.py`."""
    nn, F = lib.nn, lib.nn.functional
    depth, tuned, rank, head_size, key_width = 30, 8, 8, 64, 192
    angles = np.arange(length)[:, None] * 1e5 ** -np.linspace(0, 1, head_size // 2, endpoint=False)
    cos, sin = (lib.tensor(each(angles).astype(np.float32)) for each in (np.cos, np.sin))

    def frozen(inputs: int, outputs: int) -> Any:
        return nn.Linear(inputs, outputs, bias=False).requires_grad_(False)

    def rotated(x: Any) -> Any:
        low, high = x.chunk(2, -1)
        return lib.cat([low * cos - high * sin, high * cos + low * sin], -1)

    class Adapted(nn.Module):
        def __init__(self, inputs: int, outputs: int) -> None:
            super().__init__()
            self.base = frozen(inputs, outputs)
            self.down, self.up = nn.Linear(inputs, rank, bias=False), nn.Linear(rank, outputs, bias=False)
            nn.init.zeros_(self.up.weight)

        def forward(self, x: Any) -> Any:
            return self.base(x) + self.up(self.down(x))

    class Layer(nn.Module):
        def __init__(self, linear: Any) -> None:
            super().__init__()
            self.norm1, self.norm2 = (nn.RMSNorm(width, 1e-5).requires_grad_(False) for _ in range(2))
            self.query, self.key, self.value = frozen(width, width), frozen(width, key_width), linear(width, key_width)
            self.out, self.gate, self.up = frozen(width, width), frozen(width, inner), frozen(width, inner)
            self.down = linear(inner, width)

        def forward(self, x: Any) -> Any:
            h = self.norm1(x)
            q, k, v = (f(h).unflatten(-1, (-1, head_size)).transpose(1, 2) for f in (self.query, self.key, self.value))
            mixed = F.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True, enable_gqa=True)
            x = x + self.out(mixed.transpose(1, 2).flatten(2))
            h = self.norm2(x)
            return x + self.down(F.silu(self.gate(h)) * self.up(h))

    class Decoder(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.head, self.norm = frozen(width, vocabulary), nn.RMSNorm(width, 1e-5).requires_grad_(False)
            self.layers = nn.Sequential(*map(Layer, [frozen] * (depth - tuned) + [Adapted] * tuned))

        def forward(self, ids: Any) -> Any:
            return self.head(self.norm(self.layers(F.embedding(ids, self.head.weight)))).reshape(-1, vocabulary)

    return Decoder()
