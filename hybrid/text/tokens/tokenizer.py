"""Text to token ids, and back."""

from __future__ import annotations

import codecs
import operator
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hybrid.ir.base.errors import ArgumentError
from hybrid.runtime.base.files import PathLike
from hybrid.text.tokens.vocabulary import ANSWER_MARKS, BYTE_OF, BYTE_TOKEN, SPACE, AddedToken, Vocabulary

if TYPE_CHECKING:
    from hybrid.text.tokens.templates import ChatTemplates
    from hybrid.text.tokens.tools import ToolFormat

MAX_TEXT = 1 << 24  # characters


class Tokenizer:
    """A model's tokenizer and chat templates. `load_tokenizer` makes one, and any thread may use it."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.stop_ids = vocabulary.stop_ids
        self.bos_id = vocabulary.named.get("bos_token")
        self._lengths: dict[str, set[int]] = {}  # of the added tokens, by how they start
        for text in vocabulary.added:
            self._lengths.setdefault(text[0], set()).add(len(text))
        starts = sorted({re.escape(text[:2]) for text in vocabulary.added})
        self._starts = re.compile("|".join(starts) or "(?!)")

    def __len__(self) -> int:
        return len(self._vocabulary.spellings)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The ids of `text`, where a special token's spelling is that token.

        `add_special_tokens` adds those that the model wants around a text, such as its start token.
        """
        ids = self._ids(self._pieces(text))
        return [*self._vocabulary.before, *ids, *self._vocabulary.after] if add_special_tokens else ids

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        """The text of `ids`. Bytes that form no character become U+FFFD."""
        pieces = map(self.token_bytes if skip_special_tokens else self._spelled, ids)
        text = b"".join(pieces).decode(errors="replace")
        return text.removeprefix(" ") if self._vocabulary.space_prefix else text

    def token_bytes(self, id: int) -> bytes:
        """What a token adds to the text: nothing for a control token, or for an id past the vocabulary."""
        spelled = self._spelled(id)
        if not spelled or (text := self._vocabulary.spellings[id]) in ANSWER_MARKS:
            return spelled
        token = self._vocabulary.added.get(text)
        return b"" if token and token.control else spelled

    def stream(self, prompt_ids: Sequence[int] = ()) -> TextStream:
        """Decodes the tokens that follow `prompt_ids`, one at a time."""
        return TextStream(self, prompt_ids)

    def chat_text(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        **variables: Any,
    ) -> str:
        """What the chat template makes of `messages`. It also gets `variables`, such as `enable_thinking`."""
        return self._templates.text(self._templates.inputs(messages, tools, add_generation_prompt, variables))

    def chat_ids(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        **variables: Any,
    ) -> list[int]:
        """The ids of `chat_text`, but a special token that is spelled inside a message or a tool stays text."""
        templates = self._templates
        inputs = templates.inputs(messages, tools, add_generation_prompt, variables)
        pieces = list(self._pieces(templates.text(inputs)))
        if disguise := templates.disguise(inputs):
            guarded = list(self._pieces(templates.text(disguise.inputs)))
            if _tokens_among(guarded) != _tokens_among(pieces):
                restored = (each if isinstance(each, int) else disguise.removed(each) for each in guarded)
                return self._ids(restored, disguise.guarded_ids)
        return self._ids(pieces)

    @cached_property
    def tool_format(self) -> ToolFormat | None:
        """How the model writes calls of tools, or None if its template has no tools in a known format."""
        from hybrid.text.tokens.tools import format_of

        templates = self._vocabulary.templates
        return format_of(templates.get("tool_use") or templates.get("default", ""))

    @cached_property
    def _templates(self) -> ChatTemplates:
        from hybrid.text.tokens.templates import ChatTemplates

        return ChatTemplates(self._vocabulary)

    def _spelled(self, id: int) -> bytes:
        vocabulary = self._vocabulary
        if not hasattr(id, "__index__") or (id := operator.index(id)) < 0:
            raise ArgumentError(f"a token's id is a whole number from 0 up, got {id!r:.60}")
        text = vocabulary.spellings[id] if id < len(vocabulary.spellings) else ""
        if vocabulary.spaced and text:
            return f" {text}".encode()
        if (token := vocabulary.added.get(text)) and (token.control or vocabulary.byte_level):
            return text.encode()
        if vocabulary.byte_level:
            try:
                return bytes(map(BYTE_OF.__getitem__, text))
            except KeyError:
                return text.encode()
        byte = BYTE_TOKEN.fullmatch(text)
        return bytes.fromhex(byte[1]) if byte else text.replace(SPACE, " ").encode()

    def _pieces(self, text: str) -> Iterator[str | int]:
        """The ids of the added tokens, and the text between them."""
        _check(text)
        done = at = 0
        while found := self._starts.search(text, at):
            start = found.start()
            token, at = self._token_at(text, start)
            if token:
                if plain := text[done:start].rstrip(token.strips_left):
                    yield plain
                yield token.id
                while at < len(text) and text[at] in token.strips_right:
                    at += 1
                done = at
        if done < len(text):
            yield text[done:]

    def _token_at(self, text: str, start: int) -> tuple[AddedToken | None, int]:
        """The longest added token there, and where to look next."""
        for length in sorted(self._lengths[text[start]], reverse=True):
            if (end := start + length) <= len(text) and (token := self._vocabulary.added.get(text[start:end])):
                in_word = token.whole_word and re.search(r"\w", text[start - 1 : start] + text[end : end + 1])
                return None if in_word else token, end
        return None, start + 1

    def _ids(self, pieces: Iterable[str | int], guarded: frozenset[int] = frozenset()) -> list[int]:
        ids: list[int] = []
        for number, piece in enumerate(pieces):
            if isinstance(piece, int):
                ids.append(piece)
                continue
            found = self._vocabulary.encode(piece, number == 0)
            if not guarded.isdisjoint(found):  # merges can reach a special token too
                found = [each for id in found for each in (self._by_character(id) if id in guarded else (id,))]
            ids += found
        return ids

    def _by_character(self, id: int) -> list[int]:
        spellings = self._vocabulary.spellings
        if len(text := spellings[id]) == 1 or not all(each in spellings for each in text):
            raise ArgumentError(
                f"a message spells the special token {text!r}, which this vocabulary cannot keep as text"
            )
        return [spellings.index(each) for each in text]


