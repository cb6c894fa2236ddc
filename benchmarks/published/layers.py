"""Layers that the usual benchmark models lack: a large top-k, small groups, and strided transposed convolutions."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.published import Workload

_LENGTH = "length"


def _workload(name: str, shape: tuple[int | str, ...], build: Callable[[], object], lengths: range, folder: Path):
    import torch

    path, rng = folder / f"{name}.onnx", np.random.default_rng(0)
    shapes = [[length if size == _LENGTH else size for size in shape] for length in lengths]
    calls = [{"x": rng.standard_normal(each, dtype=np.float32)} for each in shapes]
    if not path.exists():
        torch.manual_seed(0)
        axes = {"x": {axis: size for axis, size in enumerate(shape) if size == _LENGTH}}
        example = (torch.from_numpy(calls[0]["x"]),)
        torch.onnx.export(build().eval(), example, path, input_names=["x"], dynamic_axes=axes, dynamo=False)
    return Workload(path, calls)


def _module(function: Callable[..., object], *layers: object):
    from torch import nn

    class Module(nn.ModuleList):
        def forward(self, x):
            return function(x, *self)

    return Module(layers)


def _top_scores():
    return _module(lambda x: tuple(x.topk(300)))


def _grouped():
    """The first stage of ResNeXt-50, whose 32 groups have 4 channels each."""
    from torch import nn

    def block(inputs: int) -> nn.Module:
        layers = nn.Conv2d(inputs, 128, 1), nn.Conv2d(128, 128, 3, padding=1, groups=32), nn.Conv2d(128, 256, 1)
        return nn.Sequential(*(each for layer in layers for each in (layer, nn.ReLU())))

    return nn.Sequential(block(64), block(256), block(256), nn.AdaptiveAvgPool2d(1))


def _grouped_alone():
    from torch import nn

    return nn.Sequential(*(x for _ in range(3) for x in (nn.Conv2d(128, 128, 3, padding=1, groups=32), nn.ReLU())))


def _image_generator():
    """DCGAN's, for images of 64 by 64."""
    from torch import nn

    layers = [nn.ConvTranspose2d(100, 512, 4)]
    for inputs, outputs in ((512, 256), (256, 128), (128, 64), (64, 3)):
        layers += [nn.ReLU(), nn.ConvTranspose2d(inputs, outputs, 4, 2, 1)]
    return nn.Sequential(*layers, nn.Tanh())


def _image_decoder():
    """Kernels of 3 with a stride of 2, as in style transfer and autoencoders."""
    from torch import nn

    layers = (nn.ConvTranspose2d(width, width // 2, 3, 2, 1, 1) for width in (128, 64, 32))
    return nn.Sequential(*(each for layer in layers for each in (layer, nn.ReLU())))


def _vocoder():
    """The shape of HiFi-GAN's second generator, from 80 mel bands to 256 samples a frame."""
    from torch import nn
    from torch.nn.functional import leaky_relu

    def residual(x, *layers):
        for first, second in zip(layers[::2], layers[1::2], strict=True):
            x = x + second(leaky_relu(first(leaky_relu(x, 0.1)), 0.1))
        return x

    def stage(x, widen, *blocks):
        x = widen(leaky_relu(x, 0.1))
        return sum((block(x) for block in blocks[1:]), blocks[0](x)) / len(blocks)

    def block(width: int, taps: int) -> nn.Module:
        gaps = (1, 1, 3, 1, 5, 1)
        return _module(residual, *(nn.Conv1d(width, width, taps, 1, taps // 2 * gap, gap) for gap in gaps))

    stages = (
        _module(
            stage,
            nn.ConvTranspose1d(2 * width, width, 2 * stride, stride, stride // 2),
            *(block(width, taps) for taps in (3, 7, 11)),
        )
        for width, stride in ((64, 8), (32, 8), (16, 2), (8, 2))
    )
    return nn.Sequential(nn.Conv1d(80, 128, 7, 1, 3), *stages, nn.LeakyReLU(), nn.Conv1d(8, 1, 7, 1, 3), nn.Tanh())


_ONCE = range(1)
WORKLOADS = {
    name: partial(_workload, name, *rest)
    for name, *rest in (
        ("topk", (1, _LENGTH), _top_scores, range(23_900, 24_100, 13)),
        ("grouped.resnext", (1, 64, 56, 56), _grouped, _ONCE),
        ("grouped.alone", (1, 128, 56, 56), _grouped_alone, _ONCE),
        ("transposed.generator", (4, 100, 1, 1), _image_generator, _ONCE),
        ("transposed.decoder", (1, 128, 32, 32), _image_decoder, _ONCE),
        ("vocoder", (1, 80, _LENGTH), _vocoder, range(90, 110, 7)),
    )
}
