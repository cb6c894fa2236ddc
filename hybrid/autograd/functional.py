"""Jacobians and Hessians of functions, and their products with vectors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from hybrid.autograd.derivatives import jacobians, pulled_back, pushed_forward
from hybrid.core import tape
from hybrid.core.tensor_base import listed
from hybrid.ir.base.errors import ArgumentError

if TYPE_CHECKING:
    from hybrid.tensors import Tensor

__all__ = ["hessian", "hvp", "jacobian", "jvp", "vhp", "vjp"]


def _like(model: Any, parts: Sequence[Any]) -> Any:
    return tuple(parts) if isinstance(model, tuple) else parts[0]


def _called(func: Callable[..., Any], inputs: Any, create_graph: bool) -> tuple[list[Tensor], Any]:
    """Inputs of its own, so that one tensor may be given twice, and what the function gives for them."""
    leaves = [x.clone() if create_graph and x.requires_grad else x.detach().requires_grad_() for x in listed(inputs)]
    return leaves, func(*leaves)


def _finished(returned: Any, create_graph: bool) -> Any:
    return returned if create_graph else _like(returned, [each.detach() for each in listed(returned)])


def _gradient_of(func: Callable[..., Any], inputs: Any) -> Callable[..., Any]:
    def gradient(*leaves: Tensor) -> Any:
        return _like(inputs, pulled_back(listed(func(*leaves)), leaves, [None], True))

    return gradient


def jacobian(func: Callable[..., Any], inputs: Any, create_graph: bool = False, *, vectorize: bool = False) -> Any:
    """For each output and input, the derivatives in a tensor of both their shapes. `vectorize` is only a hint.

    >>> hy.autograd.functional.jacobian(hy.square, hy.tensor([1.0, 2.0])).tolist()
    [[2.0, 0.0], [0.0, 4.0]]
    """
    with tape.recording(True):
        leaves, returned = _called(func, inputs, create_graph)
        return _like(returned, [_like(inputs, jacobians(y, leaves, create_graph)) for y in listed(returned)])


def hessian(func: Callable[..., Any], inputs: Any, create_graph: bool = False, *, vectorize: bool = False) -> Any:
    """The Jacobian of a scalar function's gradient."""
    return jacobian(_gradient_of(func, inputs), inputs, create_graph)


def vjp(func: Callable[..., Any], inputs: Any, v: Any = None, create_graph: bool = False) -> tuple[Any, Any]:
    """The outputs, and `v` times the Jacobian."""
    with tape.recording(True):
        leaves, returned = _called(func, inputs, create_graph)
        products = pulled_back(listed(returned), leaves, listed(v), create_graph)
    return _finished(returned, create_graph), _like(inputs, products)


def jvp(func: Callable[..., Any], inputs: Any, v: Any = None, create_graph: bool = False) -> tuple[Any, Any]:
    """The outputs, and the Jacobian times `v`."""
    if len(listed(v)) != len(listed(inputs)):
        raise ArgumentError(f"jvp: expected a vector for each of {len(listed(inputs))} inputs")
    with tape.recording(True):
        leaves, returned = _called(func, inputs, create_graph)
        products = pushed_forward(listed(returned), leaves, listed(v), create_graph)
    return _finished(returned, create_graph), _like(returned, products)


def vhp(func: Callable[..., Any], inputs: Any, v: Any = None, create_graph: bool = False) -> tuple[Any, Any]:
    """A scalar function's value, and `v` times its Hessian."""
    with tape.recording(True):
        leaves, returned = _called(func, inputs, create_graph)
        products = pulled_back(pulled_back(listed(returned), leaves, [None], True), leaves, listed(v), create_graph)
    return _finished(returned, create_graph), _like(inputs, products)


def hvp(func: Callable[..., Any], inputs: Any, v: Any = None, create_graph: bool = False) -> tuple[Any, Any]:
    """A scalar function's value, and its Hessian times `v`."""
    return vhp(func, inputs, v, create_graph)
