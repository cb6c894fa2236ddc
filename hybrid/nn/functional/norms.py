"""Normalisation by the statistics of a layer, a group or a batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from hybrid.core import dispatch, fused, layout, shortcuts, tape
from hybrid.core.capture import active_trace
from hybrid.core.traced_size import as_shape
from hybrid.ir.base.errors import ArgumentError, ShapeError
from hybrid.ir.base.sizes import Shape, product
from hybrid.ir.base.types import require_at_least, require_equal
from hybrid.ops import spatial
from hybrid.ops.promotion import finfo
from hybrid.tensors import Tensor

Epsilon: TypeAlias = float | Tensor


def _check_shapes(name: str, input: Tensor, shape: Shape, *vectors: Tensor | None) -> None:
    for each in vectors:
        if each is not None and each._type.shape != shape:
            raise ShapeError(
                f"{name}: an input of shape {list(input.shape)} needs weights and statistics "
                f"of shape {list(shape)}, got {list(each.shape)}"
            )


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """A 16-bit input keeps its type beside float32 weights."""
    y = x if weight is None else x * weight
    y = y if bias is None else y + bias
    return y.to(x.dtype) if x.dtype.is_half else y


def _epsilon(eps: float, x: Tensor) -> Epsilon:
    """A graph holds it in the norm's node, as ONNX does. An eager program takes it as an operand, and serves all."""
    return fused.setting(eps, x) if active_trace.get() is None else eps


def _normalized(op: str, x: Tensor, axes: tuple[int, ...], eps: Epsilon) -> Tensor:
    if isinstance(eps, Tensor):
        return dispatch.apply(op, x, eps, axes=axes, eps=0.0)
    return dispatch.apply(op, x, axes=axes, eps=eps)


def _per_channel(vector: Tensor | None, rank: int) -> Tensor | None:
    return vector if vector is None or rank == 2 else vector.view(-1, *[1] * (rank - 2))


def _trailing_axes(name: str, x: Tensor, normalized: int | Sequence[int], *vectors: Tensor | None) -> tuple[int, ...]:
    shape = as_shape([normalized])
    message = f"{name}: expected a shape that ends in {list(shape)}, got {list(x.shape)}"
    if not 0 < len(shape) <= x.ndim:
        raise ShapeError(message)
    for actual, expected in zip(x._type.shape[-len(shape) :], shape, strict=True):
        require_equal(actual, expected, lambda: message)
    _check_shapes(name, x, shape, *vectors)
    return tuple(range(x.ndim - len(shape), x.ndim))


def _channel_count(name: str, input: Tensor, *vectors: Tensor | None) -> int:
    if input.ndim < 2:
        raise ShapeError(f"{name}: expected [batch, channels, ...], got shape {list(input.shape)}")
    _check_shapes(name, input, input._type.shape[1:2], *vectors)
    return int(input.shape[1])


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Gives the last axes a mean of 0 and a variance of 1, and then applies `weight` and `bias`."""
    axes = _trailing_axes("layer_norm", input, normalized_shape, weight, bias)
    return _norm(input, weight, bias, "standardize", axes, _epsilon(eps, input))


@fused.fused(fused.rows, fused.many_passes)
def _norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, op: str, axes: tuple[int, ...], eps: Epsilon
) -> Tensor:
    return _affine(_normalized(op, x, axes, eps), weight, bias)


def rms_norm(
    input: Tensor, normalized_shape: int | Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """Divides by the root mean square over the last axes."""
    axes = _trailing_axes("rms_norm", input, normalized_shape, weight)
    if eps is None:
        eps = finfo().eps if input.dtype.is_half else finfo(input.dtype).eps
    result = _norm(input, weight, None, "rms_normalize", axes, _epsilon(eps, input))
    return dispatch.laid_out(result, layout.like_image(input))


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Standardises each group of channels of each item."""
    channels = _channel_count("group_norm", input, weight, bias)
    if num_groups < 1 or channels % num_groups:
        raise ArgumentError(f"group_norm: {channels} channels do not divide into {num_groups} groups")
    return _group_norm(input, weight, bias, num_groups, _epsilon(eps, input))


