"""Gradient clipping, sequences of unequal lengths, and weights that are computed from others."""

import sys as _sys

from hybrid.nn.utils import parametrizations, parametrize, rnn
from hybrid.nn.utils.clip_grad import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, get_total_norm
from hybrid.nn.utils.convert_parameters import parameters_to_vector, vector_to_parameters
from hybrid.nn.utils.fusion import fuse_conv_bn_eval, fuse_linear_bn_eval
from hybrid.nn.utils.hooked_norms import remove_spectral_norm, remove_weight_norm, spectral_norm, weight_norm

clip_grad_norm = clip_grad_norm_
for _path in ("spectral_norm", "weight_norm"):  # in PyTorch these are modules too
    _sys.modules[f"{__name__}.{_path}"] = _sys.modules[weight_norm.__module__]

__all__ = [
    "clip_grad_norm", "clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_", "fuse_conv_bn_eval",
    "fuse_linear_bn_eval", "get_total_norm", "parameters_to_vector", "parametrizations", "parametrize",
    "remove_spectral_norm", "remove_weight_norm", "rnn", "spectral_norm", "vector_to_parameters", "weight_norm",
]  # fmt: skip
