"""Byte-pair encoding, straight from a GGUF file's lists.

The `tokenizers` library takes longer to build its tables than a small model takes to load. It also has no form for
SentencePiece's scores, where the leftmost of equal pairs goes first.
"""

from __future__ import annotations

import heapq
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from tokenizers import Tokenizer, models

from hybrid.ir.base.errors import ArgumentError
from hybrid.text.tokens.vocabulary import BYTE_OF, SPACE
from hybrid.text.tokens.word_splits import WordSplit, encoding_of

MAX_WORD = 1 << 20  # characters, or bytes, without a place to split them

_SPELLINGS = {byte: character for character, byte in BYTE_OF.items()}


def _merged(word: str, ranks: Mapping[str, float], joint: str) -> list[str]:
    """Joins neighbours, the pair of the lowest rank first. A pair's key has `joint` between its halves."""
    if (size := len(word)) > MAX_WORD:
        raise ArgumentError(f"the text has a word of {size:,} characters, and the limit is {MAX_WORD:,}")
    parts = list(word)  # each stays at the place of its first character
    previous = list(range(-1, size))
    queue: list[tuple[float, int, int, int]] = []

    def offer(left: int, right: int) -> None:
        if left >= 0 and right < size and (rank := ranks.get(parts[left] + joint + parts[right])) is not None:
            heapq.heappush(queue, (rank, left, right, right + len(parts[right])))

    for left in range(size - 1):
        offer(left, left + 1)
    while queue:
        _, left, right, end = heapq.heappop(queue)
        if parts[left] and right + len(parts[right]) == end:
            parts[left], parts[right], previous[end] = word[left:end], "", left
            offer(previous[left], left)
            offer(left, end)
    return [part for part in parts if part]


def _each_once(words: Iterable[str], encode: Callable[[str], list[int]]) -> list[int]:
    known: dict[str, list[int]] = {}
    ids: list[int] = []
    for word in words:
        if word not in known:
            known[word] = encode(word)
        ids += known[word]
    return ids


class BytePairs:
    """GPT-2's kind: a list of merges, over words that are spelled byte by byte."""

    def __init__(self, ids: Mapping[str, int], merges: Sequence[str], split: WordSplit) -> None:
        self._ids, self._whole_words = ids, split.whole_words
        self._splitter = Tokenizer(models.WordLevel({"": 0}, ""))  # only the places of its words count
        self._splitter.pre_tokenizer = split.pre_tokenizer()
        self._ranks = dict(zip(reversed(merges), range(len(merges), 0, -1), strict=True))  # the first of two counts

    def __call__(self, text: str, first: bool) -> list[int]:
        return _each_once((text[start:end] for start, end in encoding_of(self._splitter, text).offsets), self._word)

    def _word(self, word: str) -> list[int]:
        ids, word = self._ids, word.encode().decode("latin-1").translate(_SPELLINGS)
        if self._whole_words and word in ids:
            return [ids[word]]
        parts = _merged(word, self._ranks, " ")
        return [ids[each] for part in parts for each in ((part,) if part in ids else part) if each in ids]


class SentencePieces:
    """Llama 2's kind: any two neighbours that spell a token may merge, and bytes stand in for what is left."""

    def __init__(self, ids: Mapping[str, int], scores: Sequence[float], prefix: str, unknown: int | None) -> None:
        self._ids, self._prefix, self._unknown = ids, prefix, unknown
        self._ranks = dict(zip(ids, map(operator.neg, map(scores.__getitem__, ids.values())), strict=True))
        # A word ends before a space, unless some token has that character before a space.
        joined = set(re.findall(f"{SPACE}(?<=([^\n]){SPACE})", "\n".join(ids))) | {SPACE, "\n"}
        self._words = re.compile(f"(?={SPACE})(?<![{re.escape(''.join(joined))}])")

    def __call__(self, text: str, first: bool) -> list[int]:
        return _each_once(self._words.split((self._prefix + text).replace(" ", SPACE)), self._word)

    def _word(self, word: str) -> list[int]:
        ids = self._ids
        parts = _merged(word, self._ranks, "")
        return [id for part in parts for id in ([ids[part]] if part in ids else self._bytes(part))]

    def _bytes(self, character: str) -> list[int]:
        try:
            return [self._ids[f"<0x{byte:02X}>"] for byte in character.encode()]
        except KeyError:
            if self._unknown is None:
                raise ArgumentError(f"the vocabulary has no token for {character!r}") from None
            return [self._unknown]
