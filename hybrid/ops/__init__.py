"""Tensor operations: plain functions over the primitives, with PyTorch's names."""
