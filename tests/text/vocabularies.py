"""Small vocabularies as GGUF metadata, and llama.cpp's own."""

import os
from pathlib import Path

import pytest

from hybrid.text.tokens.gguf_vocabulary import BYTE, CONTROL, NORMAL, UNKNOWN, USER_DEFINED
from hybrid.text.tokens.tokenizer import tokenizer_of
from hybrid.text.tokens.vocabulary import BYTE_OF

AWKWARD_TEXTS = [
    *("", " ", "  Hello  world \n\n\tI'LL say it's 1234567 or 3.14", "a\r\nb   \n", "naïve Привет 你好 नमस्ते 🦙"),
    *("x" * 300, " " * 40 + "def f(x):\n        return x  # 100%", "<s>a</s> b<|endoftext|>  c<|im_end|>\n12"),
]
CONTROLS = ["<|im_start|>", "<|im_end|>", "<|user|>", "[TOOL_CALLS]", "[ARGS]", "<|tool_call|>", "<|/tool_call|>"]
MARKS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<b>"]


def metadata_of(template=None, **keys):
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | (
        {} if template is None else {"tokenizer.chat_template": template}
    )


def byte_pairs(template=None, **changes):
    """The ids up to 255 are the bytes."""
    tokens = [*sorted(BYTE_OF, key=BYTE_OF.get), "he", "ll", "hell", "hello", *CONTROLS, *MARKS]
    kinds = [NORMAL] * 260 + [CONTROL] * len(CONTROLS) + [USER_DEFINED] * len(MARKS)
    keys = {"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "token_type": kinds, "merges": ["h e", "l l", "he ll"]}
    return metadata_of(template, **keys | {"bos_token_id": 260} | changes)


def sentence_pieces(template=None, **changes):
    scores = {"▁": -9.0, **dict.fromkeys("abs<>", -9.0), "▁a": -3.0, "aa": -2.0, "ab": -1.0, "<s": -4.0, "b▁": 0.0}
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *scores]
    kinds = [UNKNOWN, CONTROL, CONTROL] + [BYTE] * 256 + [NORMAL] * len(scores)
    keys = {"model": "llama", "tokens": tokens, "token_type": kinds, "scores": [0.0] * 259 + [*scores.values()]}
    return metadata_of(template, **keys | changes)


def made(metadata):
    return tokenizer_of(Path("model.gguf"), metadata)


def llama_models():
    """The folder of llama.cpp's vocabularies and templates."""
    if not (source := os.environ.get("HYBRID_LLAMA_SOURCE")):
        pytest.skip("HYBRID_LLAMA_SOURCE does not name llama.cpp's source")
    return Path(source) / "models"
