"""PyTorch's paths to the layers and to their bases, such as `nn.modules.batchnorm._BatchNorm`. All lead here."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable
from typing import Any

from hybrid.nn.convolution import _ConvNd as _ConvNd
from hybrid.nn.dense import Linear
from hybrid.nn.layers import *  # noqa: F403
from hybrid.nn.layers import __all__ as _layers
from hybrid.nn.norms import _BatchNorm as _BatchNorm
from hybrid.nn.norms import _InstanceNorm as _InstanceNorm
from hybrid.nn.norms import _NormBase as _NormBase
from hybrid.nn.stateless import _Loss as _Loss
from hybrid.nn.stateless import _WeightedLoss as _WeightedLoss

__all__ = ["consume_prefix_in_state_dict_if_present"]
__all__ += _layers

NonDynamicallyQuantizableLinear = Linear

_PATHS = (
    "activation batchnorm channelshuffle container conv distance dropout flatten fold instancenorm linear loss module "
    "normalization padding pixelshuffle pooling rnn sparse transformer upsampling utils"
)
for _path in _PATHS.split():
    globals()[_path] = sys.modules[f"{__name__}.{_path}"] = sys.modules[__name__]


def _repeated(count: int, value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, Iterable) else (value,) * count


def _ntuple(n: int) -> functools.partial[tuple[Any, ...]]:
    return functools.partial(_repeated, n)


_single, _pair, _triple, _quadruple = map(_ntuple, (1, 2, 3, 4))


def consume_prefix_in_state_dict_if_present(state_dict: dict[str, Any], prefix: str) -> None:
    """Takes a prefix, such as a wrapper's "module.", off the names that have it."""
    for name in [each for each in state_dict if each.startswith(prefix)]:
        state_dict[name.removeprefix(prefix)] = state_dict.pop(name)
