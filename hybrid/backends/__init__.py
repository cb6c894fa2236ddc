"""The switches of libraries that PyTorch uses and hybrid does not. Scripts may set and read them, to no effect."""

from hybrid.backends import cuda, cudnn, mkldnn, mps

__all__ = ["cuda", "cudnn", "mkldnn", "mps"]
