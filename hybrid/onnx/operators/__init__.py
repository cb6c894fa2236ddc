"""ONNX's operators as functions of tensors. Importing a module registers its operators."""

from hybrid.onnx.operators import (  # noqa: F401
    attention,
    control,
    creation,
    draws,
    indexing,
    microsoft,
    ml,
    normalization,
    pointwise,
    products,
    quantized,
    recurrent,
    reductions,
    resize,
    sampling,
    selection,
    sequences,
    shapes,
    signal,
    spatial,
)
from hybrid.onnx.operators.registry import OPERATORS

__all__ = ["OPERATORS"]
