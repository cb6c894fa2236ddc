"""Picks from `library.wgsl` the functions that a shader calls."""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path

_CALL = re.compile(r"\b(\w+)\(")
_TURNS_PER_LOOP = 36
_SIGNATURE = re.compile(r"^fn (\w+)\((.*?)\)(?: -> (\S+))? \{", re.MULTILINE)


@cache
def _functions() -> dict[str, str]:
    functions = {}
    for text in Path(__file__).with_suffix(".wgsl").read_text().strip().split("\n\n"):
        if signature := _SIGNATURE.search(text):
            name, parameters, result = signature.groups()
            functions[name] = text[signature.start() :]
            functions[f"{name}_x4"] = _for_four_lanes(name, re.findall(r"(\w+): (\w+)", parameters), result)
    return functions


def _for_four_lanes(name: str, parameters: list[tuple[str, str]], result: str) -> str:
    declared = ", ".join(f"{parameter}: vec4<{type}>" for parameter, type in parameters)
    calls = ", ".join(f"{name}({', '.join(f'{parameter}.{lane}' for parameter, _ in parameters)})" for lane in "xyzw")
    return f"fn {name}_x4({declared}) -> vec4<{result}> {{ return vec4({calls}); }}"


def has_function(name: str) -> bool:
    return name in _functions()


def calls_in(source: str) -> list[str]:
    """The name in each call, as often as it is called."""
    return _CALL.findall(source)


@cache
def turns_of(name: str) -> int:
    """At most how many loop turns one call of a function makes; 0 for one that is not in the library."""
    body = _functions().get(name, "").partition("{")[2]
    return body.count("for (") * _TURNS_PER_LOOP + sum(map(turns_of, calls_in(body)))


def called_by(source: str) -> dict[str, str]:
    """The text of each function that the source calls, directly or not."""
    found: dict[str, str] = {}
    pending = [source]
    while pending:
        for name in calls_in(pending.pop()):
            if name not in found and has_function(name):
                found[name] = _functions()[name]
                pending.append(found[name])
    return found
