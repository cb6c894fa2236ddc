"""Each schedule on both sides of its vector and tile boundaries, against the reference interpreter."""

import numpy as np
import pytest

import hybrid as hy
from hybrid.codegen.wgsl.language.module import Target
from hybrid.codegen.wgsl.passes.preparation import PASSES
from hybrid.codegen.wgsl.schedules import choice
from hybrid.codegen.wgsl.schedules.contraction import Tile
from hybrid.core import dispatch
from hybrid.ir.base.sizes import evaluate
from hybrid.ir.graph.interpreter import interpret
from hybrid.ir.passes.lowering import lower
from hybrid.ir.plan.fusion import fuse
from hybrid.nn import functional as F
from hybrid.runtime.gpu.device import shared_device
from tests.gpu.support import assert_close, check, counting, floats


def sizes(quick, thorough):
    return pytest.mark.parametrize("size", [*quick, *(pytest.param(each, marks=pytest.mark.slow) for each in thorough)])


def schedules(program):
    return [line for line in program.source("wgsl").splitlines() if line.startswith("// ")]


def uses(program, schedule):
    return any(schedule in line for line in schedules(program))


@pytest.fixture(autouse=True)
def as_on_a_large_gpu(monkeypatch):
    """Schedules depend on the size of the device, and the other files already meet those of the one at hand."""
    pipelines = shared_device().pipelines
    monkeypatch.setattr(pipelines, "_target", pipelines._target._replace(busy_threads=1 << 15))
    pipelines.of_kernel.cache_clear()
    yield
    pipelines.of_kernel.cache_clear()


TILES = [
    Tile(1, 4, 4, 1, 64), Tile(4, 4, 8, 1, 32), Tile(4, 4, 8, 8, 2), Tile(8, 4, 8, 2, 8), Tile(8, 4, 2, 64, 1),
    Tile(4, 4, 16, 8, 8, staged=True), Tile(8, 8, 16, 8, 4, staged=True),
]  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("tile", TILES, ids=str)
def test_every_tile_with_ragged_edges(tile, monkeypatch):
    monkeypatch.setattr(choice, "tiles_for", lambda anchor, target: [(0, tile)])
    weights, bias = hy.tensor(floats(70, 133)), hy.tensor(floats(133))
    program = check(lambda x: (x @ weights + bias).relu(), floats(131, 70), dynamic=[{0: "rows"}])
    assert uses(program, str(tile))
    x = floats(3, 70)
    assert_close(program(x), np.maximum(x @ weights.numpy() + bias.numpy(), 0))
    check(hy.matmul, floats(5, 9, 8), floats(5, 8, 37), dynamic=[{0: "batch", 1: "rows"}, {0: "batch"}])


@pytest.mark.parametrize("busy_threads", [1 << 7, 1 << 12, 1 << 15])
def test_few_rows_leave_no_invocation_idle(busy_threads):
    """A product takes its share of the invocations that 1,024 rows take in the same tiles."""
    weights = hy.tensor(floats(32, 1024))
    plan = fuse(lower(hy.trace(lambda x: x @ weights, floats(2, 32), dynamic=[{0: "rows"}]), own=PASSES), 7)
    (kernel,) = (step.kernel for step in plan.steps)
    shaders = choice.generate(kernel, Target(busy_threads, 1 << 27), [1] * len(kernel.buffers))
    for rows in (1, 4, 16, 24, 136):
        shader = next(shader for suits, shader in shaders if evaluate(suits, {"rows": rows}) >= 0)
        few, many = (evaluate(shader.workgroups, {"rows": count}) for count in (rows, 1024))
        assert few == many * rows // 1024


@sizes([(1, 64, 36), (5, 7, 3), (130, 36, 68)], [(2, 1, 1), (33, 517, 131), (4, 0, 4), (3, 20_000, 5)])
def test_matmul(size):
    rows, depth, columns = size
    check(hy.matmul, floats(rows, depth), floats(depth, columns))


@sizes([(2, 8, 12, 16)], [(3, 9, 11, 6)])
def test_batched_matmul_of_transposed_operands(size):
    batch, rows, depth, columns = size
    check(lambda a, b: a.mT @ b.mT, floats(batch, depth, rows), floats(batch, columns, depth))


def test_infinity_beyond_a_ragged_depth_does_not_leak():
    a, b = floats(6, 8), floats(8, 8)
    a[:, 5:], b[5:] = np.inf, np.nan
    assert np.isfinite(check(lambda a, b: a[:, :5] @ b[:5], a, b)(a, b)).all()


def test_integer_matmul():
    a = np.arange(-17, 18).reshape(5, 7)
    check(hy.matmul, a, a.T.copy())


