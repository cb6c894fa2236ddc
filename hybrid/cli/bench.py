"""Measure a model's latency percentiles and throughput.

Calls follow one another, after a warm-up. Without input files, floats are random, integers are 1,
booleans are true, and dynamic dimensions are 1 unless --size sets them. A model with state
starts again from its initial state whenever an index runs out of range, as when its cache is full.

examples:
  hybrid bench model.hyb --size batch=8
  hybrid bench model.onnx inputs.npz --threads 4 --seconds 10 --json
"""

from __future__ import annotations

import argparse
import array
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hybrid.cli import arrays
from hybrid.cli.models import add_running, program_for
from hybrid.cli.terminal import progress, report
from hybrid.compiler.program import Program
from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import OutOfRangeError

_MAX_SECONDS, _MAX_CALLS, _MIN_CALLS = 3600, 10_000_000, 3
_WARM_UP_SHARE = 0.1


def _seconds(text: str) -> float:
    if not (text.replace(".", "", 1).isdecimal() and 0 < float(text) <= _MAX_SECONDS):
        raise argparse.ArgumentTypeError(f"expected a number above 0 and up to {_MAX_SECONDS}, got {text!r}")
    return float(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="a .hyb, .onnx or .pt2 file")
    arrays.add_optional_inputs(parser)
    parser.add_argument("--seconds", type=_seconds, default=3.0, help="how long to measure (default: 3)")
    add_running(parser)


def run(options: argparse.Namespace) -> None:
    program = program_for(options.model, options)
    inputs = arrays.given_or_made_up(program, options)
    with progress(f"measuring for {options.seconds:g} s"):
        _timed(program, inputs, options.seconds * _WARM_UP_SHARE)
        times = _timed(program, inputs, options.seconds) * 1e3
    latency = {"min": times.min(), **{f"p{n}": np.percentile(times, n) for n in (50, 90, 99)}, "max": times.max()}
    rate = 1e3 / times.mean()
    shapes = {port.name: list(x.shape) for port, x in zip(program.inputs, inputs, strict=True)}
    settings = {
        name: getattr(program, name) for name in ("device", "precision", "isa", "threads") if hasattr(program, name)
    }
    rows = [
        *(("input", f"{name}: {shape}") for name, shape in shapes.items()),
        *settings.items(),
        ("latency", "  ".join(f"{name} {value:.4g} ms" for name, value in latency.items())),
        ("throughput", f"{rate:,.1f} calls/s, over {len(times):,} calls"),
    ]
    result = {"inputs": shapes, **settings, "calls": len(times), "latency_ms": latency, "calls_per_second": rate}
    report(options, result, rows)


def _timed(program: Program, inputs: Sequence[Array], seconds: float) -> Array:
    """Each call's seconds."""
    times, start = array.array("d"), time.perf_counter()
    now = start
    while len(times) < _MIN_CALLS or (now - start < seconds and len(times) < _MAX_CALLS):
        before = now
        try:
            program(*inputs)
        except OutOfRangeError:
            if not program.state:
                raise
            program.reset()
            before = time.perf_counter()
            program(*inputs)
        times.append((now := time.perf_counter()) - before)
    return np.asarray(times)
