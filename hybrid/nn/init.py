"""Initial values for parameters. Each function fills its tensor in place, with no gradient, and returns it."""

from __future__ import annotations

import math
from collections.abc import Iterable

from hybrid import linalg
from hybrid.ir.base.dtypes import float64
from hybrid.ir.base.errors import ArgumentError, ShapeError
from hybrid.ops.creation import eye
from hybrid.ops.error_functions import erfinv
from hybrid.ops.sampling import rand, randn_like
from hybrid.random import Generator
from hybrid.tensors import Tensor

__all__ = [
    "calculate_gain", "constant", "constant_", "dirac_", "eye_", "kaiming_normal", "kaiming_normal_", "kaiming_uniform",
    "kaiming_uniform_", "normal", "normal_", "ones_", "orthogonal", "orthogonal_", "sparse_", "trunc_normal_",
    "uniform", "uniform_", "xavier_normal", "xavier_normal_", "xavier_uniform", "xavier_uniform_", "zeros_",
]  # fmt: skip


def constant_(tensor: Tensor, val: float) -> Tensor:
    """Fills the tensor with one value."""
    tensor.detach().fill_(val)
    return tensor


def zeros_(tensor: Tensor) -> Tensor:
    """Fills the tensor with zeros."""
    return constant_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    """Fills the tensor with ones."""
    return constant_(tensor, 1)


def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Fills the tensor with even draws from `a` to `b`."""
    tensor.detach().uniform_(a, b, generator=generator)
    return tensor


def reset_uniform(tensors: Iterable[Tensor | None], fan: int) -> None:
    """PyTorch's start for most layers: even draws within `1 / sqrt(fan)`."""
    bound = 1 / math.sqrt(max(fan, 1))
    for tensor in tensors:
        if tensor is not None:
            uniform_(tensor, -bound, bound)


def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Fills the tensor with normal draws."""
    tensor.detach().normal_(mean, std, generator=generator)
    return tensor


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor that makes up for what a nonlinearity does to the variance."""
    slope = 0.01 if param is None else param
    gains = {"tanh": 5 / 3, "relu": math.sqrt(2), "leaky_relu": math.sqrt(2 / (1 + slope**2)), "selu": 0.75}
    gains |= dict.fromkeys(
        ("linear", "sigmoid", *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in "123")), 1.0
    )
    if nonlinearity not in gains:
        raise ArgumentError(f"nonlinearity: expected one of {', '.join(gains)}, got {nonlinearity!r}")
    return gains[nonlinearity]


def _fans(tensor: Tensor) -> dict[str, int]:
    if tensor.ndim < 2:
        raise ShapeError(f"fan in and fan out need at least 2 axes, got shape {list(tensor.shape)}")
    outputs, inputs, *kernel = tensor.shape
    return {"fan_in": max(inputs * math.prod(kernel), 1), "fan_out": max(outputs * math.prod(kernel), 1)}


def _xavier_deviation(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / sum(_fans(tensor).values()))


def _kaiming_deviation(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    if mode not in ("fan_in", "fan_out"):
        raise ArgumentError(f"mode: expected 'fan_in' or 'fan_out', got {mode!r}")
    return calculate_gain(nonlinearity, a) / math.sqrt(_fans(tensor)[mode])


def xavier_uniform_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Even draws with the variance `2 * gain**2 / (fan in + fan out)`."""
    bound = math.sqrt(3) * _xavier_deviation(tensor, gain)
    return uniform_(tensor, -bound, bound, generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Normal draws with the variance `2 * gain**2 / (fan in + fan out)`."""
    return normal_(tensor, 0.0, _xavier_deviation(tensor, gain), generator)


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Even draws with the variance `gain**2 / fan`."""
    bound = math.sqrt(3) * _kaiming_deviation(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound, generator)


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Normal draws with the variance `gain**2 / fan`."""
    return normal_(tensor, 0.0, _kaiming_deviation(tensor, a, mode, nonlinearity), generator)


def orthogonal_(tensor: Tensor, gain: float = 1, generator: Generator | None = None) -> Tensor:
    """The orthogonal matrix nearest to a normal draw, which is uniform among them."""
    u, _, vh = linalg.svd(randn_like(tensor, generator=generator).flatten(1), full_matrices=False)
    tensor.detach().copy_((u @ vh * gain).view_as(tensor))
    return tensor


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, ...]:
    return tuple(_fans(tensor).values())


def _calculate_correct_fan(tensor: Tensor, mode: str) -> int:
    return _fans(tensor)[mode]


def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> Tensor:
    """Normal draws, given that they lie from `a` to `b`."""
    if not (a < b and std > 0):
        raise ArgumentError(f"trunc_normal_: expected a < b and std > 0, got {a}, {b} and {std}")
    scale = std * math.sqrt(2)
    low, high = (math.erf((each - mean) / scale) for each in (a, b))
    uniform = rand(tensor.shape, generator=generator, dtype=float64, device="cpu") * (high - low) + low
    tensor.detach().copy_((erfinv(uniform) * scale + mean).clamp(a, b).to(tensor))
    return tensor


def eye_(tensor: Tensor) -> Tensor:
    """Makes a matrix the identity."""
    if tensor.ndim != 2:
        raise ShapeError(f"eye_: expected a matrix, got shape {list(tensor.shape)}")
    tensor.detach().copy_(eye(*tensor.shape, device=tensor.device))
    return tensor


def dirac_(tensor: Tensor, groups: int = 1) -> Tensor:
    """The convolution that passes each group's channels through."""
    if tensor.ndim not in (3, 4, 5) or tensor.shape[0] % groups:
        raise ShapeError(f"dirac_: expected a convolution's weight in {groups} groups, got shape {list(tensor.shape)}")
    identities = eye(tensor.shape[0] // groups, tensor.shape[1], device=tensor.device).repeat(groups, 1)
    zeros_(tensor).detach()[(..., *(size // 2 for size in tensor.shape[2:]))] = identities
    return tensor


def sparse_(tensor: Tensor, sparsity: float, std: float = 0.01, generator: Generator | None = None) -> Tensor:
    """Normal draws, with that share of each column at 0."""
    if tensor.ndim != 2:
        raise ShapeError(f"sparse_: expected a matrix, got shape {list(tensor.shape)}")
    order = rand(tensor.shape, generator=generator, device=tensor.device).argsort(0)
    normal_(tensor, 0.0, std, generator).detach().masked_fill_(order < math.ceil(sparsity * tensor.shape[0]), 0)
    return tensor


# The older names, which many scripts still use.
constant, normal, uniform, orthogonal = constant_, normal_, uniform_, orthogonal_
xavier_normal, xavier_uniform = xavier_normal_, xavier_uniform_
kaiming_normal, kaiming_uniform = kaiming_normal_, kaiming_uniform_