@fused.fused(fused.all_but_channels, fused.many_passes, layout.like_image)
def _group_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, eps: Epsilon) -> Tensor:
    grouped = x.unflatten(1, (groups, x.shape[1] // groups))
    result = _normalized("standardize", grouped, tuple(range(2, grouped.ndim)), eps).view_as(x)
    return _affine(result, _per_channel(weight, x.ndim), _per_channel(bias, x.ndim))


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Standardises each channel: in training by the batch's statistics, which also move the running ones; else by
    those.
    """
    _channel_count("batch_norm", input, running_mean, running_var, weight, bias)
    if eps < 0:
        raise ArgumentError(f"batch_norm: expected eps >= 0, got {eps}")
    if (running_mean is None) != (running_var is None):
        raise ArgumentError("batch_norm: expected both running statistics or neither")
    if not training:
        if running_mean is None or running_var is None:
            raise ArgumentError("batch_norm: expected running statistics outside training")
        mean = running_mean.clone() if tape.grad_mode.get() else running_mean  # it may move before backward
        return _rescaled(input, mean, _affine((running_var + eps).rsqrt(), weight, None), bias)
    axes = (0, *range(2, input.ndim))
    count = product(input._type.shape[axis] for axis in axes)
    if input._type.numel == 0:  # there are no statistics to move towards
        return _affine(input.clone(), _per_channel(weight, input.ndim), _per_channel(bias, input.ndim))
    require_at_least(count, 2, lambda: f"batch_norm: training needs 2 values in each channel, got {list(input.shape)}")
    output, mean, variance = _batch_norm(input, weight, bias, axes, _epsilon(eps, input))
    if running_mean is not None and running_var is not None:
        with tape.recording(False):
            moved = shortcuts.call(_moved, (running_mean, running_var, mean, variance, count, momentum))
            running_mean.copy_(moved[0])
            running_var.copy_(moved[1])
    return output


def _moved(
    old_mean: Tensor, old_variance: Tensor, mean: Tensor, variance: Tensor, count: Any, momentum: float | Tensor
) -> tuple[Tensor, Tensor]:
    unbiased = variance * count / (count - 1)
    return old_mean + (mean - old_mean) * momentum, old_variance + (unbiased - old_variance) * momentum


@fused.fused(fused.all_but_channels, fused.many_passes, layout.like_image)
def _batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, axes: tuple[int, ...], eps: Epsilon
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and the batch's moments. They are spelled as in `standardize`, so a program computes them once."""
    output = _norm(x, _per_channel(weight, x.ndim), _per_channel(bias, x.ndim), "standardize", axes, eps)
    wide = x.detach().float() if x.dtype.is_half else x.detach()
    mean = wide.mean(axes, True)
    return output, mean.flatten(), (wide - mean).square().mean(axes, True).flatten()


@fused.fused(fused.all_but_channels, order=layout.like_image)
def _rescaled(x: Tensor, mean: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    y = _affine(x - _per_channel(mean, x.ndim), _per_channel(scale, x.ndim), _per_channel(bias, x.ndim))
    return y.to(x.dtype) if x.dtype.is_half else y


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Standardises each channel of each item, and moves the running statistics towards the batch's mean ones."""
    if not use_input_stats:
        return batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
    channels = _channel_count("instance_norm", input, running_mean, running_var)
    count = product(input._type.shape[2:])
    require_at_least(count, 2, lambda: f"instance_norm: needs 2 values in each channel, got {list(input.shape)}")
    output = group_norm(input, channels, weight, bias, eps)
    with tape.recording(False):
        for running, statistic in ((running_mean, Tensor.mean), (running_var, Tensor.var)):
            if running is not None:
                running += (statistic(input.flatten(2), 2).mean(0) - running) * momentum
    return output


def local_response_norm(input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Tensor:
    """Divides by a power of the mean square over `size` neighbouring channels."""
    if input.ndim < 3:
        raise ShapeError(f"local_response_norm: expected 3 or more axes, got shape {list(input.shape)}")
    if size < 1:
        raise ArgumentError(f"local_response_norm: expected size >= 1, got {size}")
    return spatial.local_response_norm(input, (size // 2, (size - 1) // 2), alpha, beta, k)
