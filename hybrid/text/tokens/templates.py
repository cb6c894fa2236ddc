"""Chats as text, by a model's own templates."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from hybrid.ir.base.errors import ArgumentError, UnsupportedError
from hybrid.text.tokens.sandbox import compiled
from hybrid.text.tokens.template_limits import ITEM_SIZE, MAX_SIZE
from hybrid.text.tokens.tools import PHI, format_of, phi_messages
from hybrid.text.tokens.vocabulary import ANSWER_MARKS, Vocabulary

MAX_DEPTH = 64

_REASONING = ("reasoning_content", "thinking", "reasoning")
_READS_PARTS = re.compile(r"""\.text\b|['"]text['"]""")
_ROLE = re.compile(r"[A-Za-z][\w -]{0,63}")
_STAND_INS = (*range(0x2801, 0x2900), *range(0xA000, 0xA48D))  # printable and without case, so filters keep them


class Disguise(NamedTuple):
    """A template's inputs, with a stand-in for each character that could start a special token.

    The tokens in the template's text are then its own, however it joins, trims or cuts the messages.
    """

    inputs: dict[str, Any]
    stand_ins: dict[str, str]  # by the character
    guarded_ids: frozenset[int]

    def removed(self, text: str) -> str:
        for character, stand_in in self.stand_ins.items():
            text = text.replace(stand_in, character).replace(_escaped(stand_in), character)
        return text


def _escaped(character: str) -> str:
    return f"\\u{ord(character):04x}"


class ChatTemplates:
    """A vocabulary's templates, each compiled when it is first used."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._named = {name: vocabulary.spellings[id] for name, id in vocabulary.named.items()}
        self._compiled: dict[str, Callable[[Mapping[str, Any]], str]] = {}
        added, sources = vocabulary.added, "".join(vocabulary.templates.values())
        self._controls = {text for text, token in added.items() if token.control}
        # Such as Qwen's <tool_response>, which is no control token, and yet gives the chat its structure.
        spelled = set(re.findall(r"<[^<>\s]+>|\[[^][\s]+\]", sources))
        self._marks = {text for text in added if text in spelled or text in ANSWER_MARKS or text.startswith("<|")}

    def inputs(self, messages: Any, tools: Any, add_prompt: bool, variables: Mapping[str, Any]) -> dict[str, Any]:
        """The template's variables, as checked copies of plain data."""
        inputs: dict[str, Any] = _Copier().plain({"documents": None, **variables, "messages": messages, "tools": tools})
        if not isinstance(inputs["messages"], list) or not inputs["messages"]:
            raise ArgumentError(f"messages: expected a list of at least one message, got {messages!r:.80}")
        if tools is not None and not (type(listed := inputs["tools"]) is list and all(type(x) is dict for x in listed)):
            raise ArgumentError(f"tools: expected a list of dicts, got {tools!r:.80}")
        keeps_parts = bool(_READS_PARTS.search(self._source(tools)))
        inputs["messages"] = [_message(number, each, keeps_parts) for number, each in enumerate(inputs["messages"])]
        if format_of(self._source(tools)) is PHI:
            inputs["messages"] = phi_messages(inputs["messages"], inputs["tools"])
        return inputs | {"add_generation_prompt": bool(add_prompt)}

    def text(self, inputs: Mapping[str, Any]) -> str:
        source = self._source(inputs["tools"])
        if source not in self._compiled:
            self._compiled[source] = compiled(source)
        return self._compiled[source]({**self._named, **inputs})

    def _source(self, tools: object) -> str:
        templates = self._vocabulary.templates
        name = "tool_use" if tools is not None and "tool_use" in templates else "default"
        if name not in templates:
            others = f" named default, only {', '.join(templates)}" if templates else "; it can only continue a text"
            raise UnsupportedError(f"the model has no chat template{others}")
        return templates[name]

    def disguise(self, inputs: Mapping[str, Any]) -> Disguise | None:
        """None if nothing in the inputs could start a special token."""
        guarded = self._controls | self._marks
        everything = "".join(_texts(inputs))
        if not (starts := sorted(each for each in {text[0] for text in guarded} if each in everything)):
            return None
        everything += self._source(inputs["tools"])
        taken = set(everything) | {chr(int(code, 16)) for code in re.findall(r"\\u([0-9a-f]{4})", everything)}
        free = [each for each in map(chr, _STAND_INS) if each not in taken]
        if len(free) < len(starts):
            raise ArgumentError("the messages use every character that could keep a special token as text")
        stand_ins = dict(zip(starts, free, strict=False))
        hide = self._hider(guarded, stand_ins)
        # The system may describe marks such as <tool_call>, and the assistant writes them.
        by_role = {
            "system": self._hider(self._controls | (guarded - ANSWER_MARKS), stand_ins),
            "assistant": self._hider(guarded - ANSWER_MARKS, stand_ins),
        }
        hidden = {name: _mapped(value, hide) for name, value in inputs.items() if name != "messages"}
        hidden["messages"] = [_mapped(each, by_role.get(each["role"], hide)) for each in inputs["messages"]]
        ids = frozenset(self._vocabulary.added[text].id for text in guarded)
        return Disguise(hidden, stand_ins, ids - {self._vocabulary.named.get("unk_token")})

    def _hider(self, guarded: Collection[str], stand_ins: Mapping[str, str]) -> Callable[[str], str]:
        """Other added tokens stay as they are, and so does a letter or a space, unless a whole token follows."""
        wordy = {each for each in stand_ins if re.match(r"[\w\s]", each)}
        signs = stand_ins.keys() - wordy
        kept = {text for text in self._vocabulary.added if text[0] in signs and text not in guarded}
        hidden, lengths = [*signs, *(text for text in guarded if text[0] in wordy)], set(map(len, kept))
        pattern = re.compile("|".join(f"(?={re.escape(text)})." for text in hidden) or "(?!)", re.DOTALL)

        def replacement(found: re.Match[str]) -> str:
            at, text = found.start(), found.string
            stays = any(text[at : at + length] in kept for length in lengths)
            return found[0] if stays else stand_ins[found[0]]

        return lambda text: pattern.sub(replacement, text)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list):
        for each in (*value, *value.values()) if isinstance(value, Mapping) else value:
            yield from _texts(each)


