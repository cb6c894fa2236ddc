"""Scripts that are written for PyTorch give its numbers once their imports are changed."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import hybrid as hy
from benchmarks.scripts import with_our_imports
from hybrid.vision.rebuilding import rebuilt


@pytest.mark.parametrize("path", sorted(Path(__file__).with_name("programs").glob("*.py")), ids=lambda path: path.stem)
def test_a_script_gives_pytorchs_losses(path):
    ours, theirs, source = {}, {}, path.read_text("utf-8")
    exec(with_our_imports(source), ours)
    exec(source, theirs)
    assert ours["nn"] is hy.nn and len(ours["results"]) > 3
    assert ours["results"] == pytest.approx(theirs["results"], rel=1e-4)


def gated(x):
    return x * torch.sigmoid(x)


class Stem(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(2, 4, 3, 2, 1, groups=2, bias=False), nn.BatchNorm2d(4, eps=0.1), nn.ReLU(True))


class ChannelNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class Foreign(nn.Module):
    """Built as torchvision's models are."""

    def __init__(self):
        super().__init__()
        self.stem, self.norm, self.pool = Stem(), ChannelNorm(4, eps=0.5), nn.AdaptiveAvgPool2d((1, 1))
        self.heads, self.absent, self.factor = nn.ModuleList([nn.Linear(4, 4)] * 2), None, 3
        self.scale = nn.Parameter(torch.rand(4))

    def forward(self, x):
        x = torch.flatten(self.pool(gated(self.norm(self.stem(x)))), 1)
        return sum(nn.functional.gelu(head(x)) for head in self.heads) * self.scale * self.factor


def test_a_rebuilt_model_trains_as_the_original():
    torch.manual_seed(0)
    theirs, x = Foreign(), torch.randn(3, 2, 5, 5)
    ours = rebuilt(copy.deepcopy(theirs))
    ours(hy.from_numpy(x.numpy())).square().sum().backward()
    theirs(x).square().sum().backward()
    assert all(isinstance(each, hy.nn.Module) for each in ours.modules())
    found, expected = (
        {
            name: each.tolist()
            for name, each in (*model.named_buffers(), *((n, p.grad) for n, p in model.named_parameters()))
        }
        for model in (ours, theirs)
    )
    assert list(found) == list(expected)
    for name, values in found.items():
        np.testing.assert_allclose(values, expected[name], rtol=1e-3, atol=1e-4)
