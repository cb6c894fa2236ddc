"""Finds the calls of tools in a model's text, in the format that its chat template shows."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hybrid.ir.base.errors import ArgumentError

MAX_TOOLS = 1024

Tools = Sequence[Mapping[str, Any]]
_Found = tuple[list[tuple[Any, Any]], int]  # names with their arguments, and where they end

_SPACES = re.compile(r"\s*")
_MISTRAL_HEAD = re.compile(r"\s*([^\s\[\]]+)\s*(?:\[CALL_ID\]\w*)?\[ARGS\]")
_XML_CALL = re.compile(r"\s*<function=([^>\n]+)>(.*?)</function>", re.DOTALL)
_XML_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


class ToolCall(NamedTuple):
    """A tool's name, and its arguments as the text of a JSON object."""

    name: str
    arguments: str


class ToolFormat(NamedTuple):
    """How a family of models writes a call."""

    name: str
    opening: str  # empty if a call is the whole answer
    closing: str
    head: str  # what a forced call has between the opening and its arguments, with NAME for the tool's name
    tail: str

    def reader(self, tools: Tools) -> ToolReader:
        """For one answer, which may call these tools."""
        return ToolReader(self, schemas_of(tools))


_HERMES = ToolFormat("Hermes", "<tool_call>", "</tool_call>", '\n{"name": "NAME", "arguments": ', "}\n")
_LLAMA = ToolFormat("Llama 3", "", "", '{"name": "NAME", "parameters": ', "}")
_MISTRAL = ToolFormat("Mistral", "[TOOL_CALLS]", "", '[{"name": "NAME", "arguments": ', "}]")
PHI = _MISTRAL._replace(name="Phi-4-mini", opening="<|tool_call|>", closing="<|/tool_call|>")
# By what a template has to spell. The reader of <tool_call> also takes Qwen3-Coder's XML.
_FORMATS = (
    (("<tool_call>", '"arguments": '), _HERMES),
    (("<tool_call>", "<function="), _HERMES._replace(name="Qwen3-Coder")),
    (("[TOOL_CALLS]", "[ARGS]"), _MISTRAL._replace(head="NAME[ARGS]", tail="")),
    (("[TOOL_CALLS]",), _MISTRAL),
    (("<|start_header_id|>", '"parameters": '), _LLAMA),
    (("<|tool|>", "<|/tool|>"), PHI),
)


def format_of(template: str) -> ToolFormat | None:
    """None if the template takes no tools, or writes their calls in an unknown format."""
    text = template.replace('\\"', '"')
    if not re.search(r"\btools\b", text):
        return None
    return next((form for marks, form in _FORMATS if all(mark in text for mark in marks)), None)


def phi_messages(messages: Sequence[dict[str, Any]], tools: Tools | None) -> list[dict[str, Any]]:
    """Phi-4-mini's template takes its tools as text in the system's message, and earlier calls only as content."""

    def spelled(entries: Tools) -> str:
        return json.dumps([each.get("function", each) for each in entries], ensure_ascii=False)

    shown = list(messages)
    for number, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            if not isinstance(calls, list) or not all(isinstance(each, dict) for each in calls):
                raise ArgumentError(f"messages[{number}]: expected tool_calls as a list of dicts, got {calls!r:.80}")
            shown[number] = message | {"content": f"{message['content']}{PHI.opening}{spelled(calls)}{PHI.closing}"}
    if tools:
        if shown[0]["role"] != "system":
            shown.insert(0, {"role": "system", "content": "You are a helpful assistant with some tools."})
        shown[0] = shown[0] | {"tools": spelled(tools)}
    return shown


