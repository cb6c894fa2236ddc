"""Weight norm and spectral norm in PyTorch's older form, where a hook computes the weight before each call."""

from __future__ import annotations

from typing import Any, TypeVar

from hybrid.ir.base.errors import ArgumentError
from hybrid.nn.module import Module
from hybrid.nn.parameter import Parameter
from hybrid.nn.utils import parametrizations as maths
from hybrid.tensors import Tensor

_Layer = TypeVar("_Layer", bound=Module)


class _Recomputing:
    name: str

    def compute_weight(self, module: Module, training: bool = False) -> Tensor:
        raise NotImplementedError

    def __call__(self, module: Module, inputs: Any) -> None:
        setattr(module, self.name, self.compute_weight(module, module.training))


class WeightNorm(_Recomputing):
    def __init__(self, name: str, dim: int | None) -> None:
        self.name, self.dim = name, dim

    def compute_weight(self, module: Module, training: bool = False) -> Tensor:
        direction: Tensor = getattr(module, f"{self.name}_v")
        result: Tensor = direction * (getattr(module, f"{self.name}_g") / maths.norms_except(direction, self.dim))
        return result


class SpectralNorm(_Recomputing):
    def __init__(self, name: str, n_power_iterations: int, dim: int, eps: float) -> None:
        self.name, self.n_power_iterations, self.dim, self.eps = name, n_power_iterations, dim, eps

    def compute_weight(self, module: Module, training: bool = False) -> Tensor:
        weight: Tensor = getattr(module, f"{self.name}_orig")
        matrix, (u, v) = maths.as_matrix(weight, self.dim), (getattr(module, f"{self.name}_{part}") for part in "uv")
        maths.iterate(matrix.T, v, u, self.n_power_iterations * training, self.eps)
        return weight / maths.largest_singular_value(matrix, u, v)


def _taken(module: Module, name: str) -> Parameter:
    weight: Parameter | None = module._parameters.get(name)
    if weight is None:
        raise ArgumentError(f"{type(module).__name__} has no parameter {name!r}, or it has a norm already")
    return weight


def weight_norm(module: _Layer, name: str = "weight", dim: int | None = 0) -> _Layer:
    """Replaces a weight by its slices' lengths, `weight_g`, and their directions, `weight_v`."""
    weight, hook = _taken(module, name), WeightNorm(name, dim)
    module.register_parameter(f"{name}_g", Parameter(maths.norms_except(weight, dim)))
    module.register_parameter(f"{name}_v", Parameter(weight))
    delattr(module, name)
    hook(module, ())
    module.register_forward_pre_hook(hook)
    return module


def spectral_norm(
    module: _Layer, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> _Layer:
    """Makes a weight `weight_orig` over an estimate of its largest singular value, which training refines."""
    weight, axis = _taken(module, name), maths.output_axis(module, dim, n_power_iterations)
    for part, direction in zip("uv", maths.random_directions(maths.as_matrix(weight, axis), eps), strict=True):
        module.register_buffer(f"{name}_{part}", direction)
    module.register_parameter(f"{name}_orig", weight)
    delattr(module, name)
    setattr(module, name, weight.detach())  # initialising this one reaches the original
    module.register_forward_pre_hook(SpectralNorm(name, n_power_iterations, axis, eps))
    return module


def _removed(module: _Layer, name: str, kind: type[_Recomputing], *parts: str) -> _Layer:
    for handle, hook in module._forward_pre_hooks.items():
        if isinstance(hook, kind) and hook.name == name:
            setattr(module, name, Parameter(hook.compute_weight(module)))
            for part in parts:
                delattr(module, f"{name}_{part}")
            handle.remove()
            return module
    raise ArgumentError(f"{type(module).__name__} has no {kind.__name__} of {name!r}")


def remove_weight_norm(module: _Layer, name: str = "weight") -> _Layer:
    """Makes the weight an ordinary parameter again, with its present value."""
    return _removed(module, name, WeightNorm, "g", "v")


def remove_spectral_norm(module: _Layer, name: str = "weight") -> _Layer:
    """Makes the weight an ordinary parameter again, with its present value."""
    return _removed(module, name, SpectralNorm, "orig", "u", "v")
