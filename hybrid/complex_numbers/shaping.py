"""Making and converting complex tensors, and the functions that treat both parts alike."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from hybrid.complex_numbers.pairs import ComplexTensor, ComplexType, as_complex, refuse_gradient
from hybrid.core.devices import Device
from hybrid.ir.base.errors import DTypeError
from hybrid.ops import creation, sampling

_ON_EACH_PART = """
    broadcast_to chunk clone contiguous cpu cumsum detach diag diag_embed diagonal expand flatten flip gather
    index_select mean movedim narrow neg permute repeat repeat_interleave reshape roll select split squeeze sum t tile
    transpose tril triu unbind unflatten unfold unsqueeze view
"""


def _on_each_part(name: str) -> Callable[..., Any]:
    def function(input: ComplexTensor, *args: Any, **options: Any) -> Any:
        if "dtype" in options or (name == "view" and hasattr(args[0], "is_floating_point")):
            raise DTypeError(f"{name} of a complex tensor takes no dtype; convert it with to()")
        real, imag = (getattr(part, name)(*args, **options) for part in (input.real, input.imag))
        return tuple(map(ComplexTensor, real, imag)) if isinstance(real, tuple) else ComplexTensor(real, imag)

    return function


def to(input: Any, *targets: Any, dtype: Any = None, device: Any = None, **options: Any) -> Any:
    for target in targets:
        if hasattr(target, "dtype"):
            dtype, device = target.dtype, target.device
        else:
            dtype, device = (dtype, target) if isinstance(target, str | Device) else (target, device)
    if dtype is not None and not isinstance(dtype, ComplexType):
        raise DTypeError(f"a complex tensor as {dtype} would lose its imaginary part; take its real, or its abs()")
    if not isinstance(input, ComplexTensor):
        options["copy"] = True  # or the real part would be the input itself
    part = dtype.part if dtype else None
    return as_complex(input, dtype).each(lambda x: x.to(dtype=part, device=device, **options))


def tensor(data: Any, dtype: Any = None, device: Any = None, requires_grad: bool = False) -> Any:
    refuse_gradient(requires_grad)
    return to(np.array(data) if isinstance(data, np.generic) else data, dtype=dtype, device=device, copy=True).detach()


def from_numpy(ndarray: Any) -> ComplexTensor:
    return ComplexTensor(creation.from_numpy(ndarray.real), creation.from_numpy(ndarray.imag))


def _factory(real: Callable[..., Any], imag: Callable[..., Any], scale: float = 1) -> Callable[..., ComplexTensor]:
    def make(*size: Any, dtype: ComplexType, requires_grad: bool = False, **options: Any) -> ComplexTensor:
        refuse_gradient(requires_grad)
        return ComplexTensor(*(each(*size, dtype=dtype.part, **options) * scale for each in (real, imag)))

    return make


def _like(name: str) -> Callable[..., Any]:
    def make(input: Any, *, dtype: Any = None, device: Any = None, **options: Any) -> Any:
        dtype = dtype or input.dtype
        of_reals = sampling if "rand" in name else creation
        factory = _FACTORIES[name] if isinstance(dtype, ComplexType) else getattr(of_reals, name)
        return factory(input.shape, dtype=dtype, device=device or input.device, **options)

    return make


_FACTORIES = {
    "zeros": _factory(creation.zeros, creation.zeros),
    "empty": _factory(creation.zeros, creation.zeros),
    "ones": _factory(creation.ones, creation.zeros),
    "rand": _factory(sampling.rand, sampling.rand),
    "randn": _factory(sampling.randn, sampling.randn, math.sqrt(0.5)),
}
_MAKING: dict[str, Callable[..., Any]] = {
    **_FACTORIES,
    **{f"{name}_like": _like(name) for name in _FACTORIES},
    "tensor": tensor,
    "from_numpy": from_numpy,
    "as_tensor": lambda data, dtype=None, device=None: to(data, dtype=dtype, device=device),
}
NO_METHODS = {*_MAKING, "cat", "concat", "einsum", "stack", "where"}
FUNCTIONS = {name: _on_each_part(name) for name in _ON_EACH_PART.split()} | _MAKING | {"to": to, "type_as": to}
