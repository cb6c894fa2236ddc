"""Text generation beside llama.cpp, on the same GGUF files and threads.

    benchmarks/build_llama_cpp llama && export PATH=$PWD/llama/bin:$PATH
    python benchmarks/export_gguf.py files
    python -m benchmarks.text files/*.Q*.gguf

Each engine runs in a process of its own, in interleaved rounds, and keeps its best. llama.cpp gets the better of its
two attention kernels. Its start is measured with its defaults, and at its quickest: a small context, no warm-up.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.tables import header, row

CASES = {"prompt": (0, 512, 0), "decoding": (0, 0, 64), "after 2,048": (2048, 0, 32)}  # past, prompt and new tokens
PROMPT = "Once upon a time"


def our_rates(path, threads, isa):
    import numpy as np

    import hybrid as hy

    model, rates = hy.text.load(path, threads=threads, isa=isa), {}
    ids = np.random.default_rng(0).integers(0, model.config.vocabulary, 2048).tolist()
    model.sequence().feed(ids[:8])
    for name, (past, prompt, new) in CASES.items():
        sequence = model.sequence()
        if past:
            sequence.feed(ids[:past])
        start = time.perf_counter()
        for part in [ids[:prompt]] if prompt else [[each] for each in ids[:new]]:
            sequence.feed(part)
        rates[name] = (prompt + new) / (time.perf_counter() - start)
    return rates


def their_rate(path, threads, case, attention):
    past, prompt, new = CASES[case]
    options = ["-m", path, "-t", threads, "-fa", attention, "-d", past, "-p", prompt, "-n", new, "-r", 1, "-o", "json"]
    (result,) = json.loads(subprocess.run(["llama-bench", *map(str, options)], capture_output=True, check=True).stdout)
    return result["avg_ts"]


def start_of(command, environment=None):
    """Seconds until the process prints more than its prompt, and its peak memory in MB."""
    start = time.perf_counter()
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, command)), env=environment, **pipes) as process:
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0, command
    return seconds, usage.ru_maxrss / 1000


def compare_starts(path, options):
    common = ["--threads", options.threads]
    ours = [sys.executable, "-m", "hybrid", "generate", path, PROMPT, "--max-tokens", 1, "--temperature", 0, *common]
    usual = [
        "llama-completion",
        "-m",
        path,
        "-p",
        PROMPT,
        "-n",
        1,
        "--temp",
        0,
        "-no-cnv",
        "--no-display-prompt",
        *common,
    ]
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"HYBRID_CACHE_DIR": cache}
        cold, _ = start_of(ours, environment)
        commands = ours, usual, [*usual, "-c", 512, "--no-warmup"]
        rounds = [[start_of(each, environment) for each in commands] for _ in range(options.rounds + 2)]
    seconds, memory = zip(*map(min, zip(*rounds, strict=True)), strict=True)
    cells = " / ".join(f"{x:.2f}" for x in seconds), f"{cold:.1f}", " / ".join(f"{x:.0f}" for x in memory)
    row(path.stem, *cells)


def compare_rates(path, options):
    ours, theirs = dict.fromkeys(CASES, 0.0), {(case, attention): 0.0 for case in CASES for attention in (0, 1)}
    command = [sys.executable, "-m", "benchmarks.text", path, "--alone", "--threads", str(options.threads)]
    for number in range(options.rounds):
        rates = json.loads(subprocess.check_output(command + (["--isa", options.isa] if options.isa else [])))
        ours = {case: max(ours[case], rates[case]) for case in CASES}
        for case, attention in theirs:
            if not number or theirs[case, attention] > 0.8 * theirs[case, 1 - attention]:
                rate = their_rate(path, options.threads, case, attention)
                theirs[case, attention] = max(theirs[case, attention], rate)
    best = {case: max(theirs[case, 0], theirs[case, 1]) for case in CASES}
    cells = [f"{ours[case]:.1f} / {best[case]:.1f} = {ours[case] / best[case]:.2f}" for case in CASES]
    row(path.stem, *cells, f"{path.stat().st_size * ours['decoding'] / 1e9:.1f} GB/s")
    return [ours[case] / best[case] for case in CASES]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--isa", help="ours; build llama.cpp for the same")
    parser.add_argument("--starts", action="store_true", help="measure start-up and memory instead")
    parser.add_argument("--alone", action="store_true", help="print our rates for one file, once")
    options = parser.parse_args()
    if options.alone:
        print(json.dumps(our_rates(options.files[0], options.threads, options.isa)))
    elif options.starts:
        header("File", "Seconds: ours / llama.cpp / at its quickest", "Empty cache", "Peak MB")
        for path in options.files:
            compare_starts(path, options)
    else:
        header("File", *CASES, "Weights read")
        ratios = [compare_rates(path, options) for path in options.files]
        means = (f"{statistics.geometric_mean(column):.2f}" for column in zip(*ratios, strict=True))
        row("Geometric mean", *means, "")


if __name__ == "__main__":
    main()
