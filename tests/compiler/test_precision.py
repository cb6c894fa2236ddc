"""Narrow products: exactly what the rewritten graph says, and close to float32."""

import numpy as np
import pytest

import hybrid as hy
from hybrid import nn
from hybrid.codegen.cpu.passes.quantising import has_small_quads, int8_columns
from hybrid.codegen.cpu.targets import VECTOR_TARGETS
from hybrid.ir.graph.interpreter import interpret
from hybrid.ir.graph.weights import Stored
from hybrid.ir.kernel.kernels import Contraction
from hybrid.nn import functional as F
from hybrid.runtime import pipeline
from hybrid.runtime.base.backend import Options
from hybrid.runtime.cpu import planning
from tests.compiler.guarded import ISAS, assert_close, normal, run_guarded


def operand_types(program):
    return [step.kernel.anchor.left.dtype for step in program.kernels if isinstance(step.kernel.anchor, Contraction)]


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize(("precision", "operand", "error"), [("bfloat16", hy.bfloat16, 6e-3), ("int8", hy.uint8, 2e-2)])
@pytest.mark.parametrize(("depth", "columns"), [(36, 65), (3400, 17)])
def test_linear_layers(depth, columns, precision, operand, error, isa):
    layer = nn.Linear(depth, columns)
    graph = hy.trace(layer, normal(2, depth), dynamic=[{0: "rows"}])
    program = hy.compile(graph, precision=precision, isa=isa, threads=3)
    assert (program.precision, operand_types(program)) == (precision, [operand])
    for rows in (0, 1, 2, 7, 50):
        x = normal(rows, depth)
        (result,) = run_guarded(program, x)
        assert_close(result, interpret(pipeline.lowered(graph, Options(isa=isa, precision=precision)), [x])[0])
        assert_close(result, layer(hy.tensor(x)), error)


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_rows_that_are_constant_huge_or_nan_leave_the_others_alone(precision):
    layer, x = nn.Linear(64, 20), normal(6, 64)
    x[0], x[1], x[2], x[3, 5] = 0, 7, x[2] * 1e20, np.nan
    for result, expected in zip(hy.compile(layer, x, precision=precision)(x), layer(hy.tensor(x)), strict=True):
        assert_close(result, expected, 2e-2)


@pytest.mark.parametrize("isa", ISAS[:2])
def test_convolutions_in_bfloat16(isa):
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3, 2, 1),
        nn.ReLU(),
        nn.Conv2d(16, 34, 3, 1, 1),
        nn.Conv2d(34, 34, 3, 2, 1, groups=34),
        nn.Conv2d(34, 8, 1),
    )
    x = normal(2, 3, 19, 19)
    program = hy.compile(model, x, precision="bfloat16", isa=isa)
    assert operand_types(program) == [hy.float32, hy.bfloat16, hy.bfloat16]  # an odd depth stays as it is
    assert_close(run_guarded(program, x)[0], model(hy.tensor(x)), 1e-2)


@pytest.mark.parametrize("isa", ISAS[:2])
def test_convolutions_in_int8(isa):
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3, 1, 1),
        nn.Conv2d(16, 32, 3, 1, (1, 2)),
        nn.ReLU(),
        nn.Conv2d(32, 40, 3, 2),
        nn.Conv2d(40, 8, 1),
    )
    program = hy.compile(model, normal(2, 3, 9, 9), dynamic=[{0: "n", 2: "h"}], precision="int8", isa=isa)
    assert operand_types(program) == [hy.float32, hy.uint8, hy.uint8, hy.float32]  # the first and last are too thin
    x = normal(4, 3, 14, 9)
    x[0], x[1], x[2] = 0, x[1] * 1e20, np.nan
    for result, expected in zip(run_guarded(program, x)[0], model(hy.tensor(x)), strict=True):
        assert_close(result, expected, 2e-2)


def test_a_residual_network_stores_only_bfloat16_between_its_layers():
    stem, first, second = (nn.Conv2d(16, 16, 3, 1, 1) for _ in range(3))

    def network(x):
        x = stem(x).relu()
        return (second(first(x).relu()) + x).mean((2, 3))

    x = normal(2, 16, 9, 9)
    program = hy.compile(network, x, precision="bfloat16")
    written = [[each.dtype for each in step.kernel.buffers if each.written] for step in program.kernels]
    assert written[-4:-2] == [[hy.bfloat16]] * 2
    assert_close(run_guarded(program, x)[0], network(hy.tensor(x)), 1e-2)


