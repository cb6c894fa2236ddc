"""Piper's and Silero VAD's own packages, unchanged, on the drop-in and on ONNX Runtime."""

import subprocess
import sys
import wave

import numpy as np
import pytest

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


def test_the_example_writes_speech(tmp_path):
    result = run("text_to_speech.py", "Good morning.", tmp_path / "speech.wav")
    assert result.returncode == 0, result.stderr
    with wave.open(str(tmp_path / "speech.wav")) as sound:
        samples = np.frombuffer(sound.readframes(sound.getnframes()), np.int16)
        assert 0.5 < len(samples) / sound.getframerate() < 2 and samples.std() > 1000
