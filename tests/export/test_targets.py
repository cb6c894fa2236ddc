"""Whole programs on each target and on lesser CPUs, against the same programs in Python."""

import copy
import os
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import hybrid as hy
from benchmarks.workloads import files, prepare
from hybrid.nn import functional as F
from tests.compiler.guarded import assert_close, normal
from tests.compiler.narrow_weights import input_for, narrow_model
from tests.compiler.test_state import cache as cache_module
from tests.export.support import (
    ARM,
    LINUX,
    MACOS,
    RESET,
    SANITIZED,
    WINDOWS,
    Runner,
    check_symbols,
    emulator,
    link,
    on_linux,
    through_example,
)
from tests.op_table import OPS, listed

pytestmark = [on_linux, pytest.mark.slow]


def control(x, index):
    grown = hy.while_loop(lambda y: y.shape[0] < 3000, lambda y: (hy.cat([y, y + 1]),), (x[x > 0][:1],))[0]
    return grown, hy.cond(x.sum() > 0, lambda: x[index], lambda: x[:2].sin()), x.unique() + hy.rand(1)


def attend(x, y):
    return F.scaled_dot_product_attention(x, y, y) + x[:, :3].sum()


@cache
def scenes():
    """Programs, each with the inputs of some calls. Python's own results must be errors for some."""
    hy.manual_seed(0)
    row, index, rows = np.abs(normal(9)), np.array([1, 8]), normal(70, 96)
    layers = hy.nn.Sequential(hy.nn.Linear(96, 130), hy.nn.ReLU(), hy.nn.Linear(130, 64))
    convolution, image = hy.nn.Conv2d(32, 48, 3, padding=1), normal(1, 32, 20, 20)
    narrow = hy.onnx.load(narrow_model("matmul", "int4 0 32")[0].SerializeToString())
    heads = [[normal(2, a, 16), normal(b, c, 16)] for a, b, c in ((5, 2, 7), (5, 3, 7), (2, 2, 7), (90, 2, 60))]
    selections = [[row, index], [row - 1.5, index + 99], [row, index + 1], [-row, index], [normal(900) + 9, index]]
    return [
        (hy.compile(control, row, index, dynamic=[{0: "n"}, {}]), selections),
        (hy.compile(cache_module(), normal(2, 3)), [*[[normal(2, 3)]] * 4, RESET, [normal(2, 3, seed=4)]]),
        (hy.compile(attend, *heads[0], dynamic=[{0: "b", 1: "q"}, {0: "b", 1: "k"}]), heads),
        (hy.compile(convolution, image), [[image]]),
        (hy.compile(narrow), [[input_for(narrow, count)] for count in (1, 40)]),
        *(
            (hy.compile(layers, rows, dynamic=[{0: "n"}], precision=precision), [[rows], [rows[:1]]])
            for precision in ("int8", "bfloat16")
        ),
    ]


@pytest.fixture(scope="module")
def runner_for(tmp_path_factory):
    @cache
    def built(target):
        return Runner(tmp_path_factory.mktemp(target), [program for program, _ in scenes()], target)

    return built


def check_scenes(runner, cpu=None):
    """Gives the instruction sets that were used."""
    jobs = [(number, inputs) for number, (_, calls) in enumerate(scenes()) for inputs in calls]
    programs, used, statuses = [copy.copy(program) for program, _ in scenes()], set(), set()
    for (number, inputs), result in zip(jobs, runner.run(jobs, cpu), strict=True):
        program = programs[number]
        statuses.add(result.status)
        try:
            expected = program.reset() or [] if inputs is RESET else listed(program(*inputs))
        except (hy.OutOfRangeError, hy.ShapeError) as error:
            assert result.status == ("BAD_INDEX" if isinstance(error, IndexError) else "BAD_SHAPE")
            same = result.text.partition(" (at ")[0] == str(error).partition(" (at ")[0]
            assert same or "'y': expected float32[b, k, 16], got [3, 7, 16]" in result.text
            continue
        assert result.status == "OK", result.text
        used.add(result.text)
        for ours, theirs in zip(result.outputs, expected, strict=True):
            assert_close(ours, theirs, 2e-5 if program.precision == "float32" and number != 4 else 1e-2)
    assert statuses == {"OK", "BAD_INDEX", "BAD_SHAPE"}
    return used


@pytest.mark.parametrize("target", [LINUX, ARM, WINDOWS, MACOS])
def test_each_target(runner_for, target):
    runner = runner_for(target)
    for archive in runner.archives:
        check_symbols(archive, target)
    if target != MACOS:
        best = "neon" if target == ARM else hy.cpu.supported_isas()[0]
        assert {name.partition("+")[0] for name in check_scenes(runner)} == {best}


def test_nothing_leaks_or_overflows(runner_for):
    runner = runner_for(LINUX)
    runner.link(*SANITIZED)
    try:
        check_scenes(runner)
    finally:
        runner.link()  # QEMU would take minutes over the sanitizer's address space


