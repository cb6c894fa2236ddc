"""Rotary frequencies and the length of the context, from a file's settings."""

from __future__ import annotations

import math

import numpy as np

from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import ArgumentError, FormatError
from hybrid.text.config import Rotary, Rotation


def chosen_context(asked: int | None, trained: int, rotary: Rotary | None) -> int:
    """By default all that the model can take."""
    longest = max(trained, rotary.longest if rotary else 0)
    if asked is None:
        return longest
    if asked > longest:
        raise ArgumentError(f"context={asked:,} is past the {longest:,} positions that the model was trained for")
    return asked


def rotation_of(rotary: Rotary) -> Rotation:
    if rotary.size < 2 or rotary.size % 2 or rotary.base <= 1:
        raise FormatError(f"rotary positions need an even size and a base over 1, not {rotary.size} and {rotary.base}")
    frequencies = _plain(rotary)
    slowed = _yarn_ramp(rotary, *rotary.yarn) if rotary.yarn else 1.0
    frequencies = frequencies * (1 - slowed + slowed / rotary.factor)

    def divided(divisors: tuple[float, ...]) -> tuple[float, ...]:
        if divisors and (len(divisors) != len(frequencies) or not all(0 < each < math.inf for each in divisors)):
            raise FormatError(f"the model's rotary factors must be {len(frequencies)} positive numbers")
        return tuple((frequencies / (divisors or 1)).tolist())

    return Rotation(divided(rotary.divisors), rotary.scale, rotary.long_divisors and divided(rotary.long_divisors))


def yarn_scale(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def llama3_divisors(rotary: Rotary, factor: float, low: float, high: float, original: int) -> tuple[float, ...]:
    """What turns under `low` times in the original context is slowed by `factor`, and over `high` times not at all."""
    turns = original * _plain(rotary) / math.tau
    kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
    return tuple((1 / (kept + (1 - kept) / factor)).tolist())


def _plain(rotary: Rotary) -> Array:
    return rotary.base ** (-np.arange(0, rotary.size, 2) / rotary.size)


def _yarn_ramp(rotary: Rotary, fast: float, slow: float, rounded: bool) -> Array:
    start, end = (rotary.size / 2 * math.log(rotary.original / math.tau / each, rotary.base) for each in (fast, slow))
    if rounded:
        start, end = math.floor(start), math.ceil(end)
    start, end = max(start, 0), min(end, rotary.size - 1)
    return np.clip((np.arange(rotary.size // 2) - start) / (end - start or 0.001), 0, 1)
