"""Reads the tokenizer's files in a Hugging Face folder."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from hybrid.ir.base.errors import Error, FormatError, UnsupportedError
from hybrid.text.files.settings import read_settings
from hybrid.text.tokens.vocabulary import SPACE, AddedToken, Vocabulary, end_ids
from hybrid.text.tokens.word_splits import encoding_of

MAX_FILE_BYTES = 1 << 28
MAX_TOKENS = 1 << 22

_DECODERS = ("ByteLevel", "Metaspace", "Replace", "ByteFallback", "Fuse", "Strip")  # all but one are SentencePiece's
_WHITE_SPACE = " \t\n\v\f\r\x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))


def _within_limit(path: Path) -> Path:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise FormatError(f"{path} is over the limit of {MAX_FILE_BYTES:,} bytes")
    return path


def _text(path: Path) -> str:
    try:
        return _within_limit(path).read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise FormatError(f"{path} is not UTF-8 text") from None


def _object(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    return dict(read_settings(path).values) if path.is_file() else {}


def steps_of(component: Any) -> list[dict[str, Any]]:
    """The steps of a normaliser, pre-tokenizer or decoder, as tokenizer.json has them."""

    def steps(state: dict[str, Any]) -> Iterator[dict[str, Any]]:
        if state["type"] != "Sequence":
            yield state
        for key in ("normalizers", "pretokenizers", "decoders"):
            for each in state.get(key, ()):
                yield from steps(each)

    return [] if component is None else list(steps(json.loads(component.__getstate__())))


def read_folder(folder: Path) -> tuple[Vocabulary, tokenizers.Tokenizer]:
    """The vocabulary, and the library's tokenizer that it was made from."""
    config = _object(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in config:  # newer folders keep this file only for older readers
        config |= _object(folder / "special_tokens_map.json")
    try:
        whole = _library_tokenizer(folder, config)
        return _vocabulary(whole, config, _templates(folder, config)), whole
    except (Error, OSError, MemoryError):
        raise
    except Exception as error:  # the library raises nothing narrower
        raise FormatError(f"the tokenizer in {folder} is damaged: {error!s:.200}") from error


def _library_tokenizer(folder: Path, config: dict[str, Any]) -> tokenizers.Tokenizer:
    if (path := folder / "tokenizer.json").is_file():
        whole = tokenizers.Tokenizer.from_str(_text(path))
        whole.no_padding()
        whole.no_truncation()
    elif (folder / "vocab.json").is_file() and (folder / "merges.txt").is_file():
        whole = _from_merges(folder, config)
    elif (folder / "tokenizer.model").is_file():
        whole = _from_sentencepiece(folder, config)
    else:
        raise FormatError(f"{folder} has no tokenizer.json, tokenizer.model, or vocab.json with merges.txt")
    family = _object(folder / "config.json").get("model_type")
    is_llama = str(config.get("tokenizer_class")).startswith("LlamaTokenizer") and family not in ("mistral", "phi3")
    if is_llama and getattr(whole.model, "byte_fallback", False):
        _prefix_as_configured(whole, config)
    if family == "gpt2" and whole.token_to_id("<|endoftext|>") is not None:
        for name in ("bos_token", "eos_token", "unk_token"):  # the original GPT-2's files do not name them
            config.setdefault(name, "<|endoftext|>")
    return whole


def _prefix_as_configured(whole: tokenizers.Tokenizer, config: Mapping[str, Any]) -> None:
    """For Llama 2's kind, transformers takes the leading space from the configuration, whatever tokenizer.json says."""
    scheme = "never" if config.get("add_prefix_space") is False else "always" if config.get("legacy") else "first"
    whole.normalizer = None
    whole.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme, split=False)
    whole.decoder = decoders.Metaspace(SPACE, scheme, split=False)


def _from_merges(folder: Path, config: Mapping[str, Any]) -> tokenizers.Tokenizer:
    kind = str(config.get("tokenizer_class", "GPT2Tokenizer")).removesuffix("Fast")
    if kind != "GPT2Tokenizer":
        raise UnsupportedError(f"{folder} needs a tokenizer.json: vocab.json does not say how a {kind} splits words")
    lines = [line for line in _text(folder / "merges.txt").split("\n") if line and not line.startswith("#version")]
    merges = [(left, right) for left, right in map(str.split, lines)]
    whole = tokenizers.Tokenizer(models.BPE(_object(folder / "vocab.json"), merges))
    whole.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(config.get("add_prefix_space")))
    whole.decoder = decoders.ByteLevel()
    return _completed(whole, folder, {"bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>", **config})


def _from_sentencepiece(folder: Path, config: dict[str, Any]) -> tokenizers.Tokenizer:
    from hybrid.text.tokens.sentencepiece_model import sentencepiece_tokenizer

    path = _within_limit(folder / "tokenizer.model")
    whole = sentencepiece_tokenizer(path.read_bytes(), str(path))
    for name, text in (("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")):
        if whole.token_to_id(text) is not None:
            config.setdefault(name, text)
    return _completed(whole, folder, {"add_bos_token": "bos_token" in config, **config})


