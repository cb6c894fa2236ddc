"""The product of weights in a few bits by activations in bytes."""

from pathlib import Path

import numpy as np
import pytest

import hybrid as hy
from tests.compiler.guarded import ISAS
from tests.onnx_.support import assert_close, loaded, onnx_runtime
from tests.onnx_.test_microsoft import codes, given, model_of, n_bits, normal, scales, tokens


def programs(folder, isa, *arguments, **options):
    """With accuracy_level 4, and without."""
    operands, attributes = n_bits(*arguments, **options)
    models = (model_of("MatMulNBits", operands, 1, {**attributes, "accuracy_level": level})[0] for level in (4, 0))
    return [hy.compile(loaded(model, folder), isa=isa) for model in models]


def rounded(x, block):
    blocks = x.reshape(*x.shape[:-1], x.shape[-1] // block, block)
    scales = np.abs(blocks).max(-1, keepdims=True) / 127
    return (np.rint(blocks / scales) * scales).reshape(x.shape)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("isa", "depth", "block", "bits", "zeros"),
    [
        (None, 96, 32, 4, "packed"),
        slow(None, 80, 16, 4, "float"),
        slow(None, 160, 128, 4, None),
        slow(None, 192, 64, 2, "packed"),
        slow(None, 128, 32, 8, None),
        *(slow(isa, 96, 32, 4, "packed") for isa in ISAS),
    ],
)
def test_it_is_the_product_of_rounded_activations(isa, depth, block, bits, zeros, tmp_path):
    coarse, exact = programs(tmp_path, isa, depth, block, bits, zeros, rest=[None, normal(70)])
    for shape in ((1, 1), (2, 3), (3, 101), (1, 0)):
        x = rounded(normal(*shape, depth), min(block, 32))
        x[..., :32] = np.abs(x[..., :32]).max(initial=0)  # the largest sums
        assert_close([coarse(x)], [exact(x)])
    x = normal(1, 6, depth)
    assert np.abs(coarse(x) - exact(x)).max() > 1e-4
    x[0, 0], x[0, 1, 7], x[0, 5, -1] = 0, np.nan, np.inf
    assert np.isfinite(coarse(x)[0]).sum(1).tolist() == [70, 0, 70, 70, 70, 0]


PACKED = {
    "MatMulNBits": n_bits(512, 32, zeros="packed", columns=256, accuracy_level=4),
    "MatMulBnb4": (
        [given("bs", 512), codes(1 << 16), scales(2048)],
        {"K": 512, "N": 256, "block_size": 64, "quant_type": 1},
    ),
    "GatherBlockQuantized": ([codes(256, 256), tokens, scales(256, 16)], {"block_size": 32}),
}


@pytest.mark.parametrize("name", PACKED)
def test_weights_stay_packed_in_kernels_and_in_files(name, tmp_path):
    model, feed = model_of(name, PACKED[name][0], 1, PACKED[name][1])
    program, most = hy.compile(loaded(model, tmp_path)), 0.8 * 512 * 256
    buffers = [each for step in program.kernels for each in step.kernel.buffers if each.constant]
    assert 512 * 128 <= sum(each.length * each.dtype.itemsize for each in buffers) < most
    program.save(tmp_path / "model.hyb", targets=[])
    assert (tmp_path / "model.hyb").stat().st_size < most
    np.testing.assert_array_equal(hy.Program.load(tmp_path / "model.hyb")(**feed), program(**feed))


def test_a_kept_file_still_gives_the_product():
    program = hy.Program.load(Path(__file__).parents[1] / "data/program-v2-coarse.hyb")
    np.testing.assert_allclose(program(np.ones((1, 16), np.float32)), [[-4, -8]], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", PACKED)
def test_on_the_gpu_and_saved_as_onnx(name, tmp_path):
    model, feed = model_of(name, PACKED[name][0], 1, PACKED[name][1])
    graph, expected = loaded(model, tmp_path), onnx_runtime(model)(feed)
    hy.onnx.save(graph, tmp_path / "saved.onnx")
    share = 0.02 if name == "MatMulNBits" else 1e-5  # only the CPU's kernel rounds
    assert_close(onnx_runtime(tmp_path / "saved.onnx")(feed), expected, share)
    if hy.gpu.is_available():
        assert_close([hy.compile(graph, device="gpu")(**feed)], expected, share)
