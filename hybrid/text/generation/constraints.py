"""Keeps generated text within a grammar, by llguidance's masks."""

from __future__ import annotations

import json
import threading
import weakref
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import llguidance
import numpy as np

from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import ArgumentError
from hybrid.text.tokens.tokenizer import Tokenizer

MAX_SCHEMA = 1 << 20  # characters
MAX_DIGITS = 20  # in a row, after which a number ends if it may: a small model can write zeros without end

# At most one space after a separator: given the choice, a small model writes white space without end.
_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_tables: weakref.WeakKeyDictionary[Tokenizer, dict[int, _Table]] = weakref.WeakKeyDictionary()
_building = threading.Lock()


def json_rule(schema: Mapping[str, Any]) -> str:
    """The body of a rule in llguidance's Lark, for JSON that fits `schema`."""
    try:
        # The schema's own options could let through what does not fit it.
        text = json.dumps({**schema, "x-guidance": _OPTIONS}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ArgumentError(f"the schema is not a JSON object: {error!s:.200}") from None
    if len(text) > MAX_SCHEMA:
        raise ArgumentError(f"the schema has {len(text):,} characters, and the limit is {MAX_SCHEMA:,}")
    return f"%json {text}"


def lark_grammar(rules: str) -> str:
    """A checked grammar for `Constraint`."""
    grammar = llguidance.LLMatcher.grammar_from_lark(rules)
    failed, complaints = llguidance.LLMatcher.validate_grammar_with_warnings(grammar, limits=_LIMITS)
    if failed or complaints:
        raise _refusal(complaints[0])
    return grammar


def json_grammar(schema: Mapping[str, Any]) -> str:
    """The grammar of the JSON that fits `schema`."""
    return lark_grammar(f"start: {json_rule(schema)}")


def _refusal(message: str) -> ArgumentError:
    cause = message.partition("\n")[0]
    return ArgumentError(f"the schema is invalid, unsupported or too complex: {cause:.300}")


class _Tokens:
    """A tokenizer as llguidance takes it. Its end token is one past the model's, since a model can have several."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self._tokenizer = weakref.proxy(tokenizer)  # the table that holds this must not keep its own key alive
        self.tokens = [*map(tokenizer.token_bytes, range(vocabulary)), b"<end>"]
        self.eos_token_id, self.special_token_ids = vocabulary, [vocabulary]
        self._ids = {data: id for id, data in enumerate(self.tokens[:-1]) if data}
        self._longest = max(map(len, self.tokens))

    def __call__(self, data: bytes) -> list[int]:
        """Tokens that spell exactly `data`, for text that the grammar forces."""
        ids: list[int] = self._tokenizer.encode(data.decode(), add_special_tokens=False)
        if max(ids, default=0) < self.eos_token_id and b"".join(self.tokens[id] for id in ids) == data:
            return ids
        ids, at = [], 0  # encoding added a space, normalised the text, or found a control token
        while at < len(data):
            ends = range(min(len(data), at + self._longest), at, -1)
            if (end := next((end for end in ends if data[at:end] in self._ids), None)) is None:
                break
            ids.append(self._ids[data[at:end]])
            at = end
        return ids


class _Table(NamedTuple):
    tokens: llguidance.LLTokenizer
    no_digit: Array  # whether each token starts with something else


def _table(tokenizer: Tokenizer, vocabulary: int) -> _Table:
    with _building:
        tables = _tables.setdefault(tokenizer, {})
        if vocabulary not in tables:
            wrapper = llguidance.TokenizerWrapper(_Tokens(tokenizer, vocabulary))
            tables[vocabulary] = _Table(
                llguidance.LLTokenizer(wrapper, slices=llguidance.LLTokenizer.json_slices()),
                np.array([not data[:1].isdigit() for data in wrapper.tokens[:vocabulary]]),
            )
        return tables[vocabulary]


class Constraint:
    """One generation's place in a grammar. A stop token may come only where the text is complete."""

    def __init__(self, tokenizer: Tokenizer, grammar: str, vocabulary: int, stop_ids: Collection[int]) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._stop_ids = list(stop_ids)
        if not self._stop_ids:
            raise ArgumentError("a schema needs a model with an end token, and this one names none")
        tokens, self._no_digit = _table(tokenizer, vocabulary)
        self._matcher = llguidance.LLMatcher(tokens, grammar, log_level=0, limits=_LIMITS)
        self._digits, self._in_string, self._escaped = 0, False, False
        self._check()

    def apply(self, logits: Array) -> None:
        """Sets the logit of each token that may not come next to -inf."""
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(mask, count=self._vocabulary, bitorder="little").view(np.bool_)
        allowed[self._stop_ids] = self._matcher.is_accepting()
        if self._digits >= MAX_DIGITS and (endings := allowed & self._no_digit).any():
            allowed = endings
        if not allowed.any():
            raise ArgumentError("the model has no token that continues the text as the schema requires")
        logits[~allowed] = -np.inf

    def accept(self, id: int) -> None:
        """Moves past the token that was drawn."""
        if id not in self._stop_ids:
            self._matcher.consume_token(id)
            self._check()
            self._count_digits(self._tokenizer.token_bytes(id))

    def _count_digits(self, data: bytes) -> None:
        for byte in data:
            self._in_string ^= byte in b'"' and not self._escaped
            self._escaped = byte in b"\\" and not self._escaped
            self._digits = self._digits + 1 if byte in b"0123456789" and not self._in_string else 0

    def _check(self) -> None:
        if self._matcher.is_error():
            raise _refusal(self._matcher.get_error())
