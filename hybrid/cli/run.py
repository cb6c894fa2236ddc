"""Run a model once on inputs from .npy or .npz files.

examples:
  hybrid run model.hyb image.npy -o scores.npy
  hybrid run model.onnx input_ids=ids.npy attention_mask=mask.npy --json
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np

from hybrid.cli import arrays
from hybrid.cli.arguments import check_destination, check_nothing_is_lost
from hybrid.cli.models import add_running, program_for
from hybrid.cli.terminal import json_number, progress, report
from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import ArgumentError

_SHOWN_VALUES = 6
_IN_FILES: dict[str, Any] = {"bfloat16": np.float32, "string": str}  # NumPy's files lack these, but for pickles


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="a .hyb, .onnx or .pt2 file")
    arrays.add_inputs(parser)
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="an .npy file for one output, or an .npz file"
    )
    add_running(parser)


def run(options: argparse.Namespace) -> None:
    if options.output:
        check_destination(options.output, ".npy", ".npz")
        check_nothing_is_lost([options.output], options.model, options.inputs)
    program = program_for(options.model, options)
    if options.output and options.output.suffix.lower() == ".npy" and len(program.outputs) != 1:
        raise ArgumentError(
            f"{options.output}: the model has {len(program.outputs)} outputs, so they need an .npz file"
        )
    inputs = arrays.read_inputs(program, options.inputs)
    with progress("running"):
        results = program(*inputs)
    outputs = {
        port.name: x.astype(_IN_FILES.get(port.dtype.name, x.dtype), copy=False)
        for port, x in zip(program.outputs, results if isinstance(results, tuple) else [results], strict=True)
    }
    types = {name: "string" if x.dtype.kind == "U" else x.dtype.name for name, x in outputs.items()}
    entries: list[dict[str, Any]] = [{"name": n, "dtype": types[n], "shape": x.shape} for n, x in outputs.items()]
    rows = [(name, f"{types[name]}{list(x.shape)}  {_preview(x)}") for name, x in outputs.items()]
    if options.output:
        arrays.write_outputs(options.output, outputs)
        rows.append(("written to", options.output))
    elif options.json:
        entries = [{**entry, "data": _listed(x)} for entry, x in zip(entries, outputs.values(), strict=True)]
    report(options, {"outputs": entries, "file": options.output and str(options.output)}, rows)


def _preview(array: Array) -> str:
    return np.array2string(array.ravel(), sys.maxsize, 5, threshold=_SHOWN_VALUES, separator=", ")


def _listed(array: Array) -> Any:
    if array.dtype.kind == "U":
        return array.tolist()
    return np.array([json_number(each) for each in array.ravel().tolist()], object).reshape(array.shape).tolist()
