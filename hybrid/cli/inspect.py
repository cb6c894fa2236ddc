"""Show what the compiler made of a model, why it did not fuse more, and where the time goes.

Without input files, floats are random, integers and booleans are 1, and dynamic dimensions are 1 unless
--size sets them. A model that cannot be compiled still gets its operator counts. Of a GGUF file it shows the
settings, tokenizer, tensor types, metadata and chat template.

examples:
  hybrid inspect model.onnx --size batch=8
  hybrid inspect model.onnx inputs.npz --html report.html
  hybrid inspect model.hyb --show fusion --show profile --trace trace.json
  hybrid inspect model.onnx --show asm --kernel 3
  hybrid inspect model.onnx --precision int8 --against precision=float32
  hybrid inspect model.gguf --show tensors
"""

from __future__ import annotations

import argparse
import dataclasses
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import hybrid
from hybrid.cli import arrays
from hybrid.cli.arguments import check_destination, check_nothing_is_lost
from hybrid.cli.models import add_running, program_for
from hybrid.cli.terminal import json_number, progress
from hybrid.compiler.program import Program, parts_of
from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import ArgumentError, Error, FormatError
from hybrid.ir.base.text import Table, printable
from hybrid.ir.graph.nodes import Graph
from hybrid.ir.graph.ports import bind_dims
from hybrid.model_files import load_program
from hybrid.runtime.base.files import replacing

_LANGUAGES = ("llvm", "asm", "wgsl")
_VIEWS = ("summary", "graph", "plan", "kernels", "fusion", "memory", *_LANGUAGES, "profile", "compare")
_SETTINGS = ("device", "isa", "precision")
_EXPORTS = {".dot": Graph.to_dot, ".svg": Graph.to_svg, ".json": Graph.to_json}


class _Section(NamedTuple):
    name: str
    text: object
    data: Any  # for --json


