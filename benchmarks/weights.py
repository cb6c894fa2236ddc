"""The memory that weights take, beside the size that they have in their narrow type.

python -m benchmarks.weights [narrow | peak ...] [--models DIR] [--workload distilbert.b1s128]

Each figure comes from a process of its own. It needs Linux with glibc.
"""

from __future__ import annotations

import argparse
import ctypes
import gc
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.engine import median_seconds
from benchmarks.tables import header, row
from benchmarks.workloads import FOLDER, files, prepare

PEAK = ["resnet50.b1", "mobilenetv2.b1", "minilm.b1s128", "dinov2.b1", "distilgpt2.b1s64"]
FORMS = ["float16", "int8", "int8-dynamic", "int4"]
_BLOCK = 32


def narrowed(source: Path, form: str) -> Path:
    """The model in a narrow form. ONNX Runtime's tools make "float16" and "int8-dynamic"."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.float16 import convert_float_to_float16

    path = source.with_suffix(f".{form}-weights.onnx")
    if not path.exists():
        model = onnx.load(source)
        del model.graph.value_info[:]
        if form == "float16":
            onnx.save(convert_float_to_float16(model, keep_io_types=True), path)
        elif form == "int8-dynamic":
            quantize_dynamic(model, path, op_types_to_quantize=["MatMul", "Gemm", "Gather"])
        else:
            onnx.save(_dequantising(onnx.version_converter.convert_version(model, 21), form == "int4"), path)
    return path


def _dequantising(model: Any, blocked: bool) -> Any:
    """Each large weight becomes a DequantizeLinear: of int8 for each output, or of int4 in blocks of the depth."""
    import ml_dtypes
    from onnx import helper, numpy_helper

    products = {node.input[1] for node in model.graph.node if node.op_type == "MatMul"}
    for tensor in list(model.graph.initializer):
        weight, name = numpy_helper.to_array(tensor), tensor.name
        if weight.dtype != np.float32 or weight.ndim < 2 or weight.size < 1 << 14:
            continue
        depth = 0 if name in products else 1
        if blocked and weight.shape[depth] % _BLOCK == 0:
            blocks = weight.reshape(*weight.shape[:depth], -1, _BLOCK, *weight.shape[depth + 1 :])
            scale = np.abs(blocks).max(depth + 1) / 7 + np.float32(1e-12)
            codes = np.rint(weight / scale.repeat(_BLOCK, depth)).astype(np.int8).astype(ml_dtypes.int4)
            options = {"axis": depth, "block_size": _BLOCK}
        else:
            others = tuple(axis for axis in range(weight.ndim) if axis != 1 - depth)
            scale = np.abs(weight).max(others, keepdims=True) / 127 + np.float32(1e-12)
            codes, scale, options = np.rint(weight / scale).astype(np.int8), scale.ravel(), {"axis": 1 - depth}
        tensor.CopyFrom(numpy_helper.from_array(codes, f"{name}.codes"))
        model.graph.initializer.append(numpy_helper.from_array(scale, f"{name}.scale"))
        model.graph.node.insert(
            0, helper.make_node("DequantizeLinear", [tensor.name, f"{name}.scale"], [name], **options)
        )
    model.ir_version = 10
    return model


def int8_size(source: Path) -> int:
    """Of the file, if each matrix that it multiplies by had one byte for each element and a scale for each column."""
    import onnx

    graph = onnx.load(source).graph
    products = {node.input[1] for node in graph.node if node.op_type in ("MatMul", "Gemm")}
    shapes = [tensor.dims for tensor in graph.initializer if tensor.name in products]
    return source.stat().st_size - sum((3 * depth - 4) * columns for depth, columns in shapes)


def _status(field: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


def _resident() -> int:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return _status("RssAnon")


def measure(engine: str, model: str, inputs: str, precision: str = "float32", saved: str = "") -> dict[str, float]:
    """`held` is what the process gets back when the program is dropped."""
    arrays = dict(np.load(inputs))
    if engine == "onnxruntime":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 2
        onnxruntime.InferenceSession(model, options).run(None, arrays)
        return {"peak": _status("VmHWM")}
    import hybrid as hy

    if model.endswith(".hyb"):
        program = hy.Program.load(model, threads=2, trust=True)
    else:
        program = hy.compile(hy.onnx.load(model), threads=2, precision=precision)
    program(**arrays)
    figures = {"peak": _status("VmHWM"), "held": _resident()}
    figures["seconds"] = median_seconds(program, tuple(arrays[port.name] for port in program.inputs), 1)
    if saved:
        program.save(saved)
    del program
    return figures | {"held": figures["held"] - _resident()}


def _measured(*arguments: object) -> dict[str, float]:
    script = "import json, sys, benchmarks.weights as w; print(json.dumps(w.measure(*sys.argv[1:])))"
    return json.loads(subprocess.check_output([sys.executable, "-c", script, *map(str, arguments)]))


def narrow(options: argparse.Namespace) -> None:
    prepare(options.models, options.workload)
    source, inputs = files(options.models, options.workload)
    cases = [
        ("float32", source, "float32", source.stat().st_size),
        ('precision="int8"', source, "int8", int8_size(source)),
    ]
    cases += [(form, path := narrowed(source, form), "float32", path.stat().st_size) for form in FORMS]
    header("Weights", "Packed", "In memory", "`.hyb`", "Loaded from it", "A call")
    for name, path, precision, packed in cases:
        with tempfile.TemporaryDirectory() as folder:
            first = _measured("hybrid", path, inputs, precision, saved := Path(folder, "model.hyb"))
            sizes = first["held"], saved.stat().st_size, _measured("hybrid", saved, inputs)["held"]
        ratios = (f"{size / 1e6:.0f} MB, {size / packed:.2f}×" for size in sizes)  # noqa: RUF001
        row(name, f"{packed / 1e6:.0f} MB", *ratios, f"{first['seconds'] * 1e3:.3g} ms")


def peak(options: argparse.Namespace) -> None:
    """From the start of the process to the first result."""
    header("Workload", "Peak memory", "ONNX Runtime's", "Difference")
    for workload in PEAK:
        prepare(options.models, workload)
        ours, theirs = (_measured(x, *files(options.models, workload))["peak"] / 1e6 for x in ("hybrid", "onnxruntime"))
        row(workload.replace(".", " "), f"{ours:.0f} MB", f"{theirs:.0f} MB", f"{ours - theirs:+.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", default=["narrow", "peak"])
    parser.add_argument("--models", type=Path, default=FOLDER)
    parser.add_argument("--workload", default="distilbert.b1s128", help="for the section narrow")
    options = parser.parse_args()
    for section in options.sections:
        {"narrow": narrow, "peak": peak}[section](options)


if __name__ == "__main__":
    main()
