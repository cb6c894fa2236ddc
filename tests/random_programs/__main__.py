"""The command for long runs."""

import argparse
import os
import sys
import tempfile
import time
from collections import Counter

import torch

from tests.random_programs.paths import PATHS, survey

_BATCH = 100


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.random_programs")
    parser.add_argument("start", type=int, help="the first seed")
    parser.add_argument("stop", type=int, help="one past the last seed")
    parser.add_argument("--paths", nargs="+", choices=PATHS, default=list(PATHS))
    parser.add_argument("--every", type=int, default=100, help="paths but eager and graph take one program in so many")
    parser.add_argument("--show", action="store_true", help="print each failing program")
    options, counts, began = parser.parse_args(), Counter(), time.perf_counter()
    torch.set_num_threads(1)
    for first in range(options.start, options.stop, _BATCH):
        found, failures = survey(range(first, min(first + _BATCH, options.stop)), options.paths, options.every)
        counts += found
        for seed, path, error in failures:
            print(f"seed {seed}, {path}: {type(error).__name__}: {' '.join(str(error).split())[:240]}", flush=True)
            if options.show:
                print(*error.__notes__, "", sep="\n")
    print(f"{options.stop - options.start} programs in {time.perf_counter() - began:.0f} s")
    for path in options.paths:
        print(f"{path:>10}:", ", ".join(f"{counts[path, each]} {each}" for each in ("right", "refused", "wrong")))
    return int(any(outcome == "wrong" for _, outcome in counts))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:  # code that is used once would push out the user's own
        os.environ["HYBRID_CACHE_DIR"] = cache
        sys.exit(main())
