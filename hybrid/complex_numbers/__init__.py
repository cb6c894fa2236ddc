"""Complex tensors, as pairs of real ones. So gradients, `jit` and both back ends need to know nothing of them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from hybrid.complex_numbers import arithmetic, shaping
from hybrid.complex_numbers.pairs import ComplexTensor, as_complex
from hybrid.ir.base.errors import UnsupportedError

_FUNCTIONS: dict[str, Callable[..., Any]] = arithmetic.FUNCTIONS | shaping.FUNCTIONS


def function(name: str) -> Callable[..., Any]:
    """What the public function of that name does when an argument is complex."""
    if name not in _FUNCTIONS:
        raise UnsupportedError(f"{name} does not take complex numbers; apply it to view_as_real, or to real and imag")
    return _FUNCTIONS[name]


def _in_place(name: str) -> Callable[..., ComplexTensor]:
    return lambda z, other, **options: z.copy_(_FUNCTIONS[name](z.clone(), other, **options))


def _mirrored(name: str) -> Callable[..., Any]:
    return lambda z, other: _FUNCTIONS[name](as_complex(other, z.dtype), z)


for _name in _FUNCTIONS.keys() - shaping.NO_METHODS:
    setattr(ComplexTensor, _name, functools.partialmethod(_FUNCTIONS[_name]))
for _name, _operator in {"add": "add", "sub": "sub", "mul": "mul", "div": "truediv", "matmul": "matmul"}.items():
    setattr(ComplexTensor, f"__{_operator}__", _FUNCTIONS[_name])
    setattr(ComplexTensor, f"__r{_operator}__", _mirrored(_name))
    setattr(ComplexTensor, f"__i{_operator}__", _in_place(_name))
    setattr(ComplexTensor, f"{_name}_", _in_place(_name))
setattr(ComplexTensor, "__rpow__", _mirrored("pow"))  # noqa: B010
for _name in ("neg", "abs", "pow", "eq", "ne"):
    setattr(ComplexTensor, f"__{_name}__", _FUNCTIONS[_name])
