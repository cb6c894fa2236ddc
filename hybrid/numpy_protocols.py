"""NumPy's functions on tensors.

Those in the tables run as our operations, so they keep the gradient and the device. Any other call reads
the tensors as arrays, as `numpy.asarray` does, which a tensor that requires a gradient refuses.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from hybrid.core import dispatch
from hybrid.ir.base import dtypes
from hybrid.ops import creation, matrices, pointwise, products, reductions, shapes, transcendental
from hybrid.ops.einsum import einsum
from hybrid.ops.promotion import promoted

_SAME_NAME = (
    "add sqrt square floor ceil trunc sign maximum minimum "
    "floor_divide remainder fmod isnan isinf isfinite logical_and logical_or logical_not "
    "bitwise_and bitwise_or bitwise_xor"
)
_TRANSCENDENTAL = "exp expm1 log log2 log10 log1p sin cos tan tanh"
_RENAMED = {
    "subtract": "sub", "multiply": "mul", "divide": "div", "power": "pow", "negative": "neg", "absolute": "abs",
    "rint": "round", "invert": "bitwise_not", "equal": "eq", "not_equal": "ne", "less": "lt",
    "less_equal": "le", "greater": "gt", "greater_equal": "ge",
}  # fmt: skip


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, axis=None, *, keepdims=False: NotImplemented if axis == () else function(a, axis, keepdims)


def _spread(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, axis=None, *, ddof=0, keepdims=False: function(_real(a), axis, None, keepdims, correction=ddof)


def _real(x: Any) -> Any:
    return x if x.is_floating_point() else x.float()


def _concatenate(arrays: Any, axis: int | None = 0) -> Any:
    return shapes.cat([x.flatten() for x in arrays] if axis is None else arrays, axis or 0)


def _dot(a: Any, b: Any) -> Any:
    a, b = promoted(a, b)
    return a * b if 0 in (a.ndim, b.ndim) else a @ b if b.ndim <= 2 else NotImplemented


@cache
def _table() -> Mapping[Any, Callable[..., Any]]:
    from hybrid import linalg

    names = {name: name for name in _SAME_NAME.split()} | _RENAMED
    table: dict[Any, Callable[..., Any]] = {
        **{getattr(np, theirs): getattr(pointwise, ours) for theirs, ours in names.items()},
        **{getattr(np, name): getattr(transcendental, name) for name in _TRANSCENDENTAL.split()},
        np.arctan: transcendental.atan,
        np.matmul: lambda a, b: products.matmul(*promoted(a, b)),
        np.dot: _dot,
        np.einsum: lambda subscripts, *operands: einsum(subscripts, *promoted(*operands)),
        np.sum: _reduction(reductions.sum),
        np.prod: _reduction(reductions.prod),
        np.mean: _reduction(lambda a, *rest: reductions.mean(_real(a), *rest)),
        **dict.fromkeys((np.max, np.amax), _reduction(reductions.amax)),
        **dict.fromkeys((np.min, np.amin), _reduction(reductions.amin)),
        np.argmax: _reduction(reductions.argmax),
        np.argmin: _reduction(reductions.argmin),
        np.all: _reduction(lambda a, *rest: reductions.all(a.bool(), *rest)),
        np.any: _reduction(lambda a, *rest: reductions.any(a.bool(), *rest)),
        np.var: _spread(reductions.var),
        np.std: _spread(reductions.std),
        np.cumsum: lambda a, axis=None: a.flatten().cumsum(0) if axis is None else a.cumsum(axis),
        np.clip: lambda a, a_min, a_max: pointwise.clamp(creation.as_tensor(a), a_min, a_max),
        np.where: lambda condition, x, y: pointwise.where(creation.as_tensor(condition).bool(), x, y),
        np.shape: lambda a: a.shape,
        np.ndim: lambda a: a.ndim,
        np.size: lambda a: a.numel(),
        np.reshape: lambda a, shape: shapes.reshape(a, shape),
        np.transpose: lambda a, axes=None: a.T if axes is None else a.permute(axes),
        np.swapaxes: lambda a, axis1, axis2: a.transpose(axis1, axis2),
        np.broadcast_to: lambda array, shape: shapes.expand(array, shape),
        np.concatenate: _concatenate,
        np.stack: lambda arrays, axis=0: shapes.stack(arrays, axis),
        np.tril: lambda m, k=0: matrices.tril(m, k) if m.ndim > 1 else NotImplemented,
        np.triu: lambda m, k=0: matrices.triu(m, k) if m.ndim > 1 else NotImplemented,
        np.zeros_like: lambda a: creation.zeros_like(a),
        np.ones_like: lambda a: creation.ones_like(a),
        np.linalg.inv: lambda a: linalg.inv(_real(a)),
        np.linalg.svd: lambda a, full_matrices=True: linalg.svd(_real(a), full_matrices),
    }
    return table


def _each(value: Any, convert: Callable[[Any], Any]) -> Any:
    return type(value)(_each(item, convert) for item in value) if type(value) in (list, tuple) else convert(value)


def _as_operand(value: Any) -> Any:
    return creation.tensor(value) if isinstance(value, np.ndarray) else value


def _as_array(value: Any) -> Any:
    return np.asarray(value) if dispatch.is_tensor(value) else value


def _on_arrays(function: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    return function(*_each(args, _as_array), **{name: _each(value, _as_array) for name, value in options.items()})


def array_function(_: Any, function: Any, types: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    if ours := _table().get(function):
        try:
            inspect.signature(ours).bind(*args, **options)
        except TypeError:  # an argument such as `out` or `where`, which only NumPy has
            return _on_arrays(function, args, options)
        if (result := ours(*_each(args, _as_operand), **options)) is not NotImplemented:
            return result
    return _on_arrays(function, args, options)


def array_ufunc(_: Any, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    if method != "__call__" or options or ufunc not in _table():
        return _on_arrays(getattr(ufunc, method), inputs, options)
    return _table()[ufunc](*(x if dtypes.is_number(x) else creation.as_tensor(x) for x in inputs))
