"""Products and activations that ONNX Runtime's optimiser has joined, and its early forms of standard operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from hybrid.core.dispatch import scalar_tensor
from hybrid.ir.base.errors import FormatError
from hybrid.onnx.known import Fixed, integer_of
from hybrid.onnx.operators import creation, indexing, pointwise, sampling
from hybrid.onnx.operators.products import gemm
from hybrid.onnx.operators.recurrent import ACTIVATIONS
from hybrid.onnx.operators.registry import chosen, operator
from hybrid.onnx.operators.spatial import conv
from hybrid.ops import activations
from hybrid.ops.shapes import movedim
from hybrid.tensors import Tensor

operator("com.microsoft.Gelu", widened=True)(lambda x: activations.gelu(x, "none"))
operator("com.microsoft.BiasGelu", widened=True)(lambda x, bias: activations.gelu(x + bias, "none"))
operator("com.microsoft.GatherND")(lambda x, indices: indexing.gather_nd(x, indices))
operator("com.microsoft.Trilu")(indexing.trilu)
operator("com.microsoft.GridSample", widened=True)(sampling.grid_sample)

# Each function, and its parameters in the order that the fused operators list them.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], dict[str, float]]] = {
    **ACTIVATIONS,
    "clip": (lambda x, low, high: x.maximum(low).minimum(high), {"low": -float("inf"), "high": float("inf")}),
    "hardswish": (activations.hardswish, {}),
    "parametricsoftplus": (lambda x, alpha, beta: pointwise.softplus(x * beta) * alpha, {"alpha": 1.0, "beta": 1.0}),
    "selu": (pointwise.selu, {"alpha": 1.6732631921768188, "gamma": 1.0507010221481323}),
}


@operator("com.microsoft.FastGelu", widened=True)
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return activations.gelu(x if bias is None else x + bias, "tanh")


@operator("com.microsoft.QuickGelu", widened=True)
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return pointwise.swish(x, alpha=alpha)


@operator("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul", widened=True)
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def operand(x: Tensor, rows_first: int, transposed: int) -> Tensor:
        x = movedim(x, 0, -2) if rows_first else x
        return x.mT if transposed and x.ndim > 1 else x

    product = operand(a, transBatchA, transA) @ operand(b, transBatchB, transB)
    return product if alpha == 1 else product * alpha


@operator("com.microsoft.FusedGemm", widened=True, options_of=gemm)
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: str,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **options: Any,
) -> Tensor:
    function, defaults = chosen("activation", activation.lower(), _ACTIVATIONS)
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    settings = {name: default if given.get(name) is None else given[name] for name, default in defaults.items()}
    return function(gemm(a, b, c, **options), **settings)


@operator("com.microsoft.FusedConv", widened=True, options_of=conv)
def fused_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    skip: Tensor | None = None,
    *,
    activation: str | None = None,
    activation_params: Sequence[float] = (),
    **options: Any,
) -> Tensor:
    y = conv(x, weight, bias, **options)
    y = y if skip is None else y + skip
    if activation is None:
        return y
    function, defaults = chosen("activation", activation.lower(), _ACTIVATIONS)
    if defaults and len(activation_params) != len(defaults):
        raise FormatError(f"activation_params: expected {len(defaults)} for {activation}, got {len(activation_params)}")
    return function(y, **dict(zip(defaults, activation_params, strict=False)))


@operator("com.microsoft.ExpandDims", limits="`axis` is known at import")
def expand_dims(x: Tensor, axis: Fixed) -> Tensor:
    return x.unsqueeze(integer_of(axis))


@operator("com.microsoft.Range")
def range_(start: Tensor, limit: Tensor, delta: Tensor | None = None) -> Tensor:
    return creation.range_(start, limit, scalar_tensor(1, start.dtype) if delta is None else delta)
