"""The ways to run a program. Each gives a function from the dynamic size to the results."""

import re
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np

import hybrid as hy
from hybrid.core import fused
from hybrid.ir.graph.interpreter import interpret
from hybrid.ir.graph.verify import verify
from hybrid.ir.passes.lowering import lower
from hybrid.runtime import pipeline
from hybrid.runtime.base.backend import Options
from tests.compiler.guarded import ISAS, run_guarded
from tests.random_programs.generator import ROWS, as_array, random_program


def _on_tensors(program, function, **options):
    """Here the writes to the inputs show too."""

    def run(rows):
        tensors = program.tensors(hy, rows, **options)
        return *function(*tensors), *tensors

    return run


def _on_arrays(program, function):
    return lambda rows: function(*program.arrays(rows))


def _traced(program):
    def function(*tensors):
        return program.run(hy, *(x.clone() for x in tensors))

    return hy.trace(function, *program.arrays(ROWS[0]), dynamic=program.dynamic)


def eager(program):
    return _on_tensors(program, partial(program.run, hy))


def graph(program):
    lowered = pipeline.lowered(_traced(program), Options(precision="float32"))
    verify(lowered)
    return _on_arrays(program, lambda *arrays: interpret(lowered, arrays))


def large(program):
    """Eager, but as for large tensors, whose operations are programs with layouts of their own."""
    return fused.fusing_from(0)(eager(program))


def compiled(program):
    return _on_arrays(program, partial(run_guarded, hy.compile(_traced(program), isa=ISAS[program.seed % len(ISAS)])))


def jit(program):
    return _on_tensors(program, hy.jit(lambda a, b: program.run(hy, a, b)))


def saved(program):
    with tempfile.TemporaryDirectory() as folder:
        hy.compile(_traced(program)).save(path := Path(folder, "program.hyb"))
        return _on_arrays(program, hy.Program.load(path))


class _Keeper(hy.nn.Module):
    def __init__(self, program):
        super().__init__()
        self.program = program
        self.register_buffer("kept", hy.zeros_like(program.tensors(hy, ROWS[0])[1]))

    def forward(self, x):
        x = x.clone()
        return *self.program.run(hy, x, self.kept.copy_(self.kept)), x


def state(program):
    """The second input is a buffer, which the program's writes change in place."""
    x, kept = program.arrays(ROWS[0])
    streaming = hy.compile(_Keeper(program), x)

    def run(rows):
        streaming.state = dict.fromkeys(streaming.state, kept)
        return *streaming(x), streaming.state.get("kept", kept)

    return run


def onnx(program):
    with tempfile.TemporaryDirectory() as folder:
        hy.onnx.save(_traced(program), path := Path(folder, "program.onnx"))
        lowered = lower(hy.onnx.load(path))
    return _on_arrays(program, lambda *arrays: interpret(lowered, arrays))


def gpu(program):
    return _on_arrays(program, hy.compile(_traced(program), device="gpu"))


def gpu_eager(program):
    def run(rows):
        hy.set_default_device("gpu")
        try:
            return eager(program)(rows)
        finally:
            hy.set_default_device(None)

    return run


CHEAP = {each.__name__: each for each in (eager, graph)}
PATHS = CHEAP | {each.__name__: each for each in (large, compiled, jit, saved, onnx, gpu, gpu_eager, state)}
_FOR_EACH_SIZE = ("large", "jit", "gpu_eager", "state")  # a new size costs them new code, so they run at one


def _spread(x):
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1 and x.numel()]


