"""PyTorch's operators, each as a function of our tensors."""

from hybrid.pytorch.operators import (
    complex_numbers,
    control,
    creation,
    gradients,
    indexing,
    layers,
    pointwise,
    rare,
    recurrent,
    reductions,
    shapes,
    windows,
)
from hybrid.pytorch.operators.registry import OPERATORS

__all__ = [
    "OPERATORS", "complex_numbers", "control", "creation", "gradients", "indexing", "layers", "pointwise", "rare",
    "recurrent", "reductions", "shapes", "windows",
]  # fmt: skip
