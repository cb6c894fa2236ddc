"""Compiled programs: what a call costs, sizes beyond the baseline limits, and errors."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import wgpu

import hybrid as hy
from hybrid import nn
from hybrid.nn import functional as F
from hybrid.runtime.gpu import pipelines
from hybrid.runtime.gpu.device import shared_device
from tests.gpu.support import assert_close, check, counting, floats


@pytest.fixture(scope="module")
def model():
    hy.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 4)).requires_grad_(False)


@pytest.fixture(scope="module")
def program(model):
    return hy.compile(model, floats(2, 8), dynamic=[{0: "batch"}], device="gpu")


def test_the_device_has_only_the_baseline_limits():
    limits = hy.gpu.limits()
    assert (limits["max-storage-buffers-per-shader-stage"], limits["max-storage-buffer-binding-size"]) == (8, 128 << 20)
    assert limits["max-compute-invocations-per-workgroup"] == 256
    assert limits["max-compute-workgroup-storage-size"] == 16384


def test_a_call_is_one_submission_and_one_readback(program, model):
    for seed in range(5):  # from the third call on, the commands were encoded ahead
        x = floats(5, 8, seed=seed)
        with counting() as grown:
            result = program(x)
        assert_close(result, model(hy.tensor(x)))
    assert (grown["submissions"], grown["readbacks"], grown["dispatches"]) == (1, 1, 3)
    assert grown["pipelines"] == grown["bind_groups"] == grown["bytes_cached"] == 0
    assert program.device == "gpu"


def test_calls_leave_no_commands_in_the_driver(program, model):
    def held():
        return wgpu.diagnostics.wgpu_native_counts.get_dict()["CommandBuffer"]["count"]

    before = held()
    for rows in [1, 1, 1, 2, 2] * 30:  # each change drops the commands that were encoded ahead
        assert_close(program(floats(rows, 8)), model(hy.tensor(floats(rows, 8))))
        assert program._executable.fault() is None
    assert held() - before <= 16


def test_dynamic_sizes_build_no_shaders(program, model):
    with counting() as grown:
        for batch in (0, 1, 2, 3, 64, 1001):
            assert_close(program(floats(batch, 8)), model(hy.tensor(floats(batch, 8))))
    assert grown["pipelines"] == 0


def test_sizes_outlive_the_table_that_they_were_put_in(monkeypatch):
    """A new size that meets the same buffers needs no new bind group, until the table of sizes is full."""
    program = hy.compile(lambda x: x.flip(0), floats(2), dynamic=[{0: "n"}], device="gpu")
    shared_device().pipelines._table_end = pipelines._TABLE_BYTES
    shared_device().pipelines._rows.clear()
    monkeypatch.setattr(pipelines, "_TABLE_BYTES", 10 * 256)
    with counting() as grown:
        for length in 2 * [*range(1, 41)]:
            assert_close(program(floats(length)), floats(length)[::-1])
    assert 4 <= grown["bind_groups"] <= 8


@pytest.mark.slow
def test_a_thousand_shapes_take_bounded_memory(program):
    with counting() as grown:
        for batch in range(1000):
            program(floats(batch, 8))
    assert grown["bytes_in_use"] == 0
    assert grown["bytes_cached"] < 4 << 20
    assert len(program._executable._executor._layouts) <= 64


def test_temporaries_share_buffers():
    weights = hy.tensor(floats(16, 16) / 4)

    def chain(x):
        for _ in range(12):
            x = (x @ weights).tanh()
        return x

    assert len(check(chain, floats(2, 16))._executable._executor.planner.layout({}).temporary_classes) == 2


def test_programs_share_one_workspace():
    def cached_after(*lengths):
        hy.gpu.empty_cache()
        for length in lengths:
            x = floats(length, 4) / 4
            assert_close(outer_squared(x), ((x @ x.T) @ (x @ x.T)).sum(0), 1e-4)
        return hy.gpu.stats().bytes_cached

    outer_squared = hy.compile(lambda x: ((y := x @ x.T) @ y).sum(0), floats(8, 4), dynamic=[{0: "n"}], device="gpu")
    assert cached_after(*range(100, 301, 20), 150) < 1.2 * cached_after(300)


def test_dropping_a_program_frees_its_weights():
    weights = hy.tensor(floats(512, 512))
    gc.collect()
    with counting() as grown:
        program = hy.compile(lambda x: x + weights, floats(512), device="gpu")
    assert grown["bytes_in_use"] == 1 << 20
    with counting() as grown:
        del program
    assert grown["bytes_in_use"] == -(1 << 20)
    hy.gpu.empty_cache()
    assert hy.gpu.stats().bytes_cached == 0


def test_tensors_on_the_gpu_go_in_and_out_without_a_copy(program, model):
    x = hy.tensor(floats(5, 8), device="gpu")
    x * 2  # the first product uploads its 2, which submits what is queued
    hy.gpu.synchronize()
    with counting() as grown:
        first, second = program(x), program(x * 2)
    assert (grown["submissions"], grown["readbacks"], grown["dispatches"]) == (0, 0, 7)
    assert first.device.type == "gpu"
    assert_close([first, second], [model(x.cpu()), model(x.cpu() * 2)])
    assert_close(program(x.T.contiguous().T.half()), model(x.cpu().half().float()))
    assert program(x.cpu()).device.type == "cpu"


def test_awkward_arrays_give_the_same_result(program):
    x = floats(6, 8)
    unaligned = np.frombuffer(b"." + x.tobytes(), np.float32, offset=1).reshape(6, 8)
    for awkward in (np.asfortranarray(x), x.repeat(2, 1)[:, ::2], unaligned, x.astype(">f4"), x.tolist()):
        np.testing.assert_array_equal(program(awkward), program(x))


def test_eight_threads_keep_their_own_results(program, model):
    inputs = [floats(1 + seed % 3, 8, seed=seed) for seed in range(64)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(program, inputs))
    assert_close(results, [model(hy.tensor(x)) for x in inputs])


def test_source_and_profile(program):
    source = program.source("wgsl")
    assert "@compute" in source
    assert "fn erf_f32" in source
    assert "batch" not in source.replace("batch: i32", "").replace("(batch", "").replace("let batch", "")
    with pytest.raises(hy.ArgumentError, match="wgsl"):
        program.source("asm")
    profile = program.profile(floats(64, 8))
    assert [each.kernel for each in profile.kernels] == list(program.kernels)
    assert all(0 < each.seconds < 10 for each in profile.kernels)
    assert profile.kernels[0].flops == 2 * 64 * 8 * 32


def test_no_name_of_the_user_reaches_the_source():
    name = "evil */ fn main() {"
    graph = hy.trace(hy.relu, floats(3), dynamic=[{0: name}], input_names=[name + "x"], output_names=[name + "y"])
    program = hy.compile(graph, device="gpu")
    assert "evil" not in program.source("wgsl")
    assert program(np.float32([-1, 2])).tolist() == [0, 2]


def test_float16_halves_the_bytes_and_sums_in_float32():
    first, second = hy.tensor(np.full((64, 4096), 1 / 64, np.float32)), hy.ones(4096, 8)
    graph, x = hy.trace(lambda x: (x @ first).relu() @ second, floats(2, 64)), np.ones((2, 64), np.float32)
    half, full = (hy.compile(graph, device="gpu", precision=precision) for precision in ("float16", "float32"))
    assert half(x).dtype == np.float32
    assert (half(x) == 4096).all()  # a float16 sum of ones stops at 2048
    assert_close(half(floats(2, 64)), full(floats(2, 64)), 2e-3)
    halved, whole = (sum(each.bytes for each in program.profile(x).kernels) for program in (half, full))
    assert halved < 0.51 * whole


def test_float16_keeps_the_range_of_masks_squares_and_tiny_weights():
    weights = hy.tensor(floats(8, 8))

    def function(x, mask):
        large = x @ (weights * 100)
        return (x @ weights + mask).softmax(-1), large / large.square().mean(-1, True).sqrt(), x @ (weights * 1e-9)

    arrays = floats(4, 8), np.full((4, 8), -1e9, np.float32)
    program = hy.compile(function, *arrays, device="gpu", precision="float16")
    assert_close(program(*arrays), function(*map(hy.tensor, arrays)), 2e-3)


@pytest.mark.parametrize("width", [8, 7])
def test_an_activation_beyond_float16_is_an_error(width):
    first, second, x = hy.ones(4, width), hy.ones(width, 4) / 1024, np.ones((3, 4), np.float32)
    program = hy.compile(lambda x: (x @ first).relu() @ second, x, device="gpu", precision="float16")
    with pytest.raises(hy.DeviceError, match="largest float16"):
        program(x * 20_000)
    assert hy.inspect.compare(program, x * 20_000).first.number == 0
    assert (program(x * 1024) == 4 * width).all()
    assert np.isinf(program(x * np.inf)).all()


def test_arithmetic_on_sizes_is_done_in_float64():
    program = check(lambda x: x * x.shape[0] ** -0.5 + x / x.numel(), floats(3, 4), dynamic=[{0: "rows"}])
    assert_close(program(np.ones((25, 4), np.float32)), np.full((25, 4), 0.21, np.float32))


@pytest.mark.parametrize(
    "function",
    [lambda x, n: x / (n * n), lambda x, n: x + n * n // 7, lambda x, n: hy.arange(n) + (2**31 - 10)],
    ids=["product", "numerator", "positions"],
)
def test_arithmetic_on_sizes_never_wraps(function):
    program = check(lambda x: function(x, x.shape[0]), floats(10), dynamic=[{0: "n"}])
    with pytest.raises(hy.DeviceError, match="does not fit in the 32 bits"):
        program(floats(70_000))


def test_points_that_are_dropped_raise_no_fault():
    weights = floats(8, 8)
    weights[:, 5:] = 1e12
    check(lambda x, w: ((x @ w[:, :5]).long(), F.pad((1 / (x + 1e-12)).long(), (1, 1))), floats(6, 8), weights)
    with pytest.raises(hy.DeviceError, match="does not fit"):
        check(lambda x: (1 / (F.pad(x, (1, 1)) + 1e-12)).long(), floats(6))


def test_twenty_million_elements():
    x = np.arange(20_000_001, dtype=np.int32)  # an odd count, so more workgroups than one dimension of a grid has
    np.testing.assert_array_equal(hy.compile(lambda x: x + 1, x, device="gpu")(x), x + 1)


def test_twelve_inputs_to_one_expression():
    arrays = [floats(10, seed=seed) for seed in range(12)]
    program = check(lambda *terms: sum(terms[1:], terms[0]).tanh(), *arrays)
    assert max(len(step.buffers) for step in program.kernels) == 7


@pytest.mark.slow
def test_weights_beyond_one_binding():
    table = hy.arange(36_000_000).float().view(-1, 600) % 1009
    tokens = np.array([0, 55_923, 55_924, 55_925, 59_999])
    check(lambda tokens: F.embedding(tokens, table), tokens)
    check(lambda x: F.linear(x, table), floats(1, 600))


@pytest.mark.slow
def test_activations_beyond_one_binding():
    def mix(a, b, c, d):
        return a * b + c - d

    small, large = (np.arange(count, dtype=np.float32) % 1009 for count in (4, 34_000_000))
    program = hy.compile(mix, *[small] * 4, dynamic=[{0: "n"}] * 4, device="gpu")
    np.testing.assert_array_equal(program(large, large, large, large), large * large)
    hy.gpu.empty_cache()


def test_an_index_out_of_range_spoils_only_its_own_call():
    table = hy.tensor(floats(5, 4))
    program = hy.compile(lambda tokens: F.embedding(tokens, table), np.array([0, 1]), device="gpu")
    with pytest.raises(IndexError, match="index 1000000000 is out of range for a size of 5"):
        program(np.array([0, 10**9]))
    assert_close(program(np.array([4, 2])), table[[4, 2]])


def test_what_the_gpu_cannot_hold_is_an_error():
    with pytest.raises(hy.DeviceError, match="no float64"):
        hy.compile(hy.exp, np.ones(3), device="gpu")
    with pytest.raises(hy.DeviceError, match="no float64"):
        hy.compile(lambda x: x.double().exp().float(), floats(3), device="gpu")
    with pytest.raises(hy.DeviceError, match="4294967296 does not fit"):
        hy.compile(lambda x: x + 2**32, np.arange(3), device="gpu")
    with pytest.raises(hy.DeviceError, match="4294967296 does not fit"):
        hy.compile(hy.neg, np.arange(1), device="gpu")(np.array([2**32]))
    with pytest.raises(hy.DeviceError, match="does not fit"):
        hy.compile(hy.sum, np.arange(4), device="gpu")(np.full(4, 2**30))
    with pytest.raises(hy.DeviceError, match="exceeds this GPU's largest buffer"):
        hy.compile(lambda x: x[:, None] * x, floats(10_000), device="gpu")(floats(10_000))


def test_a_loop_that_the_driver_would_cut_short_is_an_error(monkeypatch):
    monkeypatch.setattr(shared_device(), "max_trips", 50)
    with pytest.raises(hy.DeviceError, match="loops too long"):
        hy.compile(lambda x: x.cumsum(0), floats(1000), device="gpu")(floats(1000))


def test_loops_inside_scalar_functions_are_never_cut_short():
    ones, powers = np.ones((2, 1_000_000), np.float32), np.full((2, 1), 32, np.float32)
    check(lambda x, y: (x**y).sum(1), ones, powers, dynamic=[{0: "rows", 1: "length"}, {0: "rows"}])
    program = check(lambda x: (x * 1e30).fmod(3e-30).sum(1), ones[:, :900], dynamic=[{0: "rows", 1: "length"}])
    if "llvmpipe" in hy.gpu.adapter().name:
        with pytest.raises(hy.DeviceError, match="loops too long"):
            program(ones[:, :300_000])


def test_bad_options_and_inputs(program):
    with pytest.raises(hy.ArgumentError, match="precision"):
        hy.compile(hy.exp, floats(3), device="gpu", precision="int8")
    with pytest.raises(hy.ArgumentError, match="settings of the CPU"):
        hy.compile(hy.exp, floats(3), device="gpu", threads=2)
    with pytest.raises(hy.ShapeError, match=r"expected shape \[batch, 8\]"):
        program(floats(3, 7))
    with pytest.raises(hy.DTypeError, match="expected int64"):
        hy.compile(hy.neg, np.arange(3), device="gpu")(hy.ones(3, device="gpu"))
    with pytest.raises(hy.DeviceError, match="the program is on the CPU"):
        hy.compile(hy.exp, floats(3))(hy.ones(3, device="gpu"))
