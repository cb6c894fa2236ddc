"""Layers, losses and containers."""

from hybrid.nn import functional, init, modules, parallel, parameter, utils
from hybrid.nn.graph_module import GraphModule
from hybrid.nn.layers import *  # noqa: F403
from hybrid.nn.layers import __all__ as _layers

__all__ = ["GraphModule", "functional", "init", "modules", "parallel", "parameter", "utils"]
__all__ += _layers
