"""Logs for TensorBoard, which the package tensorboardX writes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import tensorboardX

from hybrid.ir.base.dtypes import bfloat16
from hybrid.ir.base.errors import UnsupportedError
from hybrid.tensors import Tensor
from hybrid.utils.nests import mapped

__all__ = ["SummaryWriter"]


def _array(tensor: Tensor) -> Any:
    return (tensor.float() if tensor.dtype is bfloat16 else tensor).detach().cpu().numpy()


def _taking_tensors(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*args: Any, **options: Any) -> Any:
        return method(*mapped(args, Tensor, _array), **mapped(options, Tensor, _array))

    return call


class SummaryWriter(tensorboardX.SummaryWriter):  # type: ignore[misc]
    """Writes scalars, histograms, images, text and the like to a folder. The `add_` methods take tensors."""

    def __init__(
        self,
        log_dir: Any = None,
        comment: str = "",
        purge_step: int | None = None,
        max_queue: int = 10,
        flush_secs: int = 120,
        filename_suffix: str = "",
    ) -> None:
        super().__init__(log_dir and str(log_dir), comment, purge_step, max_queue, flush_secs, filename_suffix)
        self.log_dir = self.logdir

    def get_logdir(self) -> str:
        """The folder that the logs go to."""
        return str(self.logdir)

    def add_graph(self, *args: Any, **options: Any) -> None:
        """Refuses, since only PyTorch's models can be drawn."""
        raise UnsupportedError("add_graph needs a PyTorch model; hybrid.inspect draws the graphs of ours")


for _name, _method in vars(tensorboardX.SummaryWriter).items():
    if _name.startswith("add_") and _name not in vars(SummaryWriter):
        setattr(SummaryWriter, _name, _taking_tensors(_method))
