"""Parameters as one vector."""

from __future__ import annotations

from collections.abc import Iterable

from hybrid.ops.shapes import cat, require_shape
from hybrid.tensors import Tensor


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    """All their elements, in order."""
    return cat([each.reshape(-1) for each in parameters])


def vector_to_parameters(vec: Tensor, parameters: Iterable[Tensor]) -> None:
    """Makes each parameter its part of the vector, whose memory it then shares."""
    tensors = list(parameters)
    sizes = [each.numel() for each in tensors]
    require_shape("vector_to_parameters: the vector", vec, (sum(sizes),))
    for tensor, part in zip(tensors, vec.detach().split(sizes), strict=True):
        tensor.data = part.view_as(tensor)
