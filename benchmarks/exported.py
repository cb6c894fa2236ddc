"""Exported C libraries, beside our Python program and a C program on ONNX Runtime's C API. It needs Linux and `cc`.

python -m benchmarks.exported --headers FOLDER [WORKLOAD ...]

FOLDER has `onnxruntime_c_api.h`, as conda-forge's `onnxruntime-cpp` does; the library is the one in the Python package.
The models are exported with the defaults, once, and kept beside the ONNX files. Rounds are interleaved, and each
program's best counts. Files are read from the page cache. Run nothing else meanwhile.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import hybrid as hy
from benchmarks.races import TOLERANCE, cpu_engine
from benchmarks.tables import duration, header, row
from benchmarks.workloads import FOLDER, files, prepare
from hybrid.compiler.program import parts_of

WORKLOADS = ["resnet50.b1", "mobilenetv2.b1", "minilm.b1s128", "dinov2.b1", "distilgpt2.b1s64", "mlp.b1", "policy.b1"]
_SOURCES = Path(__file__).with_name("exported_c")
_SETTLE_SECONDS = 0.05


class Running:
    """One of the C programs, from its first result on."""

    def __init__(self, process: subprocess.Popen[str], start: float) -> None:
        self._process, self.workspace = process, int(process.stdout.readline())
        self.first_result = time.perf_counter() - start
        self.peak = int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024

    def median(self, seconds: float) -> float:
        print(seconds, file=self._process.stdin, flush=True)
        return float(self._process.stdout.readline())


@contextmanager
def running(command: Sequence[object], folder: Path) -> Iterator[Running]:
    start, pipes = time.perf_counter(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(list(map(str, command)), cwd=folder, text=True, **pipes) as process:
        yield Running(process, start)


def built(workload: str, options: argparse.Namespace) -> tuple[Path, list[list[object]]]:
    """The folder, and the commands of our program and of the peer's."""
    prepare(options.models, workload)
    model, inputs = files(options.models, workload)
    folder = (options.exports or options.models) / f"{model.stem}.exported"
    if not (folder / "onnxruntime").exists():
        program = hy.compile(hy.onnx.load(model), threads=options.threads)
        program.export(folder, name="model")
        (folder / "packed_bytes").write_text(
            str(sum(each.nbytes for each in parts_of(program)[1].runner.linked.blocks))
        )
        (folder / "inputs").write_text(" ".join(port.name for port in program.inputs))
        (peer,) = Path(find_spec("onnxruntime").origin).parent.glob("capi/libonnxruntime.so.*")
        (folder / "libonnxruntime.so.1").symlink_to(peer)
        links = {
            "hybrid": ["-I.", "libmodel.a", "-lm", "-lpthread"],
            "onnxruntime": [f"-I{options.headers.resolve()}", "libonnxruntime.so.1", "-Wl,-rpath,$ORIGIN"],
        }
        for name, flags in links.items():
            subprocess.run(["cc", "-O2", _SOURCES / f"{name}.c", *flags, "-o", name], cwd=folder, check=True)
    arrays, words = np.load(inputs), [options.threads]
    for number, name in enumerate((folder / "inputs").read_text().split()):
        (x := arrays[name]).tofile(folder / f"input{number}")
        words += [name, {"float32": 1, "int64": 7}[x.dtype.name], f"input{number}", x.ndim, *x.shape]
    return folder, [["./hybrid", "model.weights", *words], ["./onnxruntime", model.resolve(), *words]]


def megabytes(count: float) -> str:
    return f"{count / 1e6:.1f} MB"


def starting(options: argparse.Namespace) -> None:
    sizes = "Archive", "Weights file", "Weights in use", "Workspace", "Output", "Peak memory", "ONNX Runtime's"
    header("Workload", "To the first result", "ONNX Runtime", "Ratio", *sizes)
    for workload in options.workloads:
        folder, commands = built(workload, options)
        runs, results = [[], []], [None, None]
        for _ in range(options.rounds):
            for side, command in enumerate(commands):
                with running(command, folder) as program:
                    runs[side].append(program)
                results[side] = np.fromfile(folder / "result", np.float32)
        if not np.abs(results[0] - results[1]).max() < TOLERANCE * np.abs(results[1]).max():
            sys.exit(f"{workload}: the output differs from ONNX Runtime's")
        ours, theirs = (min(each.first_result for each in side) for side in runs)
        stored = [(folder / name).stat().st_size for name in ("libmodel.a", "model.weights")]
        used = int((folder / "packed_bytes").read_text()), runs[0][0].workspace, results[0].nbytes
        peaks = [max(each.peak for each in side) for side in runs]
        times = duration(ours), duration(theirs), f"{theirs / ours:.1f}x"
        row(workload.replace(".", " "), *times, *map(megabytes, (*stored, *used, *peaks)))


def calling(options: argparse.Namespace) -> None:
    header("Workload", "A call from C", "From Python", "C / Python", "ONNX Runtime from C")
    for workload in options.workloads:
        folder, (our_command, their_command) = built(workload, options)
        with (
            running(our_command, folder) as ours,
            running(their_command, folder) as theirs,
            cpu_engine("hybrid", options.threads) as python,
        ):
            python.load(options.models, workload)
            timers, times = [ours.median, lambda seconds: python.ask(seconds=seconds), theirs.median], [np.inf] * 3
            for _ in range(options.rounds):
                for number, timer in enumerate(timers):
                    time.sleep(_SETTLE_SECONDS)
                    times[number] = min(times[number], timer(options.seconds))
        row(workload.replace(".", " "), *map(duration, times[:2]), f"{times[0] / times[1]:.3f}", duration(times[2]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS)
    parser.add_argument("--headers", type=Path, required=True)
    parser.add_argument("--models", type=Path, default=FOLDER)
    parser.add_argument("--exports", type=Path, help="where to keep the libraries, if not with the models")
    parser.add_argument("--only", choices=("building", "starting", "calling"))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=0.3, help="of each round of calls")
    options = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    for workload in options.workloads:
        built(workload, options)
    for section in (starting, calling):
        if options.only in (None, section.__name__):
            section(options)


if __name__ == "__main__":
    main()
