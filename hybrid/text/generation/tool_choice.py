"""Which tools an answer may call, and the grammar that holds it to that."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from hybrid.ir.base.errors import ArgumentError

if TYPE_CHECKING:
    from hybrid.text.tokens.tools import ToolFormat, Tools

_ANY_TEXT = r"/(?s:.*)/"


def _function(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    function = tool.get("function", tool)
    return function if isinstance(function, Mapping) else {}


def chosen_tools(tools: Tools | None, choice: str) -> tuple[Tools, bool]:
    """The tools that may be called, and whether one must be."""
    if choice in ("auto", "none"):
        return (tools or ()) if choice == "auto" else (), False
    chosen = [tool for tool in tools or () if choice in ("required", _function(tool).get("name"))]
    if not chosen:
        raise ArgumentError(f"tool_choice is {reprlib.repr(choice)}, but there is no such tool")
    return chosen, True


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def call_grammar(form: ToolFormat, tools: Tools) -> str:
    """The grammar of one call of one of these tools, with arguments that fit its schema."""
    from hybrid.text.generation.constraints import json_rule, lark_grammar
    from hybrid.text.tokens.tools import schemas_of

    schemas = schemas_of(tools)
    choices = [f"{_literal(form.head.replace('NAME', name))} arguments{number}" for number, name in enumerate(schemas)]
    rules = [f"arguments{number}: {json_rule(schema)}" for number, schema in enumerate(schemas.values())]
    start = f"start: {_literal(form.opening)} ({' | '.join(choices)}) {_literal(form.tail + form.closing)}"
    return lark_grammar("\n".join([start, *rules]))


def grammar_with(form: ToolFormat, tools: Tools, must_call: bool, schema: Mapping[str, Any] | None) -> str | None:
    """None if the model is free. `schema` is that of an answer without a call."""
    if must_call:
        return call_grammar(form, tools)
    functions = list(map(_function, tools))
    if schema is None and not any(each.get("strict") for each in functions):
        return None
    from hybrid.text.generation.constraints import json_rule, lark_grammar

    held = [each if each.get("strict") else {**each, "parameters": {"type": "object"}} for each in functions]
    rules = [f"call: %lark {{\n{call_grammar(form._replace(opening=''), held)}\n}}"]
    opening = _literal(form.opening)
    if schema is not None:
        rules += [f"start: {opening} call | answer", f"answer: {json_rule(schema)}"]
    elif opening:  # the text is free up to each opening
        rules += ["start: (opened call)* TEXT", f"opened[lazy]: TEXT {opening}", f"TEXT: {_ANY_TEXT}"]
    else:
        rules += [r"start: call | /\s*[^{\s](?s:.*)/"]
    return lark_grammar("\n".join(rules))