def _completed(whole: tokenizers.Tokenizer, folder: Path, config: Mapping[str, Any]) -> tokenizers.Tokenizer:
    """With what only tokenizer.json holds itself: the added tokens, and those that go around a text."""
    added = _object(folder / "added_tokens.json")
    whole.add_tokens(sorted(added, key=added.__getitem__))
    if misplaced := [text for text, id in added.items() if whole.token_to_id(text) != id]:
        raise FormatError(f"added_tokens.json in {folder} has {misplaced[0]!r:.60} at an id that cannot be")
    before, after = ([_content(config[x])] if config.get(f"add_{x}") else [] for x in ("bos_token", "eos_token"))
    whole.post_processor = tokenizers.processors.TemplateProcessing(
        single=[*before, "$A", *after], special_tokens=[(x, whole.token_to_id(x)) for x in {*before, *after}]
    )
    return whole


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _templates(folder: Path, config: Mapping[str, Any]) -> dict[str, str]:
    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (path := folder / "chat_template.jinja").is_file():
        files["default"] = path
    if files:
        return {name: _text(path) for name, path in files.items()}
    given = config.get("chat_template") or _object(folder / "chat_template.json").get("chat_template") or {}
    if isinstance(given, list):
        given = {each["name"]: each["template"] for each in given}
    templates = given if isinstance(given, dict) else {"default": given}
    if not all(isinstance(each, str) for each in templates.values()):
        raise FormatError(f"the chat template in {folder} must be text")
    return templates


def _token(id: int, special: bool, left: bool, right: bool, whole_word: bool) -> AddedToken:
    return AddedToken(id, special, _WHITE_SPACE * left, _WHITE_SPACE * right, whole_word)


def _added(whole: tokenizers.Tokenizer, config: Mapping[str, Any]) -> dict[str, AddedToken]:
    added = {
        each.content: _token(id, each.special, each.lstrip, each.rstrip, each.single_word)
        for id, each in whole.get_added_tokens_decoder().items()
    }
    for id, each in config.get("added_tokens_decoder", {}).items():
        flags = (bool(each.get(key)) for key in ("special", "lstrip", "rstrip", "single_word"))
        known = whole.token_to_id(each["content"])
        added[each["content"]] = _token(int(id) if known is None else known, *flags)
    listed = config.get("additional_special_tokens") or config.get("extra_special_tokens") or ()
    for text in (*_named(config).values(), *map(_content, listed if isinstance(listed, list) else ())):
        if text in added:
            added[text] = added[text]._replace(control=True)
        elif (id := whole.token_to_id(text)) is not None:
            added[text] = AddedToken(id, True)
    return {text: token for text, token in added.items() if text}


def _named(config: Mapping[str, Any]) -> dict[str, str]:
    extra = config.get("extra_special_tokens")
    entries = {**config, **(extra if isinstance(extra, dict) else {})}
    return {
        name: text for name, each in entries.items() if name.endswith("_token") and type(text := _content(each)) is str
    }


def _vocabulary(whole: tokenizers.Tokenizer, config: Mapping[str, Any], templates: dict[str, str]) -> Vocabulary:
    decoding = steps_of(whole.decoder)
    steps = [*steps_of(whole.normalizer), *steps_of(whole.pre_tokenizer), *decoding]
    byte_level = any(step["type"] == "ByteLevel" for step in steps)
    spaced = not (byte_level or decoding or SPACE in json.dumps(steps, ensure_ascii=False))
    if others := [step["type"] for step in decoding if step["type"] not in _DECODERS]:
        raise UnsupportedError(f"the tokenizer's decoder, {others[0]}, is not supported")
    prefixed = any(step.get("start") or step.get("prepend_scheme", "never") != "never" for step in decoding)
    added = _added(whole, config)
    ids = whole.get_vocab(with_added_tokens=False) | {text: token.id for text, token in added.items()}
    if not ids or min(ids.values()) < 0 or (count := max(ids.values()) + 1) > MAX_TOKENS:
        raise FormatError(f"a tokenizer needs tokens, with ids from 0 to {MAX_TOKENS - 1:,}")
    spellings = [""] * count
    for text, id in ids.items():
        spellings[id] = text
    named = {name: ids[text] for name, text in _named(config).items() if text in ids}

    # It has no added tokens, as the caller finds those, but for a stand-in that no text can guess.
    plain, stand_in = tokenizers.Tokenizer(whole.model), os.urandom(16).hex()
    plain.normalizer, plain.pre_tokenizer = whole.normalizer, whole.pre_tokenizer
    plain.add_tokens([tokenizers.AddedToken(stand_in, normalized=False)])

    def encode(text: str, first: bool) -> list[int]:
        found: list[int] = encoding_of(plain, text if first else stand_in + text).ids
        return found if first else found[1:]

    sample = whole.post_process(plain.encode(stand_in))
    middle = sample.special_tokens_mask.index(0)
    return Vocabulary(
        spellings=spellings,
        added=added,
        encode=encode,
        byte_level=byte_level,
        space_prefix=spaced or (prefixed and not byte_level),
        spaced=spaced,
        before=tuple(sample.ids[:middle]),
        after=tuple(sample.ids[middle + 1 :]),
        named=named,
        stop_ids=frozenset(end_ids(added) | {id for name, id in named.items() if name == "eos_token"}),
        templates=templates,
    )
