"""Narrow weights stay narrow, and a program holds each weight once."""

import copy
import gc
import pickle
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

import hybrid as hy
from hybrid.codegen.cpu.schedules.decoding import DecodingSchedule
from hybrid.ir.graph.interpreter import interpret
from tests.compiler.guarded import ISAS, assert_close, normal, run_guarded
from tests.compiler.narrow_weights import FORMS, LAYERS, input_for, narrow_model
from tests.onnx_.support import loaded, model_from

slow = pytest.mark.slow
QUICK = [("matmul", "float16"), ("transposed", "uint4 1 32"), ("embedding", "int4 0 32"), ("convolution", "int8 0")]
# Each layer with every third form, so that each form meets several layers.
OTHERS = [(layer, form) for n, layer in enumerate(LAYERS) for form in FORMS[n % 3 :: 3] if (layer, form) not in QUICK]


@pytest.fixture(autouse=True)
def no_collections():
    """Weights must go at once, and not when the collector next looks for cycles."""
    gc.disable()
    yield
    gc.enable()


def held_bytes(program):
    """The packed weights, and the temporaries of a call with one row."""
    memory = program._executable.memory({"n": 1})
    return memory.weights + memory.arena


def file_bytes(program, path):
    program.save(path, targets=[])
    return path.stat().st_size - int.from_bytes(path.read_bytes()[:8], "little")


def sources(graph):
    """Weak references to the memory of a graph's large weights."""
    arrays = [node.weight.content() for node in graph.nodes if node.op == "constant" and node.weight.size > 9000]
    assert arrays
    return [weakref.ref(x.base if isinstance(x.base, np.ndarray) else x) for x in arrays]


def check_narrow(layer, form, folder, isa=None):
    model, wide, size = narrow_model(layer, form)
    graph, reference = loaded(model, folder), loaded(wide, folder)
    originals = sources(graph)
    program = hy.compile(graph, isa=isa)
    assert held_bytes(program) < 1.15 * size
    in_panels = (layer == "matmul" and " 1 " not in form) or (layer, form) in QUICK[1::2]  # the usual layouts
    assert not in_panels or any(type(x) is DecodingSchedule for x in program._executable.schedules.values())
    assert file_bytes(program, folder / "model.hyb") < 1.01 * size
    assert not any(each() is not None for each in originals)
    again = hy.Program.load(folder / "model.hyb", isa=isa)
    assert held_bytes(again) == held_bytes(program)
    for rows in (1, 2, 23):
        (result,) = run_guarded(program, x := input_for(graph, rows))
        assert_close(result, interpret(reference, [x])[0])
        np.testing.assert_array_equal(again(x), result)


@pytest.mark.parametrize(("layer", "form"), [*QUICK, *(pytest.param(*each, marks=slow) for each in OTHERS)])
def test_a_narrow_weight_stays_narrow_in_memory_and_in_a_file(layer, form, tmp_path):
    check_narrow(layer, form, tmp_path)


@slow
@pytest.mark.parametrize("isa", ISAS[1:])
@pytest.mark.parametrize("form", ["float16", "uint4 0 32"])
def test_on_each_instruction_set(form, isa, tmp_path):
    check_narrow("matmul", form, tmp_path, isa)


@slow
@pytest.mark.parametrize("form", ["float16", "uint4 0 32"])
def test_decoding_gives_the_bits_that_float32_weights_give(form, tmp_path):
    narrow, wide = (hy.compile(loaded(each, tmp_path)) for each in narrow_model("deep", form)[:2])
    for rows in (1, 40):
        np.testing.assert_array_equal(narrow(x := normal(rows, 4160)), wide(x))


def test_every_float16_is_widened_exactly():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    np.testing.assert_array_equal(hy.compile(lambda x: x.float(), halves)(halves), halves.astype(np.float32))


@pytest.mark.parametrize(("dtype", "zero"), [(np.int8, 0), (np.uint8, 128), pytest.param(np.uint8, 100, marks=slow)])
def test_a_dynamically_quantised_model(dtype, zero, tmp_path):
    codes = np.random.default_rng(0).integers(0, 256, (256, 256)).astype(dtype)
    text = "(float[n, 256] x) => (y) { q, s, z = DynamicQuantizeLinear(x) y = MatMulInteger(q, w, z, zero) }"
    model = model_from(text, w=codes, zero=dtype(zero))
    originals = sources(graph := loaded(model, tmp_path))
    program, x = hy.compile(graph), normal(3, 256)
    assert held_bytes(program) < 1.15 * codes.nbytes and originals[0]() is None
    np.testing.assert_array_equal(program(x), interpret(loaded(model, tmp_path), [x])[0])
    np.testing.assert_array_equal(program(x), interpret(graph, [x])[0])


