"""Linear layers, norms and attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from hybrid.core import dispatch
from hybrid.core.traced_size import for_user
from hybrid.ir.base import sizes
from hybrid.ir.base.dtypes import bool_, is_number
from hybrid.ir.base.sizes import Size
from hybrid.nn import functional as F
from hybrid.ops import shapes
from hybrid.ops.pointwise import where
from hybrid.ops.promotion import converted
from hybrid.ops.shapes import view
from hybrid.pytorch.operators.registry import operator, operators
from hybrid.pytorch.values import shape_of
from hybrid.tensors import Tensor

Maybe = Tensor | None


def _moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Spelled as in `standardize`, so that a program computes them once."""
    x = x.float() if x.dtype.is_half else x
    mean = x.mean(axes, True)
    return mean, (x - mean).square().mean(axes, True)


@operator("native_layer_norm")
def _layer_norm(x: Tensor, shape: Sequence[Size], weight: Maybe, bias: Maybe, eps: float) -> Sequence[Tensor]:
    mean, variance = _moments(x, range(x.ndim - len(shape), x.ndim))
    return F.layer_norm(x, shape, weight, bias, eps), mean, (variance + eps).rsqrt()  # type: ignore[arg-type]


@operator("native_group_norm")
def _group_norm(
    x: Tensor, weight: Maybe, bias: Maybe, batch: Size, channels: int, area: Size, groups: int, eps: float
) -> Sequence[Tensor]:
    mean, variance = _moments(view(x, batch, groups, channels // groups * area), [2])
    return F.group_norm(x, groups, weight, bias, eps), mean.squeeze(2), (variance + eps).rsqrt().squeeze(2)


@operator("_native_batch_norm_legit_functional")
def _batch_norm(
    x: Tensor, weight: Maybe, bias: Maybe, mean: Any, variance: Any, training: bool, momentum: float, eps: float
) -> Sequence[Maybe]:
    """The output, the batch's mean and inverse deviation, and the new running statistics."""
    if not training:
        return F.batch_norm(x, mean, variance, weight, bias, eps=eps), x.new_zeros(0), x.new_zeros(0), mean, variance
    axes = (0, *range(2, x.ndim))
    own_mean, own_variance = (each.flatten() for each in _moments(x, axes))
    if mean is not None:
        count = sizes.product((shape_of(x)[0], *shape_of(x)[2:]))
        mean = mean + (own_mean - mean) * momentum
        variance = variance + (own_variance * count / (count - 1) - variance) * momentum
    y, per_channel = dispatch.apply("standardize", x, axes=axes, eps=eps), (shape_of(x)[1], *[1] * (x.ndim - 2))
    y = y if weight is None else y * view(weight, per_channel)
    return y if bias is None else y + view(bias, per_channel), own_mean, (own_variance + eps).rsqrt(), mean, variance


@operator("instance_norm")
def _instance_norm(
    x: Tensor, weight: Maybe, bias: Maybe, mean: Maybe, variance: Maybe, own: bool, _: float, eps: float, _cudnn: bool
) -> Tensor:
    if own:
        return F.group_norm(x, x.shape[1], weight, bias, eps)
    return F.batch_norm(x, mean, variance, weight, bias, eps=eps)


@operator("_weight_norm")
def _weight_norm(direction: Tensor, length: Tensor, dim: int) -> Tensor:
    others = [axis for axis in range(direction.ndim) if dim == -1 or axis != dim % direction.ndim]
    return direction * (length / (direction.norm(2, others, True) if others else direction.abs()))


def _grouped(x: Tensor, heads: Any) -> Tensor:
    return x if x.ndim < 3 or x.shape[-3] in (1, heads) else shapes.repeated(x, x.ndim - 3, heads // x.shape[-3])


@operator("scaled_dot_product_attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Maybe,
    dropout: float,
    causal: bool,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key, value = (_grouped(each, query.shape[-3]) for each in (key, value))
    if not is_number(scale := _scale(query, scale)):
        query, scale = query * scale, 1.0
    if dropout:
        return F.scaled_dot_product_attention(query, key, value, mask, dropout, causal, scale=scale)
    masks = [] if mask is None else [mask if mask.dtype is bool_ else converted(mask, query.dtype)]
    return dispatch.apply("attention", query, key, value, *masks, scale=float(scale), causal=bool(causal))


def _scale(query: Tensor, scale: Any) -> Any:
    return for_user(shape_of(query)[-1] or 1) ** -0.5 if scale is None else scale


@operator("_scaled_dot_product_flash_attention_for_cpu")
def _flash_attention(
    query: Tensor, key: Tensor, value: Tensor, dropout: float, causal: bool, attn_mask: Maybe = None, scale: Any = None
) -> Sequence[Tensor]:
    """With the log of each row's sum, which is 0 for a query with no key left."""
    scores = query @ _grouped(key, query.shape[-3]).mT * _scale(query, scale)
    masks = [] if attn_mask is None else [attn_mask]
    sums = dispatch.apply_body("masked_scores", scores, *masks, causal=causal).logsumexp(-1)
    return attention(query, key, value, attn_mask, dropout, causal, scale, True), where(sums == -math.inf, 0, sums)


operators(
    {
        "linear": F.linear,
        "layer_norm": lambda x, shape, weight, bias, eps, _cudnn: F.layer_norm(x, shape, weight, bias, eps),
        "group_norm": lambda x, groups, weight, bias, eps, _cudnn: F.group_norm(x, groups, weight, bias, eps),
        "rms_norm": F.rms_norm,
        # One that moves its running statistics reaches us as the functional form.
        "batch_norm": lambda *args: _batch_norm(*args[:-1])[0],
        "_native_batch_norm_legit_no_training": lambda x, weight, bias, mean, variance, momentum, eps: _batch_norm(
            x, weight, bias, mean, variance, False, momentum, eps
        ),
        "_native_batch_norm_legit.no_stats": lambda x, weight, bias, *rest: _batch_norm(
            x, weight, bias, None, None, *rest
        ),
    }
)
