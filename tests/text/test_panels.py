"""Products with packed weights, against the `gguf` package's decoding of the same bytes."""

import numpy as np
import pytest

from hybrid.codegen.cpu.schedules.panel_sweeps import Sweep
from hybrid.codegen.cpu.targets import VECTOR_TARGETS
from hybrid.ir.base.dtypes import float32, int64, uint8
from hybrid.ir.base.sizes import dim
from hybrid.ir.base.types import TensorType
from hybrid.ir.graph.builder import Builder, emit
from hybrid.ir.ops.gguf_types import FLOATS, RUNNABLE
from hybrid.ir.ops.panels import FORMATS
from hybrid.runtime.base.backend import Options
from hybrid.runtime.cpu import executable, jit
from hybrid.runtime.cpu.host import host_targets
from hybrid.runtime.pipeline import compile_graph
from hybrid.text.cpu import weights as cpu_weights
from tests.text.random_weights import random_tensor

COLUMNS, EXPERTS = 171, 3
TARGETS = {target.isa: target for target in host_targets()}
TARGETS |= {f"plain {each.isa}": each for each in VECTOR_TARGETS if TARGETS.get(each.isa, each) != each}


def layer(kind, target, monkeypatch):
    """The weights as floats, and a function that gives a product with the first expert, with all, and some rows."""
    form = FORMATS[kind]
    depth = 3 * form.block + 5 * (kind in FLOATS)
    tensor = random_tensor(kind, (EXPERTS, COLUMNS, depth), np.random.default_rng(0))
    packed = cpu_weights.packed({"weights": tensor}, 2)["weights"]
    with Builder().active() as builder:
        x = builder.parameter("x", TensorType(float32, (dim("rows"), depth)))
        experts, ids = (builder.parameter(name, TensorType(int64, (dim("rows"),))) for name in ("experts", "ids"))
        panels = builder.parameter("panels", TensorType(uint8, packed.shape))
        slices = emit("slice_rows", x, group=form.group, zero=form.zero)
        results = [
            emit("panel_product", slices, panels, *each, kind=kind, columns=COLUMNS, depth=depth)
            for each in ([], [experts])
        ]
        graph = builder.finish([*results, emit("panel_lookup", panels, ids, kind=kind, depth=depth)])
    monkeypatch.setattr(executable, "host_target", lambda isa: target)
    program = compile_graph(graph, Options(threads=3))
    return tensor.floats(), lambda *inputs: program.run([*inputs, packed])


def exact_rows(rng, count, depth):
    """Rounding to bytes loses nothing of these: each 32 are whole multiples of a scale, up to 127 times it."""
    levels = rng.integers(-127, 128, (count, depth))
    levels[:, ::16] = rng.choice([-127, 127], levels[:, ::16].shape)
    levels[0], levels[1:2] = 127, -127  # the largest sums
    scales = rng.uniform(0.1, 10, (count, depth))[:, np.arange(depth) // 32]
    return (levels * scales / 127).astype(np.float32)


def cases():
    """Past the best two targets, one kind for each way in which a target decodes or multiplies."""
    for number, name in enumerate(TARGETS):
        for kind in RUNNABLE if number < 2 else ("F16", "Q8_0", "Q4_K", "Q6_K", "IQ4_NL"):
            yield pytest.param(kind, name, marks=() if not number and kind == "Q4_0" else pytest.mark.slow)


@pytest.mark.parametrize(("kind", "target"), list(cases()))
def test_products_and_rows(kind, target, monkeypatch):
    weights, run = layer(kind, TARGETS[target], monkeypatch)
    rng = np.random.default_rng(1)
    for rows in (1, 2, 7, 16, 17, 301):
        x, ids = exact_rows(rng, rows, weights.shape[-1]), rng.integers(0, COLUMNS, rows)
        experts = np.sort(rng.integers(0, EXPERTS, rows))
        first, mixed, looked_up = run(x, experts, ids)
        for ours, expected in ((first, x @ weights[0].T), (mixed, np.einsum("rk,rnk->rn", x, weights[experts]))):
            np.testing.assert_allclose(ours, expected, atol=1e-5 * abs(expected).max())
        np.testing.assert_allclose(looked_up, weights[0, ids], atol=1e-7)


def test_rounding_is_close_and_keeps_zeros_and_nan(monkeypatch):
    weights, run = layer("Q4_0", host_targets()[0], monkeypatch)
    x = np.random.default_rng(2).standard_normal((4, weights.shape[-1]), np.float32)
    x[2], x[3, 40] = 0, np.nan
    product, _, _ = run(x, np.zeros(4, np.int64), np.zeros(4, np.int64))
    np.testing.assert_allclose(product[:2], x[:2] @ weights[0].T, atol=0.03)
    assert not product[2].any() and np.isnan(product[3]).all()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Q8_0", "Q6_K"])
def test_neon_uses_its_dot_product_by_lane(kind):
    target = VECTOR_TARGETS[-1]._replace(features=("neon", "dotprod"))
    products = [line for line in jit.assembly(Sweep(kind, target), target).splitlines() if "sdot" in line]
    assert products and all(".4b[" in line for line in products)