def _compare(program, results, expected):
    outputs, inputs = expected
    assert len(results) in (len(outputs), len(outputs) + len(inputs))
    names = [*program.results, *["gradient"] * (len(outputs) - len(program.results)), "input", "input"]
    coarse = any(x.is_floating_point() and x.element_size() == 2 for x in outputs)
    for name, ours, theirs in zip(names, results, (*outputs, *inputs), strict=False):
        a, b = as_array(ours), as_array(theirs)
        assert (a.dtype, a.shape) == (b.dtype, b.shape), f"{name} is {a.dtype}{a.shape}, not {b.dtype}{b.shape}"
        if not np.array_equal(a, b):
            share = 0 if name[0] in "vi" else 0.03 if coarse and name == "gradient" else 1e-4
            a, b = a.astype(float), b.astype(float)
            scale = np.abs(b[np.isfinite(b)]).max(initial=1)
            np.testing.assert_allclose(a, b, rtol=0, atol=share * scale, err_msg=f"in {name}")


def _compare_layouts(program, results, expected):
    for name, ours, theirs in zip(program.results, results, expected[0], strict=False):
        assert _spread(ours) == _spread(theirs), f"{name} has strides {ours.stride()}, not {theirs.stride()}"


def _is_fair(error, program, path, rows):
    """Whether this is a refusal that the manual describes."""
    if isinstance(error, hy.AutogradError):  # the tape saves other tensors than PyTorch's does
        return "changed in place" in str(error) or "no gradient in a graph for inference" in str(error)
    if isinstance(error, hy.ArgumentError):  # PyTorch lets a write through to parts that do not overlap
        return "cannot write" in str(error) and (".expand(" in program or ".unfold(" in program)
    if isinstance(error, hy.TraceError):  # as for `unbind` of `x[:2]`, which seemed to have a fixed size
        return "dynamic size" in str(error)
    if isinstance(error, hy.OutOfRangeError):  # PyTorch checks no index where it picks nothing
        return rows < 2
    if isinstance(error, hy.ShapeError) and re.search(r"#n\d|a slice of one element", str(error)):
        # As below, for a size from data.
        literal = re.search(r"cannot (broadcast|expand).*#n\d+=1\b|a slice of one element", str(error))
        return rows < 2 or bool(literal) or ".squeeze(" in program
    if isinstance(error, hy.ShapeError):  # a dynamic size never counts as a literal 0 or 1
        return (rows < 2 or "min(" in str(error)) and path not in ("eager", *_FOR_EACH_SIZE)
    return isinstance(error, hy.DeviceError) and "gpu" in path and ("float64" in str(error) or "32 bits" in str(error))


def check(program, path, expectations):
    """Gives "right", or "refused" if it may not run at its first size. Anything else raises."""
    run, outcome = None, "refused"
    for rows in program.rows[: 1 if path in _FOR_EACH_SIZE else None]:
        if expectations[rows] is None:
            continue
        try:
            run = run or PATHS[path](program)
            results = run(rows)
            _compare(program, results, expectations[rows])
            if path in ("eager", "large", "gpu_eager"):
                _compare_layouts(program, results, expectations[rows])
            outcome = "right"
        except Exception as error:
            if not _is_fair(error, str(program), path, rows):
                error.add_note(f"on the path {path} with n = {rows}, seed {program.seed}:\n{program}")
                raise
            if run is None:
                break
    return outcome


def survey(seeds, paths, every=1):
    """How many programs had each (path, outcome), and the failures as (seed, path, error).

    Of the paths that are not cheap, each takes one program in `every`.
    """
    counts, failures = Counter(), []
    for seed in seeds:
        program = random_program(seed)
        expectations = {rows: program.expected(rows) for rows in program.rows}
        for path in paths:
            if path in CHEAP or (seed + list(PATHS).index(path)) % every == 0:
                try:
                    counts[path, check(program, path, expectations)] += 1
                except Exception as error:
                    counts[path, "wrong"] += 1
                    failures.append((seed, path, error.with_traceback(None)))
    return counts, failures


def assert_all_right(seeds, path, share=0.9):
    counts, failures = survey(seeds, [path])
    for _, _, error in failures:
        raise error
    assert counts[path, "right"] >= len(seeds) * (0.5 if "gpu" in path else share), "too many programs were refused"
