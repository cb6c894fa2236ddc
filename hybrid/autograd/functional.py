"""Jacobians and Hessians of functions, and their products with vectors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from hybrid.autograd.api import grad
from hybrid.core import tape
from hybrid.ir.base.errors import ArgumentError
from hybrid.ops import creation, shapes

if TYPE_CHECKING:
    from hybrid.tensors import Tensor

__all__ = ["hessian", "hvp", "jacobian", "jvp", "vhp", "vjp"]


def _listed(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _like(model: Any, parts: Sequence[Any]) -> Any:
    return tuple(parts) if isinstance(model, tuple) else parts[0]


def _called(func: Callable[..., Any], inputs: Any, create_graph: bool) -> tuple[list[Tensor], Any]:
    """Inputs of its own, so that one tensor may be given twice, and what the function gives for them."""
    leaves = [x.clone() if create_graph and x.requires_grad else x.detach().requires_grad_() for x in _listed(inputs)]
    return leaves, func(*leaves)


def _pulled_back(outputs: Any, leaves: Sequence[Tensor], weights: Sequence[Any], create_graph: bool) -> list[Tensor]:
    pairs = [pair for pair in zip(_listed(outputs), weights, strict=True) if pair[0].requires_grad]
    found = grad([y for y, _ in pairs], leaves, [v for _, v in pairs], True, create_graph, materialize_grads=True)
    return list(found)


def _finished(returned: Any, create_graph: bool) -> Any:
    return returned if create_graph else _like(returned, [each.detach() for each in _listed(returned)])


def _gradient_of(func: Callable[..., Any], inputs: Any) -> Callable[..., Any]:
    def gradient(*leaves: Tensor) -> Any:
        return _like(inputs, _pulled_back(func(*leaves), leaves, [None], True))

    return gradient


def jacobian(func: Callable[..., Any], inputs: Any, create_graph: bool = False, *, vectorize: bool = False) -> Any:
    """For each output and input, the derivatives in a tensor of both their shapes. `vectorize` is only a hint.

    >>> hy.autograd.functional.jacobian(hy.square, hy.tensor([1.0, 2.0])).tolist()
    [[2.0, 0.0], [0.0, 4.0]]
    """
    with tape.recording(True):
        leaves, returned = _called(func, inputs, create_graph)
        blocks = []
        for output in _listed(returned):
            units = creation.eye(output.numel(), dtype=output.dtype, device=output.device)
            rows = [_pulled_back(output, leaves, [unit.view_as(output)], create_graph) for unit in units]
            parts = [shapes.stack([row[n] for row in rows]).view(output.shape + x.shape) for n, x in enumerate(leaves)]
            blocks.append(_like(inputs, parts))
    return _like(returned, blocks)


def hessian(func: Callable[..., Any], inputs: Any, create_graph: bool = False, *, vectorize: bool = False) -> Any:
    """The Jacobian of a scalar function's gradient."""
    return jacobian(_gradient_of(func, inputs), inputs, create_graph)


def vjp(func: Callable[..., Any], inputs: Any, v: Any = None, create_graph: bool = False) -> tuple[Any, Any]:
    """The outputs, and `v` times the Jacobian."""
    with tape.recording(True):
        leaves, returned = _called(func, inputs, create_graph)
        return _finished(returned, create_graph), _like(
            inputs, _pulled_back(returned, leaves, _listed(v), create_graph)
        )


def jvp(func: Callable[..., Any], inputs: Any, v: Any = None, create_graph: bool = False) -> tuple[Any, Any]:
    """The outputs, and the Jacobian times `v`."""
    if len(_listed(v)) != len(_listed(inputs)):
        raise ArgumentError(f"jvp: expected a vector for each of {len(_listed(inputs))} inputs")
    with tape.recording(True):
        leaves, returned = _called(func, inputs, create_graph)
        weights = [creation.zeros_like(each, requires_grad=True) for each in _listed(returned)]
        linear = tuple(_pulled_back(returned, leaves, weights, True))
        return _finished(returned, create_graph), _like(
            returned, _pulled_back(linear, weights, _listed(v), create_graph)
        )


def vhp(func: Callable[..., Any], inputs: Any, v: Any = None, create_graph: bool = False) -> tuple[Any, Any]:
    """A scalar function's value, and `v` times its Hessian."""
    with tape.recording(True):
        leaves, returned = _called(func, inputs, create_graph)
        slopes = tuple(_pulled_back(returned, leaves, [None], True))
        return _finished(returned, create_graph), _like(inputs, _pulled_back(slopes, leaves, _listed(v), create_graph))


def hvp(func: Callable[..., Any], inputs: Any, v: Any = None, create_graph: bool = False) -> tuple[Any, Any]:
    """A scalar function's value, and its Hessian times `v`."""
    return vhp(func, inputs, v, create_graph)
