"""Gradients: `backward`, `grad`, `gradcheck`, functions with gradients of their own, and the tape's switches."""

from hybrid.autograd import functional
from hybrid.autograd.anomalies import detect_anomaly, set_detect_anomaly
from hybrid.autograd.api import backward, grad, gradcheck
from hybrid.autograd.function import Function, FunctionContext
from hybrid.autograd.legacy import Variable
from hybrid.autograd.modes import enable_grad, inference_mode, no_grad, set_grad_enabled

__all__ = [
    "Function", "FunctionContext", "Variable", "backward", "detect_anomaly", "enable_grad", "functional", "grad",
    "gradcheck", "inference_mode", "no_grad", "set_detect_anomaly", "set_grad_enabled",
]  # fmt: skip
