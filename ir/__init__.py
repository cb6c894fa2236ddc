"""Graphs, their operations and rewrites, and their fusion into kernels."""
