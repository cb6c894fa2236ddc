"""Published speech models, beside ONNX Runtime. Piper and Silero VAD run through their own packages, unchanged."""

import subprocess
import sys
import wave
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest

import hybrid as hy
from benchmarks.published import speech
from tests.onnx_.support import assert_close, compiled, onnx_runtime
from tests.test_examples import ROOT, run

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("what", "results", "tolerance"), [("piper", 2, 2e-3), ("silero", 9, 1e-4)])
def test_a_package_gives_the_same_results(what, results, tolerance, tmp_path):
    for engine in ("hybrid", "onnxruntime"):
        subprocess.run(
            [sys.executable, "-m", "tests.onnx_.speech", engine, what, tmp_path / engine], cwd=ROOT, check=True
        )
    ours, theirs = (dict(np.load(tmp_path / f"{engine}.npz")) for engine in ("hybrid", "onnxruntime"))
    assert list(ours) == list(theirs) and len(ours) >= results
    for name, expected in theirs.items():
        assert np.ptp(expected) > 0.1, name
        np.testing.assert_allclose(ours[name], expected, rtol=0, atol=tolerance, err_msg=name, strict=True)


@pytest.mark.parametrize(("rate", "length"), [(16_000, 576), (8_000, 288)])
def test_silero_loads_with_no_options(rate, length):
    path = Path(find_spec("silero_vad").origin).parent / "data/silero_vad.onnx"
    random = np.random.default_rng(0)
    feed = {"input": random.normal(0, 0.1, (3, length)), "state": random.normal(0, 0.1, (2, 3, 128))}
    feed = {name: array.astype(np.float32) for name, array in feed.items()} | {"sr": np.array(rate)}
    assert_close(compiled(hy.onnx.load(path))(feed), onnx_runtime(path)(feed), 1e-4)


def test_kokoro(tmp_path):
    """Its generator reads the phases of rounding noise, so the samples are compared with those phases given."""
    path, calls, share, loudness = speech.kokoro(tmp_path)
    model = onnx.load(path)
    phase = next(node for node in model.graph.node if node.op_type == "Atan")
    phase = next(node for node in model.graph.node if node.op_type == "Where" and phase.output[0] in node.input)
    name, phase.output[0] = phase.output[0], "own_phase"
    model.graph.input.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 11, "frames"]))
    model.graph.output.append(onnx.helper.make_empty_tensor_value_info("own_phase"))
    published, sharing, peer = compiled(hy.onnx.load(path)), compiled(hy.onnx.load(model)), onnx_runtime(model)
    for feed, expected in zip(calls, map(onnx_runtime(path), calls), strict=True):
        assert_close([loudness(*published(feed))], [loudness(*expected)], share)
    feed = feed | {name: np.ones((1, 11, expected[0].size // 5 + 1), np.float32)}
    assert_close(sharing(feed)[:1], peer(feed)[:1], 1e-2)


def test_the_example_writes_speech(tmp_path):
    result = run("text_to_speech.py", "Good morning.", tmp_path / "speech.wav")
    assert result.returncode == 0, result.stderr
    with wave.open(str(tmp_path / "speech.wav")) as sound:
        samples = np.frombuffer(sound.readframes(sound.getnframes()), np.int16)
        assert 0.5 < len(samples) / sound.getframerate() < 2 and samples.std() > 1000
