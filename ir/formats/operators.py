"""The operations that a file may hold. Those that only rewrites make are absent on purpose.

Files outlive releases: to change an operation's attributes or meaning, raise its version here, and have
the reader translate the old one.
"""

from __future__ import annotations

from typing import NamedTuple


class Operator(NamedTuple):
    """`attributes` gives the kind of each: a method of the reader, `kind[]`, an optional `kind?`, or `one|other`."""

    version: int
    attributes: dict[str, str]


def _operators(names: str, version: int, **attributes: str) -> dict[str, Operator]:
    return dict.fromkeys(names.split(), Operator(version, attributes))


OPERATORS = {
    **_operators("constant", 1, value="weight"),
    **_operators("size", 1, value="size"),
    **_operators("iota", 1, length="size"),
    **_operators("exp log tanh erf sqrt sin cos atan floor round neg abs not copy", 1),
    **_operators("add sub mul div fmod pow maximum minimum and or xor shl shr eq lt le where", 1),
    **_operators("cast bitcast", 1, dtype="dtype"),
    **_operators("bounded", 1, limit="size"),
    **_operators("reshape broadcast", 1, shape="size[]"),
    **_operators("permute", 1, order="count[]"),
    **_operators("slice", 1, starts="size[]", steps="integer[]", shape="size[]"),
    **_operators("window", 1, axis="count", length="count", stride="count", dilation="count"),
    **_operators("place", 1, starts="size[]", steps="integer[]"),
    **_operators("concat take cumsum", 1, axis="count"),
    **_operators("sum prod max min", 1, axes="count[]"),
    **_operators("matmul", 1),
    **_operators("conv", 1, strides="count[]", pads="pair[]", dilations="count[]", groups="count"),
    **_operators("scatter", 1, axis="count", combine="set|add|mul|maximum|minimum"),
    **_operators("argsort", 1, axis="count", descending="flag"),
    **_operators("if", 1, then="region", otherwise="region", shapes="size[][]", dims="name[]"),
    **_operators(
        "while", 1, body="region", carried="count", count="size?", counter="name", turns="name?", dims="name[]"
    ),
    **_operators("size_of", 1, dims="name[]"),
    **_operators("result", 1, index="count"),
    **_operators("relu sigmoid", 1),
    **_operators("gelu", 1, approximate="none|tanh"),
    **_operators("softmax log_softmax", 1, axis="count"),
    **_operators("standardize rms_normalize", 1, axes="count[]", eps="number"),
    **_operators("attention", 1, scale="number", causal="flag"),
    **_operators("argmax", 1, axis="count", smallest="flag"),
    **_operators("pooled_max", 1, axes="count[]"),
    **_operators("overlap_add", 1, axis="count", extent="size", stride="count", dilation="count"),
    **_operators("random_bits random_uniform random_normal", 1, count="size", dtype="dtype"),
}

# What only older files hold. `migrations` builds each out of today's operations.
RETIRED = _operators("recur", 1, body="body")
