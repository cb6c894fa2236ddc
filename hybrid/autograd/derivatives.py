"""Jacobians of recorded outputs, and their products with vectors, for `autograd.functional` and `hybrid.func`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from hybrid.autograd.api import grad
from hybrid.ops import creation, shapes

if TYPE_CHECKING:
    from hybrid.tensors import Tensor


def pulled_back(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], weights: Sequence[Tensor | None], create_graph: bool
) -> tuple[Tensor, ...]:
    """For each input, the weights times the Jacobian. None stands for the weight 1 of a scalar."""
    pairs = [(y, weight) for y, weight in zip(outputs, weights, strict=True) if y.requires_grad]
    return grad([y for y, _ in pairs], inputs, [w for _, w in pairs], True, create_graph, materialize_grads=True)


def pushed_forward(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], vectors: Sequence[Tensor | None], create_graph: bool
) -> list[Tensor]:
    """For each output, the Jacobian times the vectors. That is a gradient of `pulled_back`, by its weights."""
    weights = [creation.zeros_like(y, requires_grad=y.requires_grad) for y in outputs]
    varying = [each for each in weights if each.requires_grad]
    found = iter(pulled_back(pulled_back(outputs, inputs, weights, True), varying, vectors, create_graph))
    return [next(found) if each.requires_grad else each for each in weights]


def jacobians(output: Tensor, inputs: Sequence[Tensor], create_graph: bool) -> list[Tensor]:
    """For each input, the derivatives in a tensor of the output's shape and then its own."""
    if not output.numel():
        return [x.new_zeros(output.shape + x.shape) for x in inputs]
    units = creation.eye(output.numel(), dtype=output.dtype, device=output.device)
    rows = [pulled_back([output], inputs, [unit.view_as(output)], create_graph) for unit in units]
    return [shapes.stack(each).view(output.shape + each[0].shape) for each in zip(*rows, strict=True)]
