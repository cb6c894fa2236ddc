"""The bodies of OpenAI's two completion routes. A parameter that would change the result is honoured or refused."""

from __future__ import annotations

import reprlib
from codecs import BOM_UTF8
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

import orjson

from hybrid.ir.base.errors import ArgumentError
from hybrid.serve.limits import MAX_CHOICES
from hybrid.serve.refusals import JSON_KINDS, Refusal
from hybrid.text.generation.options import checked_number

_RANGES: dict[str, tuple[type, float, float]] = {
    "temperature": (Real, 0, 2),
    "presence_penalty": (Real, -2, 2),
    "frequency_penalty": (Real, -2, 2),
    "n": (Integral, 1, MAX_CHOICES),
    "max_completion_tokens": (Integral, 1, 1 << 63),
    "top_logprobs": (Integral, 0, 20),
}
_OPTIONS = (
    *("temperature", "top_p", "presence_penalty", "frequency_penalty", "seed", "max_tokens"),
    *("top_k", "min_p", "repetition_penalty"),  # beyond OpenAI's, as other servers have them
)
_COMMON = {"model", "n", "stream", "stream_options", "stop", "logit_bias", "logprobs", "response_format", *_OPTIONS}
_OF_CHAT = {
    *("messages", "max_completion_tokens", "top_logprobs", "chat_template_kwargs"),
    *("tools", "tool_choice", "parallel_tool_calls"),
}
_OF_COMPLETIONS = {"prompt", "echo", "best_of"}
_WITHOUT_EFFECT = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}
_NEUTRAL = {"suffix": "", "modalities": ["text"], "verbosity": "medium", "functions": [], "function_call": "none"}
_ROLES = ("system", "developer", "user", "assistant", "tool")
_DEFAULT_MAX_TOKENS = 16  # of /v1/completions


class Chat(NamedTuple):
    messages: list[dict[str, Any]]
    variables: dict[str, Any]
    tools: list[dict[str, Any]]  # that the prompt shows
    allowed: list[dict[str, Any]]  # those that may be called
    must_call: bool
    one_call: bool


class Order(NamedTuple):
    """A request, checked as far as that needs no model."""

    chat: Chat | None
    prompts: list[str | list[int]]  # if it is no chat
    options: dict[str, Any]  # as `Model.generate` names them
    n: int
    echo: bool
    stream: bool
    stream_usage: bool


def parsed_body(body: bytearray) -> dict[str, Any]:
    """Without the parameters that are null, which stands for the default."""
    try:
        request = orjson.loads(body.removeprefix(BOM_UTF8))
    except orjson.JSONDecodeError as error:
        raise Refusal(f"the body is no valid JSON: {error}") from None
    if not isinstance(request, dict):
        raise Refusal(f"expected the body to be an object, got {reprlib.repr(request)}")
    _field(request, "model", str)
    return {name: value for name, value in request.items() if value is not None}


def parse_order(request: dict[str, Any], is_chat: bool) -> Order:
    known = _COMMON | _WITHOUT_EFFECT | (_OF_CHAT if is_chat else _OF_COMPLETIONS)
    for name, value in request.items():
        if name not in known and value != _NEUTRAL.get(name):
            raise _unsupported(f"the parameter {reprlib.repr(name)}", name)
        if name in _RANGES:
            _number(name, value, *_RANGES[name])
    n, stream = request.get("n", 1), _field(request, "stream", bool, False)
    prompts = [] if is_chat else _prompts(request.get("prompt", ""))
    if n * len(prompts) > MAX_CHOICES:
        raise Refusal(f"{n * len(prompts):,} choices are past the limit of {MAX_CHOICES}", param="prompt")
    if request.get("best_of", n) != n:
        raise _unsupported("a best_of other than n", "best_of")
    if "stream_options" in request and not stream:
        raise Refusal("stream_options needs stream to be true", param="stream_options")
    usage = _field(_field(request, "stream_options", dict, {}), "include_usage", bool, False, "stream_options.")
    chat, echo = _chat(request) if is_chat else None, _field(request, "echo", bool, False)
    return Order(chat, prompts, _options(request, is_chat), n, echo, stream, usage)


