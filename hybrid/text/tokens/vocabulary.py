"""A tokenizer's contents, whichever kind of file they came from."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

SPACE = "\u2581"  # as SentencePiece spells it
BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")

# The names by which llama.cpp knows the tokens that end an answer.
END_NAMES = (
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<end_of_utterance>"),
    *("<|endoftext|>", "<|end_of_text|>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]"),
    f"<\uff5cend{SPACE}of{SPACE}sentence\uff5c>",
    *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<|fim_repo|>", "<|repo_name|>", "<reponame>", "<|file_sep|>"),
)
# These end an answer only as control tokens: to Qwen and Gemma, `</s>` is HTML.
CONTROL_END_NAMES = ("</s>", "<eos>")
# What a model writes inside its own turn. These show in its text even if they are control tokens.
ANSWER_MARKS = frozenset(
    (
        *("<think>", "</think>", "[THINK]", "[/THINK]", "<tool_call>", "</tool_call>"),
        *("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "<|tool_call|>", "<|/tool_call|>"),
    )
)

# GPT-2 spells each byte as one printable character.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + number): byte for number, byte in enumerate(sorted(set(range(256)).difference(_PRINTABLE)))
}


class AddedToken(NamedTuple):
    """A token that is found by its spelling, before the rest of a text is split."""

    id: int
    control: bool  # it gives structure, and is no part of the text
    strips_left: str = ""  # the white space that it takes with it on that side
    strips_right: str = ""
    whole_word: bool = False


@dataclass(frozen=True, kw_only=True)
class Vocabulary:
    """All that a `Tokenizer` is made from."""

    spellings: Sequence[str]  # by id; empty for an id that is not used
    added: Mapping[str, AddedToken]
    encode: Callable[[str, bool], list[int]]  # of text between added tokens, and whether it starts the whole text
    byte_level: bool  # spelled as in `BYTE_OF`, and not as SentencePiece does
    space_prefix: bool  # encoding puts a space before a text
    spaced: bool = False  # tokens are words, and decoding puts a space between them
    before: tuple[int, ...]  # the special tokens that go around a text
    after: tuple[int, ...]
    named: Mapping[str, int]  # such as "bos_token"
    stop_ids: frozenset[int]
    templates: Mapping[str, str]  # by name, such as "default" and "tool_use"


def end_ids(added: Mapping[str, AddedToken]) -> set[int]:
    """The tokens that end an answer, going by their names."""
    controls = [name for name in CONTROL_END_NAMES if name in added and added[name].control]
    return {added[name].id for name in (*END_NAMES, *controls) if name in added}
