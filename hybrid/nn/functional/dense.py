"""Linear maps, and one-hot rows."""

from __future__ import annotations

import math

from hybrid.core import dispatch, fused
from hybrid.ir.base.errors import ShapeError
from hybrid.ops import creation, indexing
from hybrid.ops.shapes import require_shape
from hybrid.tensors import Tensor


@fused.fused(fused.rows, lambda x, weight, bias: x.numel() * math.prod(weight._type.shape[:-1]) / 8)
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    plain = dispatch.is_tensor(x) and len(x._type.shape) > 1 and len(weight._type.shape) == 2
    if not plain and weight.ndim > 2:
        raise ShapeError(f"linear: expected a weight of 1 or 2 axes, got shape {list(weight.shape)}")
    product = dispatch.apply("matmul", x, weight.T) if plain else x.matmul(weight.T)
    if bias is None:
        return product
    result = product + bias
    if result._type.shape != product._type.shape:
        require_shape("linear: the result with its bias", result, product._type.shape)
    return result


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`"""
    return _linear(input, weight, bias)


def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input1 @ weight[k] @ input2 + bias[k]` for each output `k`."""
    if weight.ndim != 3:
        raise ShapeError(f"bilinear: expected a weight of 3 axes, got shape {list(weight.shape)}")
    require_shape("bilinear: input1", input1, (*input2.shape[:-1], weight.shape[1]))
    if bias is not None:
        require_shape("bilinear: bias", bias, weight.shape[:1])
    halves = linear(input2, weight.flatten(0, 1)).unflatten(-1, weight.shape[:2])
    product = (halves * input1.unsqueeze(-2)).sum(-1)
    return product if bias is None else product + bias


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """A new last axis, with a 1 at each index.

    >>> F.one_hot(hy.tensor([2]), 4)
    tensor([[0, 0, 1, 0]])
    """
    index = indexing.as_index(tensor)
    count = max(int(index.max()) + 1, 0) if isinstance(num_classes, int) and num_classes == -1 else num_classes
    classes = creation.arange(count, device=index.device)
    hot = dispatch.apply("bounded", index, limit=classes._type.shape[0]).unsqueeze(-1) == classes
    return dispatch.laid_out(hot.long(), None)
