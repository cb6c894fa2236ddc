"""The table of operators.

An operator is one function. Its positional parameters are the node's inputs, and it takes attributes by
their ONNX names. If it has the parameters `opset` or `outputs`, it gets the version in force, and how many
outputs the node has. It returns one value, or a tuple of them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from inspect import Parameter, signature
from typing import Any, TypeVar

from hybrid.ir.base.dtypes import float32
from hybrid.ir.base.errors import FormatError, UnsupportedError
from hybrid.onnx.half_precision import unrounded
from hybrid.onnx.values import Value
from hybrid.ops.promotion import converted
from hybrid.tensors import Tensor

Build = TypeVar("Build", bound=Callable[..., Any])
Choice = TypeVar("Choice")


@dataclass(frozen=True)
class Operator:
    build: Callable[..., Any]
    widened: bool  # half-precision operands are computed in float32, and the results have their type
    any_values: bool  # it takes more than tensors
    options_of: Callable[..., Any] | None  # the function whose keyword-only parameters its **options are
    limits: str  # for the documentation
    only: Mapping[str, Any]  # attributes that are supported with just this value, so `build` does not take them

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        passed_on = signature(self.options_of).parameters.values() if self.options_of else ()
        own = signature(self.build).parameters.values()
        options = (each for each in passed_on if each.kind is each.KEYWORD_ONLY)
        return {each.name: each for each in (*own, *options) if each.kind is not each.VAR_KEYWORD}

    def refused(self, attributes: Mapping[str, Any]) -> list[str]:
        """The attributes that it does not support."""
        return [
            f"{name}={value!r}" if name in self.only else f"the attribute {name!r}"
            for name, value in sorted(attributes.items())
            if name not in self.parameters and (name not in self.only or value != self.only[name])
        ]

    @cached_property
    def most_inputs(self) -> int | None:
        kinds = [each.kind for each in self.parameters.values()]
        return None if Parameter.VAR_POSITIONAL in kinds else kinds.count(Parameter.POSITIONAL_OR_KEYWORD)

    def __call__(self, inputs: Sequence[Value], attributes: Mapping[str, Any], **context: int) -> list[Value]:
        if refused := self.refused(attributes):
            raise UnsupportedError(f"it is not supported with {', '.join(refused)}")
        attributes = {name: value for name, value in attributes.items() if name not in self.only}
        for name, value in attributes.items():
            if value is None and name != "type":  # it would pass for one that is left out; Optional needs no type
                raise FormatError(f"{name}: the operator takes no attribute of this type")
            kind = str(self.parameters[name].annotation).removesuffix(" | None")
            if kind in ("int", "float", "str") and type(value).__name__ != kind:
                raise FormatError(f"{name}: expected {kind}, got {type(value).__name__}")
        given: list[Any] = list(inputs)
        while given and given[-1] is None and not self.any_values:
            given.pop()
        if not self.any_values and not all(isinstance(each, Tensor | None) for each in given):
            raise UnsupportedError("it is not supported for sequences, maps, strings or integers of under 8 bits")
        half = given[0].dtype if self.widened and given and given[0].dtype.is_half else None
        if half:
            given = [None if x is None else unrounded(x) for x in given]
        wanted = {name: value for name, value in context.items() if name in self.parameters and name not in attributes}
        returned = self.build(*given, **attributes, **wanted)
        results = list(returned) if isinstance(returned, tuple) else [returned]
        return [converted(x, half) if half and x is not None and x.dtype is float32 else x for x in results]


OPERATORS: dict[str, Operator] = {}


def operator(
    *names: str,
    widened: bool = False,
    any_values: bool = False,
    options_of: Callable[..., Any] | None = None,
    limits: str = "",
    only: Mapping[str, Any] | None = None,
) -> Callable[[Build], Build]:
    def register(build: Build) -> Build:
        OPERATORS.update(dict.fromkeys(names, Operator(build, widened, any_values, options_of, limits, only or {})))
        return build

    return register


def chosen(name: str, value: Any, choices: Mapping[Any, Choice]) -> Choice:
    """What an attribute's value stands for."""
    one_of(name, value, *choices)
    return choices[value]


def one_of(name: str, value: Any, *choices: Any) -> None:
    if value not in choices:
        raise FormatError(f"{name}: expected one of {', '.join(map(repr, choices))}, got {value!r}")
