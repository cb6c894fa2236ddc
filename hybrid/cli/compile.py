"""Compile a model into a .hyb file, which loads without ONNX, PyTorch or the model's Python code.

examples:
  hybrid compile model.onnx -o model.hyb
  hybrid compile exported.pt2
  hybrid compile model.onnx --targets avx512,avx2,neon --size batch=1
"""

from __future__ import annotations

import argparse
from pathlib import Path

from hybrid.cli.arguments import add_fixed_sizes, check_destination, check_nothing_is_lost
from hybrid.cli.models import add_device, add_seed, signature, signature_rows
from hybrid.cli.terminal import progress, report
from hybrid.model_files import load_program


def _targets(text: str) -> list[str]:
    return [] if text == "none" else text.split(",")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="an .onnx or .pt2 file, or a .hyb file to copy with new machine code")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: the model's path, ending in .hyb")
    add_device(parser)
    add_seed(parser)
    parser.add_argument(
        "--targets",
        type=_targets,
        metavar="ISA,...",
        help="store machine code for some of avx512, avx2, sse, neon and generic, or none (default: this CPU's best)",
    )
    add_fixed_sizes(parser)


def run(options: argparse.Namespace) -> None:
    output: Path = options.output or options.model.parent / f"{options.model.stem}.hyb"
    check_destination(output, ".hyb")
    check_nothing_is_lost([output], options.model)
    with progress(f"compiling {options.model}"):
        program = load_program(
            options.model,
            device=options.device,
            precision=options.precision,
            sizes=dict(options.sizes),
            shapes=dict(options.shapes),
            seed=options.seed,
        )
    targets = options.targets
    if targets is None:
        targets = [program.isa] if program.isa else []
    with progress(f"writing {output}"):
        program.save(output, targets=targets)
    size = output.stat().st_size
    settings = {"device": program.device, "precision": program.precision, "kernels": len(program.kernels)}
    rows = [("file", f"{output} ({size / 1e6:.1f} MB)"), *signature_rows(program), *settings.items()]
    result = {"file": str(output), "bytes": size, **signature(program), **settings, "targets": targets}
    report(options, result, [*rows, ("machine code", ", ".join(targets) or "none")])