@sizes([(3, 8, 3, 2, 1), (8, 8, 3, 1, 8)], [(16, 10, 3, 1, 2), (12, 20, 1, 2, 1), (6, 12, 7, 1, 6), (9, 5, 2, 3, 1)])
def test_convolution(size):
    channels, outputs, kernel, stride, groups = size
    weights, bias = hy.tensor(floats(outputs, channels // groups, kernel, kernel)), hy.tensor(floats(outputs))
    check(lambda x: F.conv2d(x, weights, bias, stride, kernel // 2, 1, groups).relu(), floats(2, channels, 11, 9))


@sizes([(5, 7, 8, 8)], [(1, 1, 4, 4), (17, 64, 32, 32), (33, 65, 64, 64), (9, 130, 5, 3), (4, 20, 12, 200)])
def test_attention(size):
    rows, positions, depth, columns = size
    mask = np.random.default_rng(0).random((rows, positions)) < 0.7
    mask[0] = False
    arrays = floats(2, rows, depth), floats(2, positions, depth, seed=1), floats(2, positions, columns, seed=2), mask
    assert uses(check(F.scaled_dot_product_attention, *arrays), "attention") or positions == 1


def test_spelled_out_attention_keeps_its_nan_rows():
    def attend(q, k, bias):
        return (q @ k.mT + bias).softmax(-1) @ k

    bias = np.zeros((6, 40), np.float32)
    bias[1], bias[2, :37], bias[3, 5] = -np.inf, -np.inf, np.nan
    program = check(attend, floats(6, 8), floats(40, 8), bias, dynamic=[None, {0: "keys"}, {1: "keys"}])
    assert uses(program, "attention")


@sizes([(3, 5), (9, 384), (2, 1001)], [(1, 4), (130, 64), (5, 4100), (2, 70_000)])
def test_rows(size):
    check(lambda x: (F.layer_norm(x, [size[1]]), x.softmax(-1), x.argmax(-1)), floats(*size))


@sizes([(49, 12), (5000, 3)], [(33, 130), (1000, 64), (70_000, 8)])
def test_columns(size):
    check(lambda x: (x.sum(0), x.amax(0), x.log_softmax(0)), floats(*size))


def test_reductions_over_a_dynamic_length():
    graph = hy.trace(lambda x: (x.sum(), x.amin(0), x.mean(1)), floats(4, 6), dynamic=[{0: "rows"}])
    program = hy.compile(graph, device="gpu")
    for rows in (1, 257, 100_001):
        x = floats(rows, 6) + 1
        assert_close(program(x), interpret(graph, [x]))


@sizes([(33, 70)], [(16, 16), (64, 96), (1000, 17)])
def test_transpose_is_tiled(size):
    assert uses(check(lambda a, b: a.mT * 2 + b, floats(2, *size), floats(*size[::-1])), "tiled transpose")


def test_booleans_pass_through_workgroup_memory():
    mask = floats(40, 50) > 2
    check(lambda mask: (mask.any(1), (~mask).all(0), mask.T.clone()), mask)


@sizes([(3, 5), (2, 1000)], [(300, 31), (1, 1_000_003)])
def test_scan(size):
    check(lambda x: (x.cumsum(1), (x > 0).long().cumsum(1)), floats(*size))


@sizes([(3, 41)], [(2, 1), (1, 3000)])
def test_sort_is_stable_and_puts_nan_last(size):
    x = np.round(floats(*size) * 3)
    x[0, ::7] = np.nan
    check(lambda x: (x.argsort(-1), x.argsort(-1, descending=True), x.int()[1:].argsort(-1)), x)


@sizes([(300, 8)], [(70_000, 1)])
def test_scatter_applies_updates_in_order(size):
    index = np.random.default_rng(0).integers(0, 11, size)
    arrays = floats(11, size[1]), index, floats(*size)
    check(lambda x, i, updates: (x.scatter(0, i, updates), x.scatter_add(0, i, updates)), *arrays, tolerance=1e-4)


def test_recurrent_layer_with_a_dynamic_length():
    hy.manual_seed(0)
    layer = hy.nn.GRU(4, 8)
    program = check(lambda x: layer(x)[0], floats(5, 2, 4), dynamic=[{0: "steps"}])
    assert_close(program(floats(9, 2, 4)), layer(hy.tensor(floats(9, 2, 4)))[0].detach())


@pytest.mark.parametrize("bias", [True, False])
def test_query_key_and_value_layers_are_one_matmul(bias):
    hy.manual_seed(0)
    layers = [hy.nn.Linear(16, 16, bias) for _ in range(3)]

    def attend(x):
        return F.scaled_dot_product_attention(*(layer(x).view(2, 5, 2, 8).transpose(1, 2) for layer in layers))

    assert len(check(attend, floats(2, 5, 16)).kernels) == 2


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_merge_sort_is_stable_at_every_length(dtype, descending):
    def keys(length):
        x = (floats(2, length, 3) * 9).round()  # many ties
        return np.where(x == 5, np.nan, x) if dtype == "float32" else np.abs(x).astype(dtype)

    def order(x):
        return x.argsort(dim=1, descending=descending, stable=True) * 2

    program = check(order, keys(300), dynamic=[{1: "length"}])
    assert hy.inspect.compare(program, np.nan_to_num(keys(300))).first is None
    for length in (0, 1, 127, 128, 129, 256, 257, 513, 1500):
        assert_close(program(keys(length)), order(hy.tensor(keys(length))))


def test_a_long_sort_takes_one_dispatch_for_each_doubling():
    x = floats(300_001)
    with counting() as grown:
        order = hy.compile(hy.argsort, x, device="gpu")(x)
    np.testing.assert_array_equal(order, np.argsort(x, kind="stable"))
    assert grown["dispatches"] == 13


@pytest.mark.parametrize(("combine", "counts"), [("maximum", False), ("minimum", False), ("add", True)])
def test_integer_scatters_whose_order_cannot_show_use_atomics(combine, counts):
    def function(base, index, values):
        return dispatch.apply(
            "scatter", base, index, hy.ones_like(values) if counts else values, axis=1, combine=combine
        )

    generator = np.random.default_rng(0)
    base, values = generator.integers(-50, 50, (2, 700, 3)), generator.integers(-99, 99, (2, 1000, 3))
    program = check(function, base, index := generator.integers(0, 700, 1000), values)
    assert "scatter by atomics" in program.source("wgsl")
    with pytest.raises(IndexError):
        program(base, index + 700, values)
    if counts:
        with pytest.raises(hy.DeviceError, match="does not fit"):
            program(np.full_like(base, 2**31 - 2), index, values)
