"""Tensor operations: plain functions over the primitives, with PyTorch's names.

The common ones are imported with `Tensor`. The rarer ones stand in other files, which `hybrid/catalog.py` imports on
first use:

    common                          rarer
    pointwise, transcendental       elementary, bessel, error_functions, gamma_functions
    shapes, matrices                arranging
    indexing, subscripts            scattering
    reductions, selection           statistics, running, searching
    products, einsum                contractions
    creation, sampling              windows, variates

The layers and the importers share activations, cells, grids, padding, pixels, resizing and spatial.
"""
