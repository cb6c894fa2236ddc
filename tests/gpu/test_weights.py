"""Narrow weights stay narrow on the device."""

import numpy as np
import pytest

import hybrid as hy
from hybrid.ir.graph.interpreter import interpret
from tests.compiler.narrow_weights import input_for, narrow_model
from tests.gpu.support import assert_close, check, floats
from tests.onnx_.support import loaded

OTHERS = [("parts", "float16"), ("parts", "uint8 1"), ("embedding", "int8 0"), ("embedding", "uint4 1 32")]


@pytest.mark.parametrize(
    ("layer", "form"), [("parts", "int4 0 32"), *(pytest.param(*each, marks=pytest.mark.slow) for each in OTHERS)]
)
def test_a_narrow_weight_is_decoded_by_its_kernel(layer, form, tmp_path):
    model, wide, size = narrow_model(layer, form)
    program, reference = hy.compile(graph := loaded(model, tmp_path), device="gpu"), loaded(wide, tmp_path)
    memory = program._executable.memory({"n": 1})
    assert memory.weights + memory.arena < 1.4 * size  # a zero point takes a whole word
    for rows in (1, 37):
        assert_close(program(x := input_for(graph, rows)), interpret(reference, [x])[0])


@pytest.mark.slow
def test_merged_projections_stay_narrow_and_keep_tiny_scales():
    codes = [hy.tensor((floats(128, 127, seed=n) * 30).astype(np.int8)) for n in range(3)]
    scale = hy.tensor(np.geomspace(1e-3, 1e-8, 128, dtype=np.float32)[:, None])

    def heads(x):
        return sum((x @ (each.float() * scale).T).reshape(-1, 4, 32) for each in codes)

    program = check(heads, x := floats(5, 127).round())
    assert sum("matmul" in kernel.name for kernel in program.kernels) == 1
    assert program._executable.memory({}).weights < 1.15 * 3 * 128 * 128
    half = hy.compile(lambda x: x @ (codes[0].float() * scale).T, x, device="gpu", precision="float16")
    np.testing.assert_allclose(half(x) / scale.numpy().T, x @ codes[0].float().numpy().T, atol=0.1)
