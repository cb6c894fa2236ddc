"""Text to speech: Piper's and Kokoro's files as they are published, on sentences of changing lengths."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from benchmarks.published import Workload
from examples.text_to_speech import VOICE, VOICES

_KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
_HELLO_WORLD = [50, 83, 54, 156, 57, 135, 16, 65, 156, 87, 158, 54, 46, 16]  # in Kokoro's phonemes


def _downloaded(name: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(name, file))


def _piper(folder: Path) -> Workload:
    """Without noise, so that both engines make the same sound."""
    calls = []
    for length in (41, 77, 123):
        ids = np.random.default_rng(length).integers(14, 39, (1, length))
        ids[:, 1::2] = 0  # a blank follows each phoneme
        calls.append({"input": ids, "input_lengths": np.array([length]), "scales": np.float32([0, 1, 0])})
    return Workload(_downloaded(VOICES, VOICE), calls, 2e-3)


def loudness(sound: np.ndarray) -> np.ndarray:
    """In bels, for each 0.1 s. Kokoro takes the phase of rounding noise, so no two engines give the same samples."""
    return np.log10(0.01 + sound[0, : sound.size // 2400 * 2400].reshape(-1, 2400).std(1))


def kokoro(folder: Path) -> Workload:
    style, speed = np.random.default_rng(1).normal(0, 0.15, (1, 256)).astype(np.float32), np.ones(1, np.float32)
    sentences = (np.array([[0, *(_HELLO_WORLD * 3)[:length], 0]]) for length in (13, 27))
    calls = [{"input_ids": ids, "style": style, "speed": speed} for ids in sentences]
    return Workload(_downloaded(_KOKORO, "onnx/model.onnx"), calls, 0.25, loudness)


WORKLOADS = {"speech.piper": _piper, "speech.kokoro": kokoro}
