"""What a caller may ask of one generation, and the checks of it."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

import numpy as np

from hybrid.ir.base.errors import ArgumentError, OutOfRangeError

MAX_STOPS, MAX_STOP_CHARACTERS = 64, 1024
MAX_ALTERNATIVES = 1024

_RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (Integral, 0, math.inf),
    "temperature": (Real, 0, 1e6),
    "top_k": (Integral, 0, math.inf),
    "top_p": (Real, 0, 1),
    "min_p": (Real, 0, 1),
    "repetition_penalty": (Real, 0.001, 1000),
    "presence_penalty": (Real, -1000, 1000),
    "frequency_penalty": (Real, -1000, 1000),
    "seed": (Integral, -(1 << 63), (1 << 64) - 1),
    "logprobs": (Integral, 0, MAX_ALTERNATIVES),
}


class ContextError(ArgumentError):
    """More tokens than the model's context holds."""


@dataclass(frozen=True, kw_only=True)
class Options:
    max_tokens: int | None = None
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    stop: Sequence[str] = ()
    seed: int | None = None
    logprobs: int | None = None  # how many alternatives to list beside each token
    logit_bias: Mapping[int, float] | None = None
    schema: Mapping[str, Any] | None = None


def checked_options(given: Mapping[str, Any], vocabulary: int) -> Options:
    """None stands for an option's default."""
    names = [field.name for field in fields(Options)]
    if unknown := [name for name in given if name not in names]:
        raise ArgumentError(f"there is no option {unknown[0]!r}; the options are {', '.join(names)}")
    values = {name: value for name, value in given.items() if value is not None}
    if isinstance(values.get("logprobs"), bool) and values.pop("logprobs"):
        values["logprobs"] = 0
    for name in _RANGES.keys() & values.keys():
        values[name] = checked_number(name, values[name], *_RANGES[name])
    if values.keys() & {"top_k", "top_p", "min_p", "seed"}:  # which would mean nothing without a draw
        values.setdefault("temperature", 1.0)
    values["stop"] = _checked_stops(values.get("stop", ()))
    if "logit_bias" in values:
        values["logit_bias"] = _checked_bias(values["logit_bias"], vocabulary)
    if not isinstance(values.get("schema", {}), Mapping):
        raise ArgumentError(f"schema: expected a JSON schema as a dict, got {reprlib.repr(values['schema'])}")
    return Options(**values)


def checked_number(name: str, value: Any, kind: type, low: float, high: float) -> Any:
    """`kind` is `Integral` or `Real`."""
    if not _is_within(value, kind, low, high):
        span = f"of at least {low:,}" if high == math.inf else f"from {low:,} to {high:,}"
        number = "a whole number" if kind is Integral else "a number"
        raise ArgumentError(f"{name}: expected {number} {span}, got {reprlib.repr(value)}")
    return int(value) if kind is Integral else float(value)


def _is_within(value: Any, kind: type, low: float, high: float) -> bool:
    return bool(not isinstance(value, bool) and issubclass(type(value), kind) and low <= value <= high)


def _checked_stops(stop: Any) -> tuple[str, ...]:
    stops = tuple(stop) if isinstance(stop, list | tuple | set | frozenset) else (stop,)
    if len(stops) > MAX_STOPS or not all(isinstance(x, str) and 0 < len(x) <= MAX_STOP_CHARACTERS for x in stops):
        raise ArgumentError(
            f"stop: expected up to {MAX_STOPS} strings of 1 to {MAX_STOP_CHARACTERS:,} characters, "
            f"got {reprlib.repr(stop)}"
        )
    return stops


def _checked_bias(bias: Any, vocabulary: int) -> dict[int, float]:
    if not isinstance(bias, Mapping):
        raise ArgumentError(f"logit_bias: expected a mapping from token ids to numbers, got {reprlib.repr(bias)}")
    return {
        checked_number("logit_bias", id, Integral, 0, vocabulary - 1): (
            value if value == -math.inf else checked_number("logit_bias", value, Real, -1e30, 1e30)
        )
        for id, value in bias.items()
    }


def checked_ids(ids: Any, vocabulary: int) -> list[int]:
    """From a list, an array or a tensor."""
    listed = ids.tolist() if hasattr(ids, "tolist") else ids
    if isinstance(listed, str | bytes | Mapping | set) or not isinstance(listed, Iterable):
        raise ArgumentError(f"expected a list of token ids, got {reprlib.repr(ids)}")
    listed = list(listed)
    if not listed:
        raise ArgumentError("expected at least one token, got none")
    for id in listed:
        if type(id) is not int and not isinstance(id, np.integer):
            raise ArgumentError(f"expected each token id to be a whole number, got {reprlib.repr(id)}")
        if not 0 <= id < vocabulary:
            raise OutOfRangeError(f"the token id {id} is outside the vocabulary of {vocabulary:,}")
    return list(map(int, listed))
