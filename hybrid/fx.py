"""There is no `torch.fx` here. This module only says so, to a script that imports it."""

from typing import Any

from hybrid.ir.base.errors import UnsupportedError


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    raise UnsupportedError(
        f"there is no fx.{name}; hybrid.trace makes a graph of a model, and nn.GraphModule trains one"
    )
