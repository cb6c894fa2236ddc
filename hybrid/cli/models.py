"""The options that say how a model file becomes a program."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hybrid.cli.arguments import add_cpu
from hybrid.cli.terminal import progress
from hybrid.compiler.program import Program
from hybrid.model_files import load_program


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=("cpu", "gpu", "auto"), help="default: cpu, or what a .hyb was saved with")
    parser.add_argument(
        "--precision",
        help="float32, bfloat16 or int8 on the CPU; float32 or float16 on the GPU "
        "(default: float32, or what a .hyb was saved with for that device)",
    )


def add_seed(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, help="fixes the numbers that a model with random operators draws")


def add_running(parser: argparse.ArgumentParser) -> None:
    add_device(parser)
    add_seed(parser)
    add_cpu(parser)
    parser.add_argument(
        "--trust",
        action="store_true",
        help="run the machine code in a .hyb instead of compiling; only for your own files",
    )


def program_for(path: Path, options: argparse.Namespace) -> Program:
    """With the options of `add_running`."""
    if options.seed is not None:  # a server draws a key for each request
        from hybrid.core.generator import manual_seed

        manual_seed(options.seed)
    with progress(f"loading {path}"):
        return load_program(
            path,
            **{name: getattr(options, name) for name in ("device", "precision", "isa", "threads", "trust", "seed")},
        )


def signature(program: Program) -> dict[str, Any]:
    return {
        role: [
            {"name": name, "dtype": str(dtype), "shape": [n if isinstance(n, int) else str(n) for n in shape]}
            for name, dtype, shape in ports
        ]
        for role, ports in (("inputs", program.inputs), ("outputs", program.outputs))
    }


def signature_rows(program: Program) -> Iterator[tuple[str, object]]:
    yield from (("input", port) for port in program.inputs)
    yield from (("output", port) for port in program.outputs)
    yield from (("state", port) for port in program.state._ports.values())
