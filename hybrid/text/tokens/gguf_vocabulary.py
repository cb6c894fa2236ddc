"""Reads the `tokenizer.*` keys of a GGUF file as llama.cpp does."""

from __future__ import annotations

import string
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import FormatError, UnsupportedError
from hybrid.text.tokens.merging import BytePairs, SentencePieces
from hybrid.text.tokens.vocabulary import END_NAMES, AddedToken, Vocabulary, end_ids
from hybrid.text.tokens.word_splits import WORD_SPLITS, WordSplit

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
ID_KEYS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
TEMPLATE_KEY = "tokenizer.chat_template"
_END_KEYS = ("eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_SENTENCEPIECE_IDS = {"unk_token": 0, "bos_token": 1, "eos_token": 2}


class _Keys:
    """The values under `tokenizer.ggml.`, with their types checked."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata

    def value(self, name: str, kind: type, default: Any = None) -> Any:
        value = self._metadata.get(f"tokenizer.ggml.{name}", default)
        if value is not default and type(value) is not kind:
            raise FormatError(f"tokenizer.ggml.{name} must be of type {kind.__name__}, and is {value!r:.60}")
        return value

    def items(self, name: str, *kinds: type, count: int = 0, default: list[Any] | None = None) -> list[Any]:
        """All items of a GGUF list have one type."""
        items: list[Any] | None = self.value(name, list, default)
        if items is None:
            raise FormatError(f"the file's tokenizer lacks tokenizer.ggml.{name}")
        if items and type(items[0]) not in kinds:
            raise FormatError(f"tokenizer.ggml.{name} must hold {kinds[0].__name__}, and holds {items[0]!r:.60}")
        if len(items) < count:
            raise FormatError(f"tokenizer.ggml.{name} has {len(items):,} items, and needs {count:,}")
        return items

    def id(self, name: str, count: int) -> int | None:
        id: int | None = self.value(f"{name}_token_id", int)
        if id in (None, -1, 2**32 - 1):  # how converters write "none"
            return None
        if id not in range(count):
            if name == "padding":  # generating needs none, and llama.cpp opens such a file
                return None
            raise FormatError(f"tokenizer.ggml.{name}_token_id is {id}, and there are {count:,} tokens")
        return id


def gguf_vocabulary(metadata: Mapping[str, Any]) -> Vocabulary:
    """The vocabulary in a GGUF file's metadata."""
    keys = _Keys(metadata)
    byte_level = _is_byte_level(keys)
    spellings = list(keys.items("tokens", str, count=1))
    count = len(spellings)
    ids = dict(zip(spellings, range(count), strict=True))
    named = {} if byte_level else {name: id for name, id in _SENTENCEPIECE_IDS.items() if id < count}
    named |= {name: id for name, key in ID_KEYS.items() if (id := keys.id(key, count)) is not None}

    kinds = np.array(keys.items("token_type", int, count=count, default=[NORMAL] * count)[:count])
    kinds[[ids[name] for name in END_NAMES if name in ids]] = CONTROL  # older converters did not mark them
    added = _added(spellings, kinds, str(metadata.get("general.name", "")))
    for id in np.flatnonzero(kinds == UNUSED).tolist():
        spellings[id] = ""

    encode: Callable[[str, bool], list[int]]
    space_prefix = not byte_level and keys.value("add_space_prefix", bool, True)
    if byte_level:
        split = _word_split(keys)
        encode, adds_bos = BytePairs(ids, keys.items("merges", str), split), split.adds_bos
    else:
        scores = keys.items("scores", float, int, count=count, default=[0.0] * count)
        encode, adds_bos = SentencePieces(ids, scores, " " * space_prefix, named.get("unk_token")), True

    def around(name: str, default: bool) -> tuple[int, ...]:
        if not keys.value(f"add_{name}", bool, default):
            return ()
        if name not in named:
            raise FormatError(f"the tokenizer adds a {name}, and lacks tokenizer.ggml.{name}_id")
        return (named[name],)

    ends = [named.get("eos_token"), *(keys.id(key, count) for key in _END_KEYS), *end_ids(added)]
    return Vocabulary(
        spellings=spellings,
        added=added,
        encode=encode,
        byte_level=byte_level,
        space_prefix=space_prefix,
        before=around("bos_token", adds_bos),
        after=around("eos_token", False),
        named=named,
        stop_ids=frozenset(id for id in ends if id is not None),
        templates=gguf_templates(metadata),
    )


def gguf_templates(metadata: Mapping[str, Any]) -> dict[str, str]:
    """The chat templates by name."""
    keys = [key for key in metadata if key == TEMPLATE_KEY or key.startswith(f"{TEMPLATE_KEY}.")]
    if wrong := [key for key in keys if not isinstance(metadata[key], str)]:
        raise FormatError(f"{wrong[0]} must be text")
    return {key[len(TEMPLATE_KEY) + 1 :] or "default": metadata[key] for key in keys}


def _is_byte_level(keys: _Keys) -> bool:
    model: str = keys.value("model", str, "none")
    if model in ("none", "no_vocab"):
        raise FormatError("the file has no tokenizer")
    if model not in ("gpt2", "llama"):
        raise UnsupportedError(f"the tokenizer model {model!r:.60} is not supported; gpt2 and llama are")
    if keys.value("suppress_tokens", list):
        raise UnsupportedError("tokenizer.ggml.suppress_tokens is not supported")
    return model == "gpt2"


def _word_split(keys: _Keys) -> WordSplit:
    name = keys.value("pre", str)
    if not name:
        warnings.warn("the file names no pre-tokenizer; llama.cpp's default may not fit the model", stacklevel=2)
    elif name not in WORD_SPLITS:
        raise UnsupportedError(f"unknown pre-tokenizer {name!r:.60}; the known ones are {', '.join(WORD_SPLITS)}")
    return WORD_SPLITS[name or "default"]


def _added(spellings: list[str], kinds: Array, model_name: str) -> dict[str, AddedToken]:
    # GGUF has no key for tokens that strip, so llama.cpp goes by the model's name.
    strips = "phi-3" in model_name.lower() or "phi3" in model_name.lower()

    def stripped(text: str) -> str:
        return string.whitespace if strips and text not in ("<unk>", "<s>", "<|endoftext|>") else ""

    return {
        text: AddedToken(id, bool(kinds[id] != USER_DEFINED), strips_right=stripped(text))
        for id in np.flatnonzero((kinds >= UNKNOWN) & (kinds <= USER_DEFINED)).tolist()
        if (text := spellings[id])
    }
