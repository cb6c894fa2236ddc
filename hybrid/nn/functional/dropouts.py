"""Dropout, of elements or of whole channels."""

from __future__ import annotations

from hybrid.core import dispatch, fused, layout
from hybrid.ir.base.dtypes import float32
from hybrid.ir.base.errors import ArgumentError, DTypeError, ShapeError
from hybrid.ir.base.sizes import Shape
from hybrid.nn.functional.activations import SELU_ALPHA, SELU_SCALE, applied
from hybrid.ops.pointwise import where
from hybrid.ops.sampling import rand
from hybrid.tensors import Tensor


@fused.fused(fused.all_axes, order=layout.preserved)
def _thinned(x: Tensor, noise: Tensor, p: Tensor, scale: Tensor) -> Tensor:
    return x * ((noise >= p).to(x.dtype) * scale)


def _dropped(input: Tensor, mask_shape: Shape, p: float, training: bool, inplace: bool) -> Tensor:
    if not 0 <= p <= 1:
        raise ArgumentError(f"dropout: expected a probability from 0 to 1, got {p}")
    if not training or p == 0:
        return input
    if not input.is_floating_point():
        raise DTypeError(f"dropout: expected a floating-point tensor, got {input.dtype}")
    noise = rand(mask_shape, dtype=float32, device=input.device)
    # As tensors, the numbers are no part of the program, so a rate that is scheduled compiles nothing.
    numbers = dispatch.scalar_tensor(p, float32), dispatch.scalar_tensor(1 / (1 - p) if p < 1 else 0, input.dtype)
    return applied(_thinned, input, noise, *numbers, inplace=inplace)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """In training, zeroes each element with probability `p`, and scales up the rest."""
    return _dropped(input, input._type.shape, p, training, inplace)


def _channel_mask(name: str, input: Tensor, rank: int) -> Shape:
    if input.ndim not in (rank + 1, rank + 2):
        raise ShapeError(f"{name}: expected {rank + 1} or {rank + 2} axes, got shape {list(input.shape)}")
    return (*input._type.shape[:-rank], *[1] * rank)


def dropout1d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Drops whole channels of a signal."""
    return _dropped(input, _channel_mask("dropout1d", input, 1), p, training, inplace)


def dropout2d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Drops whole channels. As in PyTorch, the first two axes are always the batch and the channels."""
    return _dropped(input, (*input._type.shape[:2], *[1] * (input.ndim - 2)), p, training, inplace)


def dropout3d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Drops whole channels of a volume."""
    return _dropped(input, _channel_mask("dropout3d", input, 3), p, training, inplace)


def _alpha_dropped(input: Tensor, mask_shape: Shape, p: float, training: bool, inplace: bool) -> Tensor:
    if not (training and 0 < p < 1):
        return _dropped(input, mask_shape, p, training, inplace)
    floor = -SELU_ALPHA * SELU_SCALE
    scale = ((1 - p) * (1 + p * floor**2)) ** -0.5
    kept = rand(mask_shape, dtype=float32, device=input.device) >= p
    return applied(lambda x: (where(kept, x, floor) - p * floor) * scale, input, inplace=inplace)


def alpha_dropout(input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False) -> Tensor:
    """Dropout for `selu`, which keeps a mean of 0 and a variance of 1."""
    return _alpha_dropped(input, input._type.shape, p, training, inplace)


def feature_alpha_dropout(input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False) -> Tensor:
    """`alpha_dropout` of whole channels."""
    return _alpha_dropped(input, (*input._type.shape[:2], *[1] * (input.ndim - 2)), p, training, inplace)
