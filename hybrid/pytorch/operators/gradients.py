"""The operators of backward passes. Most are the gradient that our own rules give for the forward operator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from hybrid import autograd
from hybrid.core import dispatch, tape
from hybrid.ir.base.sizes import Size
from hybrid.ops import creation, indexing
from hybrid.ops.pointwise import where
from hybrid.ops.shapes import view
from hybrid.pytorch.operators.layers import Maybe, attention
from hybrid.pytorch.operators.registry import OPERATORS, operator
from hybrid.pytorch.operators.windows import convolution
from hybrid.pytorch.values import shape_of
from hybrid.tensors import Tensor


def _gradients(function: Callable[..., Tensor], seed: Tensor, *operands: Tensor) -> Sequence[Any]:
    with tape.recording(True):
        leaves = [dispatch.from_node(dispatch.value_of(each)).requires_grad_() for each in operands]
        result = function(*leaves)
    return autograd.grad(result, leaves, view(seed, shape_of(result)))


def _masked(results: Sequence[Maybe], wanted: Sequence[bool]) -> list[Maybe]:
    return [each if flag else None for each, flag in zip(results, wanted, strict=True)]


@operator("convolution_backward")
def _convolution(seed: Tensor, x: Tensor, weight: Tensor, _bias_shape: Any, *settings: Any) -> list[Maybe]:
    found = _gradients(lambda x, weight: convolution(x, weight, None, *settings[:-1]), seed, x, weight)
    return _masked([*found, seed.sum((0, *range(2, seed.ndim)))], settings[-1])


def _through_standardizing(seed: Tensor, standard: Tensor, scale: Tensor, axes: Sequence[int]) -> Tensor:
    return (seed - seed.mean(axes, True) - standard * (seed * standard).mean(axes, True)) * scale


@operator("native_layer_norm_backward")
def _layer_norm(
    seed: Tensor, x: Tensor, shape: Sequence[Size], mean: Tensor, scale: Tensor, weight: Maybe, _: Maybe, wanted: Any
) -> list[Maybe]:
    standard, rows = (x - mean) * scale, range(x.ndim - len(shape))
    scaled = seed if weight is None else seed * weight
    own = _through_standardizing(scaled, standard, scale, range(len(rows), x.ndim))
    return _masked([own, *(each.sum(rows) if rows else each for each in (seed * standard, seed))], wanted)


@operator("native_group_norm_backward")
def _group_norm(seed: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: Maybe, *rest: Any) -> list[Maybe]:
    batch, channels, area, groups, wanted = rest
    seed, grouped = (view(each, batch, groups, channels // groups, area) for each in (seed, x))
    mean, scale = (view(each, batch, groups, 1, 1) for each in (mean, scale))
    standard = (grouped - mean) * scale
    own = _through_standardizing(
        seed if weight is None else seed * view(weight, groups, -1, 1), standard, scale, (2, 3)
    )
    return _masked([view(own, shape_of(x)), *(each.sum((0, 3)).flatten() for each in (seed * standard, seed))], wanted)


@operator("embedding_dense_backward")
def _embedding(seed: Tensor, index: Tensor, count: Size, padding: int, by_frequency: bool) -> Tensor:
    index = indexing.as_index(index)

    def summed(rows: Tensor) -> Tensor:
        return dispatch.apply("scatter", rows.new_zeros(count, shape_of(rows)[-1]), index, rows, axis=0, combine="add")

    total = summed(where((index == padding).unsqueeze(-1), 0, seed) if padding >= 0 else seed)
    return total / summed(creation.ones_like(index).unsqueeze(-1)).maximum(1) if by_frequency else total


def _of_pooling(rank: int) -> None:
    @operator(f"avg_pool{rank}d_backward")
    def average(seed: Tensor, x: Tensor, *settings: Any) -> Any:
        return _gradients(lambda x: OPERATORS[f"avg_pool{rank}d"](x, *settings), seed, x)[0]

    @operator(f"_adaptive_avg_pool{rank}d_backward")
    def adaptive(seed: Tensor, x: Tensor) -> Any:
        return _gradients(lambda x: OPERATORS[f"adaptive_avg_pool{rank}d"](x, shape_of(seed)[-rank:]), seed, x)[0]

    @operator(f"max_pool{rank}d_with_indices_backward adaptive_max_pool{rank}d_backward")
    def largest(seed: Tensor, x: Tensor, *settings: Any) -> Tensor:
        zeros, places = creation.zeros_like(x).flatten(-rank), settings[-1].flatten(-rank)
        return view(indexing.scatter_add(zeros, -1, places, seed.flatten(-rank)), shape_of(x))


_of_pooling(2)
_of_pooling(3)


@operator("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention(
    seed: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any, attn_mask: Maybe = None, scale: Any = None
) -> Sequence[Tensor]:
    _output, _sums, dropout, causal = rest
    return _gradients(
        lambda q, k, v: attention(q, k, v, attn_mask, dropout, causal, scale, True), seed, query, key, value
    )
