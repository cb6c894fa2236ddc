"""Weight norm and spectral norm, as parametrizations."""

from __future__ import annotations

from typing import Any

from hybrid.core import tape
from hybrid.ir.base.errors import ArgumentError
from hybrid.nn import functional as F
from hybrid.nn.module import Module
from hybrid.nn.utils.parametrize import register_parametrization
from hybrid.ops.sampling import randn
from hybrid.tensors import Tensor

__all__ = ["spectral_norm", "weight_norm"]

_FIRST_ITERATIONS = 15


def norms_except(weight: Tensor, dim: int | None) -> Tensor:
    """The norm of each slice along `dim`. As in PyTorch, -1 means the whole tensor, as None does."""
    if dim is None or dim == -1:
        return weight.norm()
    others = [axis for axis in range(weight.ndim) if axis != dim % weight.ndim]
    return weight.norm(2, others, True) if others else weight.abs()


class _WeightNorm(Module):
    def __init__(self, dim: int | None = 0) -> None:
        self.dim = dim

    def forward(self, weight_g: Tensor, weight_v: Tensor) -> Tensor:
        return weight_v * (weight_g / norms_except(weight_v, self.dim))

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return norms_except(weight, self.dim), weight


class _OlderNames:
    """Lets the state of `nn.utils.weight_norm` load."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, module: Module, state: dict[str, Any], prefix: str, *others: Any) -> None:
        for number, part in enumerate("gv"):
            if (key := f"{prefix}{self.name}_{part}") in state:
                state[f"{prefix}parametrizations.{self.name}.original{number}"] = state.pop(key)


def weight_norm(module: Module, name: str = "weight", dim: int | None = 0) -> Module:
    """Trains the length and the direction of each of a weight's slices apart."""
    register_parametrization(module, name, _WeightNorm(dim), unsafe=True)
    module.register_load_state_dict_pre_hook(_OlderNames(name))
    return module


def output_axis(module: Module, dim: int | None, iterations: int) -> int:
    if iterations < 1:
        raise ArgumentError(f"n_power_iterations: expected 1 or more, got {iterations}")
    return int(getattr(module, "transposed", False)) if dim is None else dim


def as_matrix(weight: Tensor, dim: int) -> Tensor:
    return weight.movedim(dim, 0).reshape(weight.shape[dim], -1)


def random_directions(matrix: Tensor, eps: float) -> list[Tensor]:
    return [F.normalize(randn(size, dtype=matrix.dtype, device=matrix.device), dim=0, eps=eps) for size in matrix.shape]


def iterate(matrix: Tensor, first: Tensor, second: Tensor, count: int, eps: float) -> None:
    """Turns two vectors, in place and in that order, towards the matrix's first left and right singular ones."""
    with tape.recording(False):
        for _ in range(count):
            first.copy_(F.normalize(matrix @ second, dim=0, eps=eps))
            second.copy_(F.normalize(first @ matrix, dim=0, eps=eps))


def largest_singular_value(matrix: Tensor, u: Tensor, v: Tensor) -> Tensor:
    return u.clone().dot(matrix @ v.clone())  # a second call may move them before the backward pass


class _SpectralNorm(Module):
    def __init__(self, weight: Tensor, n_power_iterations: int, dim: int, eps: float) -> None:
        self.n_power_iterations, self.dim, self.eps = n_power_iterations, dim, eps
        if weight.ndim > 1:
            matrix = as_matrix(weight, dim)
            for name, direction in zip(("_u", "_v"), random_directions(matrix, eps), strict=True):
                self.register_buffer(name, direction)
            iterate(matrix, self._u, self._v, _FIRST_ITERATIONS, eps)

    def forward(self, weight: Tensor) -> Tensor:
        if weight.ndim == 1:
            return F.normalize(weight, dim=0, eps=self.eps)
        matrix = as_matrix(weight, self.dim)
        iterate(matrix, self._u, self._v, self.n_power_iterations * self.training, self.eps)
        return weight / largest_singular_value(matrix, self._u, self._v)


def spectral_norm(
    module: Module, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> Module:
    """Divides a weight by an estimate of its largest singular value, which each use in training refines."""
    if not isinstance(weight := getattr(module, name, None), Tensor):
        raise ArgumentError(f"{type(module).__name__} has no tensor {name!r}")
    norm = _SpectralNorm(weight, n_power_iterations, output_axis(module, dim, n_power_iterations), eps)
    return register_parametrization(module, name, norm)
