"""Convolutions that run strip by strip, and depthwise ones that slide along a line, against PyTorch."""

import pytest
import torch

import hybrid as hy
from hybrid.codegen.cpu.passes import bands
from hybrid.codegen.cpu.schedules import bands as band_schedule
from hybrid.codegen.cpu.schedules.depthwise import DepthwiseSchedule
from hybrid.ir.kernel.kernels import Band
from tests.compiler.guarded import ISAS, assert_close, normal, run_guarded

every_isa = pytest.mark.parametrize("isa", [ISAS[0], *(pytest.param(isa, marks=pytest.mark.slow) for isa in ISAS[1:])])
# The depthwise layer's channels, window, stride, padding and dilation.
WINDOWS = [
    (24, (3, 3), 1, 1, 1),
    pytest.param(40, (5, 3), 2, (2, 0), 1, marks=pytest.mark.slow),
    pytest.param(264, (2, 7), (3, 1), (7, 8), (2, 3), marks=pytest.mark.slow),
]


@pytest.fixture
def small_strips(monkeypatch):
    monkeypatch.setattr(bands, "_LEAST_IMAGE_BYTES", 0)
    monkeypatch.setattr(bands, "_LEAST_LINES", 0)
    monkeypatch.setattr(band_schedule, "_STRIP_BYTES", 0)


def block(lib, channels, window, stride, padding, dilation, keeps=False):
    def run(x):
        conv, weights = lib.nn.functional.conv2d, lambda *shape: lib.tensor(normal(*shape) / 4)
        wide = conv(x, weights(channels, 16, 1, 1), weights(channels)).relu()
        mixed = conv(wide, weights(channels, 1, *window), weights(channels), stride, padding, dilation, channels).tanh()
        y = conv(mixed, weights(16, channels, 1, 1))
        y = y + x if (stride, padding) == (1, 1) else y
        return (y.mean((2, 3)), y.amax(2), *([wide.amax(3)] if keeps else []))

    return run


def stages(program):
    return [len(step.kernel.anchor.stages) for step in program.kernels if isinstance(step.kernel.anchor, Band)]


def check(program, settings, x, tolerance=2e-5, **options):
    for actual, expected in zip(
        run_guarded(program, x), block(torch, *settings, **options)(torch.tensor(x)), strict=True
    ):
        assert_close(actual, expected.numpy(), tolerance)


@every_isa
@pytest.mark.parametrize(("channels", "window", "stride", "padding", "dilation"), WINDOWS)
@pytest.mark.parametrize("dynamic", [None, pytest.param([{0: "n", 2: "h", 3: "w"}], marks=pytest.mark.slow)])
def test_a_band_gives_what_its_layers_do(channels, window, stride, padding, dilation, dynamic, isa, small_strips):
    settings, x = (channels, window, stride, padding, dilation), normal(2, 16, 19, 17)
    program = hy.compile(block(hy, *settings), x, dynamic=dynamic, isa=isa, threads=2)
    assert stages(program) == [3]
    for each in (x, normal(1, 16, 5, 3), normal(3, 16, 33, 21)) if dynamic else (x,):
        check(program, settings, each)


def test_a_result_that_another_kernel_reads_is_stored(small_strips):
    settings, x = WINDOWS[0], normal(1, 16, 12, 14)
    program = hy.compile(block(hy, *settings, keeps=True), x)
    assert stages(program) == [2]
    check(program, settings, x, keeps=True)


@pytest.mark.slow
def test_a_band_in_bfloat16(small_strips):
    settings, x = WINDOWS[0], normal(2, 16, 12, 14)
    program = hy.compile(block(hy, *settings), x, precision="bfloat16")
    assert stages(program)
    check(program, settings, x, 2e-2)


@pytest.mark.slow
def test_only_large_images_with_lines_for_each_thread_make_a_band():
    run = block(hy, 96, (3, 3), 1, 1, 1)
    large, small = normal(1, 16, 56, 56), normal(1, 16, 14, 14)
    assert stages(hy.compile(run, large, threads=2)) == [3]
    assert stages(hy.compile(run, large, threads=32)) == []
    program = hy.compile(run, small, threads=1)
    assert stages(program) == []
    assert DepthwiseSchedule in map(type, program._executable.schedules.values())
