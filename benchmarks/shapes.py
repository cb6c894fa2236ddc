"""What changing sizes cost: the first call at a new shape, a write into a long cache, and a loop's memory."""

from __future__ import annotations

import argparse
import random
import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import hybrid as hy
from benchmarks.tables import duration, header, row
from benchmarks.workloads import FOLDER, files, prepare

_REPEATS = 3


def seconds(function: Callable[..., Any], *inputs: Any) -> float:
    start = time.perf_counter()
    function(*inputs)
    return time.perf_counter() - start


def new_shapes(options: argparse.Namespace) -> None:
    """Each length is new to its program, and is then repeated. Rising lengths also need ever more memory."""
    prepare(options.models, "minilm.b1s128")
    model, inputs = files(options.models, "minilm.b1s128")
    graph, tokens = hy.onnx.load(model), dict(np.load(inputs))
    lstm, sequence = hy.nn.LSTM(32, 32), np.random.default_rng(0).standard_normal((1100, 1, 32), np.float32)
    cases: dict[str, tuple[Callable[[], hy.Program], Callable[[int], Sequence[Any]], range]] = {
        "minilm, 10 to 30 tokens": (
            lambda: hy.compile(graph, threads=options.threads),
            lambda length: [tokens[port.name][:, :length].copy() for port in graph.inputs],
            range(10, 31),
        ),
        "LSTM(32, 32), about 1,000 steps": (
            lambda: hy.compile(lambda x: lstm(x)[0], sequence[:5], dynamic=[{0: "time"}], threads=options.threads),
            lambda length: [sequence[:length]],
            range(950, 1050, 2),
        ),
    }
    header("Workload", "Lengths", "First call", "Repeat", "Median ratio", "Ratio of the sums")
    for name, (build, inputs_of, lengths) in cases.items():
        for order, chosen in (("rising", lengths), ("shuffled", random.Random(0).sample(lengths, len(lengths)))):
            rounds = [_first_and_repeat(build(), inputs_of, min(lengths) - 1, chosen) for _ in range(options.rounds)]
            first, repeat = np.min(rounds, axis=0).T
            times = (duration(float(np.median(each))) for each in (first, repeat))
            row(name, order, *times, f"{np.median(first / repeat):.2f}", f"{first.sum() / repeat.sum():.2f}")


def _first_and_repeat(
    program: hy.Program, inputs_of: Callable[[int], Sequence[Any]], warming: int, lengths: Iterable[int]
) -> list[tuple[float, float]]:
    for _ in range(_REPEATS):
        program(*inputs_of(warming))
    timed = ([seconds(program, *inputs) for _ in range(1 + _REPEATS)] for inputs in map(inputs_of, lengths))
    return [(first, statistics.median(repeats)) for first, *repeats in timed]


def cache(options: argparse.Namespace) -> None:
    """`cache[:, at] = key` under `jit`, for 8 heads of 64."""

    def writer(positions: int) -> Callable[[], float]:
        kept, key = hy.zeros(8, positions, 64), hy.ones(8, 1, 64)
        places = [hy.tensor([at]) for at in range(0, positions, positions // 64)]

        @hy.jit
        def write(at: hy.Tensor, key: hy.Tensor) -> None:
            kept[:, at] = key

        return lambda: statistics.median(seconds(write, at, key) for at in places)

    writers = writer(256), writer(16_384)
    short, long = np.min([[each() for each in writers] for _ in range(1 + options.rounds)], axis=0)
    header("Step", "256 positions", "16,384 positions", "Ratio")
    row("`cache[:, at] = key`", duration(short), duration(long), f"{long / short:.2f}")


def memory(options: argparse.Namespace) -> None:
    """The peak of a new program's first call, which has to make its workspace."""
    lstm, lengths = hy.nn.LSTM(32, 32), (100, 10_000, 1_000_000)

    def settle(x: hy.Tensor) -> Any:
        def turn(count: hy.Tensor, state: hy.Tensor) -> tuple[hy.Tensor, hy.Tensor]:
            return count + 1, (state @ lstm.weight_hh_l0[:32]).tanh()

        return hy.while_loop(lambda count, state: count < x.shape[0], turn, (hy.tensor(0), x[0]))[1]

    def peak(function: Callable[[hy.Tensor], Any], length: int) -> str:
        x = np.ones((length, 1, 32), np.float32)
        program = hy.compile(function, x[:5], dynamic=[{0: "time"}], threads=options.threads)
        tracemalloc.start()
        program(x)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return f"{most / 1000:,.0f} kB"

    header("Loop", *(f"{length:,} turns" for length in lengths))
    for name, function in {"`while_loop`": settle, "LSTM(32, 32), last state": lambda x: lstm(x)[1][0]}.items():
        row(name, *(peak(function, length) for length in lengths))


def main() -> None:
    sections = {each.__name__: each for each in (new_shapes, cache, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="*", default=list(sections), help=", ".join(sections))
    parser.add_argument("--models", type=Path, default=FOLDER)
    parser.add_argument("--threads", type=int, default=hy.cpu.default_threads())
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_intermixed_args()
    if unknown := set(options.what).difference(sections):
        parser.error(f"no such section: {', '.join(unknown)}")
    for each in options.what:
        sections[each](options)


if __name__ == "__main__":
    main()
