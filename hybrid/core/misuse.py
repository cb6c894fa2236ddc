"""The wrapper of every public function, which takes PyTorch's other spellings, or says what is wrong with a call.

It is also where `out=`, autocast, shortcuts and complex arguments branch off.
"""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

from hybrid.core import casting, dispatch, shortcuts, tape
from hybrid.ir.base.dtypes import is_number
from hybrid.ir.base.errors import ArgumentError, AutogradError, DTypeError, Error, ShapeError

_SPELLINGS = {
    "axis": "dim",
    "keepdims": "keepdim",
    "value": "src",
    "size": "sizes",
    "split_size": "split_size_or_sections",
}
# Older scripts give these their factor by position, before the tensors: its keyword, and the count of arguments.
_FACTOR_FIRST = {"add": ("alpha", 3), "sub": ("alpha", 3), "addcmul": ("value", 4), "addcdiv": ("value", 4)}
# The functions of these modules depend on their arguments alone, and most give new tensors. So they may take shortcuts.
_PURE = frozenset(
    [f"hybrid.ops.{name}" for name in (
        "bessel", "contractions", "einsum", "elementary", "error_functions", "gamma_functions", "indexing", "matrices",
        "pointwise", "products", "reductions", "running", "scattering", "searching", "statistics", "transcendental",
    )]
    + [f"hybrid.nn.functional.{name}" for name in (
        "activations", "attention", "dense", "distances", "dropouts", "losses", "margins", "norms", "pixels", "pooling",
        "resampling", "windows",
    )]
)  # fmt: skip


def explain_misuse(namespace: dict[str, Any]) -> None:
    """Wraps a module's exported functions of tensors."""
    for name in namespace["__all__"]:
        function = namespace.get(name)
        if inspect.isfunction(function) and "Tensor" in function.__annotations__.values():
            namespace[name] = wrapper = explaining(function, name)
            wrapper.__module__, wrapper.__qualname__ = namespace["__name__"], name  # where pickle will look


def explain_methods(owner: type, *own: str) -> None:
    """Wraps the public methods that a class takes from other modules, and those of its `own` that are named."""
    for name, method in list(vars(owner).items()):
        is_taken = inspect.isfunction(method) and method.__module__ != owner.__module__
        if name in own or (is_taken and not name.startswith("_")):
            setattr(owner, name, explaining(method, name))


def explaining(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Other spellings are translated before the call. The rest is examined only once it has failed."""
    factor, count = _FACTOR_FIRST.get(name.rstrip("_"), ("", 0))
    is_pure = function.__module__ in _PURE and not name.endswith("_")

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        if options:
            known, spread, spellings = _parameters(function)
            for other, own in spellings:
                if other in options and own not in options:
                    options[own] = options.pop(other)
            if spread in options:  # as in zeros(size=(2, 3))
                args = (*args, options.pop(spread))
            if "device" in known or "options" in known:
                _drop_hints(options)
            if "out" in options and (out := options.pop("out")) is not None:
                if "dtype" in known and options.get("dtype") is None and dispatch.is_tensor(out):
                    options["dtype"] = out.dtype
                return _written(name, out, call(*args, **options))
        try:
            if casting.active.get() is None:
                return shortcuts.call(function, args, options) if is_pure else function(*args, **options)
            return casting.call(function, name, args, options)
        except (AttributeError, TypeError) as error:
            if count and len(args) == count and is_number(args[1]) and not options:
                return function(args[0], *args[2:], **{factor: args[1]})
            if function.__module__.startswith("hybrid.ops.") and is_complex([*args, *options.values()]):
                return with_complex(name, *args, **options)
            if not isinstance(error, Error):
                _check_fit(name, inspect.signature(function), args, options)
            raise

    return call


def is_complex(value: Any) -> bool:
    """Whether it is, or holds, a complex number, array, tensor or type."""
    if isinstance(value, list | tuple):
        return any(map(is_complex, value))
    dtype = getattr(value, "dtype", value)
    return isinstance(value, complex) or getattr(dtype, "kind", None) == "c"


def with_complex(name: str, *args: Any, **options: Any) -> Any:
    """Complex tensors are made of real ones, a layer above, and few programs need them."""
    return importlib.import_module("hybrid.complex_numbers").function(name)(*args, **options)


@functools.cache
def _parameters(function: Callable[..., Any]) -> tuple[frozenset[str], Any, list[tuple[str, str]]]:
    """A function's parameters, the one that takes any count of arguments, and the other spellings that it takes."""
    known = inspect.signature(function).parameters
    spread = next((key for key, each in known.items() if each.kind is each.VAR_POSITIONAL), None)
    return frozenset(known), spread, [pair for pair in _SPELLINGS.items() if pair[1] in known and pair[0] not in known]


def _drop_hints(options: dict[str, Any]) -> None:
    """A factory's options that change nothing."""
    options.pop("pin_memory", None)
    if "layout" in options and getattr(options["layout"], "name", options["layout"]) in (None, "strided"):
        del options["layout"]


def _written(name: str, out: Any, result: Any) -> Any:
    """`out`, with the result in it. One without elements takes the result's shape."""
    if isinstance(result, tuple) and isinstance(out, tuple | list) and len(out) == len(result):
        return tuple.__new__(type(result), [_written(name, *pair) for pair in zip(out, result, strict=True)])
    if not (dispatch.is_tensor(out) and dispatch.is_tensor(result)):
        raise ArgumentError(f"{name}: expected a tensor in out for each that it gives, got {type(out).__name__}")
    if tape.grad_mode.get() and (out.requires_grad or result.requires_grad):
        raise AutogradError(f"{name}: out cannot be used where a tensor requires a gradient")
    if result.dtype.kind not in (out.dtype.kind, "bool") and not out.dtype.is_floating_point:
        raise DTypeError(f"{name}: cannot store a {result.dtype} result in an out of {out.dtype}")
    if out._type.shape == result._type.shape:
        return out.copy_(result)
    if out._type.numel != 0:
        raise ShapeError(f"{name}: expected an out of shape {list(result.shape)} or empty, got {list(out.shape)}")
    out.data = result.to(out.device, out.dtype, copy=True)
    return out


def _check_fit(name: str, signature: inspect.Signature, args: Any, options: dict[str, Any]) -> None:
    known = signature.parameters
    try:
        bound = signature.bind(*args, **options)
    except TypeError as error:
        raise ArgumentError(f"{name}: {error}; it takes {', '.join(known)}") from None
    for key, value in bound.arguments.items():
        wanted = known[key].annotation == "Tensor" or (known[key].annotation == "Tensor | None" and value is not None)
        if wanted and known[key].kind is not inspect.Parameter.VAR_POSITIONAL and not dispatch.is_tensor(value):
            raise ArgumentError(f"{name}: expected a tensor as {key}, got {type(value).__name__}") from None
