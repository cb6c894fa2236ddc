"""A check that no gradient is NaN."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from hybrid.core import tape
from hybrid.core.capture import active_trace
from hybrid.ir.base.errors import AutogradError

if TYPE_CHECKING:
    from hybrid.tensors import Tensor

_checking = False


class set_detect_anomaly:
    """From now on, or to the end of its `with` block, a backward pass raises if a gradient that it gives is NaN."""

    def __init__(self, mode: bool, check_nan: bool = True) -> None:
        global _checking
        self._before, _checking = _checking, mode and check_nan

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        global _checking
        _checking = self._before


def detect_anomaly(check_nan: bool = True) -> set_detect_anomaly:
    """`set_detect_anomaly(True)`, for a `with` block."""
    return set_detect_anomaly(True, check_nan)


def check(gradients: Mapping[tape.Record, Tensor]) -> None:
    if trace := active_trace.get():
        trace.assume("anomaly detection", lambda: (_checking,))
    for gradient in gradients.values() if _checking else ():
        if gradient.isnan().any():
            raise AutogradError(f"the gradient of a {gradient._type} tensor has NaN in it")
