"""How byte-level tokenizers split a text into words, under the names that GGUF files give."""

from __future__ import annotations

from typing import NamedTuple

from tokenizers import Encoding, Regex, Tokenizer, pre_tokenizers

_LONG_TEXT = 1 << 12  # characters
_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_DEEPSEEK_SCRIPTS = (
    "A-\u0556\u10a0-\u10c5\u13a0-\u13fd\u1c90-\u2cf3\ua640-\ua78e\uab70-\U000104fb"
    "\U00010c80-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"


def encoding_of(tokenizer: Tokenizer, text: str) -> Encoding:
    """Only with a batch does the library let go of the GIL, which the steps of other generations need."""
    return tokenizer.encode(text) if len(text) < _LONG_TEXT else tokenizer.encode_batch([text])[0]


def _llama3(digits: str) -> str:
    return rf"{_ENDINGS}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(ending: str, digits: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


class WordSplit(NamedTuple):
    """Each pattern splits the pieces that the one before it left."""

    patterns: tuple[str, ...]
    whole_words: bool = False  # a word that is a token is taken without merging
    adds_bos: bool = False  # unless the file says otherwise

    def pre_tokenizer(self) -> pre_tokenizers.PreTokenizer:
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


_NAMES = {
    "gpt-2 phi-2 mpt olmo jais gigachat a.x-4.0 mellum trillion granite-docling exaone4": WordSplit((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": WordSplit((r"\p{N}", _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": WordSplit((_llama3(r"\p{N}{1,3}"),), True, True),
    "dbrx smaug-bpe": WordSplit((_llama3(r"\p{N}{1,3}"),)),
    "qwen2 deepseek-r1-qwen stablelm2 megrez hunyuan kormo": WordSplit((_llama3(r"\p{N}"),)),
    "tekken pixtral": WordSplit((_by_case("", r"\p{N}"),), True, True),
    "gpt-4o llama4 kanana2": WordSplit((_by_case(f"{_ENDINGS}?", r"\p{N}{1,3}"),)),
    "qwen35": WordSplit(
        (rf"{_ENDINGS}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}",)
    ),
    "seed-coder": WordSplit((rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}\r\n]+|{_SPACES}",)),
    "deepseek-coder": WordSplit((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")),
    "deepseek-llm": WordSplit(
        (
            r"[\r\n]",
            rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[{_DEEPSEEK_SCRIPTS}]]+",
            "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
            r"\s+\z",
            _CJK,
            r"\p{N}+",
        )
    ),
    "falcon": WordSplit((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "default": WordSplit((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
}
WORD_SPLITS = {name: split for names, split in _NAMES.items() for name in names.split()}
