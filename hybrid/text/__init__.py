"""Text generation from GGUF files and Hugging Face folders. It needs the `text` extra."""

from __future__ import annotations

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from hybrid.ir.base.errors import UnsupportedError

if TYPE_CHECKING:
    from hybrid.text.config import Config
    from hybrid.text.decoder import Decoder
    from hybrid.text.files.saving import save_gguf
    from hybrid.text.generation.completion import Completion
    from hybrid.text.loading import load
    from hybrid.text.model import Model
    from hybrid.text.tokens.tokenizer import Tokenizer, load_tokenizer
    from hybrid.text.training import load_decoder

__all__ = [
    "Completion",
    "Config",
    "Decoder",
    "Model",
    "Tokenizer",
    "load",
    "load_decoder",
    "load_tokenizer",
    "save_gguf",
]

# Generating needs nothing of training, and a server without text models needs nothing of the extra.
_LAZY = {
    "Completion": "generation.completion",
    "Config": "config",
    "Decoder": "decoder",
    "Model": "model",
    "Tokenizer": "tokens.tokenizer",
    "load": "loading",
    "load_decoder": "training",
    "load_tokenizer": "tokens.tokenizer",
    "save_gguf": "files.saving",
}
_EXTRA = ("gguf", "huggingface_hub", "jinja2", "llguidance", "tokenizers")


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    for package in _EXTRA:
        if importlib.util.find_spec(package) is None:
            raise UnsupportedError(f'{package} is missing; pip install ".[text]" in a clone brings it')
    globals()[name] = getattr(importlib.import_module(f"hybrid.text.{_LAZY[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