def _field(entry: Any, name: str, kind: type, default: Any = None, within: str = "") -> Any:
    if not isinstance(entry, dict):
        raise Refusal(f"expected {within[:-1]} to be an object, got {reprlib.repr(entry)}", param=within[:-1])
    if (value := default if entry.get(name) is None else entry[name]) is None:
        raise Refusal(f"{within}{name} is missing", param=within + name, code="missing_required_parameter")
    if type(value) is not kind:
        message = f"expected {within}{name} to be {JSON_KINDS[kind]}, got {reprlib.repr(value)}"
        raise Refusal(message, param=within + name, code="invalid_type")
    return value


def _number(name: str, value: Any, kind: type, low: float, high: float) -> Any:
    try:
        return checked_number(name, value, kind, low, high)
    except ArgumentError as error:
        raise Refusal(str(error), param=name, code="invalid_value") from None


def _unsupported(what: str, param: str) -> Refusal:
    return Refusal(f"{what} is not supported", param=param[:100], code="unsupported_parameter")


def _prompts(prompt: Any) -> list[str | list[int]]:
    """The model checks the ids."""
    is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts: list[str | list[int]] = prompt if is_batch else [prompt]
    if not all(isinstance(each, str | list) for each in prompts):
        message = f"expected prompt to be a string, token ids, or a list of those, got {reprlib.repr(prompt)}"
        raise Refusal(message, param="prompt", code="invalid_type")
    return prompts


def _options(request: dict[str, Any], is_chat: bool) -> dict[str, Any]:
    options = {"temperature": 1.0, **{name: request[name] for name in _OPTIONS if name in request}}
    options |= {"stop": request.get("stop") or None, "logit_bias": _bias(request), "schema": _schema(request)}
    if not is_chat:
        options.setdefault("max_tokens", _DEFAULT_MAX_TOKENS)
        if "logprobs" in request:
            options["logprobs"] = _number("logprobs", request["logprobs"], *_RANGES["top_logprobs"])
        return options
    if "max_tokens" in request:
        _number("max_tokens", request["max_tokens"], *_RANGES["max_completion_tokens"])
    if (most := request.get("max_completion_tokens")) and options.setdefault("max_tokens", most) != most:
        raise Refusal("max_tokens and max_completion_tokens differ; give one of them", param="max_tokens")
    if _field(request, "logprobs", bool, False):
        options["logprobs"] = request.get("top_logprobs", 0)
    elif request.get("top_logprobs"):
        raise Refusal("top_logprobs needs logprobs to be true", param="top_logprobs")
    return options


def _bias(request: dict[str, Any]) -> dict[int, float]:
    bias = {}
    for id, value in _field(request, "logit_bias", dict, {}).items():
        if not (id.isascii() and id.isdecimal() and len(id) < 20):
            raise Refusal(
                f"expected the keys of logit_bias to be token ids, got {reprlib.repr(id)}", param="logit_bias"
            )
        bias[int(id)] = _number("logit_bias", value, Real, -100, 100)
    return bias


def _schema(request: dict[str, Any]) -> Mapping[str, Any] | None:
    form, any_object = _field(request, "response_format", dict, {"type": "text"}), {"type": "object"}
    kind = _field(form, "type", str, within="response_format.")
    if kind == "json_schema":
        described = _field(form, "json_schema", dict, within="response_format.")
        return dict(_field(described, "schema", dict, any_object, "response_format.json_schema."))
    if kind not in ("text", "json_object"):
        raise _unsupported(f"the response_format {reprlib.repr(kind)}", "response_format.type")
    if "schema" in form:
        raise Refusal("a schema belongs in response_format.json_schema.schema", param="response_format.schema")
    return None if kind == "text" else any_object


