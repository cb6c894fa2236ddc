"""Saved programs: what goes in comes out, and machine code runs only when trusted."""

import inspect
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors

import hybrid as hy
from hybrid.codegen.cpu.targets import ISAS as ALL_ISAS
from hybrid.ir.formats import read_graph, write_graph
from hybrid.ir.graph.composites import BODIES
from hybrid.ir.graph.interpreter import interpret
from hybrid.ir.ops.primitives import OPERATIONS
from hybrid.runtime import hyb_file
from tests.compiler.guarded import ISAS, assert_close, normal
from tests.op_table import OPS
from tests.random_graphs import random_function

DATA = Path(__file__).parents[1] / "data"


def classifier():
    hy.manual_seed(0)
    return hy.nn.Sequential(hy.nn.Linear(6, 40), hy.nn.GELU(), hy.nn.Linear(40, 3), hy.nn.Softmax(-1))


def compiled(**options):
    return hy.compile(classifier(), normal(2, 6), dynamic=[{0: "batch"}], **options)


def through_json(graph):
    document, tensors = write_graph(graph)
    return read_graph(json.loads(json.dumps(document)), tensors)


def listing(graph):
    return [line for line in repr(graph).splitlines() if "require" not in line]


def test_a_loaded_program_has_the_signature_results_and_provenance(tmp_path):
    program = compiled()
    program.save(tmp_path / "model.hyb")
    loaded = hy.Program.load(str(tmp_path / "model.hyb"))
    assert (loaded.inputs, loaded.outputs) == (program.inputs, program.outputs)
    for rows in (0, 1, 7):
        np.testing.assert_array_equal(loaded(normal(rows, 6)), program(normal(rows, 6)))
    assert [node.origin for node in loaded._graph.nodes] == [
        node.origin.without_folders() for node in program._graph.nodes
    ]
    assert any(node.origin.module == "2" for node in loaded._graph.nodes)


def test_saving_a_loaded_program_changes_nothing_more(tmp_path):
    compiled().save(tmp_path / "a.hyb")
    hy.Program.load(tmp_path / "a.hyb").save(tmp_path / "b.hyb")
    hy.Program.load(tmp_path / "b.hyb").save(tmp_path / "c.hyb")
    second, third = (safetensors.safe_open(tmp_path / name, "numpy").metadata() for name in ("b.hyb", "c.hyb"))
    assert second["program"] == third["program"]


def test_every_operation_of_the_table_is_stored_as_traced():
    for op in OPS:
        if op.compiles:
            graph = hy.trace(op.on(hy), *op.arrays(op.samples[-1], op.dtypes[0]))
            assert listing(through_json(graph)) == listing(graph), op.name


def test_a_composite_declares_each_attribute_of_its_body():
    for name in (name for name, each in OPERATIONS.items() if each.kind == "composite"):
        parameters = inspect.signature(BODIES[name]).parameters
        assert {key for key, each in parameters.items() if "Node" not in each.annotation} == set(
            OPERATIONS[name].attributes
        )


def test_random_graphs_with_a_dynamic_size_are_stored_as_traced():
    for seed in range(60):
        function, arrays = random_function(seed)
        graph = hy.trace(function, *arrays, dynamic=[{0: "rows"}])
        loaded = through_json(graph)
        assert listing(loaded) == listing(graph)
        for actual, expected in zip(interpret(loaded, arrays), interpret(graph, arrays), strict=True):
            np.testing.assert_array_equal(actual, expected)


def test_loops_symbolic_arithmetic_and_checks_survive(tmp_path):
    lstm, conv, table = hy.nn.LSTM(4, 5, batch_first=True), hy.nn.Conv1d(3, 4, 3, stride=2), hy.randn(6, 4)

    def model(x):
        features = conv(x).transpose(1, 2)
        return lstm(features + table[: features.shape[1]])[0] / x.numel()

    program = hy.compile(model, normal(2, 3, 9), dynamic=[{0: "batch", 2: "time steps"}])
    program.save(tmp_path / "model.hyb")
    for trust in (False, True):
        loaded = hy.Program.load(tmp_path / "model.hyb", trust=trust)
        assert_close(loaded(normal(3, 3, 12)), model(hy.tensor(normal(3, 3, 12))))
        with pytest.raises(hy.ShapeError, match="time steps=40"):
            loaded(normal(1, 3, 40))


