"""The operators of ONNX Runtime's own domain, with the meaning that its CPU kernels give them."""

from hybrid.onnx.operators.microsoft import attention, blocks, fused, norms, quantized  # noqa: F401
