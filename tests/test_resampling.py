"""`interpolate`, `grid_sample` and `affine_grid` give PyTorch's values and gradients."""

import itertools

import numpy as np
import pytest
import torch

import hybrid as hy
from hybrid.core import fused
from hybrid.nn import functional as F
from tests.peers import assert_close

RANKS = {"linear": [1], "bilinear": [2], "bicubic": [2], "lanczos": [2], "trilinear": [3]}
MODES = ["nearest", "nearest-exact", "area", *RANKS]


def compare(function, *arrays, tolerance=1e-9):
    results = []
    for lib in (hy, torch):
        inputs = [lib.tensor(each, requires_grad=True) for each in arrays]
        y = function(lib.nn.functional, *inputs)
        y.backward(lib.tensor(np.random.default_rng(1).standard_normal(tuple(y.shape)).astype(arrays[0].dtype)))
        results.append([y, *(lib.zeros_like(x) if x.grad is None else x.grad for x in inputs)])
    for pair in zip(*results, strict=True):
        assert_close(*pair, tolerance)


@pytest.mark.parametrize("mode", MODES)
def test_interpolate(mode):
    rng = np.random.default_rng(0)
    for _ in range(25):
        rank = rng.choice(RANKS.get(mode, [1, 2, 3]))
        x = rng.standard_normal((2, 2, *rng.integers(1, 9, rank))).astype(np.float32)
        options = {"size": rng.integers(1, 12, rank).tolist()}
        if rng.random() < 0.5:
            factors = [float(rng.choice([1.0, 1.5, 2.0, 2.7, 3.0] + [0.5, 0.7] * int(n > 2))) for n in x.shape[2:]]
            options = {"scale_factor": factors, "recompute_scale_factor": bool(rng.integers(2))}
        if mode == "lanczos":
            options["antialias"] = True
        elif mode in RANKS:
            options |= {"align_corners": bool(rng.integers(2)), "antialias": bool(rank == 2 and rng.integers(2))}
        if options.get("antialias") and F.interpolate(hy.tensor(x), mode=mode, **options).shape[-1] == 1:
            continue  # PyTorch's result differs from that for the transposed image
        compare(lambda F, x, options=options: F.interpolate(x, mode=mode, **options), x, tolerance=2e-5)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_positions_round_as_pytorchs(mode):
    for old, new in itertools.product([6, 14, 26, 44], [22, 32, 41, 46, 82]):
        x = np.arange(old, dtype=np.uint8).reshape(1, 1, old)
        assert_close(*(lib.nn.functional.interpolate(lib.tensor(x), new, mode=mode) for lib in (hy, torch)))


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("mode", "rank"), [("nearest", 2), ("bilinear", 2), ("bicubic", 2), ("bilinear", 3)])
def test_sampling_on_an_affine_grid(mode, rank, padding, align_corners):
    def warped(F, x, theta):
        grid = F.affine_grid(theta, (2, 3, *(4, 3, 2)[:rank]), align_corners)
        return F.grid_sample(x, grid, mode, padding, align_corners)

    rng = np.random.default_rng(0)
    compare(warped, rng.standard_normal((2, 3, *(5, 4, 3)[:rank])), rng.standard_normal((2, rank, rank + 1)))


def test_training_through_programs():
    def function(F, x, grid):
        return F.grid_sample(F.interpolate(x, scale_factor=1.5, mode="bilinear"), grid, align_corners=False)

    rng = np.random.default_rng(0)
    with fused.fusing_from(1):
        compare(function, rng.standard_normal((3, 2, 4, 5)), rng.standard_normal((3, 3, 2, 2)))


def test_one_program_serves_every_image_size():
    def function(F, x):
        doubled = F.interpolate(x, scale_factor=2)
        return F.interpolate(F.interpolate(doubled, (5, 7), mode="nearest-exact"), x.shape[2:], mode="bicubic")

    program = hy.compile(hy.trace(lambda x: function(F, x), hy.ones(1, 2, 4, 6), dynamic=[{2: "h", 3: "w"}]))
    for shape in [(1, 2, 3, 9), (1, 2, 11, 2)]:
        x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        np.testing.assert_allclose(program(x.numpy()), function(torch.nn.functional, x), atol=1e-5)


def test_a_result_never_shares_its_inputs_memory():
    x = hy.ones(1, 1, 2, 2)
    for mode in ("nearest", "bilinear", "area"):
        F.interpolate(x, scale_factor=1, mode=mode).zero_()
    assert x.all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: F.interpolate(x), "either size or scale_factor"),
        (lambda x: F.interpolate(x, (2, 2, 2)), "one size or scale, or 2"),
        (lambda x: F.interpolate(x, scale_factor=0.1), "cannot resize"),
        (lambda x: F.interpolate(x, scale_factor=float("nan")), "positive numbers"),
        (lambda x: F.interpolate(x, 2, mode="linear"), "expects 3 axes"),
        (lambda x: F.interpolate(x, 2, align_corners=True), "no meaning"),
        (lambda x: F.interpolate(x.long(), 2, mode="bilinear"), "floating-point"),
        (lambda x: F.grid_sample(x, x), "the grid: expected shape"),
        (lambda x: F.grid_sample(x, x, padding_mode="edge"), "expected one of"),
        (lambda x: F.affine_grid(x, x.shape), "theta: expected shape"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(hy.Error, match=message):
        call(hy.ones(1, 1, 3, 3))
