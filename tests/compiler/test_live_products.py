"""Products of two run-time operands, and how a training step is planned around them."""

import re

import numpy as np
import pytest

import hybrid as hy
from hybrid.codegen.cpu.schedules.live_products import LiveProductSchedule
from hybrid.codegen.cpu.schedules.lookahead import FetchingTiles
from hybrid.codegen.cpu.schedules.tiles import tile_rows
from hybrid.codegen.cpu.targets import VECTOR_TARGETS
from hybrid.ir.plan.buffers import overwritten
from hybrid.nn import functional as F
from hybrid.runtime.cpu import jit
from tests.compiler.guarded import ISAS, assert_close, normal
from tests.compiler.test_schedules import check, compiled, everywhere


@everywhere
@pytest.mark.parametrize(("rows", "depth", "columns"), [(20, 300, 200), (7, 5, 129), (130, 257, 330)])
def test_slices_with_an_epilogue(rows, depth, columns, isa):
    def layer(_, a, b, c):
        return (a[:, 1:].T @ b[1:, :-3] * c + c[0]).tanh()

    arrays = [normal(depth, rows + 1) / depth**0.5, normal(depth + 1, columns + 3), normal(rows, columns)]
    program = compiled(layer, arrays, isa)
    (schedule,) = program._executable.schedules.values()
    assert isinstance(schedule, LiveProductSchedule) == (isa != "generic")
    check(layer, program, arrays)


def test_operands_that_run_backwards():
    def product(_, a, b):
        return a.flip(0) @ b.flip(0)

    arrays = [normal(150, 70), normal(70, 90)]
    check(product, compiled(product, arrays, ISAS[0], [{0: "m", 1: "k"}, {0: "k"}]), arrays)


@pytest.mark.slow
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("target", [each for each in VECTOR_TARGETS if each.arch == "x86_64"], ids=lambda x: x.isa)
def test_a_tile_keeps_its_sums_in_registers(target, transposed):
    vectors = target.tile_vectors
    tiles = FetchingTiles(
        target,
        hy.float32,
        vectors,
        vectors,
        transposed,
        vectors * target.lanes(hy.float32),
        (tile_rows(target, vectors),),
    )
    blocks = re.split(r"\n\.?LBB", jit.assembly(tiles, target))
    hottest = max(blocks, key=lambda block: len(re.findall("mulps|fmadd", block)))
    assert not re.search(r"mm\d+, -?\d*\(%rsp\)", hottest[: hottest.index("\tj")])


def kernels_of_step(model, x, y):
    optimizer = hy.optim.SGD(model.parameters(), 0.1)

    @hy.jit
    def step(x, y):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()

    step(hy.tensor(x), hy.tensor(y))
    return step.programs[0].kernels


def test_a_step_stores_little_and_updates_early():
    model = hy.nn.Sequential(
        hy.nn.Linear(8, 24), hy.nn.GELU(), hy.nn.Linear(24, 16), hy.nn.LayerNorm(16), hy.nn.Linear(16, 5)
    )
    kernels = kernels_of_step(model, normal(40, 8), np.arange(40) % 5)

    def stored(count):
        return sum(each.written and each.length == count for step in kernels for each in step.kernel.buffers)

    assert stored(40 * 24) == 3  # the activation, its slope, and the gradient before it
    assert stored(40 * 16) == 5  # the norm's input, its output before and after scaling, and two gradients
    products = [step for step in kernels if step.name.startswith("matmul")]
    updates = [step.kernel.buffers[step.kernel.stores[0].slot].length for step in products[3:6]]
    assert updates == [40 * 16, 5 * 16, 40 * 24]  # the last layer is updated before the one below it has its gradient


@pytest.mark.slow
@pytest.mark.parametrize("groups", [1, 8, 32])
def test_gradients_that_overwrite_their_operands(groups):
    """A residual's gradient is added in place by a convolution, whose tiles overhang the odd edges."""
    layers = [hy.nn.Conv2d(32, 32, 3, padding=1, groups=groups) for _ in range(2)]
    x = hy.tensor(normal(6, 32, 13, 15), requires_grad=True)
    calls = hy.zeros(())

    def step(x):
        calls.add_(1)
        y = x
        for layer in layers:
            y = y + layer(y.tanh())
        return hy.autograd.grad(y.square().sum(), [x, layers[0].weight])

    compiled_step = hy.jit(step)
    for found, expected in zip(compiled_step(x), step(x), strict=True):
        assert_close(found.numpy(), expected.numpy(), 1e-4)
    plan = compiled_step.programs[0]._executable.plan
    assert any(each.name.startswith("conv") and overwritten(plan).keys() & each.written for each in plan.steps)