@pytest.mark.parametrize("dtype", [hy.bool, hy.uint8, hy.int16, hy.int64, hy.float16, hy.bfloat16, hy.float64], ids=str)
def test_weights_of_any_type_and_layout(tmp_path, dtype):
    weight = hy.tensor(np.arange(12).reshape(3, 4) % 5).to(dtype).T
    hy.compile(lambda rows: (weight[rows], weight[:0]), np.array([1])).save(tmp_path / "model.hyb", targets=[])
    picked, empty = hy.Program.load(tmp_path / "model.hyb")(hy.tensor([3]))
    assert (picked.dtype, picked.tolist(), empty.shape) == (dtype, weight[3:].tolist(), (0, 3))


def test_any_safetensors_reader_gets_the_weights(tmp_path):
    compiled().save(tmp_path / "model.hyb")
    with safetensors.safe_open(tmp_path / "model.hyb", "numpy") as file:
        np.testing.assert_array_equal(file.get_tensor("weight.0"), classifier()[0].weight.detach().numpy())


def in_a_new_process(path, cache, **options):
    """Gives the result, the number of kernels that were compiled, the target, and the loaded packages."""
    script = f"""
import json, sys, numpy as np, hybrid as hy
program = hy.Program.load({str(path)!r}, **{options!r})
print(json.dumps([program(np.ones((2, 6), "f")).tolist(), program.isa, list(sys.modules)]))
"""
    environment = {**os.environ, "HYBRID_CACHE_DIR": str(cache)}
    command = [sys.executable, "-W", "error", "-c", script]
    result, isa, modules = json.loads(subprocess.run(command, env=environment, stdout=-1, check=True).stdout)
    return np.array(result, "f"), len(list(cache.glob("*.o"))), isa, modules


@pytest.mark.slow
def test_a_trusted_file_starts_without_compiling_and_without_onnx(tmp_path):
    program = compiled()
    program.save(tmp_path / "model.hyb", targets=[isa for isa in ALL_ISAS if isa != ISAS[0]])
    result, compilations, isa, modules = in_a_new_process(tmp_path / "model.hyb", tmp_path / "cache", trust=True)
    assert_close(result, program(np.ones((2, 6), "f")))
    assert (compilations, isa) == (0, ISAS[1])
    assert {"onnx", "ml_dtypes", "wgpu", "networkx"}.isdisjoint(modules)


@pytest.mark.parametrize("precision", [pytest.param("bfloat16", marks=pytest.mark.slow), "int8"])
def test_the_precision_is_stored_with_its_code(tmp_path, precision):
    layer, x = hy.nn.Sequential(hy.nn.Linear(6, 128), hy.nn.Linear(128, 128)), np.ones((2, 6), "f")
    program = hy.compile(layer, x, precision=precision)
    program.save(tmp_path / "model.hyb")
    result, compilations, _, _ = in_a_new_process(tmp_path / "model.hyb", tmp_path / "cache", trust=True)
    assert compilations == 0
    np.testing.assert_array_equal(result, program(x))
    np.testing.assert_array_equal(hy.Program.load(tmp_path / "model.hyb")(x), program(x))
    exact = hy.Program.load(tmp_path / "model.hyb", precision="float32")(x)
    if precision == "int8":  # the file holds only the codes
        step = layer[1].weight.detach().abs().amax(1, keepdim=True) / 127
        layer[1].weight.data = (layer[1].weight.detach() / step).round() * step
    assert_close(exact, layer(hy.tensor(x)))
    assert (exact != result).any()


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 30))])
def test_a_stored_plan_gives_what_planning_gives(tmp_path, monkeypatch, seed):
    function, arrays = random_function(seed)
    program = hy.compile(function, *arrays, dynamic=[{0: "rows"}])
    program.save(tmp_path / "model.hyb")
    arrays = random_function(seed, 5)[1]
    with monkeypatch.context() as patch:
        patch.delattr("hybrid.runtime.cpu.stored_code.planned")
        loaded = hy.Program.load(tmp_path / "model.hyb", trust=True)
        for actual, expected in zip(loaded(*arrays), program(*arrays), strict=True):
            np.testing.assert_array_equal(actual, expected)
    assert loaded.source("llvm") == program.source("llvm")


