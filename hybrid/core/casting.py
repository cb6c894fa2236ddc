"""Autocast: the types to which public functions convert their operands. The two lists follow PyTorch's for the CPU."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import ContextDecorator
from contextvars import ContextVar
from typing import Any

from hybrid.core import gpu_tensors
from hybrid.core.tensor_base import is_tensor
from hybrid.ir.base.dtypes import DType, bfloat16, float16, float32
from hybrid.ir.base.errors import ArgumentError, UnsupportedError

_LOWERED = frozenset({
    "addbmm", "addmm", "baddbmm", "bmm", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d",
    "conv_transpose3d", "einsum", "linear", "matmul", "mm", "multi_head_attention_forward", "prelu",
    "scaled_dot_product_attention",
})  # fmt: skip
_WIDENED = frozenset({
    "adaptive_avg_pool3d", "adaptive_max_pool3d", "avg_pool3d", "binary_cross_entropy",
    "binary_cross_entropy_with_logits", "cdist", "cholesky", "cosine_embedding_loss", "cross_entropy", "ctc_loss",
    "grid_sample", "hinge_embedding_loss", "huber_loss", "inv", "inverse", "kl_div", "l1_loss", "margin_ranking_loss",
    "max_pool3d", "mse_loss", "multi_margin_loss", "multilabel_margin_loss", "nanquantile", "nll_loss",
    "poisson_nll_loss", "prod", "quantile", "smooth_l1_loss", "soft_margin_loss", "solve", "svd", "svdvals",
    "triplet_margin_loss",
})  # fmt: skip
_NORMS = ("batch_norm", "group_norm", "instance_norm", "layer_norm")  # float32 weights leave their input's type
_ABSENT_DEVICES = ("cuda", "mps", "xpu")

active: ContextVar[DType | None] = ContextVar("autocast", default=None)
_outer: ContextVar[tuple[DType | None, ...]] = ContextVar("outer autocasts", default=())


class using:
    """Sets the type for a block. None turns autocast off."""

    def __init__(self, dtype: DType | None) -> None:
        self._dtype = dtype

    def __enter__(self) -> None:
        self._token = active.set(self._dtype)

    def __exit__(self, *_: object) -> None:
        active.reset(self._token)


def converted(value: Any, dtype: DType) -> Any:
    if type(value) in (list, tuple):
        return type(value)(converted(each, dtype) for each in value)
    eligible = is_tensor(value) and value.dtype in (float32, float16, bfloat16) and not gpu_tensors.holds(value)
    return value.to(dtype) if eligible else value


def call(function: Callable[..., Any], name: str, args: Any, options: dict[str, Any]) -> Any:
    """Calls the public function `name` while autocast is on. It is off for whatever that function calls."""
    dtype = active.get() if name in _LOWERED else float32 if name in _WIDENED else None
    with using(None):
        if name in _NORMS:
            return function(*args, **options).to((args[0] if args else options["input"]).dtype)
        if dtype is not None:
            args, options = converted(args, dtype), {key: converted(each, dtype) for key, each in options.items()}
        return function(*args, **options)


class autocast(ContextDecorator):
    """In this block or function, products and convolutions on the CPU round to 16 bits, and losses use float32.

    For a device that is absent here, such as "cuda", it warns and changes nothing, as PyTorch's does.

    >>> with hy.autocast("cpu"):
    ...     y = hy.ones(2, 2) @ hy.ones(2, 2)
    >>> y.dtype
    hybrid.bfloat16
    """

    def __init__(
        self, device_type: str, dtype: DType | None = None, enabled: bool = True, cache_enabled: bool | None = None
    ) -> None:
        if device_type not in ("cpu", "gpu", *_ABSENT_DEVICES):
            raise ArgumentError(f"autocast: expected a type of device, such as 'cpu', got {device_type!r}")
        if enabled and device_type == "gpu":
            raise UnsupportedError("autocast works on the CPU only; pass enabled=False for the GPU")
        if enabled and device_type in _ABSENT_DEVICES:
            warnings.warn(f"there is no {device_type} device, so autocast is off", stacklevel=2)
        elif enabled and dtype not in (None, bfloat16, float16):
            warnings.warn(f"autocast takes bfloat16 or float16, so it is off for {dtype}", stacklevel=2)
            enabled = False
        self.device, self.fast_dtype, self._enabled = device_type, dtype, enabled

    def __enter__(self) -> autocast:
        _outer.set((*_outer.get(), active.get()))  # not on `self`, which threads may share
        if self.device == "cpu":
            active.set((self.fast_dtype or active.get() or bfloat16) if self._enabled else None)
        return self

    def __exit__(self, *_: object) -> None:
        active.set(_outer.get()[-1])
        _outer.set(_outer.get()[:-1])


def is_autocast_enabled(device_type: str = "cuda") -> bool:
    """Whether `autocast` is on for that device, in this thread."""
    return device_type == "cpu" and active.get() is not None


def get_autocast_dtype(device_type: str) -> DType:
    """The type that `autocast` uses, or would use, on that device."""
    return active.get() or bfloat16 if device_type == "cpu" else float16
