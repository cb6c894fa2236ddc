"""Small models that several inspection tests look at."""

import os
from pathlib import Path

import numpy as np

import hybrid as hy
from benchmarks import workloads
from hybrid import nn


class Block(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3, padding=1)
        self.norm = nn.BatchNorm2d(channels)
        with hy.no_grad():  # equal constants would be shared between blocks
            for each in (self.norm.weight, self.norm.bias, self.norm.running_mean, self.norm.running_var):
                each.copy_(hy.rand(channels) + 0.5)

    def forward(self, x):
        return hy.relu(self.norm(self.conv(x)) + x)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        hy.manual_seed(0)
        self.stem = nn.Conv2d(3, 12, 3, padding=1)
        self.blocks = nn.Sequential(Block(12), Block(12))
        self.head = nn.Sequential(nn.Linear(12, 32), nn.GELU(), nn.Linear(32, 10))

    def forward(self, image):
        features = self.blocks(self.stem(image)).mean((2, 3))
        return hy.softmax(self.head(features), 1)


def images(batch=2):
    return np.random.default_rng(0).standard_normal((batch, 3, 8, 8), np.float32)


def net_graph():
    return hy.trace(Net(), images(), dynamic=[{0: "batch"}])


class Steered(nn.Module):
    """A loop, branches, a size from data, and state."""

    def __init__(self):
        super().__init__()
        hy.manual_seed(0)
        self.even, self.odd, self.never = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.register_buffer("total", hy.zeros(8))

    def step(self, n, x):
        return n + 1, hy.cond(n != 1, lambda: self.even(x).erf(), lambda: self.odd(x[[2, 1, 0, 3, 4, 5]]).tanh())

    def forward(self, x):
        x = hy.while_loop(lambda n, x: n < 3, self.step, (0, x))[1]
        x = hy.cond(x.sum() > 100, lambda: self.never(self.never(x).exp()), lambda: x * 2)
        kept = x[x > 0]
        self.total += kept.sum()
        return kept


def steered_input():
    return np.random.default_rng(0).standard_normal((6, 8), np.float32)


def spelled_attention(q, k, v):
    scores = q @ k.transpose(-1, -2) / 4
    weights = hy.softmax(scores, -1)
    return weights @ v


def real_model(workload, tmp_path_factory):
    """The path of a benchmark model, and its inputs."""
    folder = Path(os.environ.get("HYBRID_MODELS") or tmp_path_factory.getbasetemp() / "models")
    workloads.prepare(folder, workload)
    model, inputs = workloads.files(folder, workload)
    return model, dict(np.load(inputs))


HOSTILE = (
    '</script><img src=x onerror="planted=1"><script>planted=1</script>'
    ' " ] } \\ \\N &amp; ${x} <!-- \x1b[2J\x07\n\u202e [bold]'
)


def hostile_graph():
    """Every name that a model can carry is `HOSTILE`."""
    inner = nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
    model = nn.Sequential()
    model.add_module(HOSTILE, inner)
    x = np.ones((2, 4), np.float32)
    return hy.trace(model, x, dynamic=[{0: HOSTILE}], input_names=[HOSTILE], output_names=[HOSTILE + "!"])