def _chat(request: dict[str, Any]) -> Chat:
    messages = [_message(each, f"messages[{index}].") for index, each in enumerate(_field(request, "messages", list))]
    if not messages:
        raise Refusal("expected at least one message", param="messages", code="empty_array")
    tools = _field(request, "tools", list, [])
    named = {_function_name(tool, f"tools[{index}]."): tool for index, tool in enumerate(tools)}
    if len(named) < len(tools):
        raise Refusal("two tools have the same name", param="tools")
    for index, tool in enumerate(tools):
        _field(tool["function"], "parameters", dict, {}, f"tools[{index}].function.")
    choice, one_call = request.get("tool_choice", "auto"), not _field(request, "parallel_tool_calls", bool, True)
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        allowed, within = _field(choice, "allowed_tools", dict, within="tool_choice."), "tool_choice.allowed_tools."
        names = [_function_name(each, f"{within}tools.") for each in _field(allowed, "tools", list, within=within)]
        mode = allowed.get("mode")
    elif isinstance(choice, dict):
        names, mode, one_call = [_function_name(choice, "tool_choice.")], "required", True
    else:
        names, mode = [] if choice == "none" else list(named), choice
    if mode not in ("none", "auto", "required"):
        raise Refusal(f"expected tool_choice none, auto or required, got {reprlib.repr(mode)}", param="tool_choice")
    if not named.keys() >= set(names) or (mode == "required" and not names):
        raise Refusal("tool_choice asks for a tool that is not among the tools", param="tool_choice")
    variables = _field(request, "chat_template_kwargs", dict, {})
    return Chat(messages, variables, tools, [named[name] for name in names], mode == "required", one_call)


def _function_name(tool: Any, within: str) -> str:
    if (kind := _field(tool, "type", str, "function", within)) != "function":
        raise _unsupported(f"a tool of the type {reprlib.repr(kind)}", f"{within}type")
    return str(_field(_field(tool, "function", dict, within=within), "name", str, within=f"{within}function."))


def _message(given: Any, within: str) -> dict[str, Any]:
    """As chat templates expect it: with one string of content, and with a call's arguments as an object."""
    if (role := _field(given, "role", str, within=within)) not in _ROLES:
        raise Refusal(f"expected a role out of {', '.join(_ROLES)}, got {reprlib.repr(role)}", param=f"{within}role")
    message = {name: value for name, value in given.items() if value is not None}
    for name in ("audio", "function_call"):
        if name in message:
            raise _unsupported(f"a message with {name}", within + name)
    if isinstance(parts := message.get("content"), list):
        message["content"] = "".join(_text(part, f"{within}content[{index}].") for index, part in enumerate(parts))
    content = _field(message, "content", str, message.get("refusal", "") if role == "assistant" else None, within)
    if calls := _field(message, "tool_calls", list, [], within):
        message["tool_calls"] = [_call(call, f"{within}tool_calls[{index}].") for index, call in enumerate(calls)]
    else:
        message.pop("tool_calls", None)  # templates ask whether the key is there
    return message | {"role": "system" if role == "developer" else role, "content": content}


def _text(part: Any, within: str) -> str:
    if (kind := _field(part, "type", str, within=within)) not in ("text", "refusal"):
        raise _unsupported(f"content of the type {reprlib.repr(kind)}", f"{within}type")
    return str(_field(part, kind, str, within=within))


def _call(call: Any, within: str) -> dict[str, Any]:
    name = _function_name(call, within)
    text = _field(call["function"], "arguments", str, within=f"{within}function.")
    try:
        return {**call, "function": {"name": name, "arguments": orjson.loads(text or "{}")}}
    except orjson.JSONDecodeError as error:
        raise Refusal(f"a call's arguments are no valid JSON: {error}", param=f"{within}function.arguments") from None
