"""The standard operators on strings: those that only move or compare them work on their numbers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from hybrid.ir.base.errors import DTypeError, UnsupportedError
from hybrid.onnx.element_types import STRING
from hybrid.onnx.operators.registry import OPERATORS
from hybrid.onnx.values import Strings, Value, plain

_FIRST, _ALL = slice(1), slice(None)
_MOVERS = "Identity Reshape Flatten Squeeze Unsqueeze Transpose Slice Split Expand Tile Compress"
_GATHERS = "Gather GatherElements GatherND ai.onnx.ml.ArrayFeatureExtractor"
# Which operands are strings.
_GIVE_STRINGS = {**dict.fromkeys(f"{_MOVERS} {_GATHERS}".split(), _FIRST), "Concat": _ALL, "Where": slice(1, None)}
_GIVE_NUMBERS = {"Equal": _ALL, "Shape": _FIRST, "Size": _FIRST}


def on_strings(name: str, inputs: Sequence[Value], attributes: Mapping[str, Any], **context: int) -> list[Value]:
    """The results of an operator that has strings among its operands."""
    if name == "Cast" and attributes.get("to") == STRING:
        return list(inputs)
    if (operands := _GIVE_STRINGS.get(name) or _GIVE_NUMBERS.get(name)) is None:
        if not name.startswith("ai.onnx.ml."):
            raise UnsupportedError("it is not supported for strings, which can be moved, compared and looked up")
        return OPERATORS[name](inputs, attributes, **context)
    if [n for n, each in enumerate(inputs) if isinstance(each, Strings)] != list(range(len(inputs))[operands]):
        raise DTypeError("it mixes strings and numbers")
    results = OPERATORS[name](list(map(plain, inputs)), attributes, **context)
    return [Strings(each) for each in results] if name in _GIVE_STRINGS else results  # type: ignore[arg-type]