def _tokens_among(pieces: Iterable[str | int]) -> list[int]:
    return [each for each in pieces if isinstance(each, int)]


def _check(text: object) -> None:
    if not isinstance(text, str):
        raise ArgumentError(f"expected text, got {type(text).__name__}")
    if len(text) > MAX_TEXT:
        raise ArgumentError(f"the text has {len(text):,} characters, and the limit is {MAX_TEXT:,}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ArgumentError(f"the text has the lone surrogate {text[error.start]!a}, which is no character") from None


class TextStream:
    """Its pieces hold whole characters, and join to what the tokens add to the decoded prompt."""

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        tail = b""
        for id in reversed(prompt_ids):  # the prompt may end inside a character
            if len(tail := tokenizer.token_bytes(id) + tail) >= 4:
                break
        self._decoder.decode(tail)
        self._drops_space = tokenizer._vocabulary.space_prefix and not tail

    def push(self, id: int) -> str:
        """The characters that this token completes."""
        data = self._tokenizer.token_bytes(id)
        if data and self._drops_space:
            data, self._drops_space = data.removeprefix(b" "), False
        return self._decoder.decode(data)

    def finish(self) -> str:
        """U+FFFD if the last character is incomplete, and otherwise nothing."""
        return self._decoder.decode(b"", final=True)


def tokenizer_of(path: Path, metadata: Mapping[str, Any] | None) -> Tokenizer:
    """The tokenizer in a GGUF file's `metadata`, or without that, in the folder at `path`."""
    if metadata is None:
        from hybrid.text.tokens.folder_vocabulary import read_folder

        return Tokenizer(read_folder(path)[0])
    from hybrid.text.tokens.gguf_vocabulary import gguf_vocabulary

    return Tokenizer(gguf_vocabulary(metadata))


def load_tokenizer(source: PathLike) -> Tokenizer:
    """The tokenizer of a GGUF file, which may hold only a vocabulary, or of a Hugging Face folder or repository."""
    from hybrid.text.files.gguf_file import read_gguf
    from hybrid.text.files.sources import locate

    path = locate(source, weights=False)
    return tokenizer_of(path, None if path.is_dir() else read_gguf(path).metadata)