def _setting(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if name not in _SETTINGS or not value:
        raise argparse.ArgumentTypeError(f"expected device=, isa= or precision= and a value, got {text!r}")
    return name, value


def _export_path(text: str) -> Path:
    if Path(text).suffix not in _EXPORTS:
        raise argparse.ArgumentTypeError(f"expected a name that ends in {', '.join(_EXPORTS)}, got {text!r}")
    return Path(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, help="a .hyb, .onnx, .pt2 or .gguf file")
    arrays.add_optional_inputs(parser)
    add(
        "--show",
        action="append",
        default=[],
        choices=(*_VIEWS, "tensors"),
        metavar="VIEW",
        help=f"one of {', '.join(_VIEWS)}; tensors for a GGUF file; may be repeated (default: summary)",
    )
    add("--after", metavar="PASS", help="show or export the graph after this pass, and not as traced")
    add("--kernel", type=int, metavar="NUMBER", help="show one kernel, or its code, and not all")
    add("--value", action="append", default=[], metavar="NAME", help="print an intermediate value; may be repeated")
    add(
        "--against",
        type=_setting,
        action="append",
        default=[],
        metavar="SETTING=VALUE",
        help="compare with another device, isa or precision, and not with the interpreter; may be repeated",
    )
    add("--tolerance", type=float, help="the relative error at which a kernel diverges (default: by precision)")
    add("--html", type=Path, metavar="FILE", help="write the report, one file that works offline")
    add("--trace", type=Path, metavar="FILE", help="write the profile as a trace for Perfetto")
    add("--export", type=_export_path, metavar="FILE", help="write the graph as .dot, .svg or .json")
    add_running(parser)


def run(options: argparse.Namespace) -> int:
    """Gives 1 if the model cannot be compiled, or if a comparison finds a fault."""
    if options.model.suffix.lower() == ".gguf":
        return _show_gguf(options)
    if "tensors" in options.show:
        raise ArgumentError("--show tensors applies only to a GGUF file")
    views = _views(options)
    try:
        program = program_for(options.model, options)
    except (ArgumentError, FormatError):
        raise
    except Error as error:
        return _show_refusal(options, error)
    inputs = arrays.given_or_made_up(program, options)
    with progress(f"inspecting {options.model}"):
        sections = list(_sections(program, inputs, views, options))
    if options.json:
        print(json.dumps({section.name: section.data for section in sections}, allow_nan=False))
    else:
        print("\n\n".join(str(section.text) for section in sections))
    return int(any(section.name == "compare" and section.data["first"] for section in sections))


def _show_gguf(options: argparse.Namespace) -> int:
    from hybrid.cli.gguf_summary import show_gguf

    add_arguments(plain := argparse.ArgumentParser())
    given = {name for name, value in vars(plain.parse_args(["model"])).items() if value != getattr(options, name)}
    if given - {"model", "show"} or set(options.show) - {"summary", "tensors"}:
        raise ArgumentError("a GGUF file takes only --show tensors and --json")
    show_gguf(options)
    return 0


def _views(options: argparse.Namespace) -> list[str]:
    """An option that belongs to a view asks for it."""
    files = [path for path in (options.html, options.trace, options.export) if path]
    for path in files:
        check_destination(path)
    check_nothing_is_lost(files, options.model, options.inputs)
    views = list(options.show)
    if options.after is not None and not options.export:
        views.append("graph")
    if options.kernel is not None and set(views).isdisjoint(_LANGUAGES):
        views.append("kernels")
    if options.against or options.tolerance is not None:
        views.append("compare")
    return list(dict.fromkeys(views)) or ([] if files or options.value else ["summary"])


def _sections(
    program: Program, inputs: Sequence[Array], views: Sequence[str], options: argparse.Namespace
) -> Iterator[_Section]:
    inspect, graph = hybrid.inspect, parts_of(program)[0]
    sizes = bind_dims(program.inputs, graph.conditions, [x.shape for x in inputs])
    if options.after is not None:
        graphs = inspect.passes(program)
        if options.after not in graphs:
            raise ArgumentError(f"--after: expected one of {', '.join(graphs)}, got {options.after!r}")
        graph = graphs[options.after]
    profile = program.profile(*inputs) if options.trace or "profile" in views else None
    listings = {
        "plan": lambda: inspect.plan(program),
        "kernels": lambda: inspect.kernels(program, options.kernel),
        "fusion": lambda: inspect.why_not_fused(program),
        "memory": lambda: inspect.memory_plan(program, sizes),
    }
    for view in views:
        if view == "summary":
            yield _Section(view, summary := inspect.summary(program, sizes), dataclasses.asdict(summary))
        elif view == "graph":
            yield _Section(view, graph, json.loads(graph.to_json()))
        elif view == "profile" and profile:
            yield _Section(view, profile, {"roofline": profile.roofline._asdict(), "kernels": profile.rows()})
        elif view == "compare":
            yield _comparison(program, inputs, options)
        else:
            text = listings[view]() if view in listings else program.source(view, options.kernel)
            yield _Section(view, text, text)
    if options.value:
        yield _values(inspect.values(program, options.value, *inputs))
    if options.html:
        inspect.report(program, options.html, *inputs, title=options.model.name)
    if options.trace and profile:
        profile.save_trace(options.trace)
    if options.export:
        with replacing(options.export) as stream:
            stream.write(_EXPORTS[options.export.suffix](graph).encode())
    for name in ("html", "trace", "export"):
        if path := getattr(options, name):
            yield _Section(name, f"wrote {printable(path)}", str(path))


def _comparison(program: Program, inputs: Sequence[Array], options: argparse.Namespace) -> _Section:
    reference = None
    if options.against:  # from the file, since an int8 program holds rounded weights
        reference = load_program(options.model, **{"device": "cpu", "precision": "float32", **dict(options.against)})
    result = hybrid.inspect.compare(program, *inputs, reference=reference, tolerance=options.tolerance)
    checks = [
        {**each._asdict(), "kernel": each.kernel.name, "error": json_number(each.error)} for each in result.checks
    ]
    first = None if result.first is None else checks[result.checks.index(result.first)]
    return _Section("compare", result, {"tolerance": result.tolerance, "first": first, "checks": checks})


def _values(found: dict[str, Array]) -> _Section:
    texts, data = [], {}
    for name, value in found.items():
        dtype = "string" if value.dtype == object else str(value.dtype)
        shown = repr(value.item()) if dtype == "string" and not value.ndim else value  # with control characters escaped
        texts.append(f"{printable(name)}: {dtype}{list(value.shape)}\n{shown}")
        elements = [each if dtype == "string" else json_number(each) for each in value.reshape(-1).tolist()]
        data[name] = {"dtype": dtype, "shape": value.shape, "data": elements}
    return _Section("values", "\n\n".join(texts), data)


def _show_refusal(options: argparse.Namespace, error: Error) -> int:
    from hybrid.inspect.refused import census_of  # not at the top, where every command would wait for it

    census = census_of(options.model)
    if options.json:
        print(json.dumps({"error": str(error), "type": type(error).__name__, **census._asdict()}))
        return 1
    for heading, counts in (("operator", census.operators), ("unsupported", census.unsupported)):
        if counts:
            print(Table((">nodes", heading), ((count, name) for name, count in counts.items())), end="\n\n")
    raise error