@pytest.mark.parametrize(("depth", "causal"), [(64, False), (33, True)])
def test_attention_in_bfloat16(depth, causal):
    def attention(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal)

    program = hy.compile(attention, *[normal(2, 3, depth)] * 3, dynamic=[{1: "length"}] * 3, precision="bfloat16")
    for length in (1, 2, 17, 64, 531):
        arrays = [normal(2, length, depth, seed=n) for n in range(3)]
        assert_close(run_guarded(program, *arrays)[0], attention(*map(hy.tensor, arrays)), 1e-2)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_a_quantised_models_product_runs_on_bytes_and_is_exact(dtype, isa):
    rng = np.random.default_rng(0)
    x, weights = rng.integers(0, 256, (9, 900)).astype(dtype), rng.integers(-128, 128, (900, 70)).astype(np.int32)
    x[0], weights[:, 0], zero = np.iinfo(dtype).max, -128, np.array(17, np.int32)
    program = hy.compile(lambda x, zero: (x.int() - zero) @ hy.tensor(weights), x, zero, isa=isa)
    assert operand_types(program) == [hy.uint8]
    np.testing.assert_array_equal(run_guarded(program, x, zero)[0], (x.astype(np.int32) - zero) @ weights)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize(
    ("quad", "small"), [((32, 32, 32, 32), True), ((-127, -1, 127, 1), True), ((33, 32, 32, 32), False)]
)
def test_sums_in_16_bits_take_only_weights_that_cannot_overflow_them(quad, small, isa):
    x, weights = np.full((4, 44), 255, np.uint8), np.ones((44, 20), np.int32)
    weights[[32, 33, 36, 37], 19] = quad
    weights[40:] = 127  # the depth's last word is summed widely
    program = hy.compile(lambda x: x.int() @ hy.tensor(weights), x, isa=isa)
    assert [step.kernel.anchor.small_quads for step in program.kernels] == [small]
    np.testing.assert_array_equal(run_guarded(program, x)[0], x.astype(np.int32) @ weights)


def test_weights_are_rounded_for_16_bit_sums_where_the_cpu_needs_that():
    weights = np.concatenate([normal(256, 30), np.ones((256, 1), np.float32), -np.ones((256, 1), np.float32)], 1)
    for small in (False, True):
        codes, scales = int8_columns(Stored(weights), small)
        assert has_small_quads(codes.read()) == small
        assert (np.abs(codes.read() * scales - weights) <= 0.5001 * scales).all()


@pytest.mark.parametrize(("features", "small"), [((), True), (("avxvnni",), False)])
def test_the_default_instruction_set_decides_how_weights_are_rounded(features, small, monkeypatch):
    avx2 = next(each for each in VECTOR_TARGETS if each.isa == "avx2")
    monkeypatch.setattr(planning, "host_targets", lambda: [avx2._replace(features=avx2.features + features)])
    held = pipeline.held_graph(hy.trace(nn.Linear(512, 512), normal(2, 512)), Options(precision="int8"))
    (step,) = (x for x in planning.planned(held, Options(precision="int8")).steps if x.name.startswith("matmul"))
    assert step.kernel.anchor.small_quads == small


def test_weights_fix_the_depth_of_a_product_whose_input_calls_it_dynamic():
    x, weights = np.ones((3, 64), np.float32), hy.ones(64, 8)
    program = hy.compile(lambda x: x @ weights, x, dynamic=[{0: "rows", 1: "depth"}], precision="bfloat16")
    np.testing.assert_array_equal(program(x), np.full((3, 8), 64))


def test_a_product_too_deep_for_32_bit_sums_stays_right():
    weights, x = hy.ones(70_000, 4).clone(), np.ones((1, 70_000), np.float32)
    x[0, 0] = 0
    program = hy.compile(lambda x: x @ weights, x, precision="int8")
    assert_close(program(x), np.full((1, 4), 69_999, np.float32))
