"""Kernels to source text: LLVM IR for the CPU, WGSL for the GPU."""