def test_stored_code_takes_any_thread_count_explains_its_errors_and_can_be_profiled(tmp_path):
    table, x, ids = hy.randn(9, 256), normal(600, 256), np.arange(600) % 9
    program = hy.compile(lambda x, ids: x.exp() + table[ids], x, ids, dynamic=[{0: "a"}, {0: "b"}], threads=1)
    program.save(tmp_path / "model.hyb")
    loaded = hy.Program.load(tmp_path / "model.hyb", trust=True, threads=3)
    np.testing.assert_array_equal(loaded(x, ids), program(x, ids))
    with pytest.raises(hy.ShapeError, match="a=600, b=5"):
        loaded(x, ids[:5])
    with pytest.raises(hy.OutOfRangeError, match=r"index 9 is out of range for a size of 9 \(at test_saved.py"):
        loaded(x, ids + 1)
    assert all(each.launches == 1 and each.seconds > 0 for each in loaded.profile(x, ids).kernels)


@pytest.mark.slow
@pytest.mark.parametrize("has_bytecode", [True, False])
def test_stored_code_keeps_the_plan_of_the_thread_count_that_it_was_saved_with(has_bytecode, tmp_path, monkeypatch):
    monkeypatch.setattr("hybrid.runtime.cpu.stored_code._SMALL_BYTES", 1 << 30 if has_bytecode else -1 << 30)
    model = hy.nn.Sequential(hy.nn.Conv2d(16, 64, 1), hy.nn.Conv2d(64, 64, 3, groups=64), hy.nn.AvgPool2d(2))
    program = hy.compile(model, x := normal(1, 16, 56, 56), threads=1)
    program.save(tmp_path / "model.hyb")
    loaded = hy.Program.load(tmp_path / "model.hyb", trust=True, threads=16)
    assert len(loaded.kernels) == len(program.kernels) < len(hy.compile(model, x, threads=16).kernels)
    np.testing.assert_array_equal(loaded(x), program(x))


def test_a_deep_graph_is_saved(tmp_path):
    def deep(x):
        for _ in range(700):
            x = x.tanh()
        return x

    hy.compile(deep, normal(3)).save(tmp_path / "model.hyb")
    assert_close(hy.Program.load(tmp_path / "model.hyb", trust=True)(normal(3)), deep(hy.tensor(normal(3))), 1e-3)


def test_folded_weights_do_not_double_the_file(tmp_path):
    model = hy.nn.Sequential(hy.nn.Linear(1200, 1200), hy.nn.BatchNorm1d(1200))
    model[1].running_var.fill_(4)
    hy.compile(model, normal(2, 1200)).save(tmp_path / "model.hyb")
    assert (tmp_path / "model.hyb").stat().st_size < 1.1 * 4 * 1200**2


def test_overwriting_the_file_leaves_a_loaded_program_alone(tmp_path):
    compiled().save(tmp_path / "model.hyb")
    loaded = hy.Program.load(tmp_path / "model.hyb", trust=True)
    (tmp_path / "model.hyb").write_bytes(b"")
    loaded.save(tmp_path / "copy.hyb")
    np.testing.assert_array_equal(hy.Program.load(tmp_path / "copy.hyb")(normal(2, 6)), compiled()(normal(2, 6)))


