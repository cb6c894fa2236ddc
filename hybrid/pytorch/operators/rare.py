"""Operators outside core ATen that are one of our own functions. PyTorch would decompose them slowly, or not at all."""

from __future__ import annotations

from hybrid.core.stops import with_own_gradient
from hybrid.nn import functional as F
from hybrid.ops import arranging, bessel, contractions, gamma_functions, pointwise, running, scattering, statistics
from hybrid.ops.indexing import scatter_elements
from hybrid.pytorch.operators.registry import operators

operators(
    {
        "addbmm.default": contractions.addbmm,
        "bilinear": F.bilinear,
        "diagonal_scatter": scattering.diagonal_scatter,
        "diff.default": running.diff,
        "divide": pointwise.div,
        "glu.default": F.glu,
        "i0.default special_i0.default": bessel.i0,
        "igamma.default": gamma_functions.igamma,
        "igammac.default": gamma_functions.igammac,
        "index_fill.int_Scalar index_fill.int_Tensor": scattering.index_fill,
        "index_reduce.default": scattering.index_reduce,
        "meshgrid": lambda tensors, indexing="ij": arranging.meshgrid(*tensors, indexing=indexing),
        "mode.default": statistics.mode,
        "multiply": pointwise.mul,
        "nanmedian.default": with_own_gradient(statistics.nanmedian),
        "nanmedian.dim": statistics.nanmedian,
        "polygamma.default": gamma_functions.polygamma,
        "put.default": scattering.put,
        "scatter.reduce scatter.value_reduce": lambda x, dim, index, source, reduce: scatter_elements(
            x, dim, index, source, "add" if reduce == "add" else "mul"
        ),
        "take.default": scattering.take,
    }
)
