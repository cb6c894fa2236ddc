"""`hybrid.vision` gives what torchvision does. `test_vision.py` runs these in a process of their own."""

import importlib
import math
import pickle
import sys
import types

import numpy as np
import pytest
import torch

import hybrid as hy
from hybrid.core.fused import fusing_from
from tests.compiler.guarded import assert_close, normal


@pytest.fixture(scope="module")
def pairs():
    """Each library with its torchvision."""
    # That module needs the compiled operators, which PyPI's build cannot load beside a PyTorch for the CPU.
    sys.modules["torchvision._meta_registrations"] = types.ModuleType("_meta_registrations")
    return (hy, hy.vision), (torch, importlib.import_module("torchvision"))


def assert_alike(pairs, function):
    ours, theirs = (function(*pair) for pair in pairs)
    for mine, expected in zip(ours, theirs, strict=True):
        assert isinstance(mine, hy.Tensor)
        assert_close(mine.numpy(force=True), expected.numpy(force=True))


def picture():
    return importlib.import_module("PIL.Image").fromarray(
        np.random.default_rng(0).integers(256, size=(9, 12, 3), dtype="u1")
    )


def test_transforms_and_grids(pairs, tmp_path):
    def results(lib, vision):
        T, v2 = vision.transforms, importlib.import_module(f"{vision.__name__}.transforms.v2")
        old = T.Compose([
            T.Resize(8), T.PILToTensor(), T.ConvertImageDtype(lib.float32), T.Lambda(lambda x: lib.tanh(x)),
            T.Normalize(lib.tensor([0.1, 0.2, 0.3]), [2, 2, 2]),
        ])  # fmt: skip
        new = v2.Compose([v2.ToImage(), v2.ToDtype(lib.float32, scale=True), v2.RandomHorizontalFlip(1)])
        x = old(picture())
        vision.utils.save_image([x, x], tmp_path / "grid.png", normalize=True)
        saved = T.ToTensor()(importlib.import_module("PIL.Image").open(tmp_path / "grid.png"))
        return x, *new(picture(), picture()), T.functional.rotate(x, 30), vision.utils.make_grid([x, -x]), saved

    assert_alike(pairs, results)


def test_our_seed_decides_the_draws_of_a_loader_of_images(pairs, tmp_path):
    T = hy.vision.transforms
    for label in "ab":
        (tmp_path / label).mkdir()
        picture().save(tmp_path / label / "0.png")
    images = hy.vision.datasets.ImageFolder(
        tmp_path, pickle.loads(pickle.dumps(T.Compose([T.RandomCrop(4), T.ToTensor()])))
    )

    def batch(seed):
        hy.manual_seed(seed)
        x, y = next(iter(hy.utils.data.DataLoader(images, 2)))
        assert x.shape == (2, 3, 4, 4) and y.tolist() == [0, 1]
        return x.tolist()

    assert batch(0) == batch(0) != batch(1)
    with pytest.raises(hy.AutogradError):
        T.CenterCrop(2)(hy.ones(1, 4, 4, requires_grad=True))


@pytest.mark.parametrize("name", ["shufflenet_v2_x0_5", "mobilenet_v3_small"])
@fusing_from(math.inf)  # to compile nothing
def test_a_classifier_has_the_same_outputs_and_gradients(pairs, name):
    state = pairs[1][1].models.get_model(name, num_classes=3).state_dict()

    def results(lib, vision):
        model = getattr(vision.models, name)(num_classes=3).eval()
        model.load_state_dict({key: lib.tensor(each.numpy()) for key, each in state.items()})
        (y := model(lib.tensor(normal(1, 3, 32, 32)))).sum().backward()
        gradient = list(model.parameters())[-4].grad
        return y / y.abs().max(), gradient / gradient.abs().max()

    assert_alike(pairs, results)
