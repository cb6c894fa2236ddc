"""`python -m tests.onnx_.speech ENGINE WHAT FILE`: speech packages as their users call them, on either engine."""

import sys
import warnings
from pathlib import Path

import numpy as np

from examples.text_to_speech import VOICE, VOICES


def piper():
    """Without noise the voice is a function of the text."""
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    voice = PiperVoice.load(hf_hub_download(VOICES, VOICE), hf_hub_download(VOICES, f"{VOICE}.json"))
    text, quiet = (
        "Hello there. The second sentence is a good deal longer!",
        SynthesisConfig(noise_scale=0, noise_w_scale=0),
    )
    results = {f"sentence{n}": each.audio_float_array for n, each in enumerate(voice.synthesize(text, quiet))}
    first, second = (next(iter(voice.synthesize("Hello."))).audio_float_array for _ in range(2))
    assert not np.array_equal(first, second)
    return results


def silero():
    """On a vowel-like buzz between two pauses."""
    import silero_vad
    import torch
    from silero_vad.sequence_vad import SileroVADSequence
    from silero_vad.utils_vad import OnnxWrapper

    time = np.arange(32_000) / 16_000
    buzz = sum(np.sin(2 * np.pi * 120 * n * (time + 0.1 * time**2)) / (1 + abs(n - 5)) for n in range(1, 25))
    noise = np.random.default_rng(0).normal(0, 0.003, len(time))
    sound, results = (0.1 * buzz * (abs(time - 1) < 0.5) + noise).astype(np.float32), {}
    for path in sorted((Path(silero_vad.__file__).parent / "data").glob("*.onnx")):
        if "sequence" in path.name:
            results[path.stem] = SileroVADSequence(str(path), max_frames=24).audio_forward(sound)
            continue
        with warnings.catch_warnings(action="ignore"):
            model = OnnxWrapper(str(path), force_onnx_cpu=True)
        for rate in model.sample_rates:
            for rows in (1, 2):
                batch = torch.from_numpy(np.stack([sound, sound[::-1]])[:rows, :: 16_000 // rate].copy())
                results[f"{path.stem} {rate} {rows}"] = model.audio_forward(batch, rate).numpy()
        spans = silero_vad.get_speech_timestamps(
            torch.from_numpy(sound), model, threshold=0.08, min_speech_duration_ms=0
        )
        results[f"{path.stem} spans"] = np.array([[each["start"], each["end"]] for each in spans])
    return results


if __name__ == "__main__":
    engine, what, destination = sys.argv[1:]
    if engine == "hybrid":
        import hybrid

        hybrid.onnxruntime.install()
    np.savez(destination, **{"piper": piper, "silero": silero}[what]())
    assert sys.modules["onnxruntime"].InferenceSession.__module__.startswith(engine)
