"""Sizes on both sides of each vector, tile and block boundary, against PyTorch in float64."""

import itertools

import numpy as np
import pytest
import torch

import hybrid as hy
from hybrid.ir.plan.buffers import overwritten
from tests.compiler.guarded import ISAS, assert_close, normal, run_guarded

everywhere = pytest.mark.parametrize("isa", [ISAS[0], *(pytest.param(isa, marks=pytest.mark.slow) for isa in ISAS[1:])])
both_types = pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)])


def reference(function, *arrays):
    dtype = arrays[0].dtype
    return (
        function(torch, *(torch.tensor(x).double() if x.dtype == dtype else torch.tensor(x) for x in arrays))
        .numpy()
        .astype(dtype)
    )


def compiled(function, arrays, isa, dynamic=None, constants=()):
    tensors = list(map(hy.tensor, constants))
    return hy.compile(lambda *inputs: function(hy, *inputs, *tensors), *arrays, dynamic=dynamic, isa=isa, threads=3)


def check(function, program, arrays, constants=(), tolerance=2e-5):
    assert_close(run_guarded(program, *arrays)[0], reference(function, *arrays, *constants), tolerance)


@everywhere
@both_types
@pytest.mark.parametrize(
    ("depth", "columns"), [(1, 1), (7, 15), (16, 16), (33, 49), (64, 65), (5, 80), (769, 130), (2500, 17)]
)
def test_matmul_with_constant_weights(depth, columns, dtype, isa):
    def layer(_, x, weight, bias):
        return (x @ weight.T + bias).relu()

    constants = normal(columns, depth, dtype=dtype), normal(columns, dtype=dtype)
    program = compiled(layer, [normal(2, depth, dtype=dtype)], isa, [{0: "rows"}], constants)
    for rows in (0, 1, 2, 3, 5, 6, 7, 8, 9, 13, 49, 289, 700):
        check(layer, program, [normal(rows, depth, dtype=dtype)], constants)


@everywhere
@both_types
@pytest.mark.parametrize(("left_turned", "right_turned"), list(itertools.product([False, True], repeat=2)))
def test_batched_matmul_with_every_size_dynamic(left_turned, right_turned, dtype, isa):
    def product(_, a, b):
        return (a.mT if left_turned else a) @ (b.mT if right_turned else b)

    def shapes(batch, m, k, n):
        return (batch, *((k, m) if left_turned else (m, k))), (batch, *((n, k) if right_turned else (k, n)))

    dynamic = [dict(enumerate(names)) for names in shapes(*"bmkn")]
    program = compiled(product, [normal(*shape, dtype=dtype) for shape in shapes(2, 3, 4, 5)], isa, dynamic)
    for sizes in [
        (1, 1, 1, 1),
        (2, 1, 17, 64),
        (3, 7, 16, 65),
        (2, 13, 0, 5),
        (0, 2, 2, 2),
        (1, 300, 31, 33),
        (2, 5, 2100, 130),
        (2, 101, 530, 270),
        (1, 803, 130, 200),
        (1, 150, 500, 400),
        (1, 99, 4096, 3),
    ]:
        check(product, program, [normal(*shape, dtype=dtype) for shape in shapes(*sizes)])


