"""Export a model as a C library, which needs no Python: a header, an archive, its weights and an example.

examples:
  hybrid export model.onnx -o model
  hybrid export model.hyb -o pi --target linux-aarch64 --embed
  hybrid export model.onnx -o model --isa avx2 --precision int8 --size batch=1
"""

from __future__ import annotations

import argparse
from pathlib import Path

from hybrid.cli.arguments import add_fixed_sizes, count
from hybrid.cli.models import add_seed, signature, signature_rows
from hybrid.cli.terminal import progress, report
from hybrid.codegen.cpu.library.systems import SYSTEMS
from hybrid.model_files import load_program


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="an .onnx, .pt2 or .hyb file")
    parser.add_argument("-o", "--output", type=Path, metavar="FOLDER", required=True, help="made if it is missing")
    parser.add_argument("--name", help="of the files and the functions (default: the model file's stem)")
    parser.add_argument("--target", choices=SYSTEMS, help="default: this machine")
    parser.add_argument(
        "--isa",
        metavar="ISA,...",
        help="the library picks among these: avx512, avx2, sse, neon, generic (default: all but generic that fit)",
    )
    parser.add_argument("--embed", action="store_true", help="put the weights inside the library")
    parser.add_argument(
        "--precision", help="float32, bfloat16 or int8 (default: float32, or what a .hyb was saved with)"
    )
    parser.add_argument(
        "--threads", type=count, metavar="COUNT", help="the count to tune for (default: this machine's)"
    )
    add_seed(parser)
    add_fixed_sizes(parser)


def run(options: argparse.Namespace) -> None:
    from hybrid.runtime.export.variants import basic_targets, system_name  # loads LLVM, which --help does not need

    basic_targets(SYSTEMS[system_name(options.target)], options.isa)  # refuses before the long work
    with progress(f"compiling {options.model}"):
        program = load_program(
            options.model,
            device="cpu",
            threads=options.threads,
            precision=options.precision,
            sizes=dict(options.sizes),
            shapes=dict(options.shapes),
            seed=options.seed,
        )
    name = options.model.stem if options.name is None else options.name
    with progress(f"writing {options.output}"):
        done = program.export(options.output, name=name, target=options.target, isa=options.isa, embed=options.embed)
    files = {str(file): file.stat().st_size for file in done.files}
    settings = {"name": done.name, "target": done.target, "precision": program.precision}
    rows = [("file", f"{file} ({size:,} bytes)") for file, size in files.items()]
    result = {"files": files, **signature(program), **settings, "variants": done.variants}
    report(options, result, [*rows, *signature_rows(program), *settings.items(), ("code", ", ".join(done.variants))])
