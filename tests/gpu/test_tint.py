"""Shaders for small and large devices pass Tint. In CI, `unchecked_shaders` adds all that other tests generate."""

from dataclasses import replace
from importlib.resources import files

import numpy as np
import pytest

import hybrid as hy
from hybrid.codegen.wgsl.language import library
from hybrid.codegen.wgsl.language.module import Target
from hybrid.codegen.wgsl.passes.preparation import PASSES
from hybrid.codegen.wgsl.passes.scratch import with_scratch
from hybrid.codegen.wgsl.passes.size_arithmetic import lift_size_arithmetic
from hybrid.codegen.wgsl.schedules.choice import generate
from hybrid.ir.ops.gguf_types import RUNNABLE
from hybrid.ir.passes.lowering import lower
from hybrid.ir.plan.fusion import fuse
from hybrid.runtime.gpu.layout import Planner
from hybrid.runtime.gpu.precision import half_buffers
from hybrid.text.config import LayerSettings
from hybrid.text.decoder import Decoder
from hybrid.text.gpu.runner import traced_step
from tests.compiler.test_control import FUNCTIONS, INPUTS
from tests.gpu.support import floats
from tests.gpu.test_models import model_file
from tests.op_table import OPS
from tests.random_graphs import random_function
from tests.text.random_weights import random_tensor
from tests.text.test_gpu_runner import PLAIN, TURNS
from tests.tint import tint

pytestmark = pytest.mark.slow

TARGETS = [Target(1 << 7, 128 << 20), Target(1 << 15, 128 << 20)]  # a software driver and a discrete GPU


@pytest.fixture(scope="module")
def errors_of(tmp_path_factory, unchecked_shaders):
    def check(sources):
        unchecked_shaders.difference_update(sources)
        return errors(sources)

    with tint(tmp_path_factory.mktemp("tint")) as errors:
        yield check


def shaders_of(graph, half=False, pages=1):
    plan = with_scratch(fuse(lift_size_arithmetic(lower(graph, own=PASSES))[0], 7))
    planner = Planner(None, plan, half_buffers(plan) if half else (), {})
    return {
        shader.source
        for kernel in {planner.as_stored(step) for step in plan.steps}
        for target in TARGETS
        for _, shader in generate(kernel, target, [pages] * len(kernel.buffers))
    }


def test_tint_refuses_what_only_wgpu_takes(errors_of):
    assert len(errors_of(["fn f(a: u32) -> u32 { return a >> 1 << 1; }", "const x = 3.40282347e+38f;"])) == 2


def test_the_library_and_the_roofline(errors_of):
    status = "struct Status { raised: atomic<u32>, fault: i32, index: i32, limit: i32 }"
    head = [status, "@group(0) @binding(0) var<storage, read_write> status: Status;", "var<private> hidden_zero: u32;"]
    functions = [text for name, text in library._functions().items() if not name.endswith("_x4")]
    assert errors_of(["\n".join(head + functions), (files("hybrid.runtime.gpu") / "roofline.wgsl").read_text()]) == []


def test_the_operation_table(errors_of):
    sources = set()
    for op in (op for op in OPS if op.compiles):
        for number, dtype in enumerate(dtype for dtype in op.dtypes if dtype != "float64"):
            for sample in op.samples[-1:] if number else op.samples_for(dtype):
                sources |= shaders_of(hy.trace(op.on(hy), *op.arrays(sample, dtype)))
    assert len(sources) > 1000
    assert errors_of(sources) == []


def test_random_graphs(errors_of):
    sources = set()
    for seed in range(100):
        function, arrays = random_function(seed)
        graph = hy.trace(function, *arrays, dynamic=[{0: "rows"}] if seed % 2 else None)
        sources |= shaders_of(graph, half=seed % 3 == 0, pages=1 + (seed % 5 == 0))
    assert errors_of(sources) == []


def test_control_flow_and_selections(errors_of):
    graphs = [hy.trace(function, INPUTS[0], dynamic=[{0: "rows"}]) for function in FUNCTIONS]
    assert (
        errors_of({source for graph in graphs for pages in (1, 2) for source in shaders_of(graph, pages=pages)}) == []
    )


def test_constants_at_the_ends_of_their_types(errors_of):
    """Tint evaluates what has only constant operands, and refuses an overflow or a division by zero there."""
    sources = shaders_of(hy.trace(lambda x: x.sort(), floats(300), dynamic=[{0: "n"}]))
    largest = 3.4028234663852886e38
    for dtype, numbers in [
        (hy.float32, [largest, -largest, 3.4028233e38, 1.1754944e-38, 1e-45, 0.0, -0.0, float("inf")]),
        (hy.float16, [65504, 6e-8]),
        (hy.bfloat16, [3e38]),
        *((dtype, [*dtype.limits, 0, 40]) for dtype in (hy.int32, hy.uint32, hy.int8, hy.uint8)),
        (hy.int64, [-(2**31), 2**31 - 1, -1, 0]),
    ]:

        def arithmetic(x, number=0):
            padded = hy.nn.functional.pad(x[:1], (1, 1), value=number)
            picked = hy.full((1,), number, dtype=x.dtype)[x.long()]
            results = [x + number, x * number, x.clamp(max=number), x.amax(), x == number]
            if number or x.is_floating_point():  # an integer division by 0 is refused before any shader
                results += [x // number, x % number]
            results += [each * 3 - 7 for each in (padded, picked)] + [padded.int(), padded.half(), -padded]
            return (*results, *(() if x.is_floating_point() else (x << number, x >> number)))

        for number in numbers:
            sources |= shaders_of(hy.trace(lambda x, n=number: arithmetic(x, n), hy.ones(4, dtype=dtype)))
    assert errors_of(sources) == []


def test_text_models_with_each_kind_of_weight(errors_of):
    layers = (LayerSettings(256, TURNS, 5, 3), LayerSettings(256))
    config = replace(PLAIN, width=256, layers=layers, chosen_experts=2)
    shapes = {name: tuple(value.shape) for name, value in Decoder(config).state_dict().items()}
    rng = np.random.default_rng(0)
    weights = {name: random_tensor("F32", shape, rng) for name, shape in shapes.items()}
    matrices = [name for name, shape in shapes.items() if shape[-1] == 256 and len(shape) > 1]
    weights |= {name: random_tensor(kind, shapes[name], rng) for name, kind in zip(matrices, RUNNABLE, strict=True)}
    assert errors_of(shaders_of(traced_step(config, weights)[0])) == []


@pytest.mark.parametrize("model", ["policy", "mlp", "mobilenetv2", "resnet50", "minilm", "dinov2", "distilgpt2"])
def test_models(model, errors_of):
    graph = hy.onnx.load(model_file(model))
    assert errors_of(shaders_of(graph) | shaders_of(graph, half=True)) == []
