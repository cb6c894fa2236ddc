"""Kernels: a loop nest, and the scalar expressions that it stores."""
