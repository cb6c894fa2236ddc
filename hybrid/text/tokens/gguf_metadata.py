"""A folder's tokenizer as the metadata of a GGUF file."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

import tokenizers

from hybrid.ir.base.errors import UnsupportedError
from hybrid.text.tokens.folder_vocabulary import read_folder, steps_of
from hybrid.text.tokens.gguf_vocabulary import (
    BYTE,
    CONTROL,
    ID_KEYS,
    NORMAL,
    TEMPLATE_KEY,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
)
from hybrid.text.tokens.vocabulary import BYTE_TOKEN, SPACE, Vocabulary
from hybrid.text.tokens.word_splits import WORD_SPLITS

# The known ways to split words each give other pieces for this.
_PROBE = (
    "I'll WE'RE camelCase ABCdef  12345678 x=1+2;\r\n\n\t (a/b)/\n/ `q` it's   \n"
    "na\u00efve \u0928\u092e\u0938\u094d\u0924\u0947 a\u4f60\u597d\u3002 \U0001f999 3.14  7 $5  "
)


def gguf_metadata(folder: Path) -> dict[str, Any]:
    """GGUF's `tokenizer.*` keys as plain values. llama.cpp wants the lists padded to the rows of the embedding."""
    vocabulary, whole = read_folder(folder)
    model = json.loads(whole.model.__getstate__())
    if model["type"] != "BPE" or not (vocabulary.byte_level or SPACE in model["vocab"]):
        raise UnsupportedError("only a byte-level or SentencePiece BPE tokenizer can be saved as GGUF")
    merges = [each.split(" ") if isinstance(each, str) else each for each in model["merges"]]
    tokens = [text or f"[PAD{id}]" for id, text in enumerate(vocabulary.spellings)]
    keys: dict[str, Any] = {"tokens": tokens, "token_type": _kinds(vocabulary)}
    if vocabulary.byte_level:
        name = _split_name(whole, bool(model.get("ignore_merges")))
        keys |= {"model": "gpt2", "pre": name, "merges": [" ".join(each) for each in merges]}
    else:
        keys |= {"model": "llama", "pre": "default", "scores": _scores(tokens, merges)}
        keys["add_space_prefix"] = vocabulary.space_prefix
        _spell_spaces(vocabulary, tokens)
    named = dict(vocabulary.named)
    for name, ids in (("bos_token", vocabulary.before), ("eos_token", vocabulary.after)):
        if ids and ids != (named.setdefault(name, ids[0]),):
            raise UnsupportedError("GGUF can only put the start token before a text, and the end token after it")
        keys[f"add_{name}"] = bool(ids)
    keys |= {f"{key}_token_id": named[name] for name, key in ID_KEYS.items() if name in named}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    for name, template in vocabulary.templates.items():
        ending = "" if name == "default" else f".{re.sub('[^A-Za-z0-9]', '_', name)}"
        metadata[TEMPLATE_KEY + ending] = template
    return metadata


def _kinds(vocabulary: Vocabulary) -> list[int]:
    def kind(id: int, text: str) -> int:
        if not vocabulary.byte_level and BYTE_TOKEN.fullmatch(text):
            return BYTE
        if not vocabulary.byte_level and id == vocabulary.named.get("unk_token"):
            return UNKNOWN
        if token := vocabulary.added.get(text):
            return CONTROL if token.control else USER_DEFINED
        return NORMAL if text else UNUSED

    return [kind(id, text) for id, text in enumerate(vocabulary.spellings)]


def _spell_spaces(vocabulary: Vocabulary, tokens: list[str]) -> None:
    """llama.cpp prints a user-defined token as it is spelled, as Gemma's runs of spaces are."""
    for text, token in vocabulary.added.items():
        if not token.control and (spaced := text.replace(SPACE, " ")) not in vocabulary.added:
            tokens[token.id] = spaced


def _scores(tokens: list[str], merges: list[list[str]]) -> list[float]:
    """The earlier the first merge that makes a token, the higher its score."""
    ranks: dict[str, int] = {}
    for left, right in merges:
        ranks.setdefault(left + right, len(ranks))
    return [-float(ranks.get(text, len(ranks))) for text in tokens]


def _split_name(whole: tokenizers.Tokenizer, whole_words: bool) -> str:
    """GGUF has only a name for the pre-tokenizer, so this looks for one that does the same."""

    def words(pre_tokenizer: Any) -> list[str]:
        return [word for word, _ in pre_tokenizer.pre_tokenize_str(_PROBE)] if pre_tokenizer else []

    # llama.cpp does not normalise, and takes Qwen's tokenizer without its NFC.
    if others := [step["type"] for step in steps_of(whole.normalizer) if step["type"] != "NFC"]:
        raise UnsupportedError(f"GGUF cannot hold the tokenizer's normaliser, {others[0]}")
    fitting = [
        name for name, split in WORD_SPLITS.items() if words(split.pre_tokenizer()) == words(whole.pre_tokenizer)
    ]
    if not fitting:
        raise UnsupportedError("the tokenizer splits words unlike any pre-tokenizer that GGUF has a name for")
    return min(fitting, key=lambda name: WORD_SPLITS[name].whole_words != whole_words)
