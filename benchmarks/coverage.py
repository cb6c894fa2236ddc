"""python -m benchmarks.coverage FOLDER ...

Of the ONNX files in each folder that ONNX Runtime runs, counts those for which `hybrid.onnxruntime` gives its results.
Inputs come from a `test_data_set_0` beside the file, or are drawn until ONNX Runtime takes them.
"""

from __future__ import annotations

import argparse
import multiprocessing
import warnings
from collections import Counter
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as peer

from hybrid import onnxruntime as ours

_SECONDS = 60
_DRAWS = [(2, 0, 2), (4, 1, 3), (1, 0, 1), (8, 1, 2), (16, 2, 4)]  # the size of an open axis, and a range of integers


def _drawn(kind: onnx.TypeProto, size: int, low: int, high: int, random: np.random.Generator) -> Any:
    if kind.HasField("sequence_type"):
        return [_drawn(kind.sequence_type.elem_type, size, low, high, random) for _ in range(2)]
    if kind.HasField("optional_type"):
        return _drawn(kind.optional_type.elem_type, size, low, high, random)
    shape = [axis.dim_value if axis.HasField("dim_value") else size for axis in kind.tensor_type.shape.dim]
    dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.tensor_type.elem_type)
    if dtype.kind == "f":
        return np.asarray(random.uniform(0.1, 1, shape), dtype)
    numbers = np.asarray(random.integers(low, high, shape))
    return numbers.astype(str).astype(object) if dtype.kind == "O" else numbers.astype(dtype)


def _feeds(path: Path, model: onnx.ModelProto, names: list[str]) -> list[dict[str, Any]]:
    kinds, random = {each.name: each.type for each in model.graph.input}, np.random.default_rng(0)
    feeds = [{name: _drawn(kinds[name], *draw, random) for name in names} for draw in _DRAWS]
    stored = [path.parent / "test_data_set_0" / f"input_{number}.pb" for number in range(len(names))]
    if all(map(Path.exists, stored)) and all(kinds[name].HasField("tensor_type") for name in names):
        arrays = (onnx.numpy_helper.to_array(onnx.load_tensor(file)) for file in stored)
        feeds.insert(0, dict(zip(names, arrays, strict=True)))
    return feeds


def _compare(got: Any, expected: Any, is_random: bool) -> None:
    if isinstance(expected, list | dict):
        assert type(got) is type(expected) and len(got) == len(expected), "another length"
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            _compare(got[key], expected[key], is_random)
        return
    got, expected = np.asarray(got), np.asarray(expected)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), f"{got.dtype}{got.shape}, not {expected.shape}"
    if not is_random and expected.dtype.kind == "f":
        share = 4e-3 if expected.itemsize == 2 else 1e-4
        largest = float(np.abs(expected[np.isfinite(expected)]).max(initial=1e-2))
        np.testing.assert_allclose(got, expected, rtol=share, atol=share * largest)
    elif not is_random:
        np.testing.assert_array_equal(got, expected)


def _judge(path: Path, verdicts: Connection) -> None:
    """Sends each stage's verdict before the stage, so that a crash or a hang leaves the right one."""
    peer.disable_telemetry_events()
    warnings.simplefilter("ignore")
    peer.set_default_logger_severity(4)
    verdicts.send(("skipped", ""))
    try:
        model, options = onnx.load(path, load_external_data=False), peer.SessionOptions()
        options.intra_op_num_threads = 1
        options.add_session_config_entry("session.x64quantprecision", "1")
        session = peer.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        feeds = _feeds(path, model, [each.name for each in session.get_inputs()])
    except Exception:
        return
    for feed in feeds:
        try:
            expected = session.run(None, feed)
            break
        except Exception:
            continue
    else:
        return
    draws = ("Random", "Bernoulli", "Multinomial", "Dropout")
    is_random = any(node.op_type.startswith(draws) for node in model.graph.node)
    is_random = is_random and repr(expected) != repr(session.run(None, feed))
    verdicts.send(("stopped", "a crash or a hang"))
    try:
        _compare(ours.InferenceSession(path).run(None, feed), expected, is_random)
        verdicts.send(("same", ""))
    except Exception as error:
        outcome = "different" if isinstance(error, AssertionError) else "refused"
        verdicts.send((outcome, f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"))


def verdict_on(path: Path) -> tuple[str, str]:
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    process = context.Process(target=_judge, args=(path, writer))
    process.start()
    process.join(_SECONDS)
    process.kill()
    verdict = reader.recv()
    while reader.poll():
        verdict = reader.recv()
    return verdict


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path, help="or single files")
    for folder in parser.parse_args().folders:
        counts: Counter[str] = Counter()
        for path in sorted(folder.rglob("*.onnx")) if folder.is_dir() else [folder]:
            outcome, detail = verdict_on(path)
            counts[outcome] += 1
            if detail:
                print(f"{outcome} {path}: {detail}", flush=True)
        if folder.is_dir():
            print(f"{folder}: {counts['same']} of {counts.total() - counts['skipped']}", flush=True)


if __name__ == "__main__":
    main()
