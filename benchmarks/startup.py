"""From the start of a process to its first result, for each way in, beside ONNX Runtime.

python -m benchmarks.inference startup [--only NAME]

Each process imports NumPy and reads its inputs first. Rounds are interleaved, and the best of each way counts.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.workloads import files, prepare

_SCRIPT = """
import sys, time, numpy as np
onnx, hyb, inputs, threads = sys.argv[1], sys.argv[2], dict(np.load(sys.argv[3])), int(sys.argv[4])
{}
print(time.time())
np.save(sys.argv[5], result)
if sys.platform == "linux":
    print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
_SESSION = """
options = ort.SessionOptions()
options.intra_op_num_threads = threads
result = ort.InferenceSession(onnx, options, providers=["CPUExecutionProvider"]).run(None, inputs)[0]
"""
_SAVED = "import hybrid as hy; result = hy.Program.load(hyb, threads=threads, trust={})(**inputs)"
PEER, EMPTY = "ONNX Runtime", "Trusted, empty cache"
WAYS = {
    PEER: f"import onnxruntime as ort{_SESSION}",
    ".onnx": "import hybrid as hy; result = hy.compile(hy.onnx.load(onnx), threads=threads)(**inputs)",
    "Session": f"from hybrid import onnxruntime as ort{_SESSION}",
    ".hyb": _SAVED.format(False),
    "Trusted .hyb": _SAVED.format(True),
    EMPTY: _SAVED.format(True),
}


class Start(NamedTuple):
    seconds: float
    peak_bytes: int
    result: np.ndarray


def starts(workload: str, options: argparse.Namespace) -> tuple[Start, dict[str, Start]]:
    """The first start from .onnx, with an empty cache, and then the best of each way."""
    prepare(options.models, workload)
    model, inputs = files(options.models, workload)
    with tempfile.TemporaryDirectory() as scratch:
        saved, output, unused = (Path(scratch, name) for name in ("model.hyb", "result.npy", "unused"))
        environment = {**os.environ, "ORT_DISABLE_TELEMETRY": "1", "HYBRID_CACHE_DIR": str(Path(scratch, "cache"))}

        def start(way: str) -> Start:
            command = [sys.executable, "-c", _SCRIPT.format(WAYS[way]), model, saved, inputs, options.threads, output]
            empty = {"HYBRID_CACHE_DIR": str(unused)} if way == EMPTY else {}
            shutil.rmtree(unused, ignore_errors=True)
            began = time.time()
            end, *kilobytes = subprocess.check_output(list(map(str, command)), env=environment | empty).split()
            return Start(float(end) - began, 1024 * sum(map(int, kilobytes)), np.load(output))

        cold = start(".onnx")
        subprocess.run(
            [sys.executable, "-m", "hybrid", "compile", model, "-o", saved],
            env=environment,
            check=True,
            stdout=subprocess.PIPE,
        )
        for way in ("Session", ".hyb", "Trusted .hyb"):
            start(way)
        rounds = [{way: start(way) for way in WAYS} for _ in range(options.rounds)]
    return cold, {way: min((each[way] for each in rounds), key=lambda each: each.seconds) for way in WAYS}
