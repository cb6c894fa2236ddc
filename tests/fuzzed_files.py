"""Loads seeded mutations of a checkpoint and a .grx file, with capped memory: python -m tests.fuzzed_files COUNT"""

import json
import random
import re
import resource
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import safetensors.numpy

import hybrid as hy
from hybrid import nn
from hybrid.training import checkpoints as serialization

SPARE_BYTES, SECONDS_EACH = 256 << 20, 5
NUMBERS = [0, 1, 2, 7, 64, 255, 65535, 99_999_999, (1 << 31) - 1, (1 << 32) - 1, 1 << 40, (1 << 63) - 1, (1 << 64) - 1]
ODD = [
    *NUMBERS,
    -1,
    10**400,
    1.5,
    None,
    True,
    "",
    "\ud800",
    "w",
    "F64",
    "BOOL",
    [],
    {},
    [0, 1 << 62, 1 << 62],
    [1] * 70,
]
ODD += [
    {"tensor": "n", "requires_grad": True},
    {"float": 10**400},
    {"dict": [[[], 1]]},
    {"dict": [], "metadata": {"dict": 1}},
]


def with_other_bytes(content, rng):
    content = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        at, width = rng.randrange(len(content) + 1), rng.choice([1, 2, 4, 8])
        number = (rng.choice(NUMBERS) % 256**width).to_bytes(width, rng.choice(["little", "big"]))
        content[at : at + width] = rng.choice([number, number, rng.randbytes(width), b"", content[at : at + 40]])
    return bytes(content)


def with_other_value(node, rng):
    if not node or not isinstance(node, dict | list) or rng.random() < 0.1:
        return rng.choice(ODD)
    node, key = node.copy(), rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
    node[key] = with_other_value(node[key], rng)
    return node


def with_other_header(content, rng, arrays):
    """Valid JSON, and a valid checksum over a changed tree, so that the checks behind those are reached."""
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    if (metadata := header.get("__metadata__")) and rng.random() < 0.5:
        tree = json.dumps(with_other_value(json.loads(metadata["hybrid.tree"]), rng))
        metadata |= {"hybrid.tree": tree, "hybrid.crc32": serialization._checksum(tree, arrays)}
    else:
        header = with_other_value(header, rng)
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + content[end:]


def main(count, path):
    hy.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 3), nn.LayerNorm(3))
    hy.save(
        {"model": model.state_dict(), "w": model[0].bias, "n": hy.arange(2), 1: (np.ones(0), -np.inf, [None])}, path
    )
    ours, expected, arrays = path.read_bytes(), repr(hy.load(path)), safetensors.numpy.load_file(path)
    foreign = safetensors.numpy.save({"w": np.ones((2, 2), np.float32), "b": np.ones(3, bool), "e": np.ones((0, 2))})
    hy.grx.save(model, path)
    grx, outcomes = path.read_bytes(), Counter()
    mapped = int(re.search(r"VmSize:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10
    resource.setrlimit(resource.RLIMIT_AS, (mapped + SPARE_BYTES,) * 2)
    for seed in range(count):
        rng = random.Random(seed)
        original = rng.choice([ours, foreign, grx])
        raw = original is grx or rng.random() < 0.5
        path.write_bytes(with_other_bytes(original, rng) if raw else with_other_header(original, rng, arrays))
        before = repr(model.state_dict()) if original is grx else None
        signal.alarm(SECONDS_EACH)
        try:
            loaded = hy.grx.load(model, path) if original is grx else hy.load(path)
        except (hy.FormatError, hy.ShapeError):
            outcomes["refused"] += 1
            assert before is None or repr(model.state_dict()) == before, seed
        except BaseException as error:
            error.add_note(f"seed {seed}")
            raise
        else:
            outcomes["loaded"] += 1
            assert not (raw and original is ours and 1 in loaded) or repr(loaded) == expected, seed
    print(json.dumps(outcomes))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(int(sys.argv[1]), Path(folder, "file"))