def schemas_of(tools: Tools) -> dict[str, Mapping[str, Any]]:
    """Each tool's schema, by its name."""
    if not 0 < len(tools) <= MAX_TOOLS:
        raise ArgumentError(f"tools: expected 1 to {MAX_TOOLS:,}, got {len(tools):,}")
    schemas: dict[str, Mapping[str, Any]] = {}
    for tool in tools:
        function = tool.get("function", tool) if isinstance(tool, Mapping) else None
        name = function.get("name") if isinstance(function, Mapping) else None
        if function is None or not isinstance(name, str) or not re.fullmatch(r"[\w.:/-]{1,128}", name):
            raise ArgumentError(
                f"tools: expected a function with a name of letters, digits and _.:/-, got {tool!r:.80}"
            )
        if name in schemas:
            raise ArgumentError(f"tools: two are named {name}")
        schema = function.get("parameters") or {"additionalProperties": False}
        if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
            raise ArgumentError(f"tools: the parameters of {name} must be the JSON schema of an object")
        schemas[name] = {**schema, "type": "object"}
    return schemas


class ToolReader:
    """Holds back all that may be a call. What then is no whole call of a known tool comes back as text."""

    def __init__(self, form: ToolFormat, schemas: Mapping[str, Mapping[str, Any]]) -> None:
        self._form, self._schemas = form, schemas
        self._held = ""
        self._is_text = False  # an answer that can hold no call any more

    def push(self, text: str) -> str:
        """The part of the text so far that is sure to be content."""
        held, opening = self._held + text, self._form.opening
        if not opening:
            self._is_text = self._is_text or held.lstrip()[:1] not in ("", "{")
            sure = len(held) if self._is_text else 0
        else:
            if (start := held.find(opening)) < 0:
                start = len(held) - max(n for n in range(len(opening)) if held.endswith(opening[:n]))
            sure = len(held[:start].rstrip())
        self._held = held[sure:]
        return held[:sure]

    def finish(self) -> tuple[str, list[ToolCall]]:
        """The rest of the content, and the calls."""
        text, opening = self._held, self._form.opening
        content, calls, done, at = "", [], 0, 0
        while at < len(text) and (start := text.find(opening, at)) >= 0:
            try:
                found, end = self._calls_at(text, start + len(opening))
                calls += [self._checked(*each) for each in found]
            except (ValueError, RecursionError):
                if not opening:
                    break
                at = start + len(opening)
                continue
            content += text[done:start].rstrip()
            at = done = _after(text, _after(text, end, self._form.closing or ";"))
        return content + text[done:], calls

    def _calls_at(self, text: str, at: int) -> _Found:
        if head := _MISTRAL_HEAD.match(text, at):
            arguments, end = _json_at(text, head.end())
            return [(head[1], arguments)], end
        if call := _XML_CALL.match(text, at):
            values = {key: self._xml_value(call[1], key, value) for key, value in _XML_PARAMETER.findall(call[2])}
            return [(call[1], values)], call.end()
        value, end = _json_at(text, at)
        listed = value if isinstance(value, list) else [value]
        if not listed or not all(isinstance(each, dict) for each in listed):
            raise ValueError("no call")
        return [(each.get("name"), each.get("arguments", each.get("parameters", {}))) for each in listed], end

    def _xml_value(self, name: str, key: str, text: str) -> Any:
        """XML has only text, so the schema says what is JSON."""
        properties = self._schemas.get(name, {}).get("properties")
        schema = properties.get(key) if isinstance(properties, Mapping) else None
        if not isinstance(schema, Mapping) or re.search("'string'", str([schema.get("type"), schema.get("anyOf")])):
            return text
        try:
            return json.loads({"True": "true", "False": "false", "None": "null"}.get(text.strip(), text))
        except ValueError:
            return text

    def _checked(self, name: Any, arguments: Any) -> ToolCall:
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        if not isinstance(name, str) or name not in self._schemas or not isinstance(arguments, dict):
            raise ValueError("no call of a known tool")
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        text.encode()  # refuses half of a surrogate pair
        return ToolCall(name, text)


def _json_at(text: str, at: int) -> tuple[Any, int]:
    return json.JSONDecoder(strict=False).raw_decode(text, _after(text, at))


def _after(text: str, at: int, mark: str = "") -> int:
    """Past white space, and past `mark` if that comes next."""
    at = _SPACES.match(text, at).end()  # type: ignore[union-attr]
    return at + len(mark) if text.startswith(mark, at) else at
