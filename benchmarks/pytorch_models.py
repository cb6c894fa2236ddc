"""The benchmark models from PyTorch: compiled directly, through ONNX, and by Inductor with freezing.

python -m benchmarks.pytorch_models [--kernels] [MODEL ...]

Each route has its own process, whose cache starts empty. Compiling counts from the loaded model, or the ONNX file,
to the first result. hybrid's programs have dynamic sizes, as the ONNX files do; Inductor gets fixed ones, at which it
is fastest. Rounds are interleaved, and each route's best median counts. Run nothing else meanwhile.
With --kernels nothing is timed, and the kernels of hybrid's two routes are compared.
"""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np

from benchmarks.engine import median_seconds
from benchmarks.races import TOLERANCE, Engine, best_times, error, running
from benchmarks.tables import header, row
from benchmarks.workloads import FOLDER, files, prepare

WORKLOADS = {"resnet50": "b1", "mobilenetv2": "b1", "minilm": "b1s128", "dinov2": "b1", "distilgpt2": "b1s64"}
ROUTES = ("direct", "onnx", "inductor")


def module(name: str) -> Any:
    """As `export_models` makes it. MiniLM's ONNX file is a published export of these weights."""
    import torch
    import transformers as hub

    from benchmarks.export_models import calibrated

    torch.manual_seed(0)
    makers = {
        "resnet50": lambda: hub.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50"),
        "mobilenetv2": lambda: calibrated(
            hub.MobileNetV2ForImageClassification(hub.MobileNetV2Config(num_labels=1000))
        ),
        "minilm": lambda: hub.AutoModel.from_pretrained(
            "sentence-transformers/all-MiniLM-L6-v2", add_pooling_layer=False
        ),
        "dinov2": lambda: hub.AutoModel.from_pretrained("facebook/dinov2-small"),
        "distilgpt2": lambda: hub.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False),
    }

    class FirstOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = makers[name]()

        def forward(self, *inputs: Any) -> Any:
            return self.model(*inputs)[0]

    return FirstOutput().eval()


def compiled(route: str, name: str, folder: Path, threads: int) -> tuple[Any, tuple[Any, ...], float]:
    """The function, its arguments, and the seconds to its first result."""
    import hybrid as hy

    file, inputs = files(folder, f"{name}.{WORKLOADS[name]}")
    arguments = tuple(np.load(inputs).values())
    if route == "onnx":
        start = time.perf_counter()
        function = hy.compile(hy.onnx.load(file), threads=threads)
    else:
        import torch

        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        model, arguments = module(name), tuple(map(torch.from_numpy, arguments))
        start = time.perf_counter()
        if route == "direct":
            axes = [{0: "batch"} if x.is_floating_point() else {0: "batch", 1: "sequence"} for x in arguments]
            function = hy.compile(model, *arguments, dynamic=axes, threads=threads)
        else:
            function = torch.compile(model, dynamic=False)
    function(*arguments)
    return function, arguments, time.perf_counter() - start


def serve(route: str, folder: Path, threads: int) -> None:
    """Answers each line of JSON on standard input with one."""
    for line in sys.stdin:
        request = json.loads(line)
        if "model" in request:
            function, arguments, reply = compiled(route, request["model"], folder, threads)
        elif "save" in request:
            reply = np.save(request["save"], np.asarray(function(*arguments)))
        elif "kernels" in request:
            reply = [step.name for step in function.kernels]
        else:
            reply = median_seconds(function, arguments, request["seconds"])
        print(json.dumps(reply), flush=True)


def started(route: str, options: argparse.Namespace, stack: ExitStack) -> Engine:
    cache = stack.enter_context(tempfile.TemporaryDirectory())
    settings = {"HYBRID_CACHE_DIR": cache, "TORCHINDUCTOR_CACHE_DIR": cache, "TORCHINDUCTOR_FREEZING": "1"}
    arguments = f"--serve={route}", f"--models={options.models}", f"--threads={options.threads}"
    return stack.enter_context(running("benchmarks.pytorch_models", *arguments, **settings))


def measure(name: str, engines: dict[str, Engine], options: argparse.Namespace) -> list[float]:
    """Prints the model's row, and gives its three ratios."""
    prepare(options.models, f"{name}.{WORKLOADS[name]}")
    compiling = {route: engine.ask(model=name) for route, engine in engines.items()}
    expected = engines["onnx"].output()
    for route, engine in engines.items():
        if not (difference := error(engine.output(), expected)) <= TOLERANCE:
            sys.exit(f"{name}: {route} differs from the ONNX route by {difference:.1e} of the largest output")
    if options.kernels:
        direct, onnx = (Counter(engine.ask(kernels=True)) for engine in engines.values())
        print(f"{name}: {direct.total()} kernels directly, {onnx.total()} through ONNX")
        print(f"  only directly: {dict(direct - onnx)}\n  only through ONNX: {dict(onnx - direct)}", flush=True)
        return []
    best = best_times({route: engine.seconds for route, engine in engines.items()}, options.rounds, 0.4)
    ratios = [best["direct"] / best["onnx"], best["inductor"] / best["direct"]]
    ratios.append(compiling["inductor"] / compiling["direct"])
    cells = [f"{1e3 * best[route]:.2f} ms, {compiling[route]:.1f} s" for route in ROUTES]
    row(f"{name} {WORKLOADS[name]}", *cells, *(f"{x:.2f}" for x in ratios))
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="MODEL", help=", ".join(WORKLOADS))
    parser.add_argument("--models", type=Path, default=FOLDER)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--kernels", action="store_true")
    parser.add_argument("--serve", choices=ROUTES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(options.serve, options.models, options.threads)
    if not options.kernels:
        print("Each route's time for a call, and for compiling.")
        header("Model", "Direct", "Through ONNX", "Inductor", "Direct / ONNX", "Inductor / direct", "Compiling")
    with ExitStack() as stack:
        engines = {route: started(route, options, stack) for route in ROUTES[: 2 if options.kernels else 3]}
        rows = [measure(name, engines, options) for name in options.names or WORKLOADS]
    if not options.kernels:
        row("Geometric mean", "", "", "", *(f"{geometric_mean(x):.2f}" for x in zip(*rows, strict=True)))


if __name__ == "__main__":
    main()