def _mapped(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {_mapped(key, change): _mapped(each, change) for key, each in value.items()}
    if isinstance(value, list):
        return [_mapped(each, change) for each in value]
    return change(value) if isinstance(value, str) else value


class _Copier:
    """No object of the caller's reaches a template."""

    def __init__(self) -> None:
        self._size = 0

    def plain(self, value: Any, depth: int = 0) -> Any:
        self._size += ITEM_SIZE + (len(value) if isinstance(value, str) else 0)
        if self._size > MAX_SIZE or depth > MAX_DEPTH:
            raise ArgumentError(f"the chat is past its limit of {MAX_SIZE:,} characters, nested {MAX_DEPTH} deep")
        if isinstance(value, str):
            return str.__str__(value)
        if value is None or type(value) in (bool, int, float):
            return value
        if isinstance(value, Mapping) and all(isinstance(key, str | int) for key in value):
            return {self.plain(key): self.plain(each, depth + 1) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self.plain(each, depth + 1) for each in value]
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return self.plain({each.name: getattr(value, each.name) for each in dataclasses.fields(value)}, depth + 1)
        if hasattr(value, "model_dump"):  # as the openai client's messages have
            return self.plain(value.model_dump(), depth + 1)
        raise ArgumentError(f"a chat holds only text, numbers, lists and dicts, got a {type(value).__name__}")


def _message(number: int, given: Any, keeps_parts: bool) -> dict[str, Any]:
    """As in transformers, None stands for a missing key, and reasoning goes by several names."""
    where = f"messages[{number}]"
    if not isinstance(given, dict) or not isinstance(given.get("role"), str) or not _ROLE.fullmatch(given["role"]):
        raise ArgumentError(f"{where}: expected a dict with a role, such as 'user', got {given!r:.80}")
    message = {key: value for key, value in given.items() if value is not None}
    if reasoning := [message[key] for key in _REASONING if key in message]:
        message = {"thinking": reasoning[0], **message, "reasoning_content": reasoning[0]}
    if message["role"] == "assistant":  # beside tool calls it may have none, which many templates fail on
        message.setdefault("content", "")
    if (content := message.get("content")) is None:
        raise ArgumentError(f"{where} has no content")
    if message["role"] in ("system", "user", "assistant") and not isinstance(content, str | list):
        raise ArgumentError(f"{where}: expected its content as text or a list of parts, got {content!r:.80}")
    if isinstance(content, list) and message["role"] in ("system", "user", "assistant"):
        if others := [part for part in content if not (isinstance(part, dict) and isinstance(part.get("text"), str))]:
            raise UnsupportedError(f"{where}: only parts of text are supported, got {others[0]!r:.80}")
        if not keeps_parts:
            message["content"] = "".join(part["text"] for part in content)
    return message