def test_int8_precision_holds_and_saves_only_the_codes(tmp_path):
    layer, x = hy.nn.Linear(256, 512), normal(5, 256)
    originals = sources(graph := hy.trace(layer, x))
    program = hy.compile(graph, precision="int8")
    assert_close(interpret(graph, [x])[0], layer(hy.tensor(x)))  # the caller's graph keeps its values
    assert hy.inspect.compare(program, x, reference=hy.compile(hy.trace(layer, x)), tolerance=1e-4).first
    del graph
    assert originals[0]() is None
    assert file_bytes(program, tmp_path / "model.hyb") < 1.15 * 256 * 512
    for other in (hy.Program.load(tmp_path / "model.hyb"), pickle.loads(pickle.dumps(program))):
        np.testing.assert_array_equal(other(x), program(x))
    assert_close(hy.Program.load(tmp_path / "model.hyb", precision="float32")(x), layer(hy.tensor(x)), 1e-2)


def test_a_program_that_released_its_weights_saves_pickles_and_is_inspected(tmp_path):
    weights = [normal(32, 32, 3, 3), normal(3 * 70, 32 * 8)]

    def function(x):
        y = hy.nn.functional.conv2d(x, kernel, padding=1).reshape(-1, 32 * 8)
        return sum(y @ part.T for part in joined.chunk(3))

    kernel, joined, x = hy.tensor(weights[0]), hy.tensor(weights[1]), normal(1, 32, 16, 16)
    graph = hy.trace(function, x)
    originals, program = sources(graph), hy.compile(graph)
    assert not any(each() is not None for each in originals)
    program.save(tmp_path / "model.hyb")
    others = [hy.Program.load(tmp_path / "model.hyb", trust=True), pickle.loads(pickle.dumps(program))]
    for other in (*others, copy.deepcopy(program), hy.compile(graph)):
        np.testing.assert_array_equal(other(x), program(x))
    assert hy.inspect.compare(program, x).first is None
    del program, others, other
    gc.collect()
    kept = [node.weight.read() for node in graph.nodes if node.op == "constant" and node.weight.size > 1000]
    assert sorted(each.tobytes() for each in kept) == sorted(each.tobytes() for each in weights)


@pytest.mark.parametrize("damage", [lambda size: bytes(size), lambda size: b""], ids=["overwritten", "truncated"])
def test_a_file_may_change_once_it_is_loaded(damage, tmp_path):
    graph = loaded(narrow_model("matmul", "float16")[0], tmp_path)
    expected = interpret(graph, [x := normal(2, 256)])[0]
    hy.compile(graph).save(tmp_path / "model.hyb")
    program = hy.Program.load(tmp_path / "model.hyb")
    for path in tmp_path.iterdir():
        path.write_bytes(damage(path.stat().st_size))
    for each in (program, hy.compile(graph), pickle.loads(pickle.dumps(program))):
        assert_close(each(x), expected)


@slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("kind", ["onnx", "hyb", "trusted"])
def test_the_process_holds_the_weights_once(kind, tmp_path):
    def resident():
        gc.collect()
        return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) * 1024

    weights = {f"w{n}": normal(1024, 1024, seed=n) for n in range(16)}
    steps = " ".join(f"x{n + 1} = Gemm<transB = 1>(x{n}, w{n})" for n in range(16))
    hy.compile(loaded(model_from(f"(float[n, 1024] x0) => (x16) {{ {steps} }}", **weights), tmp_path)).save(
        saved := tmp_path / "model.hyb"
    )
    before = resident()
    if kind == "onnx":
        program = hy.compile(hy.onnx.load(tmp_path / "model.onnx"))
    else:
        program = hy.Program.load(saved, trust=kind == "trusted")
    assert resident() - before < 1.15 * held_bytes(program)


@slow
def test_a_shared_weight_is_packed_once_and_a_loop_decodes_its_own():
    codes, x = hy.tensor((normal(256, 256) * 20).astype(np.int8)), normal(2, 256)

    def function(x):
        weight = codes.float() / 500
        turns = hy.while_loop(lambda n, h: n < 3, lambda n, h: (n + 1, h @ weight.T), (hy.tensor(0), x))
        return (turns[1] @ weight.T).tanh() @ weight.T

    program = hy.compile(function, x)
    assert held_bytes(program) < 1.15 * 256 * 256
    assert_close(program(x), function(hy.tensor(x)))
