"""Saved programs with a mutated header, graph or weights, and a checksum that is right again."""

import json
import zlib

import hybrid as hy
from tests.fuzzing.mutations import damaged_bytes, damaged_json
from tests.random_graphs import random_function


def container(header, data, rng):
    text = json.dumps(header, separators=(",", ":")).encode()
    content = len(text).to_bytes(8, "little") + text + data
    if rng.random() < 0.1:
        content = damaged_bytes(content, rng)
    return content.replace(b'"crc32":"00000000"', b'"crc32":"%08x"' % zlib.crc32(content), 1)


def prepare(folder):
    hy.manual_seed(0)
    path, originals = folder / "model.hyb", []
    gru, conv, table = hy.nn.GRU(3, 4, batch_first=True), hy.nn.Conv1d(3, 2, 3, stride=2), hy.randn(5, 3)
    models = [
        *map(random_function, range(4)),
        (lambda x: gru(x)[0], [hy.zeros(2, 5, 3)]),
        (lambda x: conv(table[x].mT).sort()[0].softmax(1), [hy.zeros(2, 7, dtype=hy.int64)]),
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
            hy.Program.load(path, device="cpu", threads=1)
        except hy.Error:
            return "refused"
        return "loaded"

    return attempt
