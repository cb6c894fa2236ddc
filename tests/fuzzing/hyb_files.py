"""Saved programs with a mutated header, graph or weights, and a checksum that is right again."""

import json
import zlib
from collections import defaultdict

import numpy as np

import hybrid as hy
from hybrid.ir.base.sizes import evaluate
from tests.fuzzing.mutations import damaged_bytes, damaged_json
from tests.random_graphs import random_function


def container(header, data, rng):
    text = json.dumps(header, separators=(",", ":")).encode()
    content = len(text).to_bytes(8, "little") + text + data
    if rng.random() < 0.1:
        content = damaged_bytes(content, rng)
    return content.replace(b'"crc32":"00000000"', b'"crc32":"%08x"' % zlib.crc32(content), 1)


class Smoother(hy.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", hy.zeros(3))

    def forward(self, x):
        self.level = 0.9 * self.level + x.sum(0)
        return x * self.level + hy.rand(3)


def branching(x):
    return hy.cond(x.sum() > 0, lambda y: y[y > 0], lambda y: y[1:, 0].cumsum(0), (x,)).nonzero()


def looping(x):
    return hy.while_loop(lambda turn, y: turn < 3, lambda turn, y: (turn + 1, hy.cat([y, x * turn])), (0, x))[1]


def call(program):
    """With small inputs, unless it may take any time or memory."""
    graph = program._graph
    if all(node.op != "while" for node in graph.all_nodes()):
        sizes = (size for node in graph.all_nodes() for size in getattr(node.type, "shape", ()))
        if all(evaluate(size, defaultdict(lambda: 3)) < 100 for size in sizes):
            shapes = ([evaluate(size, defaultdict(lambda: 3)) for size in port.shape] for port in program.inputs)
            program(*(np.ones(shape, port.dtype.numpy) for shape, port in zip(shapes, program.inputs, strict=True)))


def prepare(folder):
    hy.manual_seed(0)
    path, originals = folder / "model.hyb", []
    gru, conv, table = hy.nn.GRU(3, 4, batch_first=True), hy.nn.Conv1d(3, 2, 3, stride=2), hy.randn(5, 3)
    levels, scales, halves = hy.randint(-9, 9, (32, 4)).to(hy.int8), hy.rand(4), hy.randn(4, 2).half()
    models = [
        *map(random_function, range(4)),
        (lambda x: gru(x)[0], [hy.zeros(2, 5, 3)]),
        (lambda x: conv(table[x].mT).sort()[0].softmax(1), [hy.zeros(2, 7, dtype=hy.int64)]),
        (lambda x: x @ (levels.float() * scales) @ halves.float(), [hy.zeros(2, 32)]),
        *((each, [hy.ones(2, 3)]) for each in (Smoother(), branching, looping)),
    ]
    for function, arrays in models:
        hy.compile(function, *arrays, dynamic=[{0: "rows"}]).save(path, targets=[])
        content = path.read_bytes()
        end = 8 + int.from_bytes(content[:8], "little")
        originals.append((content[8:end], content[end:]))

    def attempt(rng):
        text, data = rng.choice(originals)
        header = json.loads(text)
        metadata = header["__metadata__"]
        metadata["crc32"] = "00000000"
        if rng.random() < 0.7:
            metadata["program"] = json.dumps(damaged_json(json.loads(metadata["program"]), rng))
        else:
            header = damaged_json(dict(sorted(header.items())) | {"__metadata__": dict(sorted(metadata.items()))}, rng)
        path.write_bytes(container(header, damaged_bytes(data, rng) if rng.random() < 0.05 else data, rng))
        try:
            call(hy.Program.load(path, device="cpu", threads=1))
        except hy.Error:
            return "refused"
        return "loaded"

    return attempt
