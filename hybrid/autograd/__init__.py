"""Gradients: `backward`, `grad`, `gradcheck`, functions with gradients of their own, and the tape's switches."""

from hybrid.autograd.api import backward, grad, gradcheck
from hybrid.autograd.function import Function, FunctionContext
from hybrid.autograd.modes import enable_grad, no_grad

__all__ = ["Function", "FunctionContext", "backward", "enable_grad", "grad", "gradcheck", "no_grad"]