@everywhere
@pytest.mark.parametrize(
    ("channels", "outputs", "kernel", "options"),
    [
        (3, 20, 7, {"stride": 2, "padding": 3}),
        (16, 64, 1, {}),
        (17, 33, 3, {"padding": 1}),
        (64, 80, 3, {"padding": 1}),
        (130, 16, 3, {"padding": 2, "dilation": 2, "stride": (1, 2)}),
        (900, 8, (1, 2), {}),
        (24, 12, 3, {"groups": 3}),
        (40, 40, 7, {"groups": 40, "padding": 3}),
        (17, 34, 3, {"groups": 17, "padding": 1, "stride": 2}),
    ],
)
def test_convolution_at_any_image_size(channels, outputs, kernel, options, isa):
    def layer(lib, x, weight):
        return lib.nn.functional.conv2d(x, weight, **options).relu()

    weight = normal(outputs, channels // options.get("groups", 1), *np.broadcast_to(kernel, 2).tolist())
    program = compiled(layer, [normal(1, channels, 8, 8)], isa, [{0: "batch", 2: "height", 3: "width"}], [weight])
    for batch, height, width in [(1, 3, 3), (2, 7, 9), (1, 30, 19), (0, 4, 4)]:
        check(layer, program, [normal(batch, channels, height, width)], [weight])


@everywhere
@both_types
@pytest.mark.parametrize(("depth", "mask"), [(32, None), (64, "causal"), (80, "bool"), (5, "additive")])
def test_attention_at_any_length(depth, mask, dtype, isa):
    def attention(lib, q, k, v, *given):
        return lib.nn.functional.scaled_dot_product_attention(q, k, v, *given, is_causal=mask == "causal")

    def arrays(queries, keys):
        heads = [normal(2, 3, length, depth, dtype=dtype, seed=n) for n, length in enumerate((queries, keys, keys))]
        bias = normal(2, 1, queries, keys, dtype=dtype)
        return heads + {"bool": [bias > 0], "additive": [bias]}.get(mask, [])

    dynamic = [{2: "queries"}, {2: "keys"}, {2: "keys"}, {2: "queries", 3: "keys"}][: len(arrays(2, 3))]
    program = compiled(attention, arrays(2, 3), isa, dynamic)
    for queries, keys in [(1, 1), (1, 70), (16, 16), (25, 17), (65, 64), (30, 530), (0, 3)]:
        check(attention, program, arrays(queries, keys))


@everywhere
@both_types
@pytest.mark.parametrize("axis", [0, 1])
def test_reductions_at_any_size(axis, dtype, isa):
    def normalised(_, x):
        return (x - x.mean(axis, True)).softmax(axis) * x.abs().sum(axis, True)

    program = compiled(normalised, [normal(2, 3, dtype=dtype)], isa, [{0: "rows", 1: "columns"}])
    for shape in [(1, 1), (3, 15), (16, 16), (17, 63), (64, 65), (2, 5000), (5000, 3), (0, 4), (4, 0)]:
        check(normalised, program, [normal(*shape, dtype=dtype)])


@everywhere
@pytest.mark.parametrize("dynamic", [None, [{0: "rows"}]])
@pytest.mark.parametrize(("shape", "axes"), [((3_000_001,), (0,)), ((50_001, 40), (0,)), ((64, 3, 70, 70), (0, 2, 3))])
def test_long_sums_stay_accurate(shape, axes, dynamic, isa):
    def total(_, x):
        return x.sum(axes)

    x = np.full(shape, 0.1, np.float32)
    check(total, compiled(total, [x], isa, dynamic), [x], tolerance=1e-5)


@everywhere
@pytest.mark.parametrize("order", [(0, 2, 1), (2, 1, 0), (1, 0, 2)])
def test_transposes_at_any_size(order, isa):
    def turned(_, x):
        return x.permute(order) * 2

    program = compiled(turned, [normal(2, 3, 4)], isa, [dict(enumerate("abc"))])
    for shape in [(1, 1, 1), (2, 16, 16), (3, 17, 33), (40, 2, 70)]:
        check(turned, program, [normal(*shape)])
        check(turned, compiled(turned, [normal(*shape)], isa), [normal(*shape)])


@everywhere
@pytest.mark.parametrize(
    ("channels", "outputs", "size", "padding", "side"),
    [(64, 80, (30, 17), 1, 4), (32, 272, (23, 22), 0, 4), (48, 33, (26, 27), (2, 0), 4), (128, 128, (4, 6), 1, None)],
)
def test_winograd_is_chosen_by_cost_and_stays_accurate(channels, outputs, size, padding, side, isa):
    def layer(lib, x, weight):
        return lib.nn.functional.conv2d(x, weight, padding=padding).relu()

    weight = normal(outputs, channels, 3, 3)
    program = compiled(layer, [normal(1, channels, *size)], isa, [{0: "batch"}], [weight])
    sides = [each.side for each in program._executable.schedules.values() if hasattr(each, "side")]
    assert sides == [side] * bool(side) or (side is None and isa != "avx512")  # narrower vectors gain sooner
    for batch in (0, 1, 3):
        check(layer, program, [normal(batch, channels, *size)], [weight], tolerance=5e-6)


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("count", [1, 2, 40, 300])
def test_top_k_selects_what_a_stable_sort_would(count, largest):
    def top(x):
        values, positions = x.topk(count, 1, largest)
        return values, positions + 1

    program = hy.compile(top, normal(2, 300, 3), dynamic=[{0: "rows", 1: "length"}])
    assert program.kernels[0].kernel.anchor.keep == count
    for length in (count, count + 1, 1000):
        x = (normal(3, length, 3) * 2).round()  # many ties
        x[1, -1], x[2, :, 0] = np.nan, np.arange(length)
        values, positions = torch.tensor(x).sort(dim=1, descending=largest, stable=True)
        for actual, expected in zip(run_guarded(program, x), (values, positions + 1), strict=True):
            np.testing.assert_array_equal(actual, expected[:, :count])
    with pytest.raises(hy.ShapeError):
        program(normal(3, count - 1, 3))


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "uint32", "int64"])
def test_top_k_of_a_count_that_changes_with_the_length(dtype):
    def top(x):
        return x.topk(x.shape[1] // 9, 1)[1], x[:, :99].topk(3, 1, False)[1]

    program = hy.compile(top, np.zeros((2, 200), dtype), dynamic=[{1: "length"}])
    for length in (3, 8, 9, 100, 2501):
        x = np.stack([np.abs(normal(length)) * 30, np.arange(length) % 2 * 127]).astype(dtype)
        if dtype != "int8":
            x[0, ::7] = np.inf if x.dtype.kind == "f" else np.iinfo(dtype).max
        largest, least = run_guarded(program, x)
        np.testing.assert_array_equal(largest, np.argsort(-x.astype(float), 1, stable=True)[:, : length // 9])
        np.testing.assert_array_equal(least, np.argsort(x[:, :99], 1, stable=True)[:, :3])


@pytest.mark.parametrize(("width", "taps", "stride"), [(4, 3, 1), (2, 5, 2), (8, 1, 1)])
def test_groups_that_are_narrower_than_a_vector_keep_to_themselves(width, taps, stride):
    weight, bias, settings = normal(32, width, taps, taps), normal(32), (stride, taps // 2, 1, 32 // width)

    def layer(x, lib=hy):
        return lib.nn.functional.conv2d(x, lib.tensor(weight), lib.tensor(bias), *settings).relu()

    program = hy.compile(layer, normal(1, 32, 5, 5), dynamic=[{0: "batch", 2: "height", 3: "width"}])
    for shape in ((1, 32, 1, 1), (2, 32, 7, 5)):
        x = normal(*shape)
        x[0, 5, 0, 0] = np.nan
        assert_close(run_guarded(program, x)[0], layer(torch.tensor(x), torch))


@pytest.mark.parametrize("read_again", [False, True])
def test_a_product_writes_over_a_residual_that_nothing_else_needs(read_again):
    weights = [normal(40, 40, seed=n) / 6 for n in range(4)]

    def run(x, constant):
        first, second, third, last = map(constant, weights)
        residual = x @ first
        total = (residual @ second) @ third + residual
        return total @ last + (residual if read_again else 0)

    x = normal(50, 40)
    program = hy.compile(lambda x: run(x, hy.tensor), x, threads=2)
    assert len(overwritten(program._executable.plan)) == (not read_again)
    assert_close(program(x), run(x, np.asarray))
