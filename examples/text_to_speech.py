"""Turns text into a WAV file with Piper. Its own package runs unchanged, on hybrid in the place of ONNX Runtime.

pip install ".[examples]" piper-tts
python examples/text_to_speech.py ["some text" [speech.wav]]
"""

import sys
import time
import wave

from huggingface_hub import hf_hub_download

import hybrid as hy

VOICES, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
TEXT = "This voice was compiled to machine code a moment ago. One program speaks sentences of any length."


def main(text: str = TEXT, path: str = "speech.wav") -> None:
    hy.onnxruntime.install()  # before anything imports onnxruntime
    from piper import PiperVoice

    voice = PiperVoice.load(hf_hub_download(VOICES, VOICE), hf_hub_download(VOICES, f"{VOICE}.json"))
    start = time.perf_counter()
    with wave.open(path, "wb") as sound:
        voice.synthesize_wav(text, sound)
        seconds = sound.getnframes() / sound.getframerate()
    print(f"{path}: {seconds:.1f} s of speech, made in {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