def test_stored_code_is_not_run_without_trust(tmp_path):
    program = compiled()
    program.save(tmp_path / "model.hyb")
    stored, tensors = hyb_file.read(tmp_path / "model.hyb")
    ruined = {name: np.zeros(8, np.uint8) for name in tensors if not name.startswith("weight.")}
    assert {name.partition(".")[0] for name in ruined} == {"code", "plan"}
    hyb_file.write(tmp_path / "model.hyb", hyb_file.Contents(stored, {**tensors, **ruined}))
    result, compilations, _, _ = in_a_new_process(tmp_path / "model.hyb", tmp_path / "cache")
    assert_close(result, program(np.ones((2, 6), "f")))
    assert compilations > 0
    with pytest.raises(hy.ArgumentError, match="trust"):
        hy.Program.load(tmp_path / "model.hyb", trust="false")


def test_code_for_another_cpu_or_from_another_release_gives_way_to_the_graph(tmp_path, monkeypatch):
    program, foreign = compiled(), next(isa for isa in ALL_ISAS if isa not in ISAS)
    program.save(tmp_path / "foreign.hyb", targets=[foreign])
    with monkeypatch.context() as patch:
        patch.setattr("hybrid.runtime.cpu.jit.generator_digest", lambda: "another release")
        program.save(tmp_path / "old.hyb")
    for name, held in (("foreign.hyb", foreign), ("old.hyb", ISAS[0])):
        with pytest.warns(UserWarning, match=f"has code for {held}.*graph was compiled") as caught:
            loaded = hy.Program.load(tmp_path / name, trust=True)
        assert (loaded.isa, caught[0].filename) == (ISAS[0], __file__)
        np.testing.assert_array_equal(loaded(normal(3, 6)), program(normal(3, 6)))


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    program, path = compiled(), tmp_path / "model.hyb"
    path.write_bytes(b"old")

    def full_disk(descriptor):
        raise OSError("no space left")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        program.save(path)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")


@pytest.mark.skipif(sys.platform == "win32", reason="no named pipes or modes")
def test_a_save_replaces_only_files_and_keeps_their_permissions(tmp_path):
    program, path = compiled(), tmp_path / f"{'long' * 62}.hyb"
    path.touch(0o600)
    program.save(path, targets=[])
    assert path.stat().st_mode & 0o777 == 0o600
    os.mkfifo(tmp_path / "pipe")
    for other in (tmp_path / "pipe", tmp_path):
        with pytest.raises(hy.ArgumentError, match="no regular file"):
            program.save(other, targets=[])
    with pytest.raises(FileNotFoundError, match=r"absent/model\.hyb'"):
        program.save(tmp_path / "absent/model.hyb", targets=[])


def test_a_narrow_precision_stays_with_its_device(tmp_path):
    compiled().save(tmp_path / "model.hyb", targets=[])
    stored, tensors = hyb_file.read(tmp_path / "model.hyb")
    on_gpu = {**stored, "device": "gpu", "precision": "float16"}
    hyb_file.write(tmp_path / "model.hyb", hyb_file.Contents(on_gpu, tensors))
    assert hy.Program.load(tmp_path / "model.hyb", device="cpu").precision == "float32"
    with pytest.warns(UserWarning, match="no machine code"):  # so the trust counted
        assert hy.Program.load(tmp_path / "model.hyb", device="auto", trust=True).precision == "float32"


def test_what_cannot_be_saved_says_why(tmp_path):
    for targets in ("avx2", ["mips"]):
        with pytest.raises(hy.ArgumentError, match="targets: expected a list"):
            compiled().save(tmp_path / "model.hyb", targets=targets)
    total = hy.zeros(3)
    step = hy.jit(lambda x: total.add_(x))
    step(hy.ones(3))
    with pytest.raises(hy.UnsupportedError, match="training step"):
        step.programs[0].save(tmp_path / "model.hyb")
    assert not list(tmp_path.iterdir())
