"""Many requests of mixed shapes and encodings, a tenth of them malformed, each checked against NumPy."""

from __future__ import annotations

import random
import tempfile
import time
import urllib.request
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import hybrid as hy
from benchmarks import load

_VOCABULARY, _LONGEST, _CLIENTS = 1000, 24, 32
_TABLE, _POSITIONS, _WEIGHT = (
    np.random.default_rng(0).standard_normal(shape, "f") for shape in ((_VOCABULARY, 16), (_LONGEST, 16), (16, 8))
)


class Outcome(NamedTuple):
    statuses: Counter[int]
    wrong: list[str]
    seconds: float
    requests_per_run: float
    megabytes: list[float]  # the server's resident memory after each tenth


def _model(tokens: hy.Tensor) -> hy.Tensor:
    embedded = hy.nn.functional.embedding(tokens, hy.tensor(_TABLE)) + hy.tensor(_POSITIONS)[: tokens.shape[1]]
    return embedded.tanh().mean(1) @ hy.tensor(_WEIGHT)


def _expected(tokens: np.ndarray) -> np.ndarray:
    return np.tanh(_TABLE[tokens] + _POSITIONS[: tokens.shape[1]]).mean(1) @ _WEIGHT


def _malformed(rng: random.Random, tokens: np.ndarray, binary: bool) -> tuple[str, bytes]:
    """A part of the error that it must get, and the request."""
    inputs, text = {"tokens": tokens}, load.inference("soak", {"tokens": tokens}, False).partition(b"\r\n\r\n")[2]
    match rng.randrange(10):
        case 0 | 1 | 2:  # these pass every check but the model's own, so they land in batches
            tokens.flat[rng.randrange(tokens.size)] = index = rng.choice(
                [-1, _VOCABULARY, rng.randrange(10**4, 10**12)]
            )
            return f"index {index} is out of range", load.inference("soak", inputs, binary)
        case 3:
            return "no input 'words'", load.inference("soak", {"words": tokens}, binary)
        case 4:
            return "expected shape", load.inference("soak", {"tokens": tokens.ravel()}, binary)
        case 5:
            return f"length={_LONGEST + 1}", load.inference("soak", {"tokens": np.ones((1, _LONGEST + 1), int)}, binary)
        case 6:
            return "no valid JSON", load.post("soak", text[: rng.randrange(len(text))])
        case 7:
            return "expected the datatype", load.post("soak", text.replace(b"INT64", b"FP32"))
        case 8:
            return "its data has", load.post("soak", text.replace(b'"data":[', b'"data":[1,'))
    return "there is no model", load.inference(f"model{rng.random()}", inputs, binary)


def _requests(count: int, rng: random.Random) -> Iterator[tuple[object, bytes]]:
    for number in range(count):
        shape = rng.choice([1, 1, 1, 2, 3, 8]), rng.choice([4, 16, rng.randint(1, _LONGEST)])
        tokens = np.reshape(rng.choices(range(_VOCABULARY), k=shape[0] * shape[1]), shape)
        if number % 10 == 0:
            yield _malformed(rng, tokens, rng.random() < 0.5)
        else:
            yield (str(number), tokens), load.inference("soak", {"tokens": tokens}, rng.random() < 0.5, id=str(number))


def _metrics(port: int) -> dict[str, float]:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as reply:
        lines = [line.rpartition(" ") for line in reply.read().decode().splitlines() if not line.startswith("#")]
    return {name: float(value) for name, _, value in lines}


def soak(count: int) -> Outcome:
    statuses, wrong, megabytes, rng = Counter(), [], [], random.Random(0)

    def check(wanted: str | tuple[str, np.ndarray], reply: load.Reply) -> None:
        statuses[reply.status] += 1
        if isinstance(wanted, str):
            right = 400 <= reply.status < 500 and wanted in reply.message()["error"]
        else:
            right = reply.status == 200 and reply.message()["id"] == wanted[0]
            actual, expected = reply.array() if right else np.empty(0), _expected(wanted[1])
            right = actual.shape == expected.shape and np.abs(actual - expected).max() < 1e-4
        if not right:
            wrong.append(f"expected {wanted}, got {reply}")

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "soak.hyb")
        hy.compile(_model, np.ones((2, 3), np.int64), dynamic=[{0: "batch", 1: "length"}]).save(path)
        with load.server("hybrid", "serve", path, "--port", 0, "--json") as port:
            start = time.perf_counter()
            for _ in range(10):
                load.drive(port, _CLIENTS, _requests(count // 10, rng), check)
                metrics = _metrics(port)
                megabytes.append(metrics["process_resident_memory_bytes"] / 1e6)
            seconds = time.perf_counter() - start
    served, runs = (metrics[f'hybrid_batch_requests_{part}{{model="soak"}}'] for part in ("sum", "count"))
    return Outcome(statuses, wrong, seconds, served / runs, megabytes)