@pytest.mark.parametrize(
    ("cpu", "isa"),
    [
        ("Haswell", "avx2"),
        ("Haswell,-xsave", "sse"),  # as under a system that does not save the wide registers
        ("Haswell,-fma", "sse"),
        ("SandyBridge", "sse"),
        ("Opteron_G1", "sse"),  # it has nothing past SSE2
        ("cortex-a53", "neon"),
    ],
)
def test_a_lesser_cpu_gets_code_that_it_can_run(runner_for, cpu, isa):
    runner = runner_for(ARM if isa == "neon" else LINUX)
    assert check_scenes(runner, cpu) == {isa}


def test_a_cpu_that_can_run_no_variant_is_told_what_it_lacks(tmp_path):
    x = normal(3)
    hy.compile(hy.exp, x).export(tmp_path, name="model", isa="avx512,avx2")
    example = link(tmp_path, "example.c", "libmodel.a")
    said = through_example(example, x, before=emulator(LINUX, "IvyBridge"), code=1)
    assert "needs avx2, and this CPU or its system lacks: movbe fma lzcnt bmi bmi2 avx2 (status 6)" in said


@pytest.mark.parametrize("target", [LINUX, ARM, WINDOWS, MACOS])
def test_the_example_with_weights_in_a_file_and_embedded(target, tmp_path):
    program = hy.compile(hy.nn.Linear(300, 70), x := normal(50, 300))
    for embed in (False, True):
        program.export(folder := tmp_path / str(embed), name="model", target=target, embed=embed)
        assert (folder / "model.weights").exists() != embed
        example = link(folder, "example.c", "libmodel.a", target=target)
        if target != MACOS:
            assert_close(through_example(example, x, before=emulator(target))[0], program(x))
        if target != MACOS and not embed:
            os.truncate(folder / "model.weights", 5000)
            assert "has 5000 bytes" in through_example(example, x, before=emulator(target), code=1)
            (folder / "model.weights").unlink()
            assert "cannot read" in through_example(example, x, before=emulator(target), code=1)


def together(cases):
    """One program for many operations, since each library also has to compile its driver."""
    counts = [len(arrays) for *_, arrays in cases]

    def function(*tensors):
        starts = np.cumsum([0, *counts])
        parts = (op.on(hy)(*tensors[a:b]) for (op, *_), a, b in zip(cases, starts, starts[1:], strict=False))
        return [each for part in parts for each in listed(part)]

    inputs = [x for *_, arrays in cases for x in arrays]
    return hy.compile(function, *inputs), inputs


@pytest.mark.parametrize("part", range(4))
def test_the_operation_table(part, tmp_path):
    """Linux on x86-64 gets every operation with two of its types, and each other target a share of those."""
    ops = [op for op in OPS if op.compiles][part::4]
    typed = [
        (op, dtype) for n, op in enumerate(ops) for dtype in {op.dtypes[0]: 0, op.dtypes[-1 - n % len(op.dtypes)]: 0}
    ]
    cases = [(op, dtype, op.arrays(op.samples_for(dtype)[-1], dtype)) for op, dtype in typed]
    groups = [cases[start : start + 20] for start in range(0, len(cases), 20)]
    programs, inputs = zip(*map(together, groups), strict=True)
    shares = {LINUX: len(groups), ARM: len(groups), WINDOWS: 1, MACOS: 1}
    for target, count in shares.items():
        (tmp_path / target).mkdir()
        runner = Runner(tmp_path / target, programs[:count], target)
        for archive in runner.archives:
            check_symbols(archive, target)
        for cpu in {LINUX: [None, "Haswell", "Opteron_G1"], MACOS: []}.get(target, [None]):
            for number, result in enumerate(runner.run(list(enumerate(inputs[:count])), cpu)):
                assert result.status == "OK", result.text
                ours, theirs = iter(result.outputs), iter(listed(programs[number](*inputs[number])))
                for op, dtype, arrays in groups[number]:
                    pairs = [(next(ours), next(theirs)) for _ in op.eager(arrays)]
                    op.check(*zip(*pairs, strict=True), dtype)


@pytest.mark.parametrize(
    "workload", ["resnet50.b1", "mobilenetv2.b1", "minilm.b1s128", "dinov2.b1", "distilgpt2.b1s64"]
)
def test_the_benchmark_models(workload, tmp_path):
    prepare(models := Path(os.environ.get("HYBRID_MODELS", tmp_path)), workload)
    model, inputs = files(models, workload)
    program = hy.compile(hy.onnx.load(model))
    arrays = [np.load(inputs)[port.name] for port in program.inputs]
    program.export(folder := tmp_path / "model")
    assert (folder / "libmodel.a").stat().st_size < 3e6
    results = through_example(link(folder, *SANITIZED, "example.c", "libmodel.a"), *arrays)
    (folder / "model.weights").unlink()
    for ours, theirs in zip(results, listed(program(*arrays)), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
